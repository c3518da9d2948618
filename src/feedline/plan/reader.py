"""Read a stage's output from a position."""

from __future__ import annotations

import math
from fractions import Fraction

from feedline.data.chunk import Chunk
from feedline.plan.snapshots import Position, Segment

# A lane's share of a small input is often empty, but the odds of so many in a row are e^-40.
_EMPTY_PASSES = 40


class TooFar(BaseException):
    """Ends a stage's call, so that the planner asks it for less. No stage may catch it."""


class Reader:
    """One input of a stage, in `step.inputs`. It reads from a position."""

    __slots__ = ("_limit", "_passes", "_sizes", "_walked", "consumed", "position", "weight")

    def __init__(
        self,
        position: Position,
        passes: float | None = None,
        sizes: dict[str, int] | None = None,
        limit: float = math.inf,
    ) -> None:
        self.position = position
        self._passes, self._sizes, self._limit = passes, sizes, limit
        self.consumed = 0
        self.weight = self._walked = 0.0

    def peek(self, count: int) -> Chunk:
        """Return the same items as `read`, without taking them."""
        return self._walk(count, True)[0]

    def finish(self) -> None:
        """Step past the last item, so that what the input dropped after it is counted."""
        self.read(1)

    def read(self, count: int) -> Chunk:
        """Take the next `count` items, or fewer if the input ends."""
        chunk, found, self.position = self._walk(count, True)
        self.consumed, self.weight = self.consumed + found, self._walked
        return chunk

    def skip(self, count: int) -> int:
        """Move on without keeping the items, and return how many there were."""
        # A segment at a time, so that a long way holds on to none of them.
        skipped = 0
        while skipped < count:
            _, found, self.position = self._walk(min(count - skipped, self.ready() or 1), False)
            if not found:
                break
            skipped, self.weight = skipped + found, self._walked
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
        """Whether the reader has reached the end of an input that holds nothing."""
        snapshot = self.position.segment.snapshot
        certain = snapshot.epoch.lanes == 1 or self._passes == math.inf
        return certain and snapshot.ended and snapshot.given == 0

    def _walk(self, count: int, keep: bool) -> tuple[Chunk, int, Position]:
        (segment, offset), found, parts = self.position, 0, []
        empty, self._walked = 0, self.weight
        while found < count:
            snapshot = segment.snapshot
            if snapshot.ended:
                empty = 0 if snapshot.given else empty + 1
                patience = _EMPTY_PASSES * snapshot.epoch.lanes * (snapshot.epoch.lanes > 1)
                if empty > patience or snapshot.lap + 1 >= (self._passes or 0):
                    break
            size = len(segment.chunk)
            allowed = self._allowed(segment)
            if (stop := min(size, allowed, offset + count - found)) > offset:
                if keep:
                    whole = stop - offset == size
                    parts.append(segment.chunk if whole else segment.chunk[offset:stop])
                self._walked += (stop - offset) * segment.weight
                found, offset = found + stop - offset, stop
            elif offset >= allowed:
                break
            elif self._walked > self._limit:
                raise TooFar
            else:
                segment, offset = segment.next, offset - size
        return (
            parts[0] if len(parts) == 1 else Chunk.concat(parts),
            found,
            Position(segment, offset),
        )

    def _allowed(self, segment: Segment) -> int:
        """Return how far into a segment a fraction of a pass reaches."""
        snapshot = segment.snapshot
        if self._passes is None or snapshot.ended or snapshot.lap + 1 <= self._passes:
            return 2**62
        key, sizes = f"{snapshot.pass_} {snapshot.revision.order.name}", snapshot.epoch.sizes
        if self._sizes and key in self._sizes:
            sizes = self._sizes
        elif key not in sizes:
            sizes[key] = snapshot.given + Reader(segment.detached(0)).skip(2**62)
        share = max(Fraction(str(self._passes)) - snapshot.lap, Fraction(0))
        return int(math.floor(share * sizes[key]) - snapshot.given)
