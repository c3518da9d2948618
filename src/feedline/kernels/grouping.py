"""Kernels that sort items into groups and weave groups back together."""

from __future__ import annotations

import numpy as np

from feedline.kernels.jit import Ints, kernel


def ranks(groups: Ints, sizes: Ints) -> Ints:
    """Return where each item stands once sorted stably by group, given the groups' sizes."""
    out = np.empty(len(groups), np.int64)
    _ranks(groups, sizes.cumsum() - sizes, out)
    return out


@kernel("void(i8[::1], i8[::1], i8[::1])")
def _ranks(groups: Ints, free: Ints, out: Ints) -> None:
    for i in range(len(groups)):
        group = groups[i]
        out[i] = place = free[group]
        free[group] = place + 1


@kernel("i8[::1](i8[::1], i8[::1])", allocates=True)
def earliest_slots(order: Ints, release: Ints) -> Ints:
    """Give each job in `order` the first free slot from its release on; return jobs by slot."""
    following = np.arange(len(order) + 1)
    out = np.empty(len(order), np.int64)
    for job in order:
        slot = release[job]
        while following[slot] != slot:
            following[slot] = following[following[slot]]
            slot = following[slot]
        out[slot] = job
        following[slot] = slot + 1
    return out
