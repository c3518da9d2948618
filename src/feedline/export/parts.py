"""Cut one epoch into parts, each of which is written without regard to the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from feedline.builder import Graph
from feedline.contract.stage import Stage
from feedline.contract.writer import Part
from feedline.data.chunk import Chunk
from feedline.plan.order import Drops, add_drops
from feedline.runner.schedule import start_of
from feedline.runner.stats import bad_rows

Grouping = Callable[[Stage, Chunk], Iterator[tuple[str, Chunk]]]


class Cutter:
    """Plans an output, holding no more than one part's references for each group."""

    def __init__(self, graph: Graph, size: int, grouping: Grouping) -> None:
        self._graph, self._size, self._grouping = graph, size, grouping
        self.dropped: Drops = {}
        """What indexing and the stages dropped, once all parts have been taken."""

    def __iter__(self) -> Iterator[Part]:
        for number, (group, first, rows) in enumerate(self._runs()):
            yield Part(self._graph.output.name, number, group, first, rows)

    def _runs(self) -> Iterator[tuple[str, int, Chunk]]:
        graph, size = self._graph, self._size
        cursor = start_of(graph, 0)
        held: dict[str, list[Chunk]] = {}
        seen: dict[str, int] = {}
        # A fixed count, so that the parts' numbers do not depend on how the plan was chunked.
        count = 4096 if graph.output.stream.level == "samples" else 256
        while True:
            items, cursor = cursor.read(count)
            if not len(items):
                break
            for group, rows in self._grouping(graph.output, items.lowered("rows")):
                before = seen.get(group, 0)
                seen[group] = before + len(rows)
                held.setdefault(group, []).append(rows)
                if whole := seen[group] // size - before // size:
                    rows = Chunk.concat(held[group])
                    for at in range(0, whole * size, size):
                        yield group, before - before % size + at, rows[at : at + size]
                    held[group] = [rows.take(np.arange(whole * size, len(rows)))]
        for group, chunks in held.items():
            if len(rows := Chunk.concat(chunks)):
                yield group, seen[group] - len(rows), rows
        self.dropped = add_drops(bad_rows(graph), cursor.drops())
