"""Pretraining: eight Megatron corpora, shuffled, blended 8:7:...:1 and packed into rows."""

import numpy as np
import torch
from corpora import made, read_megatron, write_megatron
from timing import race, row

CORPORA, TOKENS, LENGTH, BATCH = 8, 25_000_000, 2048, 32
WEIGHTS = list(range(CORPORA, 0, -1))
UNIT = "tokens/s"


def document_lengths(rng, tokens):
    """Log-normal lengths with a mean of 600, which add up to `tokens`."""
    drawn = rng.lognormal(np.log(600) - 0.5, 1, tokens // 400 + 50).astype(np.int64) + 1
    ends = np.cumsum(drawn)
    return np.diff(ends[ends < tokens], prepend=0, append=tokens)


def prefixes(scale=1.0):
    def write(folder, rng):
        for at in range(CORPORA):
            lengths = document_lengths(rng, max(int(TOKENS * scale), 8 * LENGTH))
            write_megatron(folder / f"corpus{at}", lengths, "uint16", rng)

    folder = made("tokens", scale, write)
    return [folder / f"corpus{at}" for at in range(CORPORA)]


def spec(scale=1.0):
    return blended(prefixes(scale), WEIGHTS)


def blended(paths, weights):
    sources = {
        path.name: {"type": "megatron", "path": str(path), "shuffle": True} for path in paths
    }
    shares = dict(zip(sources, weights, strict=True))
    return {
        "stages": {
            **sources,
            "mix": {"type": "blend", "weights": shares, "on_exhausted": "repeat"},
            "rows": {"type": "pack", "input": "mix", "length": LENGTH, "overlap": 1},
            "batches": {"type": "batch", "input": "rows", "size": BATCH},
        }
    }


def count(batch):
    return batch["input_ids"].numel()


def baseline(scale=1.0):
    """Random windows of the mapped files. It repeats data and ignores documents."""
    # A slice of an np.memmap runs Python code, which a plain view of it does not.
    files = [np.asarray(read_megatron(prefix, "uint16")[0]) for prefix in prefixes(scale)]
    rng, shares = np.random.default_rng(0), np.divide(WEIGHTS, sum(WEIGHTS))
    while True:
        picks = rng.choice(CORPORA, (256, BATCH), p=shares).tolist()
        starts = rng.integers(len(files[0]) - LENGTH, size=(256, BATCH)).tolist()
        for each in zip(picks, starts, strict=True):
            windows = [files[pick][at : at + LENGTH + 1] for pick, at in zip(*each, strict=True)]
            yield {"input_ids": torch.from_numpy(np.stack(windows, dtype=np.int64))}


def measure(settings):
    import widening

    found = race(spec(settings.scale), baseline(settings.scale), count, settings)
    yield row("tokens", UNIT, "NumPy windows", found, least=3)
    yield widening.share(settings)
