"""The state after so many rows of a run, for taking over from a loader that counted only those."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from feedline.builder import Graph
from feedline.contract.declared import is_plugin
from feedline.contract.order import StageOrder
from feedline.contract.stage import Stage
from feedline.data.chunk import Chunk
from feedline.errors import StateError
from feedline.plan.planner import start
from feedline.plan.snapshots import Position, Snapshot
from feedline.plan.step import Step
from feedline.runner.restore import save
from feedline.runner.schedule import start_of
from feedline.stages.blenders.blend import Blend

# With other options than these, a stage's position does not follow from its count alone.
_COUNTING = {
    "batch": {"size", "drop_last"},
    "take": {"count"},
    "blend": {"weights", "schedule", "linear", "on_exhausted"},
}


def state_after(graph: Graph, rows: int) -> dict[str, Any]:
    """Return the state of epoch 0 after so many rows, counted over all ranks."""
    batching = [each for each in graph.stages if each.kind == "bucketizer"][-1:]
    if not (batching and batching[0].type_name == "batch" and _counts(batching[0])):
        raise StateError(
            "a number of consumed samples gives a position only where a batch stage makes batches "
            "of one size. Load a saved state instead."
        )
    count, left = divmod(rows, size := batching[0].config.size)
    if left or rows < 0:
        raise StateError(
            f"the consumed samples must be 0 or a positive multiple of the batch size, {size}, "
            f"but are {rows:,}"
        )
    cursor, total = start_of(graph, 0), graph.output.stream.size
    if total is None or count <= total:
        if cursor.lanes == 1 and (moved := _moved(cursor.positions[0], count)):
            cursor = cursor._replace(batches=count, positions={0: moved})
        else:
            cursor = cursor.skipping(count)
    if cursor.batches < count:
        raise StateError(
            f'{rows:,} consumed samples are past the end of "{graph.output.name}", which has '
            f"{total or cursor.batches:,} batches of {size}"
        )
    return save(graph, cursor)


def _counts(stage: Stage) -> bool:
    allowed = _COUNTING.get(stage.type_name)
    return not is_plugin(stage) and allowed is not None and stage.signature().keys() <= allowed


def _moved(position: Position, count: int) -> Position | None:
    """Move on from a stage's start without making its items, or give None if they are needed."""
    snapshot = position.segment.snapshot
    stage = cast(StageOrder, snapshot.revision.order).stage
    size = stage.stream.size
    if not count:
        return position
    if stage.type_name == "megatron" and size:
        passes, given = divmod(count - 1, size)
        return start(replace(snapshot, pass_=passes, lap=passes, given=given + 1))
    if not _counts(stage):
        return None
    if isinstance(stage, Blend):
        if stage.config.on_exhausted != "repeat" or any(each.inputs for each in stage.inputs):
            return None
        snapshot = _blended(stage, snapshot, count)
        counts = [int(each) for each in snapshot.state["taken"]]
    else:
        counts = [count * getattr(stage.config, "size", 1)]
        if counts[0] > (stage.inputs[0].stream.size or counts[0]):
            return None
    inputs = [_moved(*pair) for pair in zip(snapshot.inputs, counts, strict=True)]
    if None in inputs:
        return None
    return start(replace(snapshot, inputs=tuple(filter(None, inputs)), given=count))


def _blended(blend: Blend, snapshot: Snapshot, count: int) -> Snapshot:
    """Each turn depends on all before it, so they are all taken, but no input is read."""
    step = Step(snapshot)
    state = step.state
    while state["turns"] < count:
        picks = blend.choose(step, min(count - state["turns"], 1 << 18))
        blend.record(step, picks, Chunk.empty())
        state["turns"] += len(picks)
        state["run"] = [int(picks[-1]), 0]
    return replace(snapshot, state=state)
