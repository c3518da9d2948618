"""How many processors this process may use."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

_MOST_WORKERS = 16
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cpus() -> int:
    """Count the processors of the affinity mask, within any container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _within_quota(count or 1)


def _within_quota(count: int) -> int:
    with suppress(OSError, ValueError):
        quota, period = _QUOTA.read_text().split()
        return min(count, math.ceil(int(quota) / int(period)))
    return count


def cpus_for_rank() -> int:
    """Share the processors among the ranks on this machine."""
    for name in ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE"):
        if (ranks := os.environ.get(name, "")).isdigit() and int(ranks):
            # An affinity mask may be this rank's own, but a quota is that of all the ranks.
            return max(min(usable_cpus(), _within_quota(os.cpu_count() or 1) // int(ranks)), 1)
    return usable_cpus()


def workers_for(chosen: int | None) -> int:
    """Return the threads that `runner.workers` stands for."""
    return min(cpus_for_rank(), _MOST_WORKERS) if chosen is None else chosen
