"""A Dataset of your own whose samples cost next to nothing, so that only the overhead is left."""

import numpy as np
import torch
from timing import epochs, race, row

ROWS, WIDTH, BATCH = 100_000, 64, 64


class Rows(torch.utils.data.Dataset):
    def __init__(self, form):
        x = np.random.default_rng(0).random((ROWS, WIDTH), np.float32)
        self.x = torch.from_numpy(x) if form == "tensors" else x

    def __len__(self):
        return ROWS

    def __getitem__(self, at):
        return {"x": self.x[at], "label": at % 10}


def count(batch):
    return batch["x"].shape[0]


def measure(settings):
    for form in "arrays", "tensors":
        source = {"type": "python", "target": "dataset:Rows", "args": [form], "shuffle": True}
        batches = {"type": "batch", "input": "rows", "size": BATCH}
        baseline = epochs(torch.utils.data.DataLoader(Rows(form), BATCH, shuffle=True))
        found = race({"stages": {"rows": source, "batches": batches}}, baseline, count, settings)
        yield row(f"dataset of {form}", "samples/s", "DataLoader with no workers", found)
