from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import pydantic

from feedline.contract import Chunk, Count, InputConfig, Lookups, Stage, Step, Stream, register


@register("take")
class Take(Lookups, Stage):
    """The first items of the input, counted over all ranks. It gives an endless input an end."""

    class Config(InputConfig):
        count: Count = pydantic.Field(description="Items to keep.")

    editable = frozenset({"count"})
    examples = ({"count": 7},)

    def describe(self) -> Stream:
        stream, count = self.inputs[0].stream, self.config.count
        size = count if stream.endless else stream.size and min(stream.size, count)
        return replace(
            stream, size=size, endless=False, unsized=stream.unsized and not stream.endless
        )

    def plan(self, step: Step, count: int) -> Chunk | None:
        own = (self.config.count - step.lane + step.lanes - 1) // step.lanes
        return step.input.read(min(count, own - step.position)) or None

    def candidates(self) -> Iterator[Chunk]:
        return iter(())
