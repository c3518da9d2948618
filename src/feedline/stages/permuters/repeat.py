from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import pydantic

from feedline.contract import Chunk, Count, InputConfig, Step, Stream, register
from feedline.contract.hooks import Repeats, check_passes
from feedline.contract.order import feeding, planned_at_random
from feedline.util.keys import random_key


@register("repeat")
class Repeat(Repeats):
    """Several passes of the input in one epoch. A shuffled input gets a new order each time."""

    class Config(InputConfig):
        times: float | None = pydantic.Field(
            None,
            gt=0,
            description="Passes; fractions are allowed. By default, endless; or 1 with copies.",
        )
        copies: Count | None = pydantic.Field(
            None,
            le=2**20,
            description="Give each item so many times in a row, each with its own random draws.",
        )

    editable = frozenset({"times", "copies"})
    examples = ({"times": 2}, {"times": 1.5}, {"times": 0.25, "copies": 3})

    def describe(self) -> Stream:
        stream, times = self.inputs[0].stream, self.passes(0)
        check_passes(self, "times")
        if times == math.inf:
            return replace(stream, size=None, endless=True)
        known = stream.size is not None and float(times).is_integer()
        size = (stream.size or 0) * int(times) * (self.config.copies or 1)
        return replace(stream, size=size if known else None)

    def open(self) -> None:
        if (self.config.copies or 1) > 1 and self._chosen_by_draws:
            message = "gives copies with the same random draws, since the order depends on those"
            self.warn("same-copies", message, "put it before the random transform", "copies")

    @property
    def _chosen_by_draws(self) -> bool:
        """Whether an earlier stage has planned with what a random transform gave."""
        return any(each.asks() and planned_at_random(each) for each in feeding(self))

    def passes(self, index: int) -> float:
        return self.config.times or (1 if self.config.copies else math.inf)

    def plan(self, step: Step, count: int) -> Chunk | None:
        copies = self.config.copies or 1
        chunk = step.input.read(max(count // copies, 1))
        if not len(chunk) and self.passes(0) == math.inf:
            message = f'repeats "{self.inputs[0].name}" for ever, but that gives nothing'
            raise self.fault("never-yields", message, "check its path, slice and filters", "input")
        if copies == 1 or not len(chunk):
            return chunk or None
        items, laps = np.divmod(np.arange(len(chunk) * copies), copies)
        # Each stage has a stride of its own, or the copies of copies would share their draws.
        stride = 0 if self._chosen_by_draws else random_key(self.name) % 2**30 | 1
        return chunk.take(items).revisited(laps * stride % 2**30)
