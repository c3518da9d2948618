"""Fine-tuning: sequences of many lengths, mixed 6:3:1 and batched up to a budget, with a mask."""

import random
from itertools import islice

import numpy as np
import torch
from corpora import made, read_megatron, write_megatron
from timing import race, row
from torch.nn.utils.rnn import pad_sequence

SEQUENCES, WEIGHTS, BUDGET, WINDOW = 200_000, [6, 3, 1], 8192, 10_000
UNIT = "samples/s"


def prefixes(scale=1.0):
    def write(folder, rng):
        for at in range(len(WEIGHTS)):
            drawn = rng.lognormal(np.log(60), 0.7, max(int(SEQUENCES * scale), 100))
            write_megatron(folder / f"set{at}", drawn.clip(4, 512).astype(np.int64), "int32", rng)

    folder = made("ragged", scale, write)
    return [folder / f"set{at}" for at in range(len(WEIGHTS))]


def spec(scale=1.0):
    sources = {
        path.name: {"type": "megatron", "path": str(path), "shuffle": True}
        for path in prefixes(scale)
    }
    shares = dict(zip(sources, WEIGHTS, strict=True))
    return {
        "stages": {
            **sources,
            "mix": {"type": "random_mix", "weights": shares, "on_exhausted": "repeat"},
            "batches": {"type": "bucketize", "input": "mix", "budget": BUDGET},
        }
    }


def count(batch):
    return batch["input_ids"].shape[0]


def padding(batches, steps=1000):
    masks = [batch["attention_mask"] for batch in islice(batches, steps)]
    return 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)


def padded(sequences):
    ids = pad_sequence([torch.from_numpy(each) for each in sequences], batch_first=True).long()
    lengths = torch.tensor([len(each) for each in sequences])
    mask = torch.arange(ids.shape[1]) < lengths[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}


def shuffled(prefix, rng):
    tokens, bounds = read_megatron(prefix, "int32")
    tokens, bounds = np.array(tokens), bounds.tolist()
    while True:
        for at in rng.permutation(len(bounds) - 1).tolist():
            yield tokens[bounds[at] : bounds[at + 1]]


def baseline(scale=1.0):
    """Python generators: sort a window, fill batches greedily, and pad them."""
    rng = random.Random(0)
    sources = [shuffled(prefix, np.random.default_rng(0)) for prefix in prefixes(scale)]
    while True:
        window = sorted(map(next, rng.choices(sources, WEIGHTS, k=WINDOW)), key=len)
        batches = [[]]
        for sequence in window:
            if len(sequence) * (len(batches[-1]) + 1) > BUDGET:
                batches.append([])
            batches[-1].append(sequence)
        rng.shuffle(batches)
        yield from map(padded, batches)


def measure(settings):
    import feedline

    scale = settings.scale
    found = race(spec(scale), baseline(scale), count, settings, varying=True)
    with feedline.load(spec(scale)) as loader:
        share = padding(loader)
    checks = [(f"padding is {share:.2%}, of at most 2.5%", share < 0.025)]
    return [row("ragged", UNIT, "Python generators", found, least=25, checks=checks, padding=share)]
