"""Plan each stage's output as a lazy, immutable linked list, so any position in it can be kept.

Reading ahead changes nothing. The exact state inside a segment is found by planning again from its
snapshot, for just that many items.
"""

from __future__ import annotations

import math
from dataclasses import replace

from feedline.data.chunk import Chunk
from feedline.errors import FeedlineError
from feedline.plan.reader import Reader, TooFar
from feedline.plan.revisions import enter
from feedline.plan.snapshots import Epoch, Position, Revision, Snapshot
from feedline.plan.step import Step

# So many references may always be planned at once.
_FEW = 256


def begin(revision: Revision, epoch: Epoch) -> Position:
    """Return the start of a stage's output."""
    inputs = tuple(begin(revision.fresh[name], epoch) for name in revision.inputs)
    return start(Snapshot(epoch, revision, revision.order.start(None), inputs, {}))


def start(snapshot: Snapshot, skip: int = 0) -> Position:
    """Return the position that lies `skip` items after a snapshot."""
    return Position(_Segment(_settle(snapshot)), skip)


class _Segment:
    __slots__ = ("_begin", "_chunk", "_count", "_few", "_next", "snapshot", "weight")

    def __init__(self, snapshot: Snapshot, count: int = 1, few: int = 2**62) -> None:
        self.snapshot = self._begin = snapshot
        self._count, self._few, self.weight = count, few, 0.0
        self._chunk: Chunk | None = None
        self._next: _Segment | None = None

    @property
    def chunk(self) -> Chunk:
        if self._chunk is None:
            with self.snapshot.epoch.lock:
                if self._chunk is None:
                    self._chunk = self._plan()
        return self._chunk

    @property
    def next(self) -> _Segment:
        len(self.chunk)
        assert self._next is not None
        return self._next

    def saved(self, offset: int) -> tuple[Snapshot, int]:
        snapshot, skip = (self.snapshot, offset) if self._chunk is None else self._exact(offset)[:2]
        if snapshot.anchor is None:
            return snapshot, skip
        return snapshot.anchor, snapshot.given + skip - snapshot.anchor.given

    def drawn(self, offset: int) -> tuple[Snapshot, Chunk]:
        snapshot, skip, window = self._exact(offset)
        if not skip:
            return snapshot, snapshot.rest or Chunk.empty()
        return replace(window.next.snapshot, given=snapshot.given + skip), window.chunk[skip:]

    def replayed(self, offset: int) -> Chunk:
        snapshot, skip, window = self._exact(offset)
        if snapshot.anchor is None:
            return window.chunk[:skip]
        anchor, skip = self.saved(offset)
        return Reader(Position(_Segment(anchor))).peek(skip)

    def detached(self, offset: int, epoch: Epoch | None = None) -> Position:
        snapshot, skip = self.saved(offset)
        epoch = epoch or replace(snapshot.epoch)
        inputs = tuple(segment.detached(at, epoch) for segment, at in snapshot.inputs)
        return Position(_Segment(replace(snapshot, epoch=epoch, inputs=inputs)), skip)

    def _plan(self) -> Chunk:
        snapshot = self.snapshot
        if snapshot.ended:
            self._next = self._again(_restart(snapshot, snapshot.lap + 1))
            return Chunk.empty()
        chunk, after = self._within_bounds()
        # Start small, for a quick first batch, and grow to where Python's share is negligible.
        most, refs = snapshot.ahead, max(len(chunk.refs), 1)
        # Each of a thousand inputs holds a segment, so theirs are smaller.
        share = int(8 * most * snapshot.revision.order.share)
        fits = min(most, max(share, _FEW)) * len(chunk) // refs
        least = 64 if chunk.packs is None and chunk.batches is None else 1
        count = min(max(4 * len(chunk), self._count, least), max(fits, 1))
        few = max(_FEW * len(chunk) // refs, 1)
        self._next = _Segment(after, count, few) if chunk else self._again(after)
        return chunk

    def _again(self, snapshot: Snapshot) -> _Segment:
        """Follow an empty segment, which tells nothing of sizes, with one that asks as much."""
        return _Segment(snapshot, self._count, self._few)

    def _within_bounds(self) -> tuple[Chunk, Snapshot]:
        """Plan fewer items where they would keep many rounds of a stream in memory.

        That happens after a strict filter, or where rows are far larger than the first were.
        """
        snapshot = self.snapshot
        while True:
            bounded = snapshot.epoch.slow and self._count > self._few
            limit = 4 * snapshot.ahead if bounded else math.inf
            try:
                self._begin, chunk, after, weight = _advance(snapshot, self._count, limit)
                break
            except TooFar:
                self._count = max(self._count // 4, self._few)
        if not snapshot.inputs:
            # A source gives fewer than it was asked for at the end of a round, however small.
            weight = snapshot.ahead if len(chunk) < self._count else len(chunk)
        self.weight = weight / max(len(chunk), 1)
        return chunk, after

    def _exact(self, offset: int) -> tuple[Snapshot, int, _Segment]:
        """Return the last snapshot at or before an item, how far on that is, and its window."""
        segment = self
        while offset and offset >= len(segment.chunk):
            if offset == len(segment.chunk) <= segment._count:
                # Planning for more items than were taken may have looked too far, even to the end.
                break
            segment, offset = segment.next, offset - len(segment.chunk)
        if not offset:
            return segment.snapshot, 0, segment
        snapshot = segment._begin
        if len(segment.chunk) > segment._count:
            return snapshot, offset, segment
        if not snapshot.inputs and not snapshot.state and not snapshot.revision.next:
            return replace(snapshot, given=snapshot.given + offset), 0, segment
        while offset:
            segment = _Segment(snapshot, offset)
            if len(segment.chunk) > offset:
                return segment._begin, offset, segment
            if not len(segment.chunk):
                name = snapshot.revision.order.name
                raise FeedlineError(f'stage "{name}" gave other items when it planned them again')
            snapshot, offset = segment.next.snapshot, offset - len(segment.chunk)
        return snapshot, 0, segment


def _settle(
    snapshot: Snapshot, rest: Chunk | None = None, anchor: Snapshot | None = None
) -> Snapshot:
    """Enter every revision that is due. `rest` is what is left of a window begun at `anchor`."""
    if snapshot.revision.until is None or snapshot.at < snapshot.revision.until:
        return snapshot
    while snapshot.revision.until is not None and snapshot.at >= snapshot.revision.until:
        snapshot = enter(snapshot, rest or snapshot.rest or Chunk.empty(), start)
        rest = None
    return replace(snapshot, anchor=anchor or snapshot.anchor)


def _restart(old: Snapshot, lap: int) -> Snapshot:
    inputs = tuple(Position(_Segment(_restart(each.drawn()[0], 0))) for each in old.inputs)
    state = old.revision.order.start(old.state)
    return _settle(
        Snapshot(old.epoch, old.revision, state, inputs, old.dropped, old.pass_ + 1, lap)
    )


def _advance(
    snapshot: Snapshot, count: int, limit: float
) -> tuple[Snapshot, Chunk, Snapshot, float]:
    """Plan until there are items or the pass ends.

    Return them between their two snapshots, and the weight of what they were chosen from.
    """
    consumed = idle = 0
    while True:
        chunk, after, readers = _step(snapshot, count, limit)
        if len(chunk) or after.ended:
            return snapshot, chunk, after, sum(each.weight for each in readers)
        consumed += (more := sum(each.consumed for each in readers))
        idle = 0 if more or after.dropped is not snapshot.dropped else idle + 1
        snapshot.revision.order.check_progress(consumed, idle)
        snapshot = after


def _step(old: Snapshot, count: int, limit: float) -> tuple[Chunk, Snapshot, list[Reader]]:
    """Call the stage once, stopping where its revision does."""
    until = old.revision.until
    room = until[1] - old.given if until and until[0] == old.pass_ else 0
    step = Step(old, limit)
    given = old.rest or old.revision.order.plan(step, min(count, room or count))
    inputs, readers = list(old.inputs), list(step.inputs.values())
    for index, reader in step.inputs.items():
        inputs[index] = reader.position
    chunk, rest = Chunk.empty() if given is None else given, None
    if 0 < room < len(chunk):
        chunk, rest = chunk[:room], chunk[room:]
    after = Snapshot(
        *(old.epoch, old.revision, step.state, tuple(inputs), step.dropped, old.pass_, old.lap),
        given=old.given + len(chunk),
        ended=given is None,
        reopened=old.reopened,
        # An edit may keep the first part of a window as it is, and have the other grouped again.
        anchor=old.anchor if old.rest and "drain" in step.state else None,
    )
    return chunk, _settle(after, rest, (old.anchor or old) if rest else None), readers
