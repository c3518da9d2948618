"""Counter-based randomness. Saved states depend on every constant here: never change one.

All kernels that draw are in this file, since Numba's cache notices changes only to a kernel's own.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.kernels.jit import Floats, Ints, inline, kernel

# A Feistel network over few bits is visibly biased, so small ranges are shuffled outright.
_SMALL = 4096
_ROUNDS = 6
_BLOCK = 1024


@inline
def _hash(key: Any, counter: Any) -> Any:
    """SplitMix64's output at `counter` of the sequence that starts at `key`."""
    x = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inline
def _unit(key: Any, counter: Any) -> Any:
    return np.float64(np.int64(_hash(key, counter) >> np.uint64(11))) * 2.0**-53


@inline
def _shuffle(key: Any, values: Ints) -> None:
    for i in range(len(values) - 1, 0, -1):
        j = np.int64(_unit(key, i) * (i + 1))
        values[i], values[j] = values[j], values[i]


@inline
def _feistel(key: Any, bits: int, values: Ints, count: int) -> None:
    """Send `count` values through one keyed bijection of `bits` bits, a round at a time."""
    high, low = bits // 2, bits - bits // 2
    for turn in range(_ROUNDS):
        salt = np.uint32(_hash(key, turn))
        mask = (1 << low) - 1
        drop = np.uint32(32 - high)
        for i in range(count):
            right = values[i] & mask
            x = np.uint32(np.uint32(np.uint32(right) ^ salt) * np.uint32(0x7FEB352D))
            x = np.uint32(np.uint32(x ^ (x >> np.uint32(15))) * np.uint32(0x846CA68B))
            values[i] = (right << high) | ((values[i] >> low) ^ np.int64(x >> drop))
        high, low = low, high


def permute(key: int, size: int, positions: Ints) -> Ints:
    """Return what a keyed permutation of range(size) holds at `positions`, in O(1) memory."""
    if size <= _SMALL:
        table = np.arange(size)
        _shuffle_whole(key, table)
        return table[positions]
    out = np.empty(len(positions), np.int64)
    _permute(key, size, positions, out, np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.int64))
    return out


@kernel("void(i8, i8[::1])")
def _shuffle_whole(key: int, values: Ints) -> None:
    _shuffle(key, values)


@kernel("void(i8, i8, i8[::1], i8[::1], i8[::1], i8[::1])")
def _permute(key: int, size: int, positions: Ints, out: Ints, values: Ints, homes: Ints) -> None:
    bits = 1
    while (1 << bits) < size:
        bits += 1
    for first in range(0, len(positions), _BLOCK):
        left = min(_BLOCK, len(positions) - first)
        for i in range(left):
            values[i] = positions[first + i]
            homes[i] = first + i
        # Values that land past the end go round again, together, so that the loop vectorises.
        while left:
            _feistel(key, bits, values, left)
            kept = 0
            for i in range(left):
                value, home = values[i], homes[i]
                out[home] = value
                values[kept], homes[kept] = value, home
                kept += value >= size
            left = kept


def shuffle_runs(key: int, first: int, offsets: Ints) -> Ints:
    """Return range(offsets[-1]) with each run shuffled on its own; runs count from `first`."""
    out = np.arange(offsets[-1])
    _shuffle_runs(key, first, offsets, out)
    return out


@kernel("void(i8, i8, i8[::1], i8[::1])")
def _shuffle_runs(key: int, first: int, offsets: Ints, out: Ints) -> None:
    for run in range(len(offsets) - 1):
        _shuffle(_hash(key, first + run), out[offsets[run] : offsets[run + 1]])


def uniform(key: int, first: int, count: int) -> Floats:
    """Return draws `first` to `first + count` of a keyed sequence in [0, 1)."""
    out = np.empty(count, np.float64)
    _uniform(key, first, out)
    return out


@kernel("void(i8, i8, f8[::1])")
def _uniform(key: int, first: int, out: Floats) -> None:
    for i in range(len(out)):
        out[i] = _unit(key, first + i)


@kernel("i8[::1](i8, i8[::1], i8[::1])", allocates=True)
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
            at = np.int64(_unit(key, done) * count)
            group = waiting[at]
            out[done] = upcoming[group]
            done, upcoming[group], quotas[at] = done + 1, upcoming[group] + 1, quotas[at] - 1
            if not quotas[at] or upcoming[group] == ends[group]:
                count -= 1
                waiting[at], quotas[at] = waiting[count], quotas[count]
        unfinished = unfinished[upcoming[unfinished] < ends[unfinished]]
    return out
