"""The `hash` of expressions. Users' splits depend on every constant here: never change one."""

from __future__ import annotations

from typing import Any

import numpy as np

from feedline.kernels.jit import Floats, Ints, kernel


@kernel("f8[::1](u1[::1], u1[::1], i8[::1])", allocates=True)
def unit_hashes(prefix: Any, data: Any, lengths: Ints) -> Floats:
    """For each run of bytes: FNV-1a of the prefix and it, through SplitMix64's mix, in [0, 1)."""
    prime, start = np.uint64(0x100000001B3), np.uint64(0xCBF29CE484222325)
    for i in range(len(prefix)):
        start = (start ^ np.uint64(prefix[i])) * prime
    out, at = np.empty(len(lengths), np.float64), 0
    for row in range(len(lengths)):
        x = start
        for i in range(at, at + lengths[row]):
            x = (x ^ np.uint64(data[i])) * prime
        at += lengths[row]
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        out[row] = np.float64(np.int64((x ^ (x >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53
    return out
