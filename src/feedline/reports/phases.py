"""Split a plan's figures wherever a stage passes an entry of its `schedule`."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

import numpy as np

from feedline.builder import Graph
from feedline.contract.scheduled import Scheduled
from feedline.contract.stage import Stage
from feedline.data.widths import WIDTH, tag
from feedline.plan.cursor import Cursor
from feedline.runner.schedule import Stretch
from feedline.runner.tally import Tally
from feedline.stages.mixers._weighted import WeightedMixer


class Phase(NamedTuple):
    passed: tuple[int, ...]
    """How many entries each stage has passed."""
    tally: Tally


class Phases:
    """A phase begins with the first batch for which a stage has gone past an entry."""

    def __init__(self, graph: Graph, start: Cursor) -> None:
        self._graph = graph
        self._stages = [
            stage
            for stage in graph.stages
            if isinstance(stage, Scheduled | WeightedMixer) and stage.config.schedule
            if stage.name not in start.steered
        ]
        self.first = (Phase((0,) * len(self._stages), Tally.empty(graph)),) if self._stages else ()
        self._began: dict[tuple[int, ...], tuple[int, list[float]]] = {}
        """For each phase, the batches and what was `_left` when it was first seen."""

    def room(self, phases: tuple[Phase, ...], cursor: Cursor) -> int:
        """Guess how many more batches the last phase has at least, by its pace so far."""
        if not (left := self._left(phases, cursor)):
            return 2**62
        batches, before = self._began.setdefault(phases[-1].passed, (cursor.batches, left))
        seen = cursor.batches - batches
        # Windows draw in bursts, so a pace is not trusted very far.
        times = [now / (then - now) for then, now in zip(before, left, strict=True) if now < then]
        return int(0.9 * seen * min([64, *times])) if min(left) > 0 else 0

    def lasts(self, phases: tuple[Phase, ...], cursor: Cursor) -> bool:
        """Whether the last phase reaches as far as a cursor."""
        return all(each >= 0 for each in self._left(phases, cursor))

    def _left(self, phases: tuple[Phase, ...], cursor: Cursor) -> list[float]:
        """Return what each stage that has another entry may still give before it."""
        pairs = zip(self._stages, phases[-1].passed if phases else (), strict=True)
        waiting = [(stage, at) for stage, at in pairs if at < len(stage.config.schedule)]
        return [_point(stage, at) - _given(stage, cursor) for stage, at in waiting]

    def add(self, phases: tuple[Phase, ...], stretch: Stretch) -> tuple[Phase, ...]:
        """Return the phases with a stretch's batches added."""
        chunk, done = stretch.chunk, 0
        if not phases or not len(chunk):
            return phases
        out, passed = list(phases), list(phases[-1].passed)
        changes = [
            (batch, at)
            for at, stage in enumerate(self._stages)
            for batch in _changes(stage, passed[at], stretch)
        ]
        for batch, at in [*sorted(changes), (len(chunk), None)]:
            tally = out[-1].tally + Tally.of(self._graph, chunk[done:batch])
            out[-1], done = Phase(tuple(passed), tally), batch
            if at is not None:
                passed[at] += 1
                out += [Phase(tuple(passed), Tally.empty(self._graph))] * bool(tally.batches)
        return tuple(out)

    def figures(
        self, phases: tuple[Phase, ...], origin: int, totals: dict[str, Any]
    ) -> list[dict[str, Any]]:
        found, size, batches = [], totals["world_size"], 0
        for passed, tally in phases:
            amounts = tally.tokens if totals["share_of"] == "tokens" else tally.samples
            shares = (amounts / max(amounts.sum(), 1)).tolist()
            settings = zip(self._stages, map(_setting, self._stages, passed), strict=True)
            found.append(
                {
                    "first_step": origin // size + batches // size,
                    "batches": tally.batches,
                    "samples": int(tally.samples.sum()),
                    "tokens": None if totals["tokens"] is None else int(tally.tokens.sum()),
                    "padding": None if totals["padding"] is None else round(tally.padding, 9),
                    "settings": {stage.name: setting for stage, setting in settings},
                    "shares": dict(zip(totals["sources"], shares, strict=True)),
                }
            )
            batches += tally.batches
        return found


def longer(phases: tuple[Phase, ...], tally: Tally) -> tuple[Phase, ...]:
    """Return the phases with more batches in the last."""
    return phases and (*phases[:-1], Phase(phases[-1].passed, phases[-1].tally + tally))


def _point(stage: Stage, entry: int) -> float:
    """Return what a stage has given, in all lanes, when an entry begins."""
    if isinstance(stage, Scheduled):
        return stage.points()[entry] * stage.context.lanes
    return float(stage.config.schedule[entry].at)


def _setting(stage: Stage, passed: int) -> dict[str, Any]:
    if passed:
        return dict(stage.config.schedule[passed - 1].model_dump())
    option = stage.scheduled if isinstance(stage, Scheduled) else "weights"
    return {"at": 0, option: getattr(stage.config, option)}


def _changes(stage: Stage, passed: int, stretch: Stretch) -> list[int]:
    """Return the batch of a stretch with which each of the stage's next entries begins."""
    chunk, found = stretch.chunk, [0]

    def given(batch: int) -> float:
        return _given(stage, stretch.start.after(batch + 1))

    entries = stage.config.schedule[passed:]
    end = given(len(chunk) - 1) if entries else 0
    for at, entry in enumerate(entries):
        if end <= (point := _point(stage, passed + at)):
            break
        batch = bisect.bisect_right(range(len(chunk) - 1), point, found[-1], key=given)
        if hasattr(entry, "length") and WIDTH in chunk.extras:
            # Rows tell their length, so windows that are drawn ahead do not blur this one.
            tags = [tag(stage.name, each.length) for each in entries[at:]]
            later = chunk[batch:].totals(np.isin(chunk[batch:].extras[WIDTH], tags)).nonzero()[0]
            if not len(later):
                break
            batch += int(later[0])
        found.append(batch)
    return found[1:]


def _given(stage: Stage, cursor: Cursor) -> float:
    """Return what a stage has given in the epoch, in all lanes, in the unit of its `at`."""
    total = 0.0
    for position in cursor.positions.values():
        for snapshot, _ in position.all_drawn():
            if snapshot.revision.order.name == stage.name:
                own = snapshot.given if isinstance(stage, Scheduled) else snapshot.state["given"]
                total += snapshot.state.get("earlier", 0) + own
    return total
