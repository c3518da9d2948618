"""Cut one epoch into parts, each of which is written without regard to the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.builder import Graph
from feedline.data.chunk import Chunk
from feedline.plan.planner import Drops, Reader, add_drops
from feedline.runner.schedule import drops_at, start_of
from feedline.runner.stats import bad_rows

Grouping = Callable[[Graph, Chunk], Iterator[tuple[str, Chunk]]]


@dataclass(frozen=True)
class Part:
    """The rows of one file, as references. A worker needs no plan of its own to read them."""

    output: str
    number: int
    group: str
    first: int
    """How many rows of its group come before it."""
    rows: Chunk


@dataclass
class Receipt:
    """What was written for a part."""

    output: str
    number: int
    rows: int = 0
    files: list[dict[str, Any]] = field(default_factory=list)
    """Each file's name, size and checksum."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What the format has to tell in the manifest, such as a count of tokens."""
    skipped: list[str] = field(default_factory=list)
    """Why each row that is missing from the files was left out."""
    carried: Any = None
    """What the format needs of each part to finish. The manifest does not keep it."""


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
        reader = Reader(start_of(graph, 0).place)
        held: dict[str, list[Chunk]] = {}
        seen: dict[str, int] = {}
        # A fixed count, so that the parts' numbers do not depend on how the plan was chunked.
        count = 4096 if graph.output.stream.level == "samples" else 256
        while len(items := reader.read(count)):
            for group, rows in self._grouping(graph, items.lowered("rows")):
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
        self.dropped = add_drops(bad_rows(graph), drops_at(reader.place))
