"""Carry a stage's output over an edit of the spec, so that nothing is repeated or lost."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from feedline.data.chunk import Chunk
from feedline.data.widths import WIDTH
from feedline.plan.order import Drops, Order, add_drops
from feedline.plan.snapshots import Epoch, Position, Revision, Snapshot

Start = Callable[[Snapshot], Position]
"""Goes on planning from a snapshot."""


def enter(snapshot: Snapshot, rest: Chunk, start: Start) -> Snapshot:
    """Return `snapshot` in the next revision. `rest` is what is left of its open window."""
    before, revision = snapshot.revision.order, snapshot.revision.next
    assert revision is not None
    state, dropped = copy.deepcopy(snapshot.state), snapshot.dropped
    if revision.gone:
        kept = before.without(rest, revision.gone) if len(rest) else rest
        dropped = add_drops(dropped, _lost(before, rest, kept, own=True))
        rest = kept
        for key, held in state.items():
            if isinstance(held, Chunk):
                state[key] = held.select(~np.isin(held.source, list(revision.gone)))
                if key == "carry" and WIDTH in held.extras:
                    # A row that has lost a part must be made whole, or it would not fit its batch.
                    state[key] = before.inputs()[0].without(held, revision.gone)
                if key == "carry":
                    dropped = add_drops(dropped, _lost(before, held, state[key], own=False))
    rest = revision.order.edit(before, state, rest, snapshot.pass_, snapshot.given)

    positions: dict[str, Position] = {}
    dropped = add_drops(dropped, _collect(snapshot, _kept_inputs(revision), positions))
    inputs = tuple(
        _wire(name, revision, positions, snapshot.epoch, start) for name in revision.inputs
    )
    return replace(
        snapshot, revision=revision, state=state, inputs=inputs, dropped=dropped, rest=rest or None
    )


def _kept_inputs(revision: Revision) -> set[str]:
    """Name the stages that go on under a revision, directly or through stages that are new."""
    kept = set(revision.inputs) - revision.fresh.keys()
    return kept.union(*map(_kept_inputs, revision.fresh.values()))


def _collect(above: Snapshot, wanted: Collection[str], positions: dict[str, Position]) -> Drops:
    """Put the wanted stages under a snapshot in `positions`; count what the others held."""
    found: list[Drops] = []
    for name, position in zip(above.revision.inputs, above.inputs, strict=True):
        if name in wanted:
            positions[name] = position
            continue
        snapshot, rest = position.drawn()
        order, nothing = snapshot.revision.order, Chunk.empty()
        found += snapshot.dropped, _lost(order, rest, nothing, own=True)
        found.append(_lost(order, snapshot.state.get("carry", nothing), nothing, own=False))
        found.append(_collect(snapshot, wanted, positions))
    return add_drops(*found)


def _wire(
    name: str, revision: Revision, positions: dict[str, Position], epoch: Epoch, start: Start
) -> Position:
    if name not in revision.fresh:
        # An input that had ended may have more to give now, such as a mix with a new source.
        old = positions[name].segment.snapshot
        if old.ended:
            return start(replace(old, ended=False, reopened=old.reopened + 1))
        return positions[name]
    new = revision.fresh[name]
    inputs = tuple(_wire(inner, new, positions, epoch, start) for inner in new.inputs)
    return start(Snapshot(epoch, new, new.order.start(None), inputs, {}))


def _lost(order: Order, held: Chunk, kept: Chunk, *, own: bool) -> Drops:
    """Count what went from items that are the stage's `own` output, or else its input's."""
    if np.array_equal(held.refs, kept.refs):
        return {}
    tokens = order.tokens(held, own) - order.tokens(kept, own)
    return {(order.name, "removed"): (int(held.opens.sum() - kept.opens.sum()), tokens)}
