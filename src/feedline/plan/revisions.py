"""Carry a stream over an edit of the spec, so that nothing is repeated or lost."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from feedline.contract.stage import Stage
from feedline.data.chunk import LENGTH, Chunk
from feedline.plan.planner import Drops, Era, Mark, Place, Segment, add_drops, drawn, settle


def enter(mark: Mark, rest: Chunk) -> Mark:
    """Return `mark` in the next era. `rest` is what is left of its open window."""
    before, era = mark.era.stage, mark.era.next
    assert era is not None
    state, dropped = copy.deepcopy(mark.state), mark.dropped
    if era.gone:
        kept = before.without(rest, era.gone) if len(rest) else rest
        dropped = add_drops(dropped, _lost(before, rest, kept, own=True))
        rest = kept
        for key, held in state.items():
            if isinstance(held, Chunk):
                state[key] = held.select(~np.isin(held.source, list(era.gone)))
                if key == "carry":
                    dropped = add_drops(dropped, _lost(before, held, state[key], own=False))
    rest = era.stage.edit(before, state, rest)

    wanted = _kept_inputs(era)
    places: dict[str, Place] = {}
    for name, place in zip(mark.era.inputs, mark.inputs, strict=True):
        dropped = add_drops(dropped, _collect(name, place, wanted, places))
    inputs = tuple(_wire(name, era, places, mark) for name in era.inputs)
    return replace(mark, era=era, state=state, inputs=inputs, dropped=dropped, rest=rest or None)


def _kept_inputs(era: Era) -> set[str]:
    """Name the streams that go on under an era, directly or through stages that are new."""
    kept = set(era.inputs) - era.fresh.keys()
    return kept.union(*map(_kept_inputs, era.fresh.values()))


def _collect(name: str, place: Place, wanted: Collection[str], places: dict[str, Place]) -> Drops:
    """Put the wanted streams at or under `place` in `places`; count what the others held."""
    if name in wanted:
        places[name] = place
        return {}
    mark, rest = drawn(place)
    stage, nothing = mark.era.stage, Chunk.empty()
    dropped = add_drops(mark.dropped, _lost(stage, rest, nothing, own=True))
    dropped = add_drops(dropped, _lost(stage, mark.state.get("carry", nothing), nothing, own=False))
    for inner, at in zip(mark.era.inputs, mark.inputs, strict=True):
        dropped = add_drops(dropped, _collect(inner, at, wanted, places))
    return dropped


def _wire(name: str, era: Era, places: dict[str, Place], mark: Mark) -> Place:
    if name not in era.fresh:
        # An input that had ended may have more to give now, such as a mix with a new source.
        old = places[name].segment.mark
        if old.ended:
            return Place(Segment(settle(replace(old, ended=False, reopened=old.reopened + 1))))
        return places[name]
    new = era.fresh[name]
    inputs = tuple(_wire(inner, new, places, mark) for inner in new.inputs)
    return Place(Segment(settle(Mark(mark.epoch, new, new.stage.start(None), inputs, {}))))


def _lost(stage: Stage, held: Chunk, kept: Chunk, *, own: bool) -> Drops:
    """Count what went from items that are the stage's `own` output, or else its input's."""
    if len(held.refs) == len(kept.refs) and np.array_equal(held.refs, kept.refs):
        return {}

    def tokens(chunk: Chunk) -> int:
        if own:
            return int(stage.tokens(chunk).sum()) if len(chunk) else 0
        lengths = chunk.refs[:, LENGTH]
        whole = chunk.take((lengths < 0).nonzero()[0])
        return int(lengths[lengths >= 0].sum() + stage.upstream.tokens(whole).sum())

    samples = int(held.opens.sum() - kept.opens.sum())
    return {(stage.name, "removed"): (samples, tokens(held) - tokens(kept))}
