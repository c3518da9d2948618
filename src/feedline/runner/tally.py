"""Count what planned batches hold, from indexes alone."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from feedline.batching.branches import Branch
from feedline.batching.shapes import planned_lengths, planned_shapes
from feedline.builder import Graph
from feedline.contract.upstream import partition
from feedline.data.chunk import Chunk
from feedline.data.fields import Field
from feedline.data.offsets import Ints
from feedline.data.stream import Layout

_SECONDS = re.compile(r"(?i)(.*[\W_])?(duration|duration_s|dur|seconds|secs?)")


@dataclass(frozen=True)
class Tally:
    batches: int
    samples: Ints
    """For each source. A sample that is cut into spans counts where it begins."""
    tokens: Ints
    filled: float = 0
    """The lengths of all rows, in the unit of the length fields."""
    room: float = 0
    """The same with padding."""
    microseconds: int = 0
    """Of the rows that are batched by their duration. Whole, so that any chunking sums alike."""

    @classmethod
    def empty(cls, graph: Graph) -> Tally:
        return cls(0, *np.zeros((2, len(graph.sources)), np.int64))

    @classmethod
    def of(cls, graph: Graph, chunk: Chunk) -> Tally:
        if not len(chunk):
            return cls.empty(graph)
        from feedline.kernels.references import count_by_source

        tokens = graph.lookups.tokens(chunk).astype(np.int64, copy=False)
        filled, room, microseconds = 0.0, 0.0, 0
        for branch, part, _ in by_branch(graph, chunk):
            own = tokens if part is chunk else graph.lookups.tokens(part)
            more = _padding(graph, branch.layout, part, own)
            filled, room = filled + more[0], room + more[1]
            if name := _seconds_field(branch):
                seconds = graph.lookups.sizes(part, name).astype(np.float64)
                microseconds += int(np.rint(seconds * 1e6).astype(np.int64).sum())
        samples, tokens = count_by_source(chunk.refs, tokens, len(graph.sources))
        return cls(len(chunk), samples, tokens, filled, room, microseconds)

    def __add__(self, other: Tally) -> Tally:
        return Tally(*map(operator.add, vars(self).values(), vars(other).values()))

    @property
    def padding(self) -> float:
        return 1 - self.filled / self.room if self.room else 0.0


def _seconds_field(branch: Branch) -> str | None:
    """Return the number that batches are made by, if its name says that it is in seconds."""
    for name in branch.layout.lengths:
        if not branch.fields.get(name, Field()).shape and _SECONDS.fullmatch(name):
            return name
    return None


def by_branch(graph: Graph, chunk: Chunk) -> Iterator[tuple[Branch, Chunk, Ints | None]]:
    """Split items by how they are delivered. Also yield where in the chunk each part's stand."""
    if len(graph.branches) == 1:
        yield graph.branches[0], _as_made(graph.branches[0], chunk), None
        return
    route = np.zeros(len(graph.sources), np.int64)
    for at, branch in enumerate(graph.branches):
        route[list(branch.sources)] = at
    groups = route[chunk.firsts(chunk.source)]
    for at, part in partition(chunk, groups)[0]:
        yield graph.branches[at], _as_made(graph.branches[at], part), (groups == at).nonzero()[0]


def _as_made(branch: Branch, chunk: Chunk) -> Chunk:
    """Beside batches of packed rows, each sample becomes a pack of one. Undo that."""
    if chunk.packs is None or branch.layout.width is not None:
        return chunk
    return Chunk(chunk.refs, None, chunk.batches, chunk.extras)


def _padding(graph: Graph, layout: Layout, chunk: Chunk, tokens: Ints) -> tuple[float, float]:
    lengths = planned_lengths(graph.lookups, layout, chunk, tokens)
    filled = sum(float(each.sum()) for each in lengths)
    if not layout.padded and (layout.width is not None or chunk.batches is None):
        return filled, filled
    return filled, sum(float(np.dot(*planned_shapes(layout, chunk, each))) for each in lengths)
