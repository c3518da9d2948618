"""Map files into memory without keeping a descriptor open, as Python's own mmap would."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

import numpy as np

from feedline.data.offsets import Array

# Linux allows a process 65,530 maps by default, and other libraries need some.
MOST_MAPS = 30_000

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_live: weakref.WeakSet[_Map] = weakref.WeakSet()


class _Map:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, True),
        }
        # Not at exit, when a fetching thread may still be reading.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        _live.add(self)


def mapped(descriptor: int) -> Array | None:
    """Return an open file's bytes as a read-only array, or None where it cannot be mapped."""
    size = os.fstat(descriptor).st_size
    if not size:
        return np.empty(0, np.uint8)
    if len(_live) >= MOST_MAPS:
        return None
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    return None if address == ctypes.c_void_p(-1).value else np.asarray(_Map(address, size))
