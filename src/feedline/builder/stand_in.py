"""Take the place of a faulty stage, so that the stages after it are still checked."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

from feedline.builder.blueprint import Blueprint
from feedline.builder.levels import check_levels
from feedline.contract.stage import Context, Stage
from feedline.data.chunk import Level
from feedline.data.fields import ANY, Field
from feedline.data.stream import Stream
from feedline.errors import SpecError

CERTAIN = ("wrong-level", "endless-input", "unknown-field")
"""The faults that are real even after a stand-in, which has any field and is finite."""

_GIVES: dict[str, Level] = {
    "pack": "rows",
    "batch": "batches",
    "bucketize": "batches",
    "group_batch": "batches",
}


def stand_in(
    blueprint: Blueprint, name: str, inputs: Sequence[Stage | None], context: Context
) -> Stage | None:
    """Return a stage that gives items of the right level, or None if that level is unknown."""
    if (real := blueprint.types.get(name)) is None:
        return None
    wired = [pair for pair in zip(blueprint.wires[name], inputs, strict=True) if pair[1]]
    known = [] if real.kind == "source" else [stage for _, stage in wired if stage]
    config = SimpleNamespace(wires=lambda: [wire for wire, _ in wired][: len(known)])
    stage = Stage(name, config, known, context)
    vars(stage).update(type_name=real.type_name, accepts=real.accepts)
    try:
        check_levels(stage)
    except SpecError as error:
        blueprint.report(error.diagnostics)
    level = "samples" if real.kind == "source" else _GIVES.get(real.type_name)
    if real.type_name == "megatron" and blueprint.spec.stages[name].get("gpt"):
        level = "rows"
    if level is None and known and real.kind != "bucketizer":
        level = known[0].stream.level
    if level is None:
        return None
    stage.stream = Stream(level, {ANY: Field()})
    return stage
