"""Which share of the global sequence of batches is this process's."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, Literal

from feedline.runner.wrappers import tell

# MPI comes first, since mpirun inside a Slurm job starts its own helpers with srun. SLURM_NTASKS
# would not do: a batch script has it too, though it is one process.
LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    uneven: Literal["drop", "pad", "keep"] = "drop"
    assumed: str | None = None
    """Where no caller or process group gave the size: the variable that did, or "nothing"."""

    def steps(self, batches: int) -> int:
        """Return how many steps this rank takes through so many global batches."""
        full, tail = divmod(batches, self.size)
        return full + (tail > {"drop": self.size, "pad": 0, "keep": self.rank}[self.uneven])


def find_ranks(rank: int | None, size: int | None, group: Any) -> tuple[int, int, str | None]:
    """Return the data-parallel rank and size, from the first place that has them, and `assumed`."""
    distributed, assumed = _distributed(), None
    if (rank is None) != (size is None) and size != 1:
        raise ValueError("give both rank and world_size, or neither")
    if size is not None:
        if group is not None:
            raise ValueError("give either rank and world_size, or group")
        rank, size = operator.index(rank or 0), operator.index(size)
    elif distributed:
        group = group.get_group() if hasattr(group, "get_group") else group
        rank, size = distributed.get_rank(group), distributed.get_world_size(group)
        if rank < 0:
            raise ValueError("this process is not a member of the group that was given")
    elif group is not None:
        raise ValueError("a group was given, but torch.distributed is not initialised")
    else:
        rank, size, assumed = _from_launcher()
    assert rank is not None and size is not None
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to world_size - 1, but they are {rank} and {size}")
    return rank, size, assumed


def confirm(ranks: Ranks, ignored: Container[str]) -> Ranks:
    """Compare a share that was assumed with the process group, which may have been made since."""
    if ranks.assumed is None:
        return ranks
    distributed, share = _distributed(), f"rank {ranks.rank} of {ranks.size}"
    alone = "If this process should read all the data, pass rank=0 and world_size=1."
    if distributed and (size := distributed.get_world_size()) != ranks.size:
        raise RuntimeError(
            f"this loader was made before torch.distributed was initialised, as {share}, but the "
            f"process group has {size}, so data would be repeated or left out. Call feedline.load "
            f"in each process, after init_process_group. {alone}"
        )
    if not distributed and ranks.assumed not in ("nothing", "WORLD_SIZE"):
        tell(
            "launcher-ranks",
            f"there is no process group, so the loader follows {ranks.assumed} and reads only the "
            f"share of {share}",
            f"If that is meant, pass rank and world_size to feedline.load. {alone}",
            ignored,
        )
        return replace(ranks, assumed="WORLD_SIZE")  # Told once, and from now on only compared.
    return ranks


def _distributed() -> Any:
    found = sys.modules.get("torch.distributed")
    return found if found and found.is_available() and found.is_initialized() else None


def _from_launcher() -> tuple[int, int, str]:
    variables = os.environ
    if "RANK" in variables or "WORLD_SIZE" in variables:
        if (size := int(variables.get("WORLD_SIZE", 1))) > 1 and "RANK" not in variables:
            raise ValueError(
                f"WORLD_SIZE is {size} but RANK is not set, so every process would read the same "
                "data. Pass rank and world_size, or initialise torch.distributed first."
            )
        return int(variables.get("RANK", 0)), size, "WORLD_SIZE"
    for rank_name, size_name in LAUNCHERS:
        # The shell of `srun --pty` is one task of its step, and what is typed there runs alone.
        typed = size_name.startswith("SLURM") and "SLURM_PTY_PORT" in variables
        if rank_name in variables and (size := int(variables.get(size_name, 1))) > 1 and not typed:
            return int(variables[rank_name]), size, size_name
    return 0, 1, "nothing"
