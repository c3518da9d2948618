"""Kernels that read through raw addresses: finding stored rows, and gathering them."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from feedline.kernels.jit import Ints, inline, kernel

# The type codes of `feedline.data.columns`.
BOOL, UINT8, INT8, UINT16, INT16, UINT32, INT32 = range(7)
CONSTANT, RAMP = 13, 14

_AHEAD, _FAR_AHEAD = 16, 24
_SCOUTED, _SCOUTED_BYTES = 12, 1 << 14
_STAGED, _LEAD = 1024, 2048
_WORD = ir.IntType(64)


@intrinsic  # type: ignore[untyped-decorator]
def _words(context: Any, address: Any) -> Any:
    """Return the int64s at an address, to index."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _WORD.as_pointer())

    return types.CPointer(types.int64)(types.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def _staging(context: Any) -> Any:
    """Return the address of `_STAGED` bytes on the stack, aligned to a cache line."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.IntType(8), _STAGED + 64)
        return builder.and_(builder.add(builder.ptrtoint(room, _WORD), _WORD(63)), _WORD(-64))

    return types.int64(), build


@intrinsic  # type: ignore[untyped-decorator]
def _copy(context: Any, to: Any, source: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, source = (builder.inttoptr(arg, cgutils.voidptr_t) for arg in args[:2])
        cgutils.raw_memcpy(builder, to, source, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(context: Any, address: Any) -> Any:
    """Start loading an address into the processor's cache. A wrong one does no harm."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        at = builder.inttoptr(args[0], cgutils.voidptr_t)
        builder.call(function, [at, word(0), word(3), word(1)])

    return types.void(types.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def _stream_line(context: Any, to: Any, source: Any) -> Any:
    """Write one aligned cache line straight to memory, without reading what was there first."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(_WORD, 8).as_pointer()
        to, source = (builder.inttoptr(arg, line) for arg in args)
        store = builder.store(builder.load(source, align=1), to, align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def _fence(context: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), build


@intrinsic  # type: ignore[untyped-decorator]
def _widen(context: Any, to: Any, source: Any, count: Any, kind: Any) -> Any:
    """Copy `count` integers of a NumPy type as int64."""
    narrow = kind.instance_type

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out = builder.inttoptr(args[0], _WORD.as_pointer())
        values = builder.inttoptr(args[1], context.get_value_type(narrow).as_pointer())
        with cgutils.for_range(builder, args[2]) as loop:
            value = builder.load(builder.gep(values, [loop.index]), align=1)
            value = context.cast(builder, value, narrow, types.int64)
            builder.store(value, builder.gep(out, [loop.index]))

    return types.void(types.int64, types.int64, types.int64, kind), build


@intrinsic  # type: ignore[untyped-decorator]
def _fill(context: Any, to: Any, bits: Any, count: Any, kind: Any) -> Any:
    """Write the low end of `bits` as `count` integers of a NumPy type."""
    narrow = kind.instance_type

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = context.cast(builder, args[1], types.int64, narrow)
        out = builder.inttoptr(args[0], value.type.as_pointer())
        with cgutils.for_range(builder, args[2]) as loop:
            builder.store(value, builder.gep(out, [loop.index]))

    return types.void(types.int64, types.int64, types.int64, kind), build


@kernel("void(i8[::1], i8[:, ::1], b1)")
def scatter(targets: Ints, pieces: Ints, streaming: bool) -> None:
    """Copy each piece's bytes to an address of its own; with `streaming`, past the caches."""
    for i in range(len(targets)):
        to, source, size = targets[i], pieces[i, 0], max(pieces[i, 1], 0)
        first = min(-to % 64, size) if streaming else size
        last = size - (size - first) % 64
        _copy(to, source, first)
        # The processor's own reading ahead stops at each page, and knows nothing of the next piece.
        following = pieces[min(i + 1, len(pieces) - 1), 0] - size
        for at in range(first, last, 64):
            _prefetch((source if at + _LEAD < size else following) + at + _LEAD)
            _stream_line(to + at, source + at)
        _copy(to + last, source + last, size - last)
    _fence()


@inline
def _write(to: int, source: int, count: int, kind: int, code: int, size: int) -> int:
    """Write `count` elements of a piece, and return where the piece goes on."""
    step = 1
    if kind == code:
        _copy(to, source, count * size)
        step = size
    elif kind == CONSTANT:
        if size == 8:
            _fill(to, source, count, np.int64)
        elif size == 4:
            _fill(to, source, count, np.int32)
        elif size == 2:
            _fill(to, source, count, np.int16)
        else:
            _fill(to, source, count, np.int8)
        step = 0
    elif size != 8:
        raise TypeError("a piece of another type can only be gathered as int64")
    elif kind == UINT16:
        _widen(to, source, count, np.uint16)
        step = 2
    elif kind == INT32:
        _widen(to, source, count, np.int32)
        step = 4
    elif kind == RAMP:
        out = _words(to)
        for i in range(count):
            out[i] = source + i
    elif kind == UINT32:
        _widen(to, source, count, np.uint32)
        step = 4
    elif kind == INT16:
        _widen(to, source, count, np.int16)
        step = 2
    elif kind == INT8:
        _widen(to, source, count, np.int8)
    else:
        _widen(to, source, count, np.uint8)
    return source + count * step


@kernel("void(i8, i8, i8, i8, i8[:, ::1], i8[::1], i8[::1], i8, b1, b1)")
def gather(
    to: int, code: int, size: int, inner: int, pieces: Ints, offsets: Ints, pads: Ints,
    pad: int, left: bool, streaming: bool,
) -> None:  # fmt: skip
    """Write rows end to end at `to`: each row's pieces, with `pads` units of padding.

    A unit is `inner` elements of type `code`, of `size` bytes each. A piece of another type is a
    narrower integer, and the output is then int64. With `streaming`, `to` is aligned to 64 bytes,
    and the output goes through a small buffer and past the caches.
    """
    start = _staging() if streaming else to
    room = whole = _STAGED // size if streaming else 2**60
    at, last = start, len(pieces) - 1
    scouted = scout = scout_end = 0
    for row in range(len(pads)):
        first, stop = offsets[row], offsets[row + 1]
        padded = pads[row] > 0
        for i in range(first - (padded and left), stop + (padded and not left)):
            if first <= i < stop:
                coming = min(i + _AHEAD, last)
                if pieces[coming, 2] < CONSTANT:
                    for line in range(5):
                        _prefetch(pieces[coming, 0] + 64 * line)
                source, count, kind = pieces[i, 0], pieces[i, 1] * inner, pieces[i, 2]
            else:
                source, count, kind = pad, pads[row] * inner, CONSTANT
            # Short rows gather 6% faster when they stay out of the general loop.
            if kind == code and 0 < count < room:
                _copy(at, source, count * size)
                at, room = at + count * size, room - count
                continue
            while count > 0:
                taken = min(count, room)
                source = _write(at, source, taken, kind, code, size)
                at, count, room = at + taken * size, count - taken, room - taken
                if not room:
                    # Documents are too short for the processor to learn to read ahead in them. So
                    # a scout runs through the next ones, a quarter faster than the copy does.
                    narrow = BOOL < kind < code and scouted < i + _SCOUTED
                    width = 1 << (kind - 1) // 2 if narrow else 0
                    for _ in range(width * 5 // 2):
                        if scout >= scout_end:
                            scouted = min(max(scouted, i) + 1, last)
                            scout = pieces[scouted, 0]
                            scout_end = scout + min(pieces[scouted, 1] * width, _SCOUTED_BYTES)
                            scout_end *= pieces[scouted, 2] < CONSTANT
                        _prefetch(scout)
                        scout += 64
                    for line in range(0, _STAGED, 64):
                        _stream_line(to + line, start + line)
                    to, at, room = to + _STAGED, start, whole
    if streaming:
        _copy(to, start, at - start)
        _fence()


@inline
def _part_of(firsts: Any, parts: int, row: int) -> Any:
    """Find the last part that starts at or before a row, with no branch to mispredict."""
    low, left, starts = 0, parts, _words(firsts)
    while left > 1:
        half = left >> 1
        low += half & ((starts[low + half] - row - 1) >> 63)
        left -= half
    return low


@inline
def _place(address: Any, row: int, pieces: Ints, i: int) -> Any:
    """Write a row's piece, given its part's line of the table, unless it lies outside its file."""
    line = _words(address)
    if line[0]:
        pair = _words(line[0] + 16 * row)
        start, count = pair[0], pair[1]
    else:
        start, count = line[1] + row * line[2], line[3]
    pieces[i, 0], pieces[i, 1], pieces[i, 2] = line[7] + start, count, line[4]
    # In floats, since a damaged count could wrap an integer product back into range.
    end = start + np.float64(max(count, 0)) * line[5]
    return (start >= 0) & (count >= -1) & (end <= line[6])


@kernel("i8(i8[::1], i8[:, ::1], i8[:], i8[:, ::1], i8[::1])")
def resolve(firsts: Ints, table: Ints, rows: Ints, pieces: Ints, parts: Ints) -> int:
    """Find each row's part and piece. Return the first that lies outside its file, or -1.

    `table` has a line for each part: the address of its (start, count) pairs or 0; else the
    first start, the stride and the count; then the type code, the bytes in a unit, the size of
    the file, and the address at which that is mapped.
    """
    part = 0
    for i in range(len(rows)):
        row = rows[i]
        if not firsts[part] <= row < firsts[part + 1]:
            if not 0 <= row < firsts[-1]:
                return i
            part = _part_of(firsts.ctypes.data, len(table), row)
        if i + _FAR_AHEAD < len(rows) and table[part, 0]:
            _prefetch(table[part, 0] + 16 * (rows[i + _FAR_AHEAD] - firsts[part]))
        if not _place(table.ctypes.data + 64 * part, row - firsts[part], pieces, i):
            return i
        parts[i] = part
    return -1


@kernel("b1(i8[:, ::1], i8[:, :], i8[:, ::1], b1)")
def resolve_mixed(sources: Ints, refs: Ints, pieces: Ints, addressed: bool) -> bool:
    """Do as `resolve` does for references to many sources, and return whether all were found.

    A line of `sources` has the addresses of its `firsts` and `table`, and its number of parts.
    With `addressed`, a row in a file that has no address yet is not found.
    """
    # First find every row's part and ask for its pair, so that the waits for memory overlap.
    for first in range(0, len(refs), 64):
        for i in range(first, min(first + 64, len(refs))):
            source, row = refs[i, 0] & 0xFFFFFFFF, refs[i, 1]
            if source >= len(sources) or not sources[source, 2]:
                return False
            firsts, parts = sources[source, 0], sources[source, 2]
            if not 0 <= row < _words(firsts)[parts]:
                return False
            part = _part_of(firsts, parts, row)
            line, row = sources[source, 1] + 64 * part, row - _words(firsts)[part]
            _prefetch(_words(line)[0] + 16 * row)
            pieces[i, 0], pieces[i, 1] = line, row
        for i in range(first, min(first + 64, len(refs))):
            line, row = pieces[i, 0], pieces[i, 1]
            if (addressed and not _words(line)[7]) or not _place(line, row, pieces, i):
                return False
    return True


def interleave(addresses: Ints, picks: Ints) -> Ints:
    """Take each next reference from the array that `picks` names, moving its address on."""
    refs = np.empty((len(picks), 4), np.int64)
    _interleave(addresses, picks, refs)
    return refs


@kernel("void(i8[::1], i8[::1], i8[:, ::1])")
def _interleave(addresses: Ints, picks: Ints, refs: Ints) -> None:
    for i in range(len(picks)):
        address = addresses[picks[i]]
        addresses[picks[i]] = address + 32
        for word in range(4):
            refs[i, word] = _words(address)[word]


@kernel("b1(i8[:, :], i8, i8[::1], i8[::1], i8[::1], i8[::1], i8[:, ::1])")
def locate(
    pieces: Ints, inner: int, firsts: Ints, starts: Ints, counts: Ints, shifts: Ints, out: Ints
) -> bool:
    """Find pieces among runs of memory. Write a line of their runs, and one of their places.

    `firsts` has the offsets of each stored type's runs. A piece that reads no memory gets -1 and
    keeps its address. Return False if one lies in no run.
    """
    for i in range(len(pieces)):
        address, count, code = pieces[i, 0], pieces[i, 1] * inner, pieces[i, 2]
        run, place = -1, address
        if count > 0 and code < len(firsts) - 1:
            first, runs = firsts[code], firsts[code + 1] - firsts[code]
            if not runs:
                return False
            run = first + _part_of(starts.ctypes.data + 8 * first, runs, address)
            within = address - starts[run]
            place = within >> shifts[run]
            if within < 0 or place << shifts[run] != within or place + count > counts[run]:
                return False
        out[0, i], out[1, i] = run, place
    return True
