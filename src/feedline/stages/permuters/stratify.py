from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import pydantic

from feedline.contract import (
    Chunk,
    Count,
    InputConfig,
    Stage,
    Step,
    Stream,
    Window,
    Windowed,
    register,
)
from feedline.contract.options import need_key
from feedline.data import offsets
from feedline.data.offsets import Ints


@register("stratify")
class Stratify(Windowed):
    """Order samples so that every batch holds its share of each class, shuffled within classes.

    It only orders: follow it with `batch`. A packed row or a batch has its first sample's class.
    """

    class Config(InputConfig):
        key: str = pydantic.Field(description="The field that holds the class: text or a number.")
        batch_size: Count | None = pydantic.Field(
            None, description="The size of the batches that follow. mode: equal needs it."
        )
        window: Window = pydantic.Field("all", description="Items ordered together.")
        mode: Literal["proportional", "equal"] = pydantic.Field(
            "proportional",
            description="proportional keeps each class within one sample of its share, at every "
            "point. equal takes rounds of ceil(batch_size / classes) from each class.",
        )
        on_exhausted: Literal["continue", "stop", "repeat"] = pydantic.Field(
            "continue",
            description="For equal: go on without a spent class, cut all to the smallest, or "
            "repeat each up to the largest.",
        )

        @pydantic.model_validator(mode="after")
        def _check_mode(self) -> Self:
            if self.mode == "equal" and self.batch_size is None:
                raise ValueError("mode: equal needs batch_size")
            if self.mode != "equal" and self.on_exhausted != "continue":
                raise ValueError(
                    "on_exhausted needs mode: equal; in proportion, classes end together"
                )
            return self

    editable = frozenset({"batch_size", "window"})
    examples = (
        {"key": "label", "window": 9},
        {"key": "label", "mode": "equal", "batch_size": 4},
        {"key": "label", "mode": "equal", "batch_size": 4, "on_exhausted": "stop"},
    )

    def describe(self) -> Stream:
        need_key(self, self.config.key, "key")
        stream = super().describe()
        whole = (self.config.on_exhausted, self.context.runner.on_error) == ("continue", "raise")
        return stream if whole else replace(stream, size=None)

    def asks(self) -> Collection[str]:
        return [self.config.key]

    def arrange(self, step: Step, window: Chunk, key: int, last: bool) -> Chunk:
        from feedline.kernels.grouping import earliest_slots
        from feedline.kernels.random import shuffle_runs

        window, classes, sizes = self.groups(step, window, self.config.key)
        if not len(window):
            return window
        members = np.argsort(classes, kind="stable")
        rule, wanted = self.config.on_exhausted, sizes
        if rule != "continue":
            wanted = np.full(len(sizes), sizes.min() if rule == "stop" else sizes.max())
        # Each class once for each time that it is gone through, each time in a new order.
        laps = -(-wanted // sizes)
        runs, items = offsets.take(
            offsets.from_sizes(sizes), np.repeat(np.arange(len(sizes)), laps)
        )
        items = members[items[shuffle_runs(key, 0, runs)]]
        owner = np.repeat(np.arange(len(sizes)), sizes * laps)
        nth = offsets.within(offsets.from_sizes(sizes * laps))
        kept = nth < wanted[owner]
        if rule == "stop":
            step.drop("unbalanced", window.take(items[~kept]))
        items, owner, nth = items[kept], owner[kept], nth[kept]
        if self.config.mode == "equal":
            order: Ints = np.argsort(nth // -(-self.config.batch_size // len(sizes)), kind="stable")
        else:
            # Each sample has a span of places that keeps its class on target: earliest end first.
            total, size = len(items), sizes[owner]
            due = np.argsort(-(-(nth + 1) * total // size), kind="stable")
            order = earliest_slots(due, nth * total // size)
        ordered = window.take(items[order])
        if rule != "repeat" or _planned_at_random(self):
            return ordered
        return ordered.revisited((nth // sizes[owner])[order])


def _planned_at_random(stage: Stage) -> bool:
    """Whether the order rests on a random transform, whose draws must then stay as planned."""
    if stage.planned and getattr(stage, "random", False):
        return True
    return any(map(_planned_at_random, stage.inputs))
