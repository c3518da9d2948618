"""Which share of the global sequence of batches is this process's."""

from __future__ import annotations

import operator
import os
import sys
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    uneven: Literal["drop", "pad", "keep"] = "drop"

    def steps(self, batches: int) -> int:
        """Return how many steps this rank takes through so many global batches."""
        full, tail = divmod(batches, self.size)
        return full + (tail > {"drop": self.size, "pad": 0, "keep": self.rank}[self.uneven])


def find_ranks(rank: int | None, size: int | None, group: Any) -> tuple[int, int]:
    """Return the data-parallel rank and size: as given, or from the first place that has them."""
    distributed = sys.modules.get("torch.distributed")
    if (rank is None) != (size is None) and size != 1:
        raise ValueError("give both rank and world_size, or neither")
    if size is not None:
        if group is not None:
            raise ValueError("give either rank and world_size, or group")
        rank, size = operator.index(rank or 0), operator.index(size)
    elif distributed and distributed.is_available() and distributed.is_initialized():
        group = group.get_group() if hasattr(group, "get_group") else group
        rank, size = distributed.get_rank(group), distributed.get_world_size(group)
        if rank < 0:
            raise ValueError("this process is not a member of the group that was given")
    elif group is not None:
        raise ValueError("a group was given, but torch.distributed is not initialised")
    else:
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if size > 1 and "RANK" not in os.environ:
            raise ValueError(
                f"WORLD_SIZE is {size} but RANK is not set, so every process would read the same "
                "data. Pass rank and world_size, or initialise torch.distributed first."
            )
    assert rank is not None and size is not None
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to world_size - 1, but they are {rank} and {size}")
    return rank, size
