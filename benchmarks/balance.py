"""How much the slowest of 32 ranks costs in a step, against their mean. Nothing is timed."""

from itertools import islice

import numpy as np
from corpora import made, write_megatron
from timing import row

import feedline

DOCUMENTS, LENGTH, RANKS, WINDOW, STEPS = 50_000, 32_768, 32, 512, 512
TOKEN_COST = 24_576


def spec(prefix, *later):
    fitted = {"method": "best_fit", "too_long": "split", "boundaries": "flat"}
    stages = [
        {"type": "megatron", "path": str(prefix), "shuffle": True},
        {"type": "repeat"},
        {"type": "pack", "length": LENGTH, **fitted},
        {"type": "batch", "size": 1},
        *later,
    ]
    wired = [{**each, "input": f"s{at - 1}"} if at else each for at, each in enumerate(stages)]
    return {"stages": {f"s{at}": each for at, each in enumerate(wired)}}


def costs(spec, steps):
    """Return the slowest rank's cost and the mean, from the documents that are delivered."""
    with feedline.load(spec) as loader:
        lengths = (each["cu_seq_lens_q"].diff().double() for each in islice(loader, steps * RANKS))
        found = np.reshape([float(n @ (n + TOKEN_COST)) for n in lengths], (steps, RANKS))
    return float(found.max(axis=1).mean()), float(found.mean())


def measure(settings):
    def write(folder, rng):
        count = max(int(DOCUMENTS * settings.scale), 1000)
        lengths = rng.lognormal(np.log(1500), 1.4, count).astype(np.int64) + 1
        write_megatron(folder / "corpus", lengths, "uint16", rng)

    prefix = made("balance", settings.scale, write) / "corpus"
    lanes = {"type": "lanes", "count": RANKS}
    balance = {"type": "balance", "run_length": RANKS, "window": WINDOW}
    for name, later, most in [
        ("without balance", [], None),
        ("balance", [balance], 1.05),
        ("balance in lanes", [balance, lanes], 1.05),
    ]:
        slowest, mean = costs(spec(prefix, *later), settings.steps(STEPS))
        found = {"feedline": slowest, "baseline": mean, "ratio": slowest / mean, "ratios": []}
        yield row(name, "cost", "the mean rank's cost", found, most=most)
