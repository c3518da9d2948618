"""The figures of a run on all ranks, from the plan alone. See `docs/guides/planning.md`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from feedline.builder import Graph
from feedline.contract.file_source import FileSource
from feedline.contract.source import samples_in, visit_of
from feedline.contract.upstream import Lookups, lookups
from feedline.data.chunk import Chunk
from feedline.data.fields import ANY, Field, prefix_of
from feedline.data.offsets import Ints, Mask
from feedline.plan.cursor import Cursor
from feedline.plan.order import add_drops
from feedline.plan.snapshots import Position
from feedline.reports.phases import Phase, Phases, longer
from feedline.reports.values import ByValue, no_values, value_figures, values_in
from feedline.runner.all_ranks import AllRanks
from feedline.runner.by_lane import Run, by_lane
from feedline.runner.ranks import Ranks
from feedline.runner.schedule import Stretch, check_steps, start_of
from feedline.runner.stats import bad_rows, left_over
from feedline.runner.tally import Tally

FORMAT = "feedline-plan"
VERSION = 1
# With fewer batches in each lane, leaving it and coming back costs more than is saved.
_LEAST_IN_LANE = 32

Figures = dict[str, Any]
"""What `feedline plan --format json` prints. A figure that the plan cannot know is None."""


def figures_of(
    graph: Graph,
    *,
    steps: int | None = None,
    start: Cursor | None = None,
    watch: Callable[[Chunk], None] | None = None,
) -> Figures:
    """Plan an open graph from `start` (epoch 0) for `steps`, or to the end of the epoch.

    No sample is read unless the order depends on it. `watch` is shown all batches, in order.
    """
    if steps is None and graph.output.stream.endless:
        raise ValueError(f'the output "{graph.output.name}" is endless, so steps must be given')
    ledger = Ledger(graph, steps, start)
    while True:
        while not watch and ledger.add_by_lane():
            pass
        if not (stretch := ledger.schedule.next(2**62)):
            return ledger.figures()
        ledger.add(stretch)
        if watch:
            watch(stretch.chunk)


class _Sums(NamedTuple):
    """What can be added up in any order."""

    tally: Tally
    first_pass_ends: Ints
    """For each source, the last batch so far with a sample of its first pass; -1 for none."""
    values: ByValue

    def plus(self, other: _Sums) -> _Sums:
        ends = np.maximum(self.first_pass_ends, other.first_pass_ends)
        values = {name: counts + other.values[name] for name, counts in self.values.items()}
        return _Sums(self.tally + other.tally, ends, values)


class _Counted(NamedTuple):
    sums: _Sums
    last: Stretch | None
    phases: tuple[Phase, ...]


class Ledger:
    """Adds up the stretches of its schedule, whether they are only planned or fetched too."""

    def __init__(self, graph: Graph, steps: int | None, start: Cursor | None = None) -> None:
        # Apart from the caller's cursor, which would keep every segment after it alive.
        cursor = start.skipping(0) if start else start_of(graph, 0)
        self.graph, self.epoch, self.origin = graph, cursor.epoch, cursor.batches
        ranks = Ranks(0, graph.context.world_size, graph.context.runner.uneven)
        self.schedule = AllRanks(graph, cursor, ranks, steps)
        self._read = _passes_read(graph, cursor)
        self._phases = Phases(graph, cursor)
        self._nothing = _Sums(Tally.empty(graph), np.full(len(graph.sources), -1), no_values(graph))
        # One value, so that Ctrl-C cannot leave a stretch half counted.
        self._counted = _Counted(self._nothing, None, self._phases.first)

    @property
    def tally(self) -> Tally:
        return self._counted.sums.tally

    def add(self, stretch: Stretch, tally: Tally | None = None) -> None:
        sums, _, phases = self._counted
        more = self._sums(stretch.chunk, sums.tally.batches, 1, tally)
        self._counted = _Counted(sums.plus(more), stretch, self._phases.add(phases, stretch))

    def add_by_lane(self) -> bool:
        """Add batches in a quicker order, as far as no figure depends on it. Tell if there were."""
        cursor, (sums, last, phases) = self.schedule.cursor, self._counted
        if cursor.lanes == 1 or cursor.slow or self.schedule.ended:
            return False

        def add_up(runs: Iterator[Run]) -> _Sums:
            each = (self._sums(chunk, sums.tally.batches + at, cursor.lanes) for chunk, at in runs)
            return reduce(_Sums.plus, each, self._nothing)

        count = self.schedule.before_last(self._phases.room(phases, cursor))
        while count >= _LEAST_IN_LANE * cursor.lanes:
            shares, end = by_lane(self.graph, cursor, count, add_up)
            if self._phases.lasts(phases, end):
                more = reduce(_Sums.plus, shares)
                self._counted = _Counted(sums.plus(more), last, longer(phases, more.tally))
                self.schedule.jump(end)
                return True
            count = self.schedule.before_last(count // 2)
        return False

    def _sums(self, chunk: Chunk, before: int, stride: int, tally: Tally | None = None) -> _Sums:
        """Count batches that lie `stride` apart, the first of them after `before` others."""
        from feedline.kernels.references import last_of_visit

        ends = last_of_visit(chunk.refs, visit_of(self.epoch, 0) % 2**30, len(self.graph.sources))
        if ends.max() >= 0:
            bounds = chunk.bounds
            items = ends if bounds is None else np.searchsorted(bounds, ends, side="right") - 1
            ends = np.where(ends < 0, -1, before + stride * items)
        return _Sums(tally or Tally.of(self.graph, chunk), ends, values_in(self.graph, chunk))

    def figures(self, interrupted: bool = False) -> Figures:
        """Return the totals so far. Unless `interrupted`, the schedule has given its last."""
        graph, schedule = self.graph, self.schedule
        (tally, ends, values), last, phases = self._counted
        size, drops = schedule.ranks.size, bad_rows(graph)
        ended = schedule.ended and not interrupted
        cursor: Cursor | None = schedule.cursor
        if interrupted:
            cursor = last.start.after(last.span) if last else None
        if ended and self.origin == 0:
            check_steps(graph, schedule)
        if cursor:
            drops = add_drops(drops, cursor.drops())
        if ended:
            drops = add_drops(drops, left_over(graph, schedule.left_over))
        filler = -tally.batches % size if ended and schedule.ranks.uneven == "pad" else 0
        blind, unmeasured = _unknown(graph, tally)
        by_tokens = bool(tally.tokens.any() and not blind.any())
        amounts = tally.tokens if by_tokens else tally.samples
        shares = (amounts / max(amounts.sum(), 1)).tolist()
        lanes = cursor.positions.values() if cursor else ()
        spent = set.intersection(*[_spent(graph, each, self.epoch) for each in lanes] or [set()])
        read = {at: n - self._read.get(at, 0) for at, n in _passes_read(graph, cursor).items()}
        first = self.origin // size
        # Sums of durations, unlike those of tokens, end in digits that depend on the chunking.
        padding = tally.padding if tally.filled == tally.tokens.sum() else round(tally.padding, 9)
        lost = sum(tokens for _, tokens in drops.values())
        uncounted = bool(drops and blind.any())
        sources = {
            source.name: {
                "samples": int(tally.samples[at]),
                "tokens": None if blind[at] else int(tally.tokens[at]),
                "share": shares[at],
                "passes": read.get(at) if rows is None else int(tally.samples[at]) / max(rows, 1),
                "runs_out": first + int(ends[at]) // size
                if at in spent and ends[at] >= 0
                else None,
            }
            for at, (source, rows) in enumerate(zip(graph.sources, _pass_sizes(graph), strict=True))
        }
        figures = {
            "format": FORMAT,
            "version": VERSION,
            "output": graph.output.name,
            "world_size": size,
            "epoch": self.epoch,
            "first_step": first,
            "steps": -(-tally.batches // size),
            "epoch_ends": ended,
            "batches": tally.batches + filler,
            "filler_batches": filler,
            "samples": int(tally.samples.sum()),
            "tokens": None if blind.any() else int(tally.tokens.sum()),
            **({"hours": tally.microseconds / 3.6e9} if tally.microseconds else {}),
            "padding": None if unmeasured else padding,
            "dropped": {
                "samples": sum(samples for samples, _ in drops.values()),
                "tokens": None if uncounted else lost,
            },
            "drops": [
                {
                    "stage": stage,
                    "reason": reason,
                    "samples": samples,
                    "tokens": None if uncounted else tokens,
                }
                for (stage, reason), (samples, tokens) in sorted(drops.items())
            ],
            "share_of": "tokens" if by_tokens else "samples",
            "sources": sources,
            **({"values": value_figures(graph, values, blind, by_tokens)} if values else {}),
        }
        if phases:
            figures["phases"] = self._phases.figures(phases, self.origin, figures)
        return figures


def _unknown(graph: Graph, tally: Tally) -> tuple[Mask, bool]:
    """Return which sources' tokens only a fetch would tell, and whether that goes for padding."""
    blind, unmeasured = np.zeros(len(graph.sources), bool), False
    for branch in graph.branches:
        ids, layout = list(branch.sources), branch.layout
        silent = (tally.samples[ids] > 0) & (tally.tokens[ids] == 0)
        fields = branch.fields.items()
        blind[ids] = silent & any(_may_hold_tokens(name, field) for name, field in fields)
        if graph.output.stream.level == "batches" and layout.width is None and not layout.lengths:
            ragged = any(field.is_ragged or field.kind == "unknown" for _, field in fields)
            unmeasured |= bool(silent.any() and ragged)
    return blind, unmeasured


def _may_hold_tokens(name: str, field: Field) -> bool:
    named = name == ANY or prefix_of(name, "input_ids") is not None
    return named and (field.kind == "unknown" or bool(field.shape))


def _pass_sizes(graph: Graph) -> list[int | None]:
    """Return the samples in one pass of each source, less those that filters are known to drop."""
    sizes = [samples_in(source) for source in graph.sources]
    for stage in graph.stages:
        own = isinstance(stage, Lookups) and type(stage).candidates is not Lookups.candidates
        if own and len(stage.inputs) == 1 and not stage.stream.unsized:
            kept = np.zeros(len(sizes), np.int64)
            for chunk in lookups(stage).candidates():
                kept += np.bincount(chunk.source, minlength=len(sizes))
            sizes = [count or size for count, size in zip(kept.tolist(), sizes, strict=True)]
    return sizes


def _passes_read(graph: Graph, cursor: Cursor | None) -> dict[int, float]:
    """Return, for each streamed source, the bytes read so far over the bytes listed."""
    streams = {each.name: each for each in graph.sources if each.stream.streamed}
    read = {each.id: 0.0 for each in streams.values()}
    for position in cursor.positions.values() if cursor and streams else ():
        for snapshot, _ in position.all_drawn():
            if isinstance(source := streams.get(snapshot.revision.order.name), FileSource):
                read[source.id] += source.passes_read(snapshot) / snapshot.epoch.lanes
    return read


def _spent(graph: Graph, position: Position, epoch: int) -> set[int]:
    """Return the sources that have nothing left of their first pass, not even in a window."""
    sources, read, waiting = {each.name: each for each in graph.sources}, set(), set()
    for snapshot, rest in position.all_drawn():
        source = sources.get(snapshot.revision.order.name)
        if source and (snapshot.pass_ or snapshot.ended or snapshot.given == source.stream.size):
            read.add(source.id)
        for held in rest, snapshot.state.get("carry"):
            if isinstance(held, Chunk):
                waiting.update(np.unique(held.source[held.visit == visit_of(epoch, 0)]).tolist())
    return read - waiting
