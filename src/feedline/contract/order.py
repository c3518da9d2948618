"""A stage, as the planner sees it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, cast

import numpy as np

from feedline.contract.declared import check_planned, is_plugin
from feedline.contract.hooks import Regroups, Repeats, excludes
from feedline.contract.scheduled import Scheduled
from feedline.contract.stage import Stage
from feedline.contract.upstream import lookups
from feedline.data.chunk import LENGTH, Chunk
from feedline.data.stream import Stream
from feedline.data.widths import mixes_widths
from feedline.errors import SpecError, StateError
from feedline.plan.order import State
from feedline.plan.planner import begin
from feedline.plan.reader import Reader
from feedline.plan.snapshots import Epoch, Revision
from feedline.plan.step import Step

_MOST_IDLE = 20_000


class StageOrder:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.name, self.type_name = stage, stage.name, stage.type_name
        self.signature, self.start = stage.signature, stage.start
        self.share = len(stage.source_ids) / len(stage.context.sources)
        self.ahead = min((each.ahead for each in _slow(stage)), default=Stream.ahead)
        self.volatile = stage.stream.slow or any(map(_may_change, feeding(stage)))

    def inputs(self) -> list[StageOrder]:
        return [StageOrder(planned(each)) for each in self.stage.inputs]

    def plan(self, step: Step, count: int) -> Chunk | None:
        stage = self.stage
        chunk = stage.clock.run(stage.plan, step, count)
        if not isinstance(chunk, Chunk | None):
            message = f"planned a {type(chunk).__name__}, which is not a Chunk"
            raise stage.fault("bad-plugin", message, "choose items with chunk.take(positions)")
        if chunk and is_plugin(stage):
            check_planned(stage, chunk)
        if stage.context.widths_vary and chunk and mixes_widths(chunk):
            help = "extend feedline.Windowed, whose windows end where the length changes"
            raise stage.fault("bad-plugin", "put rows of two lengths into one batch", help)
        return chunk

    def edit(self, before: StageOrder, state: State, rest: Chunk, pass_: int, given: int) -> Chunk:
        if isinstance(self.stage, Scheduled):
            rest = self.stage.rescheduled(cast(Scheduled, before.stage), state, rest, pass_, given)
        return self.stage.edit(before.stage, state, rest)

    def passes(self, index: int) -> float | None:
        return self.stage.passes(index) if isinstance(self.stage, Repeats) else None

    def without(self, chunk: Chunk, sources: Collection[int]) -> Chunk:
        return without(self.stage, chunk, sources)

    def tokens(self, chunk: Chunk, own: bool) -> int:
        try:
            return self._tokens(chunk, own)
        except StateError:
            # This is only a figure, so a removed source that cannot tell it stops no resume.
            return self._tokens(chunk.select(np.isin(chunk.source, self.stage.source_ids)), own)

    def _tokens(self, chunk: Chunk, own: bool) -> int:
        if own:
            return int(lookups(self.stage).tokens(chunk).sum()) if len(chunk) else 0
        lengths = chunk.refs[:, LENGTH]
        if chunk.bounds is not None or (lengths < 0).all():
            return int(self.stage.upstream.tokens(chunk).sum())
        return int(lengths[lengths >= 0].sum()) + self.tokens(chunk.select(lengths < 0), False)

    def check_progress(self, consumed: int, idle: int) -> None:
        stage = self.stage
        if idle > _MOST_IDLE + len(stage.inputs) and stage.inputs and is_plugin(stage):
            message = f"has read, given and dropped nothing in {_MOST_IDLE:,} calls"
            help = "return None from plan at the end, and carry nothing out of the last window"
            raise stage.fault("bad-plugin", message, help)
        if consumed > 100_000 and stage.stream.endless:
            rows = sum(_rows_at_most(stage.context.sources[each]) for each in stage.source_ids)
            if consumed > 4 * rows:
                raise never_yields(stage, consumed)


def planned(stage: Stage) -> Stage:
    """Return a stage as the plan sees it: through any transforms that take no part in it."""
    while not stage.planned:
        stage = stage.inputs[0]
    return stage


def new_epoch(stage: Stage, number: int, chunk: int) -> Epoch:
    one_thread = stage.context.runner.workers in (0, 1)
    return Epoch(stage.context.seed, number, chunk, bool(_slow(stage)), one_thread)


def _slow(stage: Stage) -> list[Stream]:
    """Return the outputs, up to this one, whose planning reads or computes samples."""
    return [each.stream for each in feeding(stage) if each.stream.slow]


def first_reader(stage: Stage) -> Reader:
    """Plan one pass of a stage's output, apart from any run."""
    return Reader(begin(Revision.of(StageOrder(planned(stage))), new_epoch(stage, 0, 1 << 16)))


def first_pass(stage: Stage) -> Iterator[Chunk]:
    reader = first_reader(stage)
    while count := reader.ready():
        yield reader.read(count)


def feeding(stage: Stage) -> Iterator[Stage]:
    """Yield a stage, and all that are before it."""
    yield stage
    for each in stage.inputs:
        yield from feeding(each)


def planned_at_random(stage: Stage) -> bool:
    """Whether the order rests on a random transform, whose draws must then stay as planned."""
    return any(each.planned and getattr(each, "random", False) for each in feeding(stage))


def without(stage: Stage, chunk: Chunk, sources: Collection[int]) -> Chunk:
    """Return a stage's items with the references to some sources taken out."""
    if isinstance(stage, Regroups):
        return stage.without(chunk, sources)
    gone = np.isin(chunk.source, list(sources))
    if not stage.inputs or stage.upstream.level != stage.stream.level:
        return chunk.select(~gone)
    # Items that lose only a part go back to the stage that made them, to be made whole.
    lost, kept = chunk.totals(gone) > 0, chunk.totals(~gone) > 0
    parts, _ = stage.upstream.split(chunk.take((lost & kept).nonzero()[0]))
    mended = [without(cast(Stage, each), part, sources) for each, part in parts if len(part)]
    return Chunk.concat([chunk.take((~lost).nonzero()[0]), *mended])


def never_yields(stage: Stage, count: int) -> SpecError:
    message = f"took {count:,} items in a row from its input and gave none"
    return stage.fault(
        "never-yields", message, "check its options against the data: it keeps nothing"
    )


def _rows_at_most(source: Any) -> int:
    """A stream's rows are guessed from its bytes, generously, since those may be compressed."""
    return int(source.rows or min(20 * getattr(source, "guessed_rows", 10**6), 10**6))


def _may_change(stage: Stage) -> bool:
    return stage.planned and (is_plugin(stage) or excludes(stage))
