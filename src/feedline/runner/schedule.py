"""Walk the global sequence of batches, and pick out one rank's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline.builder import Graph
from feedline.data.chunk import Chunk
from feedline.plan.planner import Drops, Epoch, Era, Place, Reader, add_drops, begin, detach, drawn
from feedline.runner.ranks import Ranks


class Cursor(NamedTuple):
    """A point in the global sequence. It stays valid however far anything reads on."""

    epoch: int
    position: int
    place: Place

    def after(self, batches: int) -> Cursor:
        segment, offset = self.place
        return Cursor(self.epoch, self.position + batches, Place(segment, offset + batches))

    def skipping(self, batches: int) -> Cursor:
        """Plan on for so many batches, or to the end, keeping none of them."""
        reader = Reader(detach(self.place))
        skipped = reader.skip(batches)
        return Cursor(self.epoch, self.position + skipped, reader.place)


def new_epoch(graph: Graph, number: int) -> Epoch:
    costly = any(stage.stream.costly or stage.stream.unsized for stage in graph.stages)
    return Epoch(number, min(graph.chunk, 256) if costly else graph.chunk)


def start_of(graph: Graph, epoch: int) -> Cursor:
    return Cursor(epoch, 0, begin(Era.of(graph.top), new_epoch(graph, epoch)))


def drops_at(place: Place) -> Drops:
    """Return all that the stages have dropped on the way to a place."""
    mark, _ = drawn(place)
    total = mark.dropped
    for each in mark.inputs:
        if found := drops_at(each):
            total = add_drops(total, found)
    return total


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
        self.end: Place | None = None

    def next(self, steps: int) -> Stretch | None:
        """Return up to so many steps, or None at the end of the epoch."""
        if self.end is not None:
            return None
        start, rank, size = self.cursor, self.ranks.rank, self.ranks.size
        reader = Reader(start.place)
        # No further than what is planned, so that a fault further on spares the steps before it.
        steps = min(steps, -(-reader.ready() // size) or 1)
        chunk = reader.read(steps * size)
        self.cursor = Cursor(start.epoch, start.position + len(chunk), reader.place)
        if len(chunk) == steps * size:
            return Stretch(start, len(chunk), chunk[rank::size] if size > 1 else chunk)
        self.end = reader.place
        tail, mine = len(chunk) % size, np.arange(rank, len(chunk), size)
        whole = len(chunk) - tail
        if self.ranks.uneven == "drop":
            self.left_over, chunk, mine = chunk[whole:], chunk[:whole], mine[mine < whole]
        repeat = self.ranks.uneven == "pad" and 0 < tail <= rank
        if repeat:
            mine = np.append(mine, whole + rank % tail)
        return Stretch(start, len(chunk), chunk.take(mine), repeat) if len(mine) else None
