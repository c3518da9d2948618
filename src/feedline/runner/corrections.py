"""Refuse a state whose order rested on results that have since been corrected.

A correction leaves signatures alone, since most data is not touched by it. So a state notes which
corrections its order was planned with, and the stage is asked only when those differ.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from feedline.builder import Graph
from feedline.contract.hooks import CACHE_REVISION, CorrectedOrder, Stores
from feedline.contract.order import feeding
from feedline.contract.stage import Stage
from feedline.contract.transform import Transform
from feedline.data.chunk import Chunk
from feedline.data.fields import ANY
from feedline.errors import StateError
from feedline.plan.snapshots import Position

Applied = dict[str, list[int]]


def applied(graph: Graph) -> Applied:
    """Return, for each planned stage with corrected values, the last correction in each of them."""
    found: Applied = {}
    for stage, corrected in _pairs(graph):
        revisions = stage.revisions() if isinstance(stage, Stores) else [CACHE_REVISION]
        made = corrected.corrections()
        last = {max((each for each in made if each <= at), default=0) for at in revisions}
        if any(last):
            found[stage.name] = sorted({*last, *found.get(stage.name, ())})
    return found


def check(graph: Graph, saved: Applied, positions: Iterable[Position], allow_changes: bool) -> None:
    now = applied(graph)
    doubted = [pair for pair in _pairs(graph) if saved.get(pair[0].name) != now.get(pair[0].name)]
    held = [chunk for each in positions for chunk in _replayed(each)] if doubted else []
    for stage, corrected in doubted:
        if sample := corrected.touched(held if stage is corrected else [], _asked(graph)):
            faults = "; ".join(corrected.corrections().values())
            message = (
                f"gives other values for {sample} than when the state was saved, so some data may "
                f"come twice or never. It has been corrected: {faults}"
            )
            help = "resume with the release and the cache folder that saved the state"
            replay_differs(corrected, message, help, allow_changes)


def replay_differs(stage: Stage, message: str, help: str, allow_changes: bool) -> None:
    if not allow_changes:
        raise StateError(f"{stage} {message}.\n  {help}, or accept that with allow_changes=True")
    stage.warn("replay-differs", message, help)


def _pairs(graph: Graph) -> Iterator[tuple[Stage, CorrectedOrder]]:
    """Yield each planned stage that gives a corrected stage's values, with that stage."""
    for stage in graph.stages:
        for each in feeding(stage) if isinstance(stage, Stores) else [stage]:
            if stage.planned and isinstance(each, CorrectedOrder) and each.corrections():
                yield stage, each


def _asked(graph: Graph) -> set[str]:
    names = {name for stage in graph.stages for name in stage.asks()}
    for stage in graph.stages:
        if stage.planned and isinstance(stage, Transform):
            names.update(stage.reads() or [ANY])
    return names


def _replayed(position: Position) -> Iterator[Chunk]:
    """Plan each open window again, and yield the samples that stages carry."""
    snapshot, _ = position.segment.saved(position.offset)
    yield from (each for each in snapshot.state.values() if isinstance(each, Chunk))
    for each in position.drawn()[0].inputs:
        yield from _replayed(each)
