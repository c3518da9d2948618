"""Streams of planned items: lazy, immutable linked lists, so any place in one can be kept.

A stage's output is a chain of `Segment`s, each planned on first use from the `Mark` before it.
Reading ahead changes nothing, and the exact state at a `Place` inside a segment is found by
planning again from its mark, for just that many items.
"""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from feedline.contract.stage import Stage, State, planned_inputs
from feedline.data.chunk import Chunk
from feedline.errors import FeedlineError
from feedline.util.keys import random_key

Drops = Mapping[tuple[str, str], tuple[int, int]]
"""Samples and tokens dropped, by stage and reason."""
Point = tuple[int, int, int]
"""How far a stage's output has come. It only ever grows."""


@dataclass(eq=False)
class Epoch:
    """What all streams of one walk through an epoch share."""

    number: int
    chunk: int
    """About how many references to plan at a time. It never changes the result."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    scratch: dict[Any, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    """The items in each pass of which only a fraction is read, by "PASS STAGE"."""


@dataclass(eq=False)
class Era:
    """The options that a stage has for a stretch of its output. Edits on resume add eras."""

    stage: Stage
    inputs: tuple[str, ...]
    fresh: dict[str, Era]
    """The inputs that start with this era."""
    gone: frozenset[int] = frozenset()
    """The sources that were deleted as it began."""
    until: Point | None = None
    next: Era | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    """Once it has an end: the `sizes` of its inputs as they were before the edit."""

    @classmethod
    def of(cls, stage: Stage) -> Era:
        fresh = {each.name: cls.of(each) for each in planned_inputs(stage)}
        return cls(stage, tuple(fresh), fresh)


@dataclass(frozen=True, slots=True, eq=False)
class Mark:
    """All that is needed to go on planning a stage's output from one point."""

    epoch: Epoch
    era: Era
    state: State
    inputs: tuple[Place, ...]
    dropped: Drops
    pass_: int = 0
    """How often the stage has started again in this epoch."""
    lap: int = 0
    """How many of those its consumer asked for, since that last started."""
    position: int = 0
    ended: bool = False
    reopened: int = 0
    """How often an edit has undone the end of this pass."""
    rest: Chunk | None = None
    """What an edit left of a window, to be given first."""
    anchor: Mark | None = None
    """While such a window drains: where it began, which is smaller to save than its items."""

    @property
    def at(self) -> Point:
        return self.pass_, self.position, 2 * self.reopened + self.ended


class Place(NamedTuple):
    segment: Segment
    offset: int = 0
    """Items after the segment's mark. It may reach into later segments of the same pass."""


class Segment:
    """A chunk of a stage's output, and the link to the next."""

    __slots__ = ("_chunk", "_next", "begin", "count", "mark")

    def __init__(self, mark: Mark, count: int = 1) -> None:
        self.mark = self.begin = mark
        self.count = count
        self._chunk: Chunk | None = None
        self._next: Segment | None = None

    @property
    def planned(self) -> bool:
        return self._chunk is not None

    @property
    def chunk(self) -> Chunk:
        if self._chunk is None:
            with self.mark.epoch.lock:
                if self._chunk is None:
                    self._chunk = self._plan()
        return self._chunk

    @property
    def next(self) -> Segment:
        """The following segment. After a mark that has ended, that is the next pass's first."""
        len(self.chunk)
        assert self._next is not None
        return self._next

    def _plan(self) -> Chunk:
        mark = self.mark
        if mark.ended:
            self._next = Segment(_restart(mark, mark.lap + 1), self.count)
            return Chunk.empty()
        self.begin, chunk, after = _advance(mark, self.count)
        # Start small, for a quick first batch, and grow to where Python's share is negligible.
        stage, most = mark.era.stage, mark.epoch.chunk
        # Each of a thousand inputs holds a segment, so theirs are smaller.
        share = 8 * most * len(stage.source_ids) // len(stage.context.sources)
        fits = min(most, max(share, 256)) * len(chunk) // max(len(chunk.refs), 1)
        least = 64 if chunk.packs is None and chunk.batches is None else 1
        count = min(max(4 * len(chunk), self.count, least), max(fits, 1))
        self._next = Segment(after, count if len(chunk) else self.count)
        return chunk


class Reader:
    """Reads an input from a place. Only `read` and `skip` move it."""

    __slots__ = ("_passes", "_sizes", "consumed", "place")

    def __init__(
        self, place: Place, passes: float | None = None, sizes: dict[str, int] | None = None
    ) -> None:
        self.place = place
        self._passes, self._sizes = passes, sizes
        self.consumed = 0

    def peek(self, count: int) -> Chunk:
        """Return the next `count` items, or fewer if the input ends."""
        return self._walk(count, True)[0]

    def finish(self) -> None:
        """Step past the last item, so that what the input dropped after it is counted."""
        self.read(1)

    def read(self, count: int) -> Chunk:
        chunk, found, self.place = self._walk(count, True)
        self.consumed += found
        return chunk

    def skip(self, count: int) -> int:
        """Move on without keeping the items, and return how many there were."""
        # A segment at a time, so that a long way holds on to none of them.
        skipped = 0
        while skipped < count:
            _, found, self.place = self._walk(min(count - skipped, self.ready() or 1), False)
            if not found:
                break
            skipped += found
        self.consumed += skipped
        return skipped

    def available(self, count: int) -> int:
        """Return how many of the next `count` items exist."""
        return self._walk(count, False)[1]

    def ready(self) -> int:
        """Return a handy number of items to take at once: at least 1, or 0 at the end."""
        _, found, (segment, offset) = self._walk(1, False)
        return found and min(len(segment.chunk), self._allowed(segment)) - offset + 1

    @property
    def empty(self) -> bool:
        """Whether the reader has reached the end of a pass that held nothing."""
        mark = self.place.segment.mark
        return mark.ended and mark.position == 0

    def _walk(self, count: int, keep: bool) -> tuple[Chunk, int, Place]:
        (segment, offset), found, parts = self.place, 0, []
        while found < count:
            mark = segment.mark
            if mark.ended and (mark.position == 0 or mark.lap + 1 >= (self._passes or 0)):
                break
            size = len(segment.chunk)
            allowed = self._allowed(segment)
            if (stop := min(size, allowed, offset + count - found)) > offset:
                if keep:
                    whole = stop - offset == size
                    parts.append(segment.chunk if whole else segment.chunk[offset:stop])
                found, offset = found + stop - offset, stop
            elif offset >= allowed:
                break
            else:
                segment, offset = segment.next, offset - size
        return parts[0] if len(parts) == 1 else Chunk.concat(parts), found, Place(segment, offset)

    def _allowed(self, segment: Segment) -> int:
        """Return how far into a segment a fraction of a pass reaches."""
        mark = segment.mark
        if self._passes is None or mark.ended or mark.lap + 1 <= self._passes:
            return 2**62
        key, sizes = f"{mark.pass_} {mark.era.stage.name}", mark.epoch.sizes
        if self._sizes and key in self._sizes:
            sizes = self._sizes
        elif key not in sizes:
            sizes[key] = mark.position + Reader(detach(Place(segment))).skip(2**62)
        share = max(Fraction(str(self._passes)) - mark.lap, Fraction(0))
        return int(math.floor(share * sizes[key]) - mark.position)


class _Readers(dict[int, Reader]):
    """Made on first use, since a mixer may have thousands of inputs and need few."""

    def __init__(self, mark: Mark) -> None:
        self._mark = mark

    def __missing__(self, index: int) -> Reader:
        place, era = self._mark.inputs[index], self._mark.era
        self[index] = reader = Reader(place, era.stage.passes(index), era.sizes)
        return reader


class Step:
    """What one call of `Stage.plan` works on. The call changes `state` and moves the readers."""

    def __init__(self, mark: Mark) -> None:
        self._mark = mark
        self.state: State = copy.deepcopy(mark.state) if mark.state else {}
        self.inputs: Mapping[int, Reader] = _Readers(mark)
        self.position = mark.position
        """How many items the stage has given in this pass."""
        self.name = mark.era.stage.name
        self.pass_ = mark.pass_
        self.epoch = mark.epoch
        self.dropped = mark.dropped

    @property
    def input(self) -> Reader:
        return self.inputs[0]

    @cached_property
    def key(self) -> int:
        """The key of all randomness: of the seed, the stage's name, the epoch and the pass."""
        stage = self._mark.era.stage
        return random_key(stage.context.seed, stage.name, self.epoch.number, self.pass_)

    def barren(self, count: int) -> Exception:
        message = f"took {count:,} items in a row from its input and gave none"
        help = "check its options against the data: it keeps nothing"
        return self._mark.era.stage.fault("never-yields", message, help)

    def drop(self, reason: str, chunk: Chunk, tokens: int | None = None) -> None:
        """Count items of an input as dropped. `tokens` overrides their own count."""
        if tokens or len(chunk):
            stage = self._mark.era.stage
            if tokens is None:
                tokens = int(stage.upstream.tokens(chunk).sum())
            lost = {(stage.name, reason): (int(chunk.opens.sum()), tokens)}
            self.dropped = add_drops(self.dropped, lost)


def add_drops(one: Drops, other: Drops) -> Drops:
    total = dict(one)
    for key, (samples, tokens) in other.items():
        before = total.get(key, (0, 0))
        total[key] = before[0] + samples, before[1] + tokens
    return total


def begin(era: Era, epoch: Epoch) -> Place:
    """Return the start of a stage's output."""
    inputs = tuple(begin(era.fresh[name], epoch) for name in era.inputs)
    return Place(Segment(settle(Mark(epoch, era, era.stage.start(None), inputs, {}))))


def exact(place: Place) -> tuple[Mark, int]:
    """Return the last mark at or before a place, and how far into that mark's window it lies."""
    segment, offset = place
    while offset and offset >= len(segment.chunk):
        if offset == len(segment.chunk) and len(segment.chunk) <= segment.count:
            # Planning for more items than were taken may have looked too far, even to the end.
            break
        segment, offset = segment.next, offset - len(segment.chunk)
    if not offset:
        return segment.mark, 0
    mark = segment.begin
    if len(segment.chunk) > segment.count:
        return mark, offset
    if not mark.inputs and not mark.state and not mark.era.next:
        return replace(mark, position=mark.position + offset), 0
    while offset:
        with mark.epoch.lock:
            start, chunk, after = _advance(mark, offset)
        if len(chunk) > offset:
            return start, offset
        if not len(chunk):
            raise FeedlineError(f"{mark.era.stage} gave other items when it planned them again")
        mark, offset = after, offset - len(chunk)
    return mark, 0


def saved(place: Place) -> tuple[Mark, int]:
    """Return the small mark from which a place is found again, and the items to skip after it."""
    mark, skip = exact(place) if place.segment.planned else (place.segment.mark, place.offset)
    if mark.anchor is None:
        return mark, skip
    return mark.anchor, mark.position + skip - mark.anchor.position


def drawn(place: Place) -> tuple[Mark, Chunk]:
    """Return the mark after all that was drawn for a place, and what is not yet given of that."""
    mark, skip = exact(place)
    if not skip:
        return mark, mark.rest or Chunk.empty()
    segment = place.segment
    if segment.begin is not mark or len(segment.chunk) <= segment.count:
        segment = Segment(mark, skip)
    rest = segment.chunk[skip:]
    return replace(segment.next.mark, position=mark.position + skip), rest


def detach(place: Place, epoch: Epoch | None = None) -> Place:
    """Return the same place in streams of its own, so that walking far from it keeps nothing."""
    mark, skip = saved(place)
    epoch = epoch or Epoch(mark.epoch.number, mark.epoch.chunk)
    inputs = tuple(detach(each, epoch) for each in mark.inputs)
    return Place(Segment(replace(mark, epoch=epoch, inputs=inputs)), skip)


def settle(mark: Mark, rest: Chunk | None = None, anchor: Mark | None = None) -> Mark:
    """Enter every era that is due. `rest` is what is left of a window that began at `anchor`."""
    if mark.era.until is None or mark.at < mark.era.until:
        return mark
    from feedline.plan.revisions import enter

    while mark.era.until is not None and mark.at >= mark.era.until:
        mark = enter(mark, rest or mark.rest or Chunk.empty())
        rest = None
    return replace(mark, anchor=anchor or mark.anchor)


def _restart(mark: Mark, lap: int) -> Mark:
    inputs = tuple(Place(Segment(_restart(drawn(place)[0], 0))) for place in mark.inputs)
    state = mark.era.stage.start(mark.state)
    return settle(Mark(mark.epoch, mark.era, state, inputs, mark.dropped, mark.pass_ + 1, lap))


def _advance(mark: Mark, count: int) -> tuple[Mark, Chunk, Mark]:
    """Plan until there are items or the pass ends. Return them, between their two marks."""
    barren = 0
    while True:
        chunk, after, consumed = _step(mark, count)
        if len(chunk) or after.ended:
            return mark, chunk, after
        stage, mark = mark.era.stage, after
        barren += consumed
        if barren > 100_000 and stage.stream.endless:
            rows = sum(stage.context.sources[each].rows or 10**6 for each in stage.source_ids)
            if barren > 4 * rows:
                raise Step(mark).barren(barren)


def _step(mark: Mark, count: int) -> tuple[Chunk, Mark, int]:
    """Call the stage once, stopping where its era does."""
    until = mark.era.until
    room = until[1] - mark.position if until and until[0] == mark.pass_ else 0
    step = Step(mark)
    stage = mark.era.stage
    given = mark.rest or stage.clock.run(stage.plan, step, min(count, room or count))
    inputs, consumed = list(mark.inputs), 0
    for index, reader in step.inputs.items():
        inputs[index] = reader.place
        consumed += reader.consumed
    chunk, rest = Chunk.empty() if given is None else given, None
    if 0 < room < len(chunk):
        chunk, rest = chunk[:room], chunk[room:]
    after = Mark(
        *(mark.epoch, mark.era, step.state, tuple(inputs), step.dropped, mark.pass_, mark.lap),
        position=mark.position + len(chunk),
        ended=given is None,
        reopened=mark.reopened,
    )
    return chunk, settle(after, rest, (mark.anchor or mark) if rest else None), consumed
