"""A model and specs that the jobs and their tests share."""

import numpy as np
import torch
from support.helpers import chain, corpus

import feedline

# With it, the second epoch of `bucketed` has one step more on two ranks than the others.
SEED = 2


class Probe(torch.nn.Module):
    """Its weights depend on every batch that it was trained on, and on their order."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(2, dtype=torch.float64))

    def forward(self, input_ids):
        values = (input_ids % 1009).double() / 1009
        return (self.weight - torch.stack([values.mean(), values.max()])).square().sum()


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def broken(sample):
    if sample["input_ids"][0] % 10**8 // 1000 % 7 == 3:
        raise ValueError("a bad sample")
    return sample


def ids(batch):
    return batch["input_ids"].tolist()


def bucketed(folder, documents=60, **top):
    """A spec whose number of batches varies from epoch to epoch."""
    lengths = np.random.default_rng(0).integers(1, 20, documents).tolist()
    return chain(
        corpus(folder, 1, lengths, shuffle=True),
        {"type": "filter", "field": "input_ids", "min": 3},
        {"type": "bucketize", "budget": 40, "window": 4},
        **top,
    )


def reference(spec, epochs, overrides=(), **options):
    """Return the global sequence of batches in each epoch."""
    with feedline.load(spec, overrides, **options) as loader:
        return [[ids(batch) for batch in loader] for _ in range(epochs)]


def share(epochs, rank, size):
    """Return one rank's batches, where incomplete steps are dropped."""
    return [batch for each in epochs for batch in each[: len(each) // size * size][rank::size]]


def documents(count):
    """An iterable of unknown size."""
    return ({"input_ids": [row + 1] * 3} for row in range(count))


def laned(folder):
    """Six lanes, of which each of 2, 3 or 4 ranks follows only some. An epoch has 30 batches."""
    lengths = np.random.default_rng(1).integers(1, 20, 50).tolist()
    return chain(
        corpus(folder, 4, lengths, shuffle=True),
        {"type": "repeat"},
        {"type": "shuffle", "window": 7},
        {"type": "pack", "length": 9},
        {"type": "batch", "size": 2},
        {"type": "collate", "labels": "copy"},
        {"type": "lanes", "count": 6},
        {"type": "take", "count": 30},
    )


def assert_resumed(spec, unbroken, resumed, done):
    """Check two epochs on some ranks, and on others the same from `done` batches on."""
    batches = [batch for epoch in reference(spec, 2) for batch in epoch]
    assert len(batches) == 60 and len(unbroken) != len(resumed)
    for ranks, rest in ((unbroken, batches), (resumed, batches[done:])):
        for rank, run in enumerate(ranks):
            assert run["trained"] == rest[rank :: len(ranks)]
            assert np.allclose(run["weights"], unbroken[0]["weights"], rtol=1e-9, atol=0)
            assert all(run["weights"])


def trainer_specs(folder):
    """Specs with outputs s2 or s1 to train on, and `val`."""
    val = {
        "held": corpus(folder, 2, [3, 5, 4, 6, 2], shuffle=True),
        "val": {"type": "batch", "input": "held", "size": 2},
    }
    unsized = {"type": "python", "target": f"{__name__}:documents", "args": {"count": 31}}
    mixed = {"type": "shuffle", "window": 8}
    specs = {
        "sized": bucketed(folder),
        "unsized": chain(unsized, mixed, {"type": "batch", "size": 2}),
        "endless": chain(
            bucketed(folder)["stages"]["s0"], {"type": "repeat"}, {"type": "batch", "size": 3}
        ),
    }
    for spec in specs.values():
        spec["stages"].update(val)
        spec.update(output="s2", seed=SEED, runner={"outputs": {"val": {"uneven": "pad"}}})
    return {**specs, "lanes": laned(folder)}
