"""Kernels that sort items into groups and weave groups back together."""

from __future__ import annotations

import numpy as np

from feedline.kernels.jit import Ints, kernel

_SPREAD = 0x2545F4914F6CDD1D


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


def numbered(lefts: Ints, rights: Ints) -> tuple[Ints, Ints]:
    """Number pairs as they first appear, with no sort. Also return where each first appears."""
    out, firsts = np.empty((2, len(lefts)), np.int64)
    slots = np.zeros(2 << len(lefts).bit_length(), np.int64)
    return out, firsts[: _numbered(lefts, rights, slots, out, firsts)]


@kernel("i8(i8[::1], i8[::1], i8[::1], i8[::1], i8[::1])")
def _numbered(lefts: Ints, rights: Ints, slots: Ints, out: Ints, firsts: Ints) -> int:
    count, mask = 0, len(slots) - 1
    for i in range(len(lefts)):
        left, right = lefts[i], rights[i]
        at = ((left * _SPREAD + right) * _SPREAD >> 32) & mask
        while slots[at] and (lefts[slots[at] - 1] != left or rights[slots[at] - 1] != right):
            at = (at + 1) & mask
        if slots[at]:
            out[i] = out[slots[at] - 1]
        else:
            slots[at], out[i], firsts[count] = i + 1, count, i
            count += 1
    return count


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
