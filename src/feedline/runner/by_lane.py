"""Plan a long way a lane at a time, on all processors, for figures that need no order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from feedline.builder import Graph
from feedline.data.chunk import Chunk
from feedline.errors import Warnings
from feedline.plan.codec import Node
from feedline.plan.cursor import Cursor
from feedline.plan.handover import Handover
from feedline.plan.reader import Reader
from feedline.util.forks import in_forks, most_forks

T = TypeVar("T")

Run = tuple[Chunk, int]
"""Consecutive batches of one lane, and how many of all lanes' come before the first."""

# Planning so many references takes about as long as a fork does.
_LEAST_IN_FORK = 1 << 18


def by_lane(
    graph: Graph, cursor: Cursor, count: int, add_up: Callable[[Iterator[Run]], T]
) -> tuple[list[T], Cursor]:
    """Go through so many batches. Return what `add_up` makes of each share, and the new cursor."""
    lanes, context = list(cursor.positions), graph.context
    # This also loads the kernels, once for all forks.
    refs = count * len(Reader(cursor.positions[lanes[0]]).peek(1).refs)
    shares = max(min(most_forks(), len(lanes), refs // _LEAST_IN_FORK), 1)
    handover = Handover([each.name for each in context.sources], cursor.positions.values())

    def work(own: list[int]) -> tuple[T, dict[int, Node], Warnings]:
        ends = {}

        def runs() -> Iterator[Run]:
            for lane in own:
                end = yield from cursor.along(lane, count, graph.chunk)
                ends[lane] = handover.sent(end)

        return add_up(runs()), ends, context.warnings

    sums, positions = [], dict(cursor.positions)
    tasks = [partial(work, lanes[at::shares]) for at in range(shares)]
    for found, ends, warnings in in_forks(tasks):
        sums.append(found)
        for lane, end in ends.items():
            positions[lane] = handover.received(end, positions[lane].segment.snapshot.epoch)
        graph.announce(warnings)
    return sums, cursor._replace(batches=cursor.batches + count, positions=positions)
