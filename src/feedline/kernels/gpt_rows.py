"""Kernels for Megatron's rows, which are cut from documents laid end to end.

Two numbers share each int64, so that one shuffle moves both and no length is looked up at random.
A document is its row number and its length. A start is a place among the documents and an offset.
"""

from __future__ import annotations

import numpy as np

from feedline.kernels.jit import Ints, kernel

BITS = 31
"""The width of the second number. A length in an `.idx` is an int32."""

_LOW = (1 << BITS) - 1
_MAPPED = "Array(i8, 1, 'C', readonly=True)"


@kernel(f"i8[::1]({_MAPPED}, i8, i8)", allocates=True)
def row_starts(documents: Ints, rows: int, stride: int) -> Ints:
    """Return the starts of rows that are `stride` tokens apart. The first is always 0."""
    starts = np.zeros(rows, np.int64)
    at = offset = 0
    for row in range(1, rows):
        offset += stride
        while offset >= documents[at] & _LOW:
            offset -= documents[at] & _LOW
            at += 1
        starts[row] = at << BITS | offset
    return starts


@kernel(f"Tuple((i8[:, ::1], i8[::1]))({_MAPPED}, {_MAPPED}, i8, i8)", allocates=True)
def row_spans(documents: Ints, starts: Ints, width: int, origin: int) -> tuple[Ints, Ints]:
    """Return the references of rows of `width` tokens, and the rows' offsets among them."""
    packs = np.zeros(len(starts) + 1, np.int64)
    for row in range(len(starts)):
        at, room, count = starts[row] >> BITS, width + (starts[row] & _LOW), 0
        while room > 0:
            length = documents[at] & _LOW
            at, room, count = at + 1, room - length, count + (length > 0)
        packs[row + 1] = packs[row] + count
    refs = np.empty((packs[-1], 4), np.int64)
    for row in range(len(starts)):
        at, offset, room = starts[row] >> BITS, starts[row] & _LOW, width
        for i in range(packs[row], packs[row + 1]):
            while not documents[at] & _LOW:
                at += 1
            taken = min((documents[at] & _LOW) - offset, room)
            refs[i, 0], refs[i, 1] = origin, documents[at] >> BITS
            refs[i, 2], refs[i, 3] = offset, taken
            at, offset, room = at + 1, 0, room - taken
    return refs, packs
