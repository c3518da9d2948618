from __future__ import annotations

import pydantic

from feedline.contract import Chunk, InputConfig, Step, Window, Windowed, register
from feedline.contract.windowed import next_window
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

        # Small windows go many at a time, unless one may end early.
        single = self.context.widths_vary and self.upstream.level != "samples"
        many = 1 if single else max(count // self.window, 1)
        chunk, _ = next_window(self, step, many * self.window)
        if not len(chunk):
            return None
        windows = offsets.every(min(self.window, len(chunk)), len(chunk))
        order = shuffle_runs(step.key, step.state["windows"], windows)
        step.state["windows"] += len(windows) - 1
        return chunk.take(order)
