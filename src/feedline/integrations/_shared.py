"""What the adapters need of a loader, beyond its public methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.runner.loader import Loader


def is_endless(loader: Loader) -> bool:
    return loader._graph.output.stream.endless


def is_shared_out(loader: Loader) -> bool:
    """Return whether the loader's state may lack lanes that other ranks follow."""
    return loader.world_size > 1 and (loader._graph.output.stream.lanes or 1) > 1


def from_all_ranks(value: Any, group: Any) -> list[Any]:
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("the ranks cannot talk until torch.distributed is initialised")
    group = group.get_group() if hasattr(group, "get_group") else group
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, value, group)
    return gathered


def whole_state(loader: Loader, state: dict[str, Any], group: Any = None) -> dict[str, Any]:
    """Add the other ranks' lanes to a state of this loader. All ranks must call it together."""
    if not is_shared_out(loader):
        return state
    from feedline.plan.codec import merge_states

    return merge_states(from_all_ranks(state, group))


def steps_left(loader: Loader) -> int | None:
    """Return the steps left in this epoch, or None if the output has no length."""
    try:
        len(loader)
    except TypeError:
        return None
    return loader._steps((loader._total or 0) - loader._here().batches)


def rewind(loader: Loader) -> Loader:
    loader.set_epoch(0)
    loader.seek(0)
    return loader


class Evaluation:
    """The same batches on every pass, however often a trainer evaluates or stops early."""

    def __init__(self, loader: Loader, adapt: Callable[[Any], Any] | None = None) -> None:
        self.loader, self._adapt = loader, adapt

    def __iter__(self) -> Iterator[Any]:
        for batch in rewind(self.loader):
            yield self._adapt(batch) if self._adapt else batch

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _length(self) -> int:
        # Not rewound if it need not be, since a trainer may ask in the middle of a pass.
        return len(rewind(self.loader) if self.loader.epoch else self.loader)
