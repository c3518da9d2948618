"""Kernels that fill rows and batches from lengths."""

from __future__ import annotations

import numpy as np

from feedline.kernels.jit import Floats, Ints, kernel


def cut_rows(refs: Ints, rows: int, stride: int, overlap: int) -> tuple[Ints, Ints, Ints]:
    """Cut references, laid end to end, into rows. They must be long enough, and none empty.

    Return the spans, the reference that each is cut from, and the rows' offsets among them.
    """
    spans = np.empty((len(refs) + 2 * rows, 4), np.int64)
    which = np.empty(len(spans), np.int64)
    packs = np.zeros(rows + 1, np.int64)
    count = _cut_rows(refs, stride, overlap, spans, which, packs)
    return spans[:count], which[:count], packs


@kernel("i8(i8[:, :], i8, i8, i8[:, ::1], i8[::1], i8[::1])")
def _cut_rows(refs: Ints, stride: int, overlap: int, spans: Ints, which: Ints, packs: Ints) -> int:
    count = at = start = 0
    for row in range(len(packs) - 1):
        room = stride + overlap
        while room:
            if start == refs[at, 3]:
                at, start = at + 1, 0
            taken = min(refs[at, 3] - start, room)
            spans[count, 0], spans[count, 1], which[count] = refs[at, 0], refs[at, 1], at
            spans[count, 2], spans[count, 3] = refs[at, 2] + start, taken
            count, start, room = count + 1, start + taken, room - taken
        start -= overlap
        packs[row + 1] = count
    return count


@kernel("i8[::1](i8[::1], i8)", allocates=True)
def best_fit(lengths: Ints, width: int) -> Ints:
    """Put each length into the open row that it fills best, and return each one's row."""
    # Rows with equal room form a stack, and a bit for each amount of room says if it has any.
    top = np.full(width + 1, -1, np.int64)
    below = np.empty(len(lengths), np.int64)
    bits = np.zeros(width // 32 + 1, np.int64)
    out = np.empty(len(lengths), np.int64)
    rows = 0
    for i in range(len(lengths)):
        word = lengths[i] // 32
        found = bits[word] >> (lengths[i] % 32) << (lengths[i] % 32)
        while not found and word + 1 < len(bits):
            word += 1
            found = bits[word]
        if found:
            room = word * 32
            while not found >> (room % 32) & 1:
                room += 1
            row = top[room]
            top[room] = below[row]
            if top[room] < 0:
                bits[word] &= ~(1 << (room % 32))
        else:
            row, room, rows = rows, width, rows + 1
        out[i] = row
        room -= lengths[i]
        below[row], top[room] = top[room], row
        bits[room // 32] |= 1 << (room % 32)
    return out


@kernel("i8[::1](f8[:, ::1], f8, i8, b1)", allocates=True)
def fill_batches(lengths: Floats, budget: float, most: int, clip: bool) -> Ints:
    """Return the offsets of greedy batches. `lengths` has a line for each sample.

    A batch costs its count times the sum of each column's longest, or with `clip` its shortest.
    """
    offsets = np.zeros(len(lengths) + 1, np.int64)
    edge = np.empty(lengths.shape[1])
    batches = count = 0
    for i in range(len(lengths)):
        cost = 0.0
        for k in range(len(edge)):
            value = lengths[i, k]
            edge[k] = value if not count else min(edge[k], value) if clip else max(edge[k], value)
            cost += edge[k]
        if count and (cost * (count + 1) > budget or count == most):
            batches, count = batches + 1, 0
            for k in range(len(edge)):
                edge[k] = lengths[i, k]
        count += 1
        offsets[batches + 1] = i + 1
    return offsets[: batches + 1 + (count > 0)].copy()
