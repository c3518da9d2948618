"""Collect the ranks' lanes into one state, for checkpoints that a single rank writes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from feedline.integrations._shared import whole_state

if TYPE_CHECKING:
    from feedline.runner.loader import Loader


def gather_state(loader: Loader, group: Any = None) -> dict[str, Any]:
    """Return the whole state on every rank, so that it loads on any number of ranks.

    Every member of `group`, the data-parallel group (by default, all processes), must call it at
    the same step. Without lanes it is `loader.state_dict()`, and the ranks do not communicate.
    """
    return whole_state(loader, loader.state_dict(), group)


class Gathered:
    """Wraps a loader for code that calls `state_dict` on all ranks but saves only one result.

    Accelerate's `register_for_checkpointing` works that way.
    """

    def __init__(self, loader: Loader, group: Any = None) -> None:
        self._loader, self._group = loader, group

    def state_dict(self) -> dict[str, Any]:
        """Return `gather_state` of the loader. All ranks must call it."""
        return gather_state(self._loader, self._group)

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool = False) -> None:
        """Load the state into the loader."""
        self._loader.load_state_dict(state, allow_changes)
