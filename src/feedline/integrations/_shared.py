"""What the adapters need of a loader, beyond its public methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.runner.loader import Loader


def is_endless(loader: Loader) -> bool:
    return loader._graph.output.stream.endless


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
