from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import pydantic

from feedline.contract import Chunk, Lookups, Stage, State, Step, Stream, register
from feedline.contract.bad_samples import sifted
from feedline.contract.upstream import Upstream, lookups
from feedline.data import offsets
from feedline.data.offsets import Array, Ints, Mask
from feedline.stages.mixers._weighted import Floats, Phase, WeightedMixer


@register("blend")
class Blend(WeightedMixer):
    """Deterministic mixing that keeps the shares at every point, by Megatron's rule.

    Each item comes from the input that is furthest behind its share; the first wins a tie. When
    weights change, or an input joins or leaves, the new shares hold from there on, with no burst.
    Megatron divides its weights by their sum twice, which can change the order, so use `feedline
    import megatron` to follow one of its runs.
    """

    class Config(WeightedMixer.Config):
        unit: Literal["items", "tokens"] = pydantic.Field(
            "items", description="What the weights count: items, or units of length_field."
        )
        length_field: str = pydantic.Field(
            "input_ids", description="For unit: tokens, a sequence field or a number field."
        )

    kind = "blender"
    examples = (*WeightedMixer.examples, {"unit": "tokens", "on_exhausted": "continue"})

    def describe(self) -> Stream:
        for name in self.asks():
            self.need(name, "length_field")
        stream = super().describe()
        return replace(stream, size=None) if self._sifts else stream

    def asks(self) -> Collection[str]:
        return [self.config.length_field] if self.config.unit == "tokens" else []

    def amounts(self, stage: Stage, chunk: Chunk) -> Array:
        if self.config.unit == "items":
            return super().amounts(stage, chunk)
        return self._lengths(lookups(stage), chunk)[0]

    def start(self, previous: State | None) -> State:
        # An input's target is its base plus its share of the units given since "since".
        zeros = np.zeros(len(self.inputs))
        return {**super().start(previous), "since": 0, "base": zeros, "taken": zeros.copy()}

    def plan(self, step: Step, count: int) -> Chunk | None:
        chunk = super().plan(step, count)
        if chunk and self._sifts and (bad := self._lengths(self.upstream, chunk)[1]).any():
            step.drop("bad", chunk.take(bad.nonzero()[0]), 0)
            return chunk.take((~bad).nonzero()[0])
        return chunk

    def choose(self, step: Step, turns: int) -> Ints:
        from feedline.kernels.blending import even_turns

        state, run = step.state, self.config.run_length
        if step.lanes > 1 and not state["turns"]:
            # Or all lanes would come to a rare input in the same step.
            state["base"] = step.generator("credit").uniform(len(self.inputs))
        phase = self._catch_up(state)
        live = ((phase.weights > 0) | (phase.slopes > 0)).nonzero()[0]
        if not len(live):
            return live
        if self.config.unit == "tokens" or phase.slopes.any():
            return live[self._uneven_turns(step, phase, live, turns)]
        if phase.end < math.inf:
            turns = min(turns, math.ceil((phase.end - state["given"]) / run))
        known = state["base"][live], phase.weights[live], state["taken"][live]
        picks = even_turns(*known, state["given"], state["since"], run, turns)
        return picks if len(live) == len(self.inputs) else live[picks]

    def record(self, step: Step, picks: Ints, chunk: Chunk) -> None:
        state = step.state
        if self.config.unit == "items":
            state["taken"] += np.bincount(picks, minlength=len(self.inputs))
            state["given"] += len(picks)
        else:
            amounts = _exact(self._lengths(self.upstream, chunk)[0])
            state["taken"] += np.bincount(picks, amounts, len(self.inputs))
            state["given"] += float(amounts.sum())

    def leave(self, step: Step, index: int) -> None:
        self._rebase(step.state, self._catch_up(step.state), step.state["given"])
        super().leave(step, index)

    def edit(self, before: Self, state: State, rest: Chunk) -> Chunk:
        before._rebase(state, before._catch_up(state), state["given"])
        old = self.matched(before)
        for key in ("base", "taken"):
            state[key] = np.where(old >= 0, state[key][old], 0.0)
        return super().edit(before, state, rest)

    @property
    def _sifts(self) -> bool:
        return bool(self.asks()) and self.context.runner.on_error == "skip"

    def _lengths(self, stage: Lookups | Upstream, chunk: Chunk) -> tuple[Array, Mask]:
        name = self.config.length_field
        return sifted(self, chunk, lambda part: part.totals(stage.sizes(part, name)))

    def _catch_up(self, state: State) -> Phase:
        """Pass the entries of the schedule that are due, and return the phase that holds."""
        while (phase := self.phase(state, state["since"])).end <= state["given"]:
            self._rebase(state, phase, phase.end)
        return phase

    @staticmethod
    def _rebase(state: State, phase: Phase, point: float) -> None:
        since = point - state["since"]
        state["base"] = state["base"] + (phase.weights + phase.slopes * since / 2) * since
        state["since"] = point

    def _uneven_turns(self, step: Step, phase: Phase, live: Ints, turns: int) -> Ints:
        """Choose while looking ahead, into just those inputs whose turn comes."""
        from feedline.kernels.blending import uneven_turns

        state, run = step.state, self.config.run_length
        targets = np.array([state["base"][live], phase.weights[live], phase.slopes[live]])
        clock = np.array([state["given"], state["since"], phase.end], float)
        taken, out, done = state["taken"][live], np.empty(turns, np.int64), 0
        queues, seen = np.zeros((len(live), 2), np.int64), np.zeros(len(live), np.int64)
        amounts, used = np.empty(2 * turns + 64), 0
        while True:
            done, at = uneven_turns(targets, taken, clock, queues, amounts, out, done)
            if at < 0:
                return out[:done]
            share = seen[at] / done if seen[at] else targets[1, at]
            wanted = int(seen[at] + 1.1 * share * (turns - done)) + 4
            more = self._next_turns(step, int(live[at]), int(seen[at]), wanted, run)
            if not len(more):
                # The input has run out, which the mixer finds when it tries this turn.
                return out[: done + 1]
            if used + len(more) > len(amounts):
                amounts = np.resize(amounts, 2 * (used + len(more)))
            amounts[used : used + len(more)] = more
            queues[at] = used, used + len(more)
            used, seen[at] = used + len(more), seen[at] + len(more)

    def _next_turns(self, step: Step, index: int, first: int, stop: int, run: int) -> Floats:
        if self.config.unit == "items":
            return np.full(stop - first, float(run))
        chunk = step.inputs[index].peek(stop * run)[first * run :]
        if not len(chunk):
            return np.empty(0)
        amounts = _exact(self.amounts(self.inputs[index], chunk))
        return amounts if run == 1 else offsets.sums(amounts, offsets.every(run, len(amounts)))


def _exact(amounts: Array) -> Floats:
    """Round to units that floats add without error, so that sums do not depend on their order."""
    if amounts.dtype.kind != "f":
        return amounts.astype(np.float64)
    return np.round(amounts * 4096.0) / 4096.0
