from __future__ import annotations

import pydantic

from feedline.contract import Chunk, InputConfig, Step, Window, Windowed, register
from feedline.data import offsets


@register("shuffle")
class Shuffle(Windowed):
    """Shuffle samples, packed rows or batches within consecutive windows.

    Items never leave their window, so shuffle the sources too. The last window may be short.
    """

    class Config(InputConfig):
        window: Window = pydantic.Field(
            "all", description="Items shuffled together; all needs a finite input."
        )

    editable = frozenset({"window"})
    examples = ({}, {"window": 5})

    def plan(self, step: Step, count: int) -> Chunk | None:
        from feedline.kernels.random import shuffle_runs

        # Small windows go many at a time.
        chunk = step.input.read(max(count // self.window, 1) * self.window)
        if not len(chunk):
            return None
        windows = offsets.every(min(self.window, len(chunk)), len(chunk))
        order = shuffle_runs(step.key, step.state["windows"], windows)
        step.state["windows"] += len(windows) - 1
        return chunk.take(order)
