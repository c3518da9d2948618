"""Map files into memory, as far as the system allows."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from feedline.data.offsets import Array
from feedline.data.pages import Map


def _system_limit() -> int:
    with suppress(OSError, ValueError):
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    return 65_530


# Other libraries need some too.
MOST_MAPS = _system_limit() * 3 // 4


def mapped(descriptor: int, *, needed: bool = False) -> Array | None:
    """Return an open file's bytes as a read-only array, or None where it cannot be mapped.

    Some maps are kept for what is `needed`, and would otherwise be read into private memory.
    """
    size = os.fstat(descriptor).st_size
    if not size:
        return np.empty(0, np.uint8)
    with suppress(OSError):
        if len(Map.live) < MOST_MAPS + needed * MOST_MAPS // 6:
            return np.asarray(Map(descriptor, size))
    return None
