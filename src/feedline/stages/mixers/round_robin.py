from __future__ import annotations

import numpy as np

from feedline.contract import Mixer, Step, register
from feedline.data.offsets import Ints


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
