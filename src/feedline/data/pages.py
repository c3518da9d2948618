"""Keep what mapped files cost in proportion to what is read from them.

Left alone, Linux reads hundreds of kilobytes around each missing page, one fault at a time, and
keeps a page table for every 2 MiB that was ever touched.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import resource
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from time import perf_counter

from feedline.data.offsets import Ints

MOST_TABLE_BYTES = max(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 512, 32 << 20)
"""What mapping all of the machine's memory takes, so data that fits in it is never let go."""

# A slice of this copies from any address, several times sooner than `ctypes.string_at`.
MEMORY = (ctypes.c_char * (1 << 60)).from_address(0)

_PROBES, _FAULTS_BETWEEN_CHECKS, _LARGE = 8, 1024, 4 << 20
_QUICKEST_DISK = 5e-6
# Asking for so many pieces takes as long as waiting for one page from an SSD.
_PIECES_FOR_A_FAULT = 256
_FAILED, _MAYMOVE, _FIXED = ctypes.c_void_p(-1).value, 1, 2
_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Map:
    """A file's bytes, for `numpy.asarray`. Unlike Python's own mmap, it holds no descriptor."""

    live: weakref.WeakValueDictionary[int, Map] = weakref.WeakValueDictionary()

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _FAILED:
            raise OSError("the file cannot be mapped")
        self.address, self.size = address, size
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, True),
        }
        # Not at exit, when a fetching thread may still be reading.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        self.live[address] = self

    def renew(self) -> None:
        """Free the page tables, by moving a fresh twin over the map. Readers notice nothing."""
        remap, size = _libc.mremap, ctypes.c_size_t(self.size)
        remap.restype = ctypes.c_void_p
        here = ctypes.c_void_p(self.address)
        twin = ctypes.c_void_p(remap(here, ctypes.c_size_t(0), size, _MAYMOVE))
        if twin.value != _FAILED and remap(twin, size, size, _MAYMOVE | _FIXED, here) == _FAILED:
            _libc.munmap(twin, size)


def read_exactly(address: int, size: int) -> None:
    """Stop the system from reading ahead in a map whose readers all call `expect`."""
    _libc.madvise(address, size, mmap.MADV_RANDOM)


class _Thread(threading.local):
    reads = checked_at = 0


_thread = _Thread()
_others_tables = 0
"""What the last renewal left, which belongs to the rest of the program."""


def expect(pieces: Ints, units: Ints) -> None:
    """Call before copying pieces (address, count, code), with the bytes in a count of each code.

    If enough seem to be on disk, all are asked for at once. That slows down those in memory.
    """
    if waits_for_disk(len(pieces) // _PIECES_FOR_A_FAULT) or _is_any_missing(pieces, units):
        from feedline.kernels.files import advise

        sizes = pieces[:, 1] * units[pieces[:, 2]]
        advise(pieces[sizes > 0, 0], sizes[sizes > 0], mmap.PAGESIZE)


def waits_for_disk(pages: int = 0) -> bool:
    """Whether this thread has read more than so many pages from a disk since it last asked."""
    usage = resource.getrusage(_THREAD)
    faults = usage.ru_minflt + usage.ru_majflt
    if abs(faults - _thread.checked_at) > _FAULTS_BETWEEN_CHECKS:
        _thread.checked_at = faults
        _bound_tables()
    before, _thread.reads = _thread.reads, usage.ru_majflt + usage.ru_inblock // 8
    return abs(_thread.reads - before) > pages


def _is_any_missing(pieces: Ints, units: Ints) -> bool:
    """Touch a few. `mincore` would call every page present in a file that is another user's."""
    # An odd step, since every other piece may be a separator.
    for address, count, code in pieces[:: len(pieces) // _PROBES | 1].tolist():
        if (size := count * units.item(code)) > 0:
            start = perf_counter()
            MEMORY[address + size - 1]
            if perf_counter() - start > _QUICKEST_DISK and waits_for_disk():
                return True
    return False


def _bound_tables() -> None:
    global _others_tables
    if Map.live and _table_bytes() - _others_tables > MOST_TABLE_BYTES:
        for ref in Map.live.valuerefs():
            if (each := ref()) and each.size > _LARGE:
                each.renew()
        _others_tables = _table_bytes()


def _table_bytes() -> int:
    with suppress(OSError):
        if found := re.search(rb"VmPTE:\s*(\d+)", Path("/proc/self/status").read_bytes()):
            return int(found[1]) << 10
    return 0
