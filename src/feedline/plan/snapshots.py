"""What a plan is made of. Nothing here changes once it is planned, so any of it can be kept."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from feedline.data.chunk import Chunk
from feedline.plan.left_out import LeftOut
from feedline.plan.order import Drops, Order, State, add_drops
from feedline.util.threads import new_lock

Point = tuple[int, int, int]
"""How far a stage's output has come. It only ever grows."""


@dataclass(eq=False)
class Epoch:
    """What all stages share on one lane's walk through an epoch."""

    seed: int
    number: int
    chunk: int
    """The most that any snapshot's `ahead` may be."""
    slow: bool = False
    """Whether planning reads or computes samples."""
    one_thread: bool = False
    """Whether the spec asks for no more, as for code that is not safe on several."""
    lane: int = 0
    lanes: int = 1
    only: tuple[int, int] | None = None
    """For an export: the one streamed source that gives rows, and the one file that it reads."""
    left_out: dict[str, LeftOut] = field(default_factory=dict)
    """By stage. Such a stage counts the items of its input in its state, under "seen"."""
    lock: Any = field(default_factory=new_lock, init=False)
    scratch: dict[Any, Any] = field(default_factory=dict, init=False)
    sizes: dict[str, int] = field(default_factory=dict, init=False)
    """The items in each pass of which only a fraction is read, by "PASS STAGE"."""


@dataclass(eq=False)
class Revision:
    """The options that a stage has for a stretch of its output. An edit on resume adds one."""

    order: Order
    inputs: tuple[str, ...]
    fresh: dict[str, Revision]
    """The inputs that start with this revision."""
    gone: frozenset[int] = frozenset()
    """The sources that were deleted as it began."""
    until: Point | None = None
    next: Revision | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    """Once it has an end: the `sizes` of its inputs as they were before the edit."""

    @classmethod
    def of(cls, order: Order) -> Revision:
        fresh = {each.name: cls.of(each) for each in order.inputs()}
        return cls(order, tuple(fresh), fresh)


@dataclass(frozen=True, slots=True, eq=False)
class Snapshot:
    """All that is needed to go on planning a stage's output from one point."""

    epoch: Epoch
    revision: Revision
    state: State
    inputs: tuple[Position, ...]
    dropped: Drops
    pass_: int = 0
    """How often the stage has started again in this epoch."""
    lap: int = 0
    """How many of those its consumer asked for, since that last started."""
    given: int = 0
    """The items so far in this pass."""
    ended: bool = False
    reopened: int = 0
    """How often an edit has undone the end of this pass."""
    rest: Chunk | None = None
    """What an edit left of a window, to be given first."""
    anchor: Snapshot | None = None
    """While such a window drains: where it began, which is smaller to save than its items."""

    @property
    def at(self) -> Point:
        return self.pass_, self.given, 2 * self.reopened + self.ended

    @property
    def ahead(self) -> int:
        """About how many references to plan at a time. It never changes the result."""
        chunk = self.epoch.chunk
        return min(chunk, self.revision.order.ahead) if self.epoch.slow else chunk


class Segment(Protocol):
    """A chunk of a stage's output, planned on first use from the snapshot before it."""

    snapshot: Snapshot
    weight: float
    """Once it is planned: about how many of a stream's usual rows each item keeps in memory."""

    @property
    def chunk(self) -> Chunk: ...

    @property
    def next(self) -> Segment:
        """The following segment. After a snapshot that has ended, the next pass's first."""

    def saved(self, offset: int) -> tuple[Snapshot, int]:
        """Return the small snapshot from which an item is found again, and the items to skip."""

    def drawn(self, offset: int) -> tuple[Snapshot, Chunk]:
        """Return the snapshot after all that was drawn up to an item, and what is not given yet."""

    def replayed(self, offset: int) -> Chunk:
        """Return the items that `saved` says to skip."""

    def detached(self, offset: int, epoch: Epoch | None = None) -> Position:
        """Return the same position in a plan of its own, so that walking on keeps nothing."""


class Position(NamedTuple):
    segment: Segment
    offset: int = 0
    """Items after the segment's snapshot. It may reach into later segments of the same pass."""

    def drawn(self) -> tuple[Snapshot, Chunk]:
        return self.segment.drawn(self.offset)

    def detached(self) -> Position:
        return self.segment.detached(self.offset)

    def all_drawn(self) -> Iterator[tuple[Snapshot, Chunk]]:
        """Yield `drawn` of this stage, and of all that feed it."""
        snapshot, rest = self.drawn()
        yield snapshot, rest
        for each in snapshot.inputs:
            yield from each.all_drawn()

    def drops(self) -> Drops:
        """Return all that the stages have dropped on the way here."""
        return add_drops(*(snapshot.dropped for snapshot, _ in self.all_drawn()))
