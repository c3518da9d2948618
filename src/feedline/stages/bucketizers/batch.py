from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import pydantic

from feedline.contract import Chunk, Count, InputConfig, Step, Stream, register
from feedline.contract.hooks import Regroups
from feedline.contract.options import check_held
from feedline.contract.order import without
from feedline.data import offsets


@register("batch")
class Batch(Regroups):
    """Group consecutive samples or packed rows into batches of one size."""

    class Config(InputConfig):
        size: Count = pydantic.Field(description="Items in one rank's batch.")
        drop_last: bool = pydantic.Field(False, description="Drop a last batch that is short.")

    kind = "bucketizer"
    accepts = ("samples", "rows")
    editable = frozenset({"size", "drop_last"})
    examples = ({"size": 3}, {"size": 4, "drop_last": True})

    def describe(self) -> Stream:
        check_held(self, self.config.size, "size")
        stream = self.inputs[0].stream
        size = stream.size
        if size is not None:
            size = (
                size // self.config.size if self.config.drop_last else -(-size // self.config.size)
            )
        return replace(stream, level="batches", size=size)

    def plan(self, step: Step, count: int) -> Chunk | None:
        size = self.config.size
        # Whole batches first: whether a short one follows is for the next call to find out.
        whole = step.input.available(min(count * size, 2**62)) // size
        chunk = step.input.read(max(whole, 1) * size)
        if len(chunk) < size and self.config.drop_last:
            step.drop("last", chunk)
            return None
        return chunk.batched(offsets.every(size, len(chunk))) if len(chunk) else None

    def without(self, chunk: Chunk, sources: Collection[int]) -> Chunk:
        kept = without(self.inputs[0], chunk.lowered(self.upstream.level), sources)
        if chunk.batches is None or not len(kept):
            return kept
        # Not the option, which may have been edited since: a replay must give the same batches.
        return kept.batched(offsets.every(int(offsets.sizes(chunk.batches).max()), len(kept)))
