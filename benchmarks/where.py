"""Planning a numeric `where` over ten million rows, against `min` and `max`."""

from functools import partial

import numpy as np
from corpora import made
from timing import in_turns, row, timed

from feedline.builder import build
from feedline.reports.figures import figures_of

ROWS = 10_000_000
TESTS = {"where": "0.2 <= score <= 0.8"}, {"field": "score", "min": 0.2, "max": 0.8}


def measure(settings):
    rows = settings.steps(ROWS)

    def write(folder, rng):
        np.savez(folder / "scores.npz", score=rng.random(rows))

    source = {"type": "arrays", "path": str(made("scores", settings.scale, write)), "shuffle": True}

    def rows_a_second(test):
        stages = {"rows": source, "kept": {"type": "filter", "input": "rows", **test}}
        graph = build({"stages": stages | {"all": {"type": "batch", "input": "kept", "size": 256}}})
        graph.open()
        return rows / timed(figures_of, graph)

    rows_a_second(TESTS[0])
    found = in_turns(*(partial(rows_a_second, each) for each in TESTS), settings.pairs)
    return [row("where", "rows/s", "min and max", found, least=0.5)]
