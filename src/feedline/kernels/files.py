"""Kernels that make a system call for each piece, with no Python between the calls."""

from __future__ import annotations

from numba import types

from feedline.kernels.jit import Ints, kernel

_WORD, _INT = types.int64, types.int32
_madvise = types.ExternalFunction("madvise", _INT(_WORD, _WORD, _INT))
_open = types.ExternalFunction("open", _INT(_WORD, _INT))
_lseek = types.ExternalFunction("lseek", _WORD(_INT, _WORD, _INT))
_pread = types.ExternalFunction("pread", _WORD(_INT, _WORD, _WORD, _WORD))
_close = types.ExternalFunction("close", _INT(_INT))

_WILLNEED, _SEEK_END = 3, 2
# Linux reads no more for one piece of advice than it would read ahead, by default this much.
_MOST_ADVISED = 1 << 17


@kernel("void(i8[::1], i8[::1], i8)")
def advise(starts: Ints, sizes: Ints, page: int) -> None:
    """Have the pages of these mapped ranges read, all at once and without waiting for them."""
    low = high = 0
    for i in range(len(starts) + 1):
        first = last = -1
        if i < len(starts):
            first, last = starts[i] & -page, (starts[i] + sizes[i] + page - 1) & -page
        if low <= first <= high:
            high = max(high, last)
            continue
        for at in range(low, high, _MOST_ADVISED):
            _madvise(at, min(high - at, _MOST_ADVISED), _WILLNEED)
        low, high = first, last


@kernel("i8(i8[:, ::1], i8)")
def read_pieces(pieces: Ints, flags: int) -> int:
    """Read pieces from files, and return the first that fails, or -1.

    A piece is the address of its file's path, the size that the file must have, a start, a size,
    and the address to read to. Neighbours from one file share a descriptor.
    """
    descriptor, failed = -1, -1
    for i in range(len(pieces)):
        path, whole, start, size, to = pieces[i]
        sound = True
        if i == 0 or path != pieces[i - 1, 0]:
            if descriptor >= 0:
                _close(descriptor)
            descriptor = _open(path, flags)
            sound = descriptor >= 0 and _lseek(descriptor, 0, _SEEK_END) == whole
        while sound and size > 0:
            count = _pread(descriptor, to, size, start)
            sound, start, size, to = count > 0, start + count, size - count, to + count
        if not sound:
            failed = i
            break
    if descriptor >= 0:
        _close(descriptor)
    return failed
