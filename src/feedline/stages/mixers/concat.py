from __future__ import annotations

import math
from typing import Literal

import numpy as np
import pydantic

from feedline.contract import Mixer, Step, Stream, register
from feedline.data.offsets import Ints


@register("concat")
class Concat(Mixer):
    """One input after another. With `repeat`, each has all its passes before the next begins."""

    class Config(Mixer.Config):
        on_exhausted: Literal["stop", "continue", "repeat"] = pydantic.Field(
            "continue",
            description="stop and continue both move on to the next input. repeat first gives "
            "each input its max_passes.",
        )

        @pydantic.field_validator("on_exhausted")
        @classmethod
        def _never_stop(cls, rule: str) -> str:
            return "continue" if rule == "stop" else rule

    def describe(self) -> Stream:
        # First, since a misspelt name in max_passes would look like an endless input.
        stream = super().describe()
        for at, stage in enumerate(self.inputs[:-1]):
            if stage.stream.endless or self.passes(at) == math.inf:
                message = f'never gets past "{stage.name}", which is endless'
                help = "put a take stage after it, set max_passes, or use a mixer that alternates"
                raise self.fault("endless-input", message, help, "inputs", at)
        return stream

    def choose(self, step: Step, turns: int) -> Ints:
        return np.full(turns, step.state["active"].argmax())
