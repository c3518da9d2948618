from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Self, cast

import numpy as np
import pydantic

from feedline.batching.branches import branches
from feedline.batching.shapes import aligned, planned_shapes
from feedline.contract import (
    Chunk,
    Count,
    InputConfig,
    Layout,
    Natural,
    Stage,
    State,
    Step,
    Stream,
    Windowed,
    register,
)
from feedline.contract.bad_samples import sifted
from feedline.contract.upstream import lookups
from feedline.contract.windowed import next_window
from feedline.data.chunk import LENGTH
from feedline.data.offsets import Array
from feedline.util.keys import random_key


@register("balance")
class Balance(Windowed):
    """Order batches so that all ranks get about as much work in each step.

    Each window is sorted by cost and cut into runs, and the runs are shuffled. A padded row, or a
    packed one without boundaries, counts as one document. Under lanes each lane sorts its own
    window, and all shuffle theirs alike.
    """

    class Config(InputConfig):
        run_length: Count = pydantic.Field(
            description="Batches of similar cost in a row. Set it to the number of ranks. It is "
            "not used under lanes."
        )
        window: Count = pydantic.Field(
            description="Batches sorted together: a multiple of run_length."
        )
        token_cost: Natural = pydantic.Field(
            24_576, description="A document of n tokens costs n x (n + token_cost)."
        )

        @pydantic.model_validator(mode="after")
        def _check_window(self) -> Self:
            if self.window % self.run_length:
                raise ValueError(f"window must be a multiple of run_length, {self.run_length}")
            return self

    accepts = ("batches",)
    editable = frozenset({"run_length", "window", "token_cost"})
    examples = ({"run_length": 2, "window": 4},)

    def describe(self) -> Stream:
        for name in self.asks():
            self.need(name)
        return super().describe()

    def asks(self) -> Collection[str]:
        # Packing and bucketizing have asked for the lengths that they go by.
        plain = any(not self._layout(each).lengths for each in _batching(self))
        return ["input_ids"] if plain else []

    def start(self, previous: State | None) -> State:
        # Boundaries may change on any resume, but open windows must be sorted as they were. So
        # the epoch keeps, for each batching stage, whether its rows had them at first.
        return {"bounded": self._bounded() | (previous or {}).get("bounded", {})}

    def plan(self, step: Step, count: int) -> Chunk | None:
        # After a window that ended early, the next is short too, so all lanes stay in line.
        number, done = divmod(step.position, self.window)
        window, _ = next_window(self, step, self.window - done)
        if not len(window):
            return None
        bounded = step.state["bounded"]
        costs, _ = sifted(self, window, partial(self._costs, self, bounded))
        return window.take(np.argsort(costs, kind="stable")[self._order(step, number, len(window))])

    def _order(self, step: Step, number: int, size: int) -> Array:
        from feedline.kernels.random import shuffle_runs

        run = self.config.run_length if step.lanes == 1 else 1
        # The cheapest batches go to the steps that this window shares with its neighbours.
        head = min(-step.position % run, size)
        runs, tail = divmod(size - head, run)
        turns = shuffle_runs(random_key(step.shared_key, number), 0, np.array([0, runs]))
        whole = head + tail + (turns[:, None] * run + np.arange(run)).ravel()
        return np.concatenate([np.arange(head), whole, head + np.arange(tail)])

    def _costs(self, stage: Stage, bounded: dict[str, bool], chunk: Chunk) -> Array:
        """Follow batches back to the stages that made them, which know how they are laid out."""
        if stage.upstream.level == "batches":
            parts, places = stage.upstream.split(chunk)
            costs = np.concatenate([self._costs(cast(Stage, a), bounded, b) for a, b in parts])
            return costs if places is None else costs[places]
        layout, lengths = self._layout(stage), chunk.refs[:, LENGTH]
        if bounded.setdefault(stage.name, bool(layout.boundaries)):
            return chunk.totals(self._cost(aligned(layout, lengths)))
        if layout.width is not None:
            found = [planned_shapes(replace(layout, boundaries=None, overlap=0), chunk, lengths)]
        else:
            sizes = [lookups(stage).sizes(chunk, name) for name in layout.lengths]
            sizes = sizes or [self.upstream.sizes(chunk, "input_ids")]
            found = [planned_shapes(layout, chunk, each) for each in sizes]
        return cast(Array, sum(rows * self._cost(widths) for rows, widths in found))

    def _cost(self, lengths: Array) -> Array:
        return lengths * (lengths + float(self.config.token_cost))

    def _bounded(self) -> dict[str, bool]:
        return {each.name: bool(self._layout(each).boundaries) for each in _batching(self)}

    def _layout(self, stage: Stage) -> Layout:
        if stage.name not in self._layouts:
            self._layouts[stage.name] = branches(stage, check=False)[0].layout
        return self._layouts[stage.name]

    @cached_property
    def _layouts(self) -> dict[str, Layout]:
        return {}


def _batching(stage: Stage) -> Iterator[Stage]:
    """Yield the stages that make a stage's batches."""
    if stage.upstream.level != "batches":
        yield stage
    else:
        for each in stage.inputs:
            yield from _batching(each)
