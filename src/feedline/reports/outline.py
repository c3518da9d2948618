"""How a plan unfolds: the mix over time, lengths and batch shapes, in bounded memory."""

from __future__ import annotations

from collections import Counter

import numpy as np

from feedline.batching.shapes import planned_lengths, planned_shapes
from feedline.builder import Graph
from feedline.data import offsets
from feedline.data.chunk import Chunk
from feedline.data.offsets import Array, Ints
from feedline.runner.tally import by_branch

_PERIODS = 128
# Lengths are counted in bins of equal ratio, so that no first pass is needed to find their range.
BINS_PER_DOUBLING = 4
_LEAST = -8


class Outline:
    """Give `add` all batches in order, as `figures_of(watch=...)` does."""

    def __init__(self, graph: Graph, world_size: int) -> None:
        self._graph, self._size, self._batches = graph, world_size, 0
        self.period = 1
        """The steps in one period. It doubles whenever there would be too many."""
        self._amounts = np.zeros((2, _PERIODS, len(graph.sources)))
        self.lengths: Counter[int] = Counter()
        """Bin b holds the lengths from 2 ** (b / BINS_PER_DOUBLING) up to the next bin."""
        self.shapes: Counter[tuple[int, int]] = Counter()
        """Batches by their rows and their width, which is 0 where no length is known."""

    def mix(self, unit: str) -> Array:
        """Return the "samples" or "tokens" of each source (columns) in each period (rows)."""
        return self._amounts[
            int(unit == "tokens"), : -(-self._batches // (self.period * self._size))
        ]

    def add(self, chunk: Chunk) -> None:
        tokens = self._graph.lookups.tokens(chunk)
        self._add_mix(chunk, tokens)
        for branch, part, _ in by_branch(self._graph, chunk):
            layout, output = branch.layout, self._graph.lookups
            own = tokens if part is chunk else output.tokens(part)
            sizes = planned_lengths(output, layout, part, own)
            for each in sizes:
                bins = np.floor(np.log2(each[each > 0]) * BINS_PER_DOUBLING).astype(np.int64)
                least = _LEAST * BINS_PER_DOUBLING
                counts = np.bincount(np.maximum(bins - least, 0))
                self.lengths.update({at + least: n for at, n in enumerate(counts.tolist()) if n})
            if part.batches is None:
                continue
            rows, widths = zip(*(planned_shapes(layout, part, each) for each in sizes), strict=True)
            pairs = np.stack([rows[0], np.ceil(widths).sum(axis=0).astype(np.int64)], axis=1)
            shapes, counts = np.unique(pairs, axis=0, return_counts=True)
            self.shapes.update(dict(zip(map(tuple, shapes.tolist()), counts.tolist(), strict=True)))

    def _add_mix(self, chunk: Chunk, tokens: Ints) -> None:
        first, self._batches = self._batches, self._batches + len(chunk)
        sources = self._amounts.shape[2]
        while self._batches > _PERIODS * self.period * self._size:
            halved = self._amounts.reshape(2, -1, 2, sources).sum(axis=2)
            self._amounts = np.concatenate([halved, np.zeros_like(halved)], axis=1)
            self.period *= 2
        periods = np.arange(first, self._batches) // (self.period * self._size)
        if (bounds := chunk.bounds) is not None:
            periods = np.repeat(periods, offsets.sizes(bounds))
        cells = periods * sources + chunk.source
        for amounts, weights in zip(self._amounts, (chunk.opens, tokens), strict=True):
            amounts += np.bincount(cells, weights, amounts.size).reshape(amounts.shape)
