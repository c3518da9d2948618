"""Bilinear resizing with antialiasing, to the same bytes as torch gives for uint8 on x86.

Torch's own takes up to twice as long, and gives up the GIL several times for each picture.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from feedline.kernels.jit import Ints, inline, kernel

Bytes = NDArray[np.uint8]

_LINES = 8
_BYTE, _SHORT, _INT, _WORD = map(ir.IntType, (8, 16, 32, 64))
_SUMS = ir.VectorType(_INT, 4 * _LINES)


@intrinsic  # type: ignore[untyped-decorator]
def _blend(
    context: Any, to: Any, source: Any, step: Any, lines: Any, edge: Any, weights: Any,
    pairs: Any, bits: Any,
) -> Any:  # fmt: skip
    """Write one pixel for each of `_LINES` lines: the weighted sum of `pairs` pairs of its pixels.

    Lines past `lines` repeat the last one, and no pair starts over `edge` bytes after `source`.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, source, step, lines, edge, weights, pairs, bits = args

        def pick(places: Iterable[int], one: Any, other: Any = None) -> Any:
            order = list(places)
            return builder.shuffle_vector(one, other or one, ir.VectorType(_INT, len(order))(order))

        def least(one: Any, other: Any) -> Any:
            return builder.select(builder.icmp_signed("<", one, other), one, other)

        def load(base: Any, offset: Any, kind: Any, count: int) -> Any:
            pointer = ir.VectorType(kind, count).as_pointer()
            return builder.load(builder.inttoptr(builder.add(base, offset), pointer), align=1)

        def every(value: Any) -> Any:
            first = builder.insert_element(_SUMS(None), builder.trunc(value, _INT), _INT(0))
            return pick([0] * _SUMS.count, first)

        half = builder.lshr(builder.shl(_WORD(1), bits), _WORD(1))
        sums = cgutils.alloca_once_value(builder, every(half))
        last = builder.sub(lines, _WORD(1))
        starts = [
            builder.add(source, builder.mul(step, least(_WORD(line), last)))
            for line in range(_LINES)
        ]
        with cgutils.for_range(builder, pairs) as loop:
            offset = least(builder.mul(loop.index, _WORD(8)), edge)
            parts = [load(start, offset, _BYTE, 8) for start in starts]
            while len(parts) > 1:
                joined = range(2 * parts[0].type.count)
                parts = [pick(joined, *parts[at : at + 2]) for at in range(0, len(parts), 2)]
            # With a channel's two values side by side, one instruction multiplies and adds them.
            wide = ir.VectorType(_INT, 8 * _LINES)
            sides = (at // 8 * 8 + at % 8 // 2 + at % 2 * 4 for at in range(wide.count))
            values = builder.zext(pick(sides, parts[0]), wide)
            pair = load(weights, builder.mul(loop.index, _WORD(4)), _SHORT, 2)
            products = builder.mul(values, builder.sext(pick([0, 1] * _SUMS.count, pair), wide))
            added = builder.add(*(pick(range(side, wide.count, 2), products) for side in (0, 1)))
            builder.store(builder.add(builder.load(sums), added), sums)
        levels = least(builder.lshr(builder.load(sums), every(bits)), every(_WORD(255)))
        result = builder.trunc(levels, ir.VectorType(_BYTE, _SUMS.count))
        builder.store(result, builder.inttoptr(to, result.type.as_pointer()), align=1)

    return types.void(*[types.int64] * 8), build


@inline
def _weights(have: int, want: int) -> Any:
    """Return for each new pixel its first old one, and the weights from there on as fractions."""
    scale = have / want
    reach = max(scale, 1.0)
    firsts, shares = np.empty(want, np.int64), np.zeros((want, 2 * int(reach) + 2))
    most, pairs = 0.0, 1
    for i in range(want):
        centre, total = scale * (i + 0.5), 0.0
        first, stop = max(int(centre - reach + 0.5), 0), min(int(centre + reach + 0.5), have)
        firsts[i], pairs = first, max(pairs, (stop - first + 1) // 2)
        for j in range(first, stop):
            share = max(1 - abs((j - centre + 0.5) * (1 / reach)), 0.0)
            # A pair that would pass the end of the line starts one pixel sooner.
            shares[i, j - first + (0 < j == have - 1 and (j - first) % 2 == 0)] = share
            total += share
        for j in range(shares.shape[1]):
            shares[i, j] /= total
            most = max(most, shares[i, j])
    bits = 22
    while int(most * (1 << bits) + 0.5) >= 1 << 15:
        bits -= 1
    weights = np.empty((want, 2 * pairs), np.int16)
    for i in range(want):
        for j in range(2 * pairs):
            weights[i, j] = int(shares[i, j] * (1 << bits) + 0.5)
    return firsts, weights, bits


@kernel("void(i8[:, ::1], u1[:, :, :, ::1])", allocates=True)
def resize(jobs: Ints, out: Bytes) -> None:
    """Resize pictures of four bytes a pixel, and put a part of each in `out`, channels first.

    A job is a picture's address, height, width and line step; its new height and width; the top
    and left of the part; whether to flip that; and its place in `out`. Each of two passes resizes
    the lines and writes them as columns, which leaves the picture upright.
    """
    height, width = out.shape[2], out.shape[3]
    upright = np.empty((height, width + -width % _LINES), np.uint32)
    for job in range(len(jobs)):
        source, lines, have, step, tall, want, top, first, flip, at = jobs[job]
        columns = np.empty((width, lines + -lines % _LINES), np.uint32)
        for turn in range(2):
            made = upright if turn else columns
            firsts, weights, bits = _weights(have, want)
            pairs = weights.shape[1] // 2
            for line in range(0, lines, _LINES):
                for i in range(len(made)):
                    to = made.ctypes.data + i * made.strides[0] + 4 * line
                    pixel = first + (len(made) - 1 - i if flip else i)
                    start = source + line * step + 4 * firsts[pixel]
                    edge = 4 * (max(have - 2, 0) - firsts[pixel])
                    own = weights.ctypes.data + pixel * weights.strides[0]
                    _blend(to, start, step, lines - line, edge, own, pairs, bits)
            source, step = np.int64(columns.ctypes.data), columns.strides[0]
            lines, have, want, first, flip = width, lines, tall, top, 0
        for y in range(height):
            words, red, green, blue = upright[y], out[at, 0, y], out[at, 1, y], out[at, 2, y]
            for x in range(width):
                red[x], green[x], blue[x] = words[x], words[x] >> 8, words[x] >> 16
