"""All that the planner knows of a stage."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from feedline.data.chunk import Chunk

State = dict[str, Any]
Drops = Mapping[tuple[str, str], tuple[int, int]]
"""Samples and tokens dropped, by stage and reason."""


class Order(Protocol):
    """A way to order items. `feedline.Stage` describes `start`, `plan`, `edit` and `signature`."""

    name: str
    type_name: str
    share: float
    """The part of all sources that feed it."""
    ahead: int
    """Where an epoch's planning is slow: the most references that this stage plans at a time."""
    volatile: bool
    """Whether its items rest on users' code, and so may differ when they are planned again."""

    def inputs(self) -> Sequence[Order]: ...

    def signature(self) -> dict[str, Any]: ...

    def start(self, previous: State | None) -> State: ...

    def plan(self, step: Any, count: int) -> Chunk | None: ...

    def edit(self, before: Any, state: State, rest: Chunk, pass_: int, given: int) -> Chunk: ...

    def passes(self, index: int) -> float | None:
        """Return how many passes of an input to read; None stays within the present one."""

    def without(self, chunk: Chunk, sources: Collection[int]) -> Chunk:
        """Return its items with the references to some sources taken out."""

    def tokens(self, chunk: Chunk, own: bool) -> int:
        """Count the tokens in its `own` items, or else in its inputs'."""

    def check_progress(self, consumed: int, idle: int) -> None:
        """Raise if, having read so many items and given none, it never will give any.

        In its last `idle` calls it has not read or dropped any either.
        """


def add_drops(*parts: Drops) -> Drops:
    total: dict[tuple[str, str], tuple[int, int]] = {}
    for key, (samples, tokens) in (each for part in parts for each in part.items()):
        before = total.get(key, (0, 0))
        total[key] = before[0] + samples, before[1] + tokens
    return total
