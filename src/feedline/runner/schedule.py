"""Walk the global sequence of batches, and pick out one rank's."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass, replace

from feedline.builder import Graph
from feedline.contract.hooks import excludes
from feedline.contract.order import StageOrder, new_epoch
from feedline.data.chunk import Chunk
from feedline.errors import DataError, FeedlineError
from feedline.plan.cursor import Cursor, Steered, followed
from feedline.plan.left_out import LeftOut
from feedline.plan.planner import begin
from feedline.plan.snapshots import Epoch, Revision
from feedline.runner.ranks import Ranks
from feedline.runner.steering import steered_graph
from feedline.util.garbage import reuse_freed_pages

EVERY_LANE = Ranks()
_ENOUGH = 1 << 15


def start_of(
    graph: Graph, epoch: int, ranks: Ranks = EVERY_LANE, steered: Steered | None = None
) -> Cursor:
    """Return the start of an epoch, in the lanes that hold a rank's batches."""
    revision = Revision.of(StageOrder(steered_graph(graph, steered or {}).top))
    lanes = graph.context.lanes
    positions = {lane: begin(revision, at) for lane, at in epochs(graph, epoch, ranks).items()}
    limit = graph.output.stream.size if lanes > 1 else None
    return Cursor(epoch, 0, positions, lanes, limit, steered=steered or {})


def epochs(graph: Graph, number: int, ranks: Ranks) -> dict[int, Epoch]:
    own = followed(lanes := graph.context.lanes, ranks.rank, ranks.size)
    # Together, a rank's lanes plan about as far ahead as one would.
    epoch = new_epoch(graph.output, number, min(graph.chunk, max(graph.chunk // len(own), 1024)))
    lists = [stage.name for stage in graph.stages if excludes(stage)]
    return {
        lane: replace(epoch, lane=lane, lanes=lanes, left_out={name: LeftOut() for name in lists})
        for lane in own
    }


def dealt(graph: Graph, ranks: Ranks, batches: int) -> Ranks:
    """Return a rank with its place in a step that starts after so many batches.

    Under lanes it keeps to the batches b with b mod W = rank, wherever a resume has put the steps.
    """
    if not graph.output.stream.lanes:
        return ranks
    return replace(ranks, rank=(ranks.rank - batches) % ranks.size)


@dataclass(frozen=True)
class Stretch:
    """Some consecutive steps."""

    start: Cursor
    span: int
    """How many global batches they cover."""
    chunk: Chunk
    """This rank's batch in each step."""
    repeat: bool = False
    """Whether the last batch only fills the last step, under `uneven: pad`."""

    @property
    def real(self) -> Chunk:
        return self.chunk[:-1] if self.repeat else self.chunk


class Schedule:
    def __init__(self, graph: Graph, cursor: Cursor, ranks: Ranks) -> None:
        self.cursor = cursor
        self.ranks = dealt(graph, ranks, cursor.batches)
        self.left_over = Chunk.empty()
        """At the end: the batches of an incomplete step that was dropped."""
        self.ended = False
        self._refs = 0
        self._origin, self._chunk = cursor.batches, graph.chunk
        self._scout: Cursor | None = None
        self._scouting = threading.Lock()
        reuse_freed_pages(16 << 20)

    def next(self, steps: int) -> Stretch | None:
        """Return up to so many steps, or None at the end of the epoch."""
        if self.ended:
            return None
        start, stride = self.cursor, self.cursor.stride
        rank, size = self.ranks.rank, self.ranks.size
        chunk, span = self._read_enough(steps)
        tail = span % size if self.ended else 0
        whole = (span - tail) // stride
        mine = chunk[rank // stride :: size // stride] if size > stride else chunk
        if tail and self.ranks.uneven == "drop":
            self.left_over, span, mine = chunk[whole:], span - tail, mine[: span // size]
        repeat = self.ranks.uneven == "pad" and 0 < tail <= rank
        if repeat:
            other = whole + rank % tail
            filler = self.cursor.spare() if start.lanes > 1 else chunk[other : other + 1]
            mine = Chunk.concat([mine, filler])
        return Stretch(start, span, mine, repeat) if len(mine) else None

    def plan_ahead(self) -> None:
        """Plan beyond the steps handed out, so that no other thread waits for a segment."""
        cursor = self.cursor
        if cursor.slow or not self._scouting.acquire(blocking=False):
            return
        scout, self._scout = self._scout or cursor, None
        refs = min(self._refs // 4, self._chunk)
        goal = cursor.batches + (cursor.batches - self._origin) * refs // max(self._refs, 1)
        # After a fault the lock stays taken. `next` meets it again, after the steps before it.
        with suppress(Exception):
            self._scout = scout.skipping(max(goal - scout.batches, 0), keep=True)
            self._scouting.release()

    def _read_enough(self, steps: int) -> tuple[Chunk, int]:
        """Join small segments, such as windows, since each block of batches has a fixed cost."""
        chunk, span = self._read(steps)
        # It grows with what has been read, so that an epoch's first batch comes at once.
        enough = 0 if self.cursor.slow else min(self._refs // 4, _ENOUGH)
        parts, size = [chunk], self.ranks.size
        steps = min(steps, span // size * enough // max(len(chunk.refs), 1))
        # A fault further on is met again by the next call, after these steps.
        with suppress(Exception):
            while not self.ended and span < steps * size:
                chunk, more = self._read(steps - span // size)
                parts.append(chunk)
                span += more
        chunk = Chunk.concat(parts) if len(parts) > 1 else parts[0]
        return chunk, span

    def _read(self, steps: int) -> tuple[Chunk, int]:
        """Move on by up to so many steps. Return the followed lanes' batches, and the span."""
        start, size = self.cursor, self.ranks.size
        # No further than what is planned, so that a fault further on spares the steps before it.
        steps = min(steps, -(-start.ready() // size) or 1) if steps > 1 else steps
        try:
            chunk, self.cursor = start.read(steps * size)
        except FeedlineError:
            if steps == 1 or start.lanes == 1:
                raise
            return self._read(1)
        span = self.cursor.batches - start.batches
        self._refs += len(chunk.refs)
        self.ended = span < steps * size
        return chunk, span


def check_steps(graph: Graph, schedule: Schedule) -> None:
    """Refuse an epoch that has ended with no step."""
    total, ranks = schedule.cursor.batches, schedule.ranks
    if total < (ranks.size if ranks.uneven == "drop" else 1):
        help = "Use smaller batches, or runner.uneven: pad." if total else _why_empty(schedule)
        raise DataError(
            f'the output "{graph.output.name}" has no steps in epoch {schedule.cursor.epoch}: it '
            f"gives {total} batches, for {ranks.size} rank{'s' * (ranks.size > 1)}. {help}"
        )


def _why_empty(schedule: Schedule) -> str:
    found = [
        f'"{stage}" dropped {samples:,} samples ({reason})'
        for (stage, reason), (samples, _) in schedule.cursor.drops().items()
    ]
    return f"{'; '.join(found)}." if found else "Its sources, or their slices, are empty."
