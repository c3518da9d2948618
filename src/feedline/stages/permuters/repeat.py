from __future__ import annotations

import math
from dataclasses import replace

import pydantic

from feedline.contract import Chunk, InputConfig, Step, Stream, register
from feedline.contract.hooks import Repeats, check_passes


@register("repeat")
class Repeat(Repeats):
    """Several passes of the input in one epoch. A shuffled input gets a new order each time."""

    class Config(InputConfig):
        times: float | None = pydantic.Field(
            None, gt=0, description="Passes; fractions are allowed. By default, endless."
        )

    editable = frozenset({"times"})
    examples = ({"times": 2}, {"times": 1.5})

    def describe(self) -> Stream:
        stream, times = self.inputs[0].stream, self.config.times
        check_passes(self, "times")
        if times is None:
            return replace(stream, size=None, endless=True)
        known = stream.size is not None and float(times).is_integer()
        return replace(stream, size=(stream.size or 0) * int(times) if known else None)

    def passes(self, index: int) -> float | None:
        return self.config.times or math.inf

    def plan(self, step: Step, count: int) -> Chunk | None:
        chunk = step.input.read(count)
        if not len(chunk) and self.config.times is None:
            message = f'repeats "{self.inputs[0].name}" for ever, but that gives nothing'
            raise self.fault("never-yields", message, "check its path, slice and filters", "input")
        return chunk or None
