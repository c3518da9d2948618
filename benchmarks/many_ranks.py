"""A step of the tokens workload as one rank of 1,024 under `lanes`."""

from dataclasses import replace
from itertools import product

import tokens
from corpora import made
from growth import step_times
from timing import row

import feedline

RANKS, COPIES = 1024, 16


def measure(settings):
    def write(folder, rng):
        """Links to each corpus, so that a lane's share of a pass fills several batches."""
        for prefix in prefixes:
            (folder / prefix.name).mkdir()
            for at, end in product(range(COPIES), (".bin", ".idx")):
                (folder / prefix.name / f"{at}{end}").hardlink_to(prefix.with_suffix(end))

    prefixes = tokens.prefixes(settings.scale)
    folder = made("many-ranks", settings.scale, write)
    spec = tokens.blended([folder / each.name for each in prefixes], tokens.WEIGHTS)
    lanes = {"type": "lanes", "input": "batches", "count": RANKS}
    shared = {"stages": {**spec["stages"], "train": lanes}}
    with feedline.load(shared, rank=5, world_size=RANKS) as one, feedline.load(spec) as alone:
        both = iter(one), iter(alone)
        # Kernels load, and pages are mapped, in a turn that does not count.
        step_times(*both, replace(settings, pairs=1), 2.0)
        found = step_times(*both, settings, 1.0)
    return [row("many ranks", "s", "a step alone", found, most=2)]
