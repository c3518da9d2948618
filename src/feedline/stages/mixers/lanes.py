from __future__ import annotations

import math
from dataclasses import replace

import pydantic

from feedline.contract import Count, InputConfig, Mixer, Source, Stage, Stream, Windowed, register
from feedline.contract.file_source import FileSource
from feedline.contract.order import feeding

_MUCH_MEMORY = 4 * 10**9
_REPEAT = "put a repeat stage after the source, or set on_exhausted: repeat on the mix"


@register("lanes")
class Lanes(Stage):
    """Run all the stages before it `count` times, each on its own share of every source.

    The lanes give their batches in turn, so a rank plans, downloads and tokenizes only the lanes
    that hold its own. The order depends on `count`, and never on the number of ranks.
    """

    class Config(InputConfig):
        count: Count = pydantic.Field(
            le=2**20, description="Lanes. Choose a multiple of each number of ranks that you use."
        )

    kind = "mixer"
    accepts = ("batches",)
    examples = ({"count": 1},)

    def describe(self) -> Stream:
        count, stream = self.config.count, self.inputs[0].stream
        self.context.lanes = count
        if count > 1:
            for stage in reversed(list(feeding(self))):
                _check(stage, self)
        return replace(stream, lanes=count)

    def open(self) -> None:
        count, ranks = self.config.count, self.context.world_size
        own = count // math.gcd(count, ranks)
        if count % ranks and count > 1:
            message = (
                f"makes each of the {ranks} ranks plan {own} of its {count} lanes, where an even "
                f"share is {count / ranks:.3g}"
            )
            help = (
                f"for a new run, set count to a multiple of {ranks}. The batches are right anyway"
            )
            self.warn("uneven-lanes", message, help, "count")
        if (memory := own * _memory(self)) > _MUCH_MEMORY:
            message = f"may hold {memory / 1e9:.1f} GB on each rank, in its {own} lanes"
            help = "use fewer lanes or more ranks, or lower shuffle.blocks, block_bytes or windows"
            self.warn("lane-memory", message, help, "count")


def _check(stage: Stage, lanes: Lanes) -> None:
    """Refuse what would go wrong because no rank sees the other ranks' lanes."""
    under, config = f'under "{lanes.name}"', stage.config
    if not stage.inputs:
        if not isinstance(stage, Source) or not type(stage).plan.__module__.startswith("feedline."):
            message = f"plans its own order, so it cannot be shared out {under}"
            raise stage.fault("needs-rows", message, "write read_rows, and no plan")
        return
    if stage.type_name == "take":
        message = f"would count each lane by itself {under}"
        raise stage.fault("finite-input", message, f'put it after "{lanes.name}"')
    whole = isinstance(stage, Windowed) and stage.window == 2**62 and stage.type_name != "pack"
    ends = not stage.inputs[0].stream.endless
    if ends and (whole or stage is lanes or stage.kind == "bucketizer"):
        message = f'needs an endless input {under}, but "{stage.inputs[0].name}" ends'
        help = "give it a window of some size, and " * whole + _REPEAT
        raise stage.fault("finite-input", message, f"{help}. A take after the lanes ends the run")
    in_runs = isinstance(stage, Mixer) or stage.type_name == "group_batch"
    if in_runs and stage.stream.level == "batches" and config.run_length > 1:
        message = f"cannot give runs of batches {under}, where neighbours come from other lanes"
        raise stage.fault("bad-value", message, "leave run_length out", "run_length")
    mixes = isinstance(stage, Mixer) and len(stage.inputs) > 1 and stage.stream.streamed
    unsaid = mixes and "on_exhausted" not in config.model_fields_set
    if unsaid and config.on_exhausted == "stop" and not stage.stream.endless:
        message = (
            f"ends in each lane {under} with the shortest of its inputs' shares, so some rows of "
            "the others may never be read"
        )
        help = "set on_exhausted: repeat or continue to read them all, or stop if this is meant"
        stage.warn("unread-data", message, help)


def _memory(lanes: Lanes) -> float:
    """Estimate the bytes of one lane's open blocks, and of the blocks that its windows hold."""
    total = 0.0
    for stage in feeding(lanes):
        streams = [
            each for each in feeding(stage) if isinstance(each, FileSource) and each.streamed
        ]
        if stage in streams:
            total += streams[0].open_bytes
        elif isinstance(stage, Windowed) and getattr(stage.config, "method", "") != "concat":
            row = max((each.row_bytes for each in streams), default=0)
            total += stage.window * (32 + row) if stage.window < 2**62 else 0
    return total
