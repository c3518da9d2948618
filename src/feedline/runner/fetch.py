"""Turn this rank's planned items into batches."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from feedline.batching.branches import Branch
from feedline.batching.collate import collate
from feedline.batching.delivery import Block, Delivers, Delivery, Slab
from feedline.batching.filler import sound_rows, with_filler
from feedline.batching.pictures import is_picture, stacked
from feedline.builder import Graph
from feedline.contract.bad_samples import where
from feedline.contract.upstream import read
from feedline.data import columns, deferred
from feedline.data.chunk import Chunk
from feedline.data.columns import CARRIERS, Spans, Table
from feedline.data.fields import Field, find, holds_ids
from feedline.data.offsets import Mask
from feedline.data.stream import Layout
from feedline.data.values import numeric, sizes_of
from feedline.errors import DataError
from feedline.runner.schedule import Stretch
from feedline.runner.tally import Tally, by_branch
from feedline.util.clock import Clock
from feedline.util.threads import new_lock

_PROBED = 32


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
        self._varies: dict[tuple[int, str], bool] = {}
        self._probes: dict[int, list[Table]] = {}
        self._lock = new_lock()

    def fetch(self, stretch: Stretch) -> Fetched:
        """Fetch all steps at once; or, if a sample is bad, one by one up to where that is fatal."""
        return self.clock.run(self._fetch, stretch)

    def _fetch(self, stretch: Stretch) -> Fetched:
        out, chunk = Fetched(stretch), stretch.chunk
        filler = np.zeros(len(chunk.refs), bool) if self._flagged else None
        if filler is not None and stretch.repeat:
            filler[-len(chunk[-1:].refs) :] = True
        try:
            try:
                self._together(out, chunk, filler)
            except DataError:
                out.batches = []
                for at in range(len(chunk)):
                    self._alone(out, chunk[at : at + 1], stretch.repeat and at == len(chunk) - 1)
            if self._grows:
                out.size = max(out.size, self.delivery.weigh(out.batches))
            out.tally = Tally.of(self.graph, chunk[:-1] if stretch.repeat else chunk)
        except BaseException as error:
            out.error = error
        return out

    def _together(self, out: Fetched, chunk: Chunk, filler: Mask | None) -> None:
        output = self.graph.output
        if filler is not None:
            chunk = chunk.with_extra("filler", filler)
        out.batches = [None] * len(chunk)
        try:
            for branch, part, places in by_branch(self.graph, chunk):
                table = read(output, part, None)
                batches = self._batches(out, branch, table, part, part.extras.get("filler"))
                if places is None:
                    out.batches = batches
                else:
                    for place, batch in zip(places.tolist(), batches, strict=True):
                        out.batches[place] = batch
        except BaseException:
            out.batches = []
            raise

    def _alone(self, out: Fetched, item: Chunk, repeat: bool) -> None:
        branch, item, _ = next(by_branch(self.graph, item))
        filler = np.full(len(item.refs), repeat) if self._flagged else None
        try:
            table = read(self.graph.output, item, None)
        except DataError:
            found = with_filler(self.graph.output, branch, item)
            table, filler = found.table, None if filler is None else filler | found.filler
            if not repeat:
                out.skipped[len(out.batches)] = found.errors
        try:
            out.batches += self._batches(out, branch, table, item, filler)
        except DataError as error:
            message = f"in the batch that starts at {where(self.graph.output, item)}: {error}"
            raise error.reworded(message) from error.__cause__

    def _batches(
        self, out: Fetched, branch: Branch, table: Table, chunk: Chunk, filler: Mask | None
    ) -> list[Any]:
        table = self.graph.output.clock.run(columns.near, table) if deferred.in_use() else table
        table = {name: columns.unpacked(column) for name, column in table.items()}
        loose = [
            name
            for name, column in table.items()
            if (isinstance(column, list) and _field(branch, name).kind in ("array", "unknown"))
            or (is_picture(name, branch.layout) and _field(branch, name).is_ragged)
        ]
        if len(chunk) > 1 and (loose or branch.layout.function):
            # Typed batch by batch, so that no batch depends on which were fetched beside it.
            return [
                batch
                for each in _apart(table, chunk, filler)
                for batch in self._batches(out, branch, *each)
            ]
        for name in loose:
            typed: Any = stacked if is_picture(name, branch.layout) else numeric
            table = {**table, name: typed(table[name]) or table[name]}
        if branch.layout.function:
            return [self.delivery.move(_call(branch.layout, table, chunk, filler))]
        block = collate(table, chunk, branch.layout, partial(self._is_variable, branch), filler)
        out.size += _size(block, table)
        return self.delivery.send(block, len(chunk))

    def _is_variable(self, branch: Branch, name: str) -> bool:
        layout, known = branch.layout, _field(branch, name)
        if is_picture(name, layout):
            return False
        if known.is_ragged or name in (*layout.lengths, *layout.aligned, *layout.variable):
            return True
        if known.kind != "unknown" or holds_ids(name):
            return known.kind == "unknown"
        # Nothing declares it, and the keys must not vary: the first samples decide.
        with self._lock:
            if (key := (id(branch), name)) not in self._varies:
                if id(branch) not in self._probes:
                    self._probes[id(branch)] = list(
                        islice(sound_rows(self.graph.output, branch), _PROBED)
                    )
                seen = [table[name] for table in self._probes[id(branch)] if name in table]
                listed = any(isinstance(each, list) and isinstance(each[0], list) for each in seen)
                self._varies[key] = listed or len({sizes_of(each, name)[0] for each in seen}) > 1
            return self._varies[key]


def _field(branch: Branch, name: str) -> Field:
    return find(branch.fields, name) or Field()


def _apart(table: Table, chunk: Chunk, filler: Mask | None) -> Any:
    rows = np.arange(len(chunk) + 1) if chunk.batches is None else chunk.batches
    refs = rows if chunk.packs is None else chunk.packs[rows]
    for at in range(len(chunk)):
        own = np.arange(rows[at], rows[at + 1])
        yield (
            {name: columns.take(column, own) for name, column in table.items()},
            chunk[at : at + 1],
            None if filler is None else filler[refs[at] : refs[at + 1]],
        )


def _call(layout: Layout, table: Table, chunk: Chunk, filler: Mask | None) -> Any:
    """Hand a collate function its samples, as an output with no batching would give them."""
    assert layout.function is not None
    rows, plain = chunk.lowered("rows"), replace(layout, single=None)
    block = collate(table, rows, plain, lambda name: False, filler)
    return layout.function(Delivery().send(block, len(rows)))


def _size(block: Block, table: Table) -> int:
    size = 0
    for name, value in block.items():
        if isinstance(value, Slab):
            size += (
                int(value.shapes.prod(axis=1).sum()) * CARRIERS[value.spans.field.dtype].itemsize
            )
        elif not isinstance(column := table.get(name, []), Spans):
            some = column[:16]
            sizes = (
                len(v) if isinstance(v, str | bytes) else getattr(v, "nbytes", 0) for v in some
            )
            size += (sum(sizes) // max(len(some), 1) + 64) * len(column)
    return size
