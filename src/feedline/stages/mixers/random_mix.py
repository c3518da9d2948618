from __future__ import annotations

import math

import numpy as np

from feedline.contract import Chunk, Step, register
from feedline.data.offsets import Array, Ints
from feedline.stages.mixers._weighted import Floats, WeightedMixer


@register("random_mix")
class RandomMix(WeightedMixer):
    """An independent weighted draw for each item. Shares hold only on average: see `blend`."""

    def choose(self, step: Step, turns: int) -> Ints:
        from feedline.kernels.random import uniform

        state, run = step.state, self.config.run_length
        phase = self.phase(state, state["given"])
        if not (phase.weights.any() or phase.slopes.any()):
            return np.empty(0, np.int64)
        if phase.end < math.inf:
            turns = min(turns, math.ceil((phase.end - state["given"]) / run))
        draws = uniform(step.key, state["turns"], turns)
        if not phase.slopes.any():
            return _picks(phase.weights, draws)
        # Between two mixtures: draw first which of them a turn follows, then from that one.
        points, _ = self._points(None)
        now = state["earlier"] + state["given"]
        low = max(point for point in points if point <= now)
        high = phase.end + state["earlier"]
        first = self.phase(state, low - state["earlier"]).weights
        last = self.phase(state, phase.end).weights
        along = (now - low + run * np.arange(turns)) / (high - low)
        later = uniform(step.key ^ 1, state["turns"], turns) < along
        return np.where(later, _picks(last, draws), _picks(first, draws))

    def record(self, step: Step, picks: Ints, chunk: Chunk) -> None:
        step.state["given"] += len(picks)


def _picks(weights: Floats, draws: Floats) -> Ints:
    live = weights.nonzero()[0]
    edges = np.cumsum(weights[live])[:-1]
    if len(edges) < 64:
        # Up to ten times quicker than a search, whose branches the processor cannot foresee.
        passed: Array = (draws >= edges[:, None]).sum(axis=0, dtype=np.uint8)
        return live.take(passed)
    return live[np.searchsorted(edges, draws, side="right")]
