from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated

import pydantic

from feedline.contract import Chunk, Count, InputConfig, Step, Stream, register
from feedline.contract.hooks import Regroups
from feedline.contract.options import check_held
from feedline.contract.order import without
from feedline.contract.scheduled import IN_ORDER, Entry, Scheduled
from feedline.contract.windowed import next_window
from feedline.data import offsets
from feedline.data.widths import before_change, runs


class SizeEntry(Entry):
    size: Count = pydantic.Field(description="The size from there on.")


@register("batch")
class Batch(Scheduled, Regroups):
    """Group consecutive samples or packed rows into batches of one size."""

    class Config(InputConfig):
        size: Count = pydantic.Field(description="Items in one rank's batch.")
        drop_last: bool = pydantic.Field(
            False, description="Drop a short batch: the last, or one before a new row length."
        )
        schedule: Annotated[list[SizeEntry], IN_ORDER] = pydantic.Field(
            [], description="Later sizes, in order of `at`, which counts batches."
        )

    kind = "bucketizer"
    accepts = ("samples", "rows")
    scheduled = "size"
    editable = frozenset({"size", "drop_last", "schedule"})
    examples = ({"size": 3, "schedule": [{"at": 2, "size": 2}]}, {"size": 4, "drop_last": True})

    def describe(self) -> Stream:
        check_held(self, self.config.size, "size")
        for at, entry in enumerate(self.config.schedule):
            check_held(self, entry.size, "schedule", at, "size")
        stream = self.inputs[0].stream
        size = None if self.config.schedule or self._ends_early else stream.size
        if size is not None:
            size = (
                size // self.config.size if self.config.drop_last else -(-size // self.config.size)
            )
        return replace(stream, level="batches", size=size)

    def give(self, step: Step, count: int) -> Chunk | None:
        size = self.config.size
        most = min(count * size, 2**62)
        # Whole batches first: whether a short one follows is for the next call to find out.
        if self._ends_early:
            carry = step.state.get("carry", Chunk.empty())
            alike = before_change(Chunk.concat([carry, step.input.peek(most - len(carry))]), True)
            chunk, _ = next_window(self, step, max(alike // size, 1) * size)
        else:
            chunk = step.input.read(max(step.input.available(most) // size, 1) * size)
        if len(chunk) < size and self.config.drop_last:
            step.drop("last", chunk)
            return Chunk.empty() if self._ends_early and "carry" in step.state else None
        return chunk.batched(offsets.every(size, len(chunk))) if len(chunk) else None

    def without(self, chunk: Chunk, sources: Collection[int]) -> Chunk:
        kept = without(self.inputs[0], chunk.lowered(self.upstream.level), sources)
        if chunk.batches is None or not len(kept):
            return kept
        # Not the option, which may have been edited since: a replay must give the same batches.
        size = int(offsets.sizes(chunk.batches).max())
        return Chunk.concat(
            [each.batched(offsets.every(size, len(each))) for _, each in runs(kept)]
        )

    @property
    def _ends_early(self) -> bool:
        return self.context.widths_vary and self.upstream.level == "rows"
