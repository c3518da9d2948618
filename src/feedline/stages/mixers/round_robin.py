from __future__ import annotations

import numpy as np

from feedline.core.offsets import Ints
from feedline.core.plan import Step
from feedline.core.registry import register
from feedline.stages.mixers._base import Mixer


@register("round_robin")
class RoundRobin(Mixer):
    """One item from each input in turn, in the order written."""

    def open(self) -> None:
        self._warn_of_unread(np.full(len(self.inputs), 1 / len(self.inputs)), lambda at: 1)

    def choose(self, step: Step, turns: int) -> Ints:
        active = step.state["active"].nonzero()[0]
        last = step.state["run"][0] if step.state["turns"] else -1
        first = np.searchsorted(active, last, side="right")
        return active[(first + np.arange(turns)) % len(active)]  # type: ignore[no-any-return]
