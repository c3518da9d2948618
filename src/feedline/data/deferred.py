"""Addresses for bytes that are not in memory: those of remote files, and of files left unmapped.

Pieces with such addresses are cut and joined like any others. So only what is left of them in a
batch is read, however long the documents that it was cut from.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol, Self

import numpy as np

from feedline.data import offsets
from feedline.data.offsets import Array, Ints, Mask
from feedline.util.threads import in_parallel
from feedline.util.turns import waiting

FIRST = 1 << 60
"""No real address is this high."""
_SLOT_BITS = 36

Read = tuple[Array, Sequence[Callable[[], object]]]
"""Byte ranges end to end, which are complete once the tasks have run."""


class Shared:
    """A task that is done sooner together with others of its type."""

    def __call__(self) -> None:
        raise NotImplementedError

    @classmethod
    def together(cls, tasks: Sequence[Self]) -> Sequence[Self]:
        """Do what can be done at once, and return the tasks that are left."""
        raise NotImplementedError


def finish(tasks: Sequence[Callable[[], object]]) -> None:
    left = [task for task in tasks if not isinstance(task, Shared)]
    shared = [task for task in tasks if isinstance(task, Shared)]
    for kind in {type(task) for task in shared}:
        left += kind.together([task for task in shared if type(task) is kind])
    in_parallel(left)


class Readable(Protocol):
    @property
    def size(self) -> int: ...

    def request(self, starts: Ints, sizes: Ints) -> Read: ...


class Region:
    """The addresses of one file, valid while this object lives."""

    def __init__(self, file: Readable) -> None:
        self.file = file
        # One call, so that no other thread takes a slot in between.
        slots = list(itertools.islice(_slots, (file.size >> _SLOT_BITS) + 1))
        self.origin = slots[0] << _SLOT_BITS
        for slot in slots:
            _regions[slot] = self


_slots = itertools.count(FIRST >> _SLOT_BITS)
_regions: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()


def in_use() -> bool:
    return bool(_regions)


def bring(wanted: Sequence[tuple[Ints, Mask, Ints]]) -> tuple[Array, ...]:
    """Read pieces from all their files at once, and give them real addresses, in place.

    Each entry is pieces (address, count, ...), which of them to read, and the bytes in a count
    of each. Return what keeps the new addresses valid.
    """
    if not wanted:
        return ()
    addresses = np.concatenate([pieces[mask, 0] for pieces, mask, _ in wanted])
    sizes = np.concatenate([(pieces[:, 1] * units)[mask] for pieces, mask, units in wanted])
    near, owners = _read(addresses, np.maximum(sizes, 0))
    for pieces, mask, _ in wanted:
        pieces[mask, 0], near = np.split(near, [np.count_nonzero(mask)])
    return owners


def _read(addresses: Ints, sizes: Ints) -> tuple[Ints, tuple[Array, ...]]:
    order = np.argsort(addresses)
    slots, firsts = np.unique(addresses[order] >> _SLOT_BITS, return_index=True)
    near = np.empty_like(addresses)
    reads = []
    for slot, chosen in zip(slots.tolist(), np.split(order, firsts[1:]), strict=False):
        region = _regions[slot]
        reads.append(region.file.request(addresses[chosen] - region.origin, sizes[chosen]))
        near[chosen] = reads[-1][0].ctypes.data + offsets.from_sizes(sizes[chosen])[:-1]
    if tasks := [task for _, own in reads for task in own]:
        with waiting():
            finish(tasks)
    return near, tuple(data for data, _ in reads)
