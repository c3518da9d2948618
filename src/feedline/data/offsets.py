"""Arithmetic on offset arrays: n + 1 ascending positions that cut a sequence into n runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Array = NDArray[Any]


def from_sizes(sizes: Array | Sequence[int]) -> Ints:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def every(size: int, total: int) -> Ints:
    """Cut `total` items into runs of `size`; the last may be short."""
    return np.minimum(np.arange(-(-total // size) + 1) * size, total)


def sizes(offsets: Ints) -> Ints:
    return offsets[1:] - offsets[:-1]


def sums(values: Array, offsets: Ints | None) -> Array:
    """Add up each run; None means runs of one."""
    if offsets is None:
        return values
    if values.dtype.kind == "f":
        return np.add.reduceat(values, offsets[:-1]) if len(values) else values
    return sizes(from_sizes(values)[offsets])


def within(offsets: Ints) -> Ints:
    """Return each item's position in its run."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], sizes(offsets))


def take(offsets: Ints, runs: Ints) -> tuple[Ints, Ints]:
    """Return the offsets of the chosen runs laid end to end, and the items that they hold."""
    starts = offsets[runs]
    lengths = offsets[runs + 1] - starts
    taken = from_sizes(lengths)
    return taken, np.arange(taken[-1]) + np.repeat(starts - taken[:-1], lengths)


def join(parts: Sequence[Ints | None], counts: Sequence[int]) -> Ints | None:
    """Lay the runs of several sequences end to end. `counts` are their numbers of items."""
    if all(part is None for part in parts):
        return None
    pairs = zip(parts, counts, strict=True)
    return from_sizes(
        np.concatenate([np.ones(n, np.int64) if part is None else sizes(part) for part, n in pairs])
    )
