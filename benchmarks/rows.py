"""Tables: rows of 33 integers in one `.npy` file, shuffled, in small batches."""

import numpy as np
import torch
from corpora import made
from timing import race, row

ROWS, WIDTH, BATCH = 1_000_000, 33, 256
UNIT = "rows/s"


def path(scale=1.0):
    def write(folder, rng):
        shape = max(int(ROWS * scale), 4 * BATCH), WIDTH
        np.save(folder / "x.npy", rng.integers(1_000_000, size=shape))

    return made("rows", scale, write) / "x.npy"


def spec(scale=1.0):
    return {
        "stages": {
            "table": {"type": "arrays", "path": str(path(scale)), "shuffle": True},
            "batches": {"type": "batch", "input": "table", "size": BATCH},
        }
    }


def count(batch):
    return batch["x"].shape[0]


def baseline(scale=1.0):
    """The whole table as a tensor in memory."""
    table = torch.from_numpy(np.load(path(scale)))
    while True:
        for picks in torch.randperm(len(table)).split(BATCH):
            yield {"x": table.index_select(0, picks)}


def measure(settings):
    found = race(spec(settings.scale), baseline(settings.scale), count, settings)
    return [row("rows", UNIT, "index_select in memory", found, least=2)]
