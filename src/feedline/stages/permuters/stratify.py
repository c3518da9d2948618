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
    Step,
    Stream,
    Window,
    register,
)
from feedline.contract.options import need_key
from feedline.contract.order import planned_at_random
from feedline.contract.rounded import OnceRounded
from feedline.contract.spilling import Spilling
from feedline.data import offsets
from feedline.data.offsets import Ints


@register("stratify")
class Stratify(Spilling, OnceRounded):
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
            description="For equal: go on without a used-up class, cut all to the smallest, or "
            "repeat each up to the largest.",
        )
        shuffle_classes: bool = pydantic.Field(
            False, description="Classes take their turns in a new random order in each round."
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

    editable = frozenset({"batch_size", "window", "shuffle_classes"})
    examples = (
        {"key": "label", "window": 9},
        {"key": "label", "window": 9, "shuffle_classes": True},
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
        equal, total, size = self.config.mode == "equal", len(items), sizes[owner]
        turn = -(-self.config.batch_size // len(sizes)) if equal else 1
        # In proportion, each sample has a span of places that keeps its class on target.
        due = nth // turn if equal else -(-(nth + 1) * total // size)
        if self.config.shuffle_classes:
            # The samples of one turn share the draw of its first.
            draws = step.generator(key).permutation(total)[np.arange(total) - nth % turn]
            order: Ints = np.lexsort((draws, due))
        else:
            order = np.argsort(due, kind="stable")
            self._check_ranks(
                len(sizes) if equal else np.unique(sizes, return_counts=True)[1].max()
            )
        if not equal:
            order = earliest_slots(order, nth * total // size)
        ordered = window.take(items[order])
        if rule != "repeat" or planned_at_random(self):
            return ordered
        return ordered.revisited((nth // sizes[owner])[order])

    def _check_ranks(self, classes: int) -> None:
        """Classes that are due together come in one fixed order, which batches deal to ranks."""
        if self.context.world_size == 1:
            return
        own = set(self.source_ids)
        batching = (each for each in self.context.stages if each.type_name == "batch")
        sizes = (s.config.size for s in batching if own & {*s.source_ids})
        if classes > (size := next(sizes, self.config.batch_size or classes)):
            message = (
                f"gives {classes:,} classes their turns in a fixed order, and a batch holds only "
                f"{size:,} samples, so a rank may never see some classes"
            )
            self.warn("class-per-rank", message, "set shuffle_classes: true")
