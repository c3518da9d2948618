"""One stage of each kind, as another package would write them."""

from dataclasses import replace

import numpy as np
from pydantic import Field

import feedline


class Squares(feedline.Source):
    """The squares of the first whole numbers."""

    class Config(feedline.Source.Config):
        count: int = Field(gt=0, description="How many squares.")

    def open(self):
        self.rows = self.config.count

    def read_rows(self, rows, names):
        return {"value": rows**2}


class Backwards(feedline.Windowed):
    """Each window, from its end."""

    class Config(feedline.Stage.Config):
        window: int = Field(4, gt=0, description="Items reversed together.")

    def arrange(self, step, window, key, last):
        return window.take(np.arange(len(window))[::-1].copy())


class LastFirst(feedline.Mixer):
    """One input after another, from the last."""

    def choose(self, step, turns):
        return np.full(turns, step.state["active"].nonzero()[0][-1])


class Leaning(feedline.Mixer):
    """Two turns of the first input for each turn of the last."""

    kind = "blender"

    def choose(self, step, turns):
        active = step.state["active"].nonzero()[0]
        return np.where((step.state["turns"] + np.arange(turns)) % 3 < 2, active[0], active[-1])


class Growing(feedline.Stage):
    """Batches of one sample, then two, then three."""

    kind = "bucketizer"
    accepts = ("samples",)

    def describe(self):
        return replace(self.inputs[0].stream, level="batches", size=None)

    def plan(self, step, count):
        chunk = step.input.read(step.position + 1)
        return chunk.batched(np.array([0, len(chunk)])) if len(chunk) else None


class Offset(feedline.Transform):
    """Add a number to `value`."""

    class Config(feedline.Transform.Config):
        by: int = Field(1, description="What to add.")

    def writes(self):
        return ["value"]

    def apply(self, sample):
        return {"value": sample["value"] + self.config.by}


class OnHost(feedline.Stage):
    """Leave batches where they are."""

    kind = "loader"
    planned = False
