"""Kernels on the references of `feedline.data.chunk`."""

from __future__ import annotations

import numpy as np

from feedline.kernels.jit import Ints, kernel


def count_by_source(refs: Ints, tokens: Ints, sources: int) -> Ints:
    """Return a line of the samples that each source opens among references, and one of tokens."""
    out = np.zeros((2, sources), np.int64)
    _count_by_source(refs, tokens, sources, out)
    return out


@kernel("void(i8[:, :], i8[:], i8, i8[:, ::1])")
def _count_by_source(refs: Ints, tokens: Ints, sources: int, out: Ints) -> None:
    for i in range(len(refs)):
        source = refs[i, 0] & 0xFFFFFFFF
        if source < sources:
            out[0, source] += (refs[i, 0] < 1 << 62) & (refs[i, 2] == 0)
            out[1, source] += tokens[i]


def whole_samples(origin: int, rows: Ints) -> Ints:
    """Return references to whole rows."""
    refs = np.empty((len(rows), 4), np.int64)
    _whole_samples(origin, rows, refs)
    return refs


@kernel("void(i8, i8[:], i8[:, ::1])")
def _whole_samples(origin: int, rows: Ints, refs: Ints) -> None:
    for i in range(len(rows)):
        refs[i, 0], refs[i, 1], refs[i, 2], refs[i, 3] = origin, rows[i], 0, -1


@kernel("i8[::1](i8[:, :], i8, i8)", allocates=True)
def last_of_visit(refs: Ints, visit: int, sources: int) -> Ints:
    """Return for each source the place of its last reference from one visit, or -1."""
    last = np.full(sources, -1)
    for i in range(len(refs)):
        source = refs[i, 0] & 0xFFFFFFFF
        if (refs[i, 0] >> 32) & (2**30 - 1) == visit and source < sources:
            last[source] = i
    return last
