"""Kernels that sort items into groups and weave groups back together."""

from __future__ import annotations

import numpy as np

from feedline.kernels.jit import Ints, kernel
from feedline.kernels.random import unit


@kernel("i8[::1](i8[::1], i8[::1])")
def ranks(groups: Ints, sizes: Ints) -> Ints:
    """Return where each item stands once sorted stably by group, given the groups' sizes."""
    free = np.cumsum(sizes) - sizes
    out = np.empty(len(groups), np.int64)
    for i in range(len(groups)):
        out[i] = free[groups[i]]
        free[groups[i]] += 1
    return out


@kernel("i8[::1](i8[::1], i8[::1])")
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


@kernel("i8[::1](i8, i8[::1], i8[::1])")
def group_rounds(key: int, rows: Ints, groups: Ints) -> Ints:
    """Order turns in rounds with quotas. `rows` and `groups` are offsets of turns and of groups."""
    out = np.empty(len(rows) - 1, np.int64)
    upcoming, ends = groups[:-1].copy(), groups[1:]
    unfinished = np.arange(len(ends))
    done = 0
    while len(unfinished):
        left = rows[ends[unfinished]] - rows[upcoming[unfinished]]
        quotas, waiting, count = left // left.min(), unfinished.copy(), len(unfinished)
        while count:
            at = np.int64(unit(key, done) * count)
            group = waiting[at]
            out[done] = upcoming[group]
            done, upcoming[group], quotas[at] = done + 1, upcoming[group] + 1, quotas[at] - 1
            if not quotas[at] or upcoming[group] == ends[group]:
                count -= 1
                waiting[at], quotas[at] = waiting[count], quotas[count]
        unfinished = unfinished[upcoming[unfinished] < ends[unfinished]]
    return out
