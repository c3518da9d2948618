"""A step of the tokens workload as one rank of 1,024 under `lanes`."""

import tokens
from growth import step_times
from timing import row

import feedline

RANKS = 1024


def measure(settings):
    spec = tokens.spec(settings.scale)
    lanes = {"type": "lanes", "input": "batches", "count": RANKS}
    shared = {"stages": {**spec["stages"], "train": lanes}}
    with feedline.load(shared, rank=5, world_size=RANKS) as one, feedline.load(spec) as alone:
        found = step_times(iter(one), iter(alone), settings, 1.0)
    return [row("many ranks", "s", "a step alone", found, most=2)]
