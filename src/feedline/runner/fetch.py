"""Turn this rank's planned items into batches."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.batching.branches import Branch
from feedline.batching.collate import Batcher
from feedline.batching.delivery import Delivers, Delivery
from feedline.batching.filler import with_filler
from feedline.builder import Graph
from feedline.contract.bad_samples import where
from feedline.contract.upstream import read
from feedline.data import columns, deferred
from feedline.data.chunk import Chunk
from feedline.data.columns import Table
from feedline.errors import DataError
from feedline.runner.schedule import Stretch
from feedline.runner.tally import Tally, by_branch
from feedline.util.clock import Clock


@dataclass
class Fetched:
    stretch: Stretch
    batches: list[Any] = field(default_factory=list)
    skipped: dict[int, list[DataError]] = field(default_factory=dict)
    """The bad samples that filler stands for, by batch."""
    error: BaseException | None = None
    """What to raise after the batches."""
    size: int = 0
    """About how many bytes the batches hold."""
    tally: Tally | None = None


class Fetcher:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        chosen = (
            stage.delivery() for stage in reversed(graph.stages) if isinstance(stage, Delivers)
        )
        self.delivery = next(filter(None, chosen), None) or Delivery()
        # Then a batch may be far larger than what was read for it.
        self._grows = type(self.delivery) is not Delivery or any(
            branch.layout.function for branch in graph.branches
        )
        self.clock = Clock()
        runner = graph.context.runner
        self._flagged = runner.on_error == "skip" or runner.uneven == "pad"
        self._batchers = {
            id(branch): Batcher(graph.output, branch, self.delivery) for branch in graph.branches
        }

    def fetch(self, stretch: Stretch) -> Fetched:
        """Fetch all steps at once; or, if a sample is bad, one by one up to where that is fatal."""
        return self.clock.run(self._fetch, stretch)

    def _fetch(self, stretch: Stretch) -> Fetched:
        out, chunk = Fetched(stretch), stretch.chunk
        if self._flagged:
            filler = np.zeros(len(chunk.refs), bool)
            if stretch.repeat:
                filler[-len(chunk[-1:].refs) :] = True
            chunk = chunk.with_extra("filler", filler)
        try:
            try:
                self._together(out, chunk)
            except DataError:
                for at in range(len(chunk)):
                    self._alone(out, chunk[at : at + 1], stretch.repeat and at == len(chunk) - 1)
            if self._grows:
                out.size = max(out.size, self.delivery.weigh(out.batches))
            out.tally = Tally.of(self.graph, stretch.real)
        except BaseException as error:
            out.error = error
        return out

    def _together(self, out: Fetched, chunk: Chunk) -> None:
        batches: list[Any] = [None] * len(chunk)
        for branch, part, places in by_branch(self.graph, chunk):
            made = self._batches(out, branch, read(self.graph.output, part, None), part)
            if places is None:
                batches = made
            else:
                for place, batch in zip(places.tolist(), made, strict=True):
                    batches[place] = batch
        out.batches = batches

    def _alone(self, out: Fetched, item: Chunk, repeat: bool) -> None:
        branch, item, _ = next(by_branch(self.graph, item))
        try:
            table = read(self.graph.output, item, None)
        except DataError:
            found = with_filler(self.graph.output, branch, item)
            table = found.table
            if self._flagged:
                item = item.with_extra("filler", item.extras["filler"] | found.filler)
            if not repeat:
                out.skipped[len(out.batches)] = found.errors
        try:
            out.batches += self._batches(out, branch, table, item)
        except DataError as error:
            message = f"in the batch that starts at {where(self.graph.output, item)}: {error}"
            raise error.reworded(message) from error.__cause__

    def _batches(self, out: Fetched, branch: Branch, table: Table, chunk: Chunk) -> list[Any]:
        table = self.graph.output.clock.run(columns.near, table) if deferred.in_use() else table
        table = {name: columns.unpacked(column) for name, column in table.items()}
        batches, size = self._batchers[id(branch)].batches(table, chunk)
        out.size += size
        return batches
