"""Walk the global sequence of batches, and pick out one rank's."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from feedline.builder import Graph
from feedline.contract.order import StageOrder, new_epoch
from feedline.data.chunk import Chunk
from feedline.plan.cursor import Cursor
from feedline.plan.planner import begin
from feedline.plan.reader import Reader
from feedline.plan.snapshots import Position, Revision
from feedline.runner.ranks import Ranks


def start_of(graph: Graph, epoch: int) -> Cursor:
    revision = Revision.of(StageOrder(graph.top))
    return Cursor(epoch, 0, begin(revision, new_epoch(graph.output, epoch, graph.chunk)))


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


class Schedule:
    def __init__(self, cursor: Cursor, ranks: Ranks) -> None:
        self.cursor = cursor
        self.ranks = ranks
        self.left_over = Chunk.empty()
        """At the end: the batches of an incomplete step that was dropped."""
        self.end: Position | None = None

    def next(self, steps: int) -> Stretch | None:
        """Return up to so many steps, or None at the end of the epoch."""
        if self.end is not None:
            return None
        start, rank, size = self.cursor, self.ranks.rank, self.ranks.size
        reader = Reader(start.position)
        # No further than what is planned, so that a fault further on spares the steps before it.
        steps = min(steps, -(-reader.ready() // size) or 1)
        chunk = reader.read(steps * size)
        self.cursor = start.moved(len(chunk), reader.position)
        if len(chunk) == steps * size:
            return Stretch(start, len(chunk), chunk[rank::size] if size > 1 else chunk)
        self.end = reader.position
        tail, mine = len(chunk) % size, np.arange(rank, len(chunk), size)
        whole = len(chunk) - tail
        if self.ranks.uneven == "drop":
            self.left_over, chunk, mine = chunk[whole:], chunk[:whole], mine[mine < whole]
        repeat = self.ranks.uneven == "pad" and 0 < tail <= rank
        if repeat:
            mine = np.append(mine, whole + rank % tail)
        return Stretch(start, len(chunk), chunk.take(mine), repeat) if len(mine) else None
