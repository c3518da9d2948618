"""Mixers with weights: temperature, schedules, and what the weights are at any point."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pydantic
from numpy.typing import NDArray

from feedline.contract import Chunk, Lookups, Mixer, Natural, Options, Stage, State, Stream
from feedline.contract.order import first_pass, planned
from feedline.contract.scheduled import check_order
from feedline.contract.upstream import lookups
from feedline.data.offsets import Array, Mask
from feedline.errors import KeyPath

Floats = NDArray[np.float64]
Weights = dict[str, Annotated[float, pydantic.Field(ge=0)]]


class Change(Options):
    at: Natural | Annotated[float, pydantic.Field(ge=0, lt=2**62)] = pydantic.Field(
        description="Units that the stage has given in this epoch."
    )
    weights: Weights = pydantic.Field(description="The weights from there on, of all inputs.")


class Phase(NamedTuple):
    """The weights from some point until `end`, over which they change evenly."""

    weights: Floats
    slopes: Floats
    end: float


class WeightedMixer(Lookups, Mixer):
    """Adds to the state "given", the units of this pass, and "earlier", those of other passes."""

    class Config(Mixer.Config):
        inputs: list[str] = pydantic.Field(
            [], description="The stages to mix, with equal weights; or, with temperature, by size."
        )
        weights: Weights = pydantic.Field(
            {}, description="The stages to mix, each with its weight. 0 leaves an input out."
        )
        temperature: float | None = pydantic.Field(
            None, gt=0, description="Raise the weights to the power 1 / temperature."
        )
        schedule: list[Change] = pydantic.Field([], description="Later weights, in order of `at`.")
        linear: bool = pydantic.Field(
            False, description="Move evenly from each entry of the schedule to the next."
        )

        def wires(self) -> list[tuple[KeyPath, str]]:
            if self.inputs:
                return super().wires()
            if self.weights:
                return [(("weights", name), name) for name in self.weights]
            return [(("schedule", 0, "weights", name), name) for name in self.schedule[0].weights]

        @pydantic.model_validator(mode="after")
        def _check_weights(self) -> Self:
            if not (self.inputs or self.weights or self.schedule):
                raise ValueError(
                    "name what to mix, with weights: {NAME: 1, ...} or inputs: [NAME, ...]"
                )
            names = {name for _, name in self.wires()}
            named = [("weights", self.weights)] if self.weights else []
            named += [(f"the schedule at {each.at}", each.weights) for each in self.schedule]
            for what, weights in named:
                if odd := sorted(names ^ weights.keys()):
                    raise ValueError(
                        f'{what} must name exactly the inputs, but differs in "{odd[0]}"'
                    )
                if not 0 < sum(weights.values()) < math.inf:
                    raise ValueError(f"{what} must have a finite sum, and some weight above 0")
            points = [each.at for each in check_order(self.schedule)]
            if points and points[0] and not (self.weights or self.inputs):
                raise ValueError("give weights for the start too, or a first entry with at: 0")
            if self.linear and not points:
                raise ValueError("linear needs a schedule")
            return self

    editable = Mixer.editable | {"weights", "temperature", "schedule", "linear"}
    steered: Any = None
    """When `set_weights` gave it its weights."""

    def weighted(self) -> list[str]:
        """Name what the weights are for, in order."""
        return self._names

    def steer(self, weights: Mapping[str, float], when: Any) -> None:
        self.steered = when
        self.config = self.config.model_copy(
            update={"weights": dict(weights), "schedule": [], "linear": False}
        )

    def only_steers(self, before: Self) -> bool:
        """Whether it differs from `before` just as a schedule's next entry would make it."""
        others = {"weights", "schedule", "linear"}
        old, new = (each.config.model_dump(exclude=others) for each in (before, self))
        same = old == new and before.weighted() == self.weighted()
        anew = (self.steered, self.config.weights) != (before.steered, before.config.weights)
        return same and anew and self.steered is not None

    def signature(self) -> dict[str, Any]:
        return super().signature() | ({"steered": self.steered} if self.steered else {})

    def amounts(self, stage: Stage, chunk: Chunk) -> Array:
        """Return the units in each item of an input."""
        return np.ones(len(chunk), np.int64)

    def open(self) -> None:
        config = self.config
        for at, stage in enumerate(self.inputs):
            if stage.stream.size == 0 and self.needs_items(at):
                raise self.empty_input(at)
        if self._by_size and not (sizes := self._sizes()).all():
            raise self.empty_input(int(sizes.argmin()))
        if not config.schedule:
            self._warn_of_unread(self.phase(self.start(None), 0).weights, self._mean_amount)

    def describe(self) -> Stream:
        for (key, name), stage in zip(self.config.wires(), self.inputs, strict=True):
            if self._by_size and (stage.stream.endless or stage.stream.unsized):
                message = f'weighs its inputs by size, but "{name}" has none'
                code = "needs-rows" if stage.stream.streamed else "endless-input"
                raise self.fault(code, message, "give weights in place of inputs", *key)
        stream = super().describe()
        # The inputs that have a weight may all run out before the schedule gives one to the others.
        return replace(stream, size=None) if self.config.schedule else stream

    def lasting(self) -> Mask:
        return self._points(np.ones(len(self.inputs)))[1][-1] > 0

    def needs_items(self, index: int) -> bool:
        return any(line[index] for line in self._points(None)[1])

    def candidates(self) -> Iterator[Chunk]:
        for at, stage in enumerate(self.inputs):
            if self.needs_items(at):
                yield from lookups(stage).candidates()

    def start(self, previous: State | None) -> State:
        state = {**super().start(previous), "given": 0, "earlier": 0}
        if previous:
            state["earlier"] = previous["earlier"] + previous["given"]
        if self._by_size:
            state["sizes"] = previous["sizes"] if previous else self._sizes()
        return state

    def edit(self, before: Self, state: State, rest: Chunk) -> Chunk:
        state.pop("sizes", None)
        if self.only_steers(before):
            # The run in progress goes on, and spent inputs stay out, as under a schedule.
            return rest
        self._warn_of_past_edits(before, (state["earlier"] + state["given"]) * self.context.lanes)
        if self._by_size:
            state["sizes"] = self._sizes()
        return super().edit(before, state, rest)

    def phase(self, state: State, given: float) -> Phase:
        """Return the shares of the active inputs, after so many units of this pass."""
        points, lines = self._points(state.get("sizes"))
        now = state["earlier"] + given
        at = bisect.bisect_right(points, now) - 1
        weights = self._shares(lines[at], state["active"])
        slopes, end = np.zeros(len(weights)), math.inf
        if at + 1 < len(points):
            end = points[at + 1] - state["earlier"]
            if self.config.linear:
                # Where all of one end's inputs have run out, the other end holds throughout.
                later = self._shares(lines[at + 1], state["active"])
                weights = weights if weights.any() else later
                if later.any():
                    slopes = (later - weights) / (points[at + 1] - points[at])
                    weights = weights + slopes * (now - points[at])
        return Phase(weights, slopes, end)

    def _warn_of_past_edits(self, before: Self, now: float) -> None:
        old, new = (
            {0: each.config.weights, **{entry.at: entry.weights for entry in each.config.schedule}}
            for each in (before, self)
        )
        current = max(at for at in new if at <= now)
        changed = [at for at in new if new[at] != old.get(at)]
        edited = changed or before.config.weights != self.config.weights
        if edited and max(changed, default=-1) < current:
            message = f"has new weights that do nothing: its schedule's entry at {current:,} holds"
            help = f"edit that entry, or add one with at: {math.ceil(now)}"
            self.warn("ignored-edit", message, help, "schedule")

    @property
    def _by_size(self) -> bool:
        config = self.config
        from_start = bool(config.schedule) and config.schedule[0].at == 0
        return config.temperature is not None and not config.weights and not from_start

    def _points(self, sizes: Floats | None) -> tuple[list[float], list[Floats]]:
        """Return where weights are given, starting at 0, and the weights there."""
        config = self.config
        if self.__dict__.get("_written", (None,))[0] is not config:
            given = {0: config.weights, **{each.at: each.weights for each in config.schedule}}
            names = self._names
            lines = [np.array([w[n] if w else 1 for n in names], float) for w in given.values()]
            self._written = config, lines, list(given)
        _, lines, points = self._written
        if (lanes := self.context.lanes) > 1:
            points = [each / lanes for each in points]
        return points, [sizes, *lines[1:]] if self._by_size and sizes is not None else lines

    def _shares(self, weights: Floats, active: Mask) -> Floats:
        shares, live = np.zeros(len(weights)), active & (weights > 0)
        if live.any():
            own = weights[live]
            if (temperature := self.config.temperature) not in (None, 1):
                # A low temperature could overflow, which the same ratios below 1 cannot.
                scale = own.max() if np.abs(np.log(own)).max() / temperature > 600 else 1
                own = np.array([math.pow(each / scale, 1 / temperature) for each in own.tolist()])
            shares[live] = own / np.sum(own)
        return shares

    @cached_property
    def _measured(self) -> dict[str, float]:
        """Sizes by name, since the variants that replay earlier edits have other inputs."""
        return {}

    def _sizes(self) -> Floats:
        names = [planned(stage).name for stage in self.inputs]
        for at, name in enumerate(names):
            if name not in self._measured:
                self._measured[name] = self._measure(at)
        return np.array([self._measured[name] for name in names], float)

    def _measure(self, at: int) -> float:
        stage = self.inputs[at]
        if stage.stream.size is not None and not self.asks():
            return stage.stream.size
        return sum(float(self.amounts(stage, chunk).sum()) for chunk in first_pass(self.inputs[at]))

    def _mean_amount(self, at: int) -> float:
        if not self.asks():
            return 1
        some = next(lookups(self.inputs[at]).candidates(), Chunk.empty())
        if self.upstream.level != "samples" or not len(some):
            some = next(first_pass(self.inputs[at]))
        return float(self.amounts(self.inputs[at], some[:: len(some) // 2000 + 1]).mean())
