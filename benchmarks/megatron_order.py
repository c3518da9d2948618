"""The tokens workload in Megatron's order, against Megatron-core's own data set.

Where megatron-core is not installed, the baseline is the same workload in Feedline's own order.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import tokens
from peer_loops import megatron_dataset, megatron_tokens
from timing import epochs, fastest, in_turns, race, row, timed

import feedline

ROWS = 5_000_000


def imported(folder, scale, rows):
    pairs = zip(tokens.WEIGHTS, tokens.prefixes(scale), strict=True)
    arguments = [
        *("--data-path", *(each for pair in pairs for each in pair), "--split", "1,0,0"),
        *("--seq-length", tokens.LENGTH, "--micro-batch-size", tokens.BATCH),
        *("--seed", 0, "--train-samples", rows),
    ]
    spec = Path(folder) / "run.yaml"
    command = [sys.executable, "-m", "feedline", "import", "megatron", "--to", spec, "--"]
    subprocess.run([*command, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return spec


def rate(spec, rows, settings):
    if not find_spec("megatron"):
        with feedline.load(tokens.spec(settings.scale)) as own:
            found = race(spec, epochs(own), tokens.count, settings)
        return row("megatron order", tokens.UNIT, "Feedline's own order", found)
    loop = partial(megatron_tokens, settings.scale, rows=rows)
    workers, _ = fastest(loop, (0, os.cpu_count()), tokens.count, settings.seconds(1))
    # Megatron's `tokens` lack the last of each row.
    found = race(spec, loop(workers), tokens.count, settings, varying=True)
    return row("megatron order", tokens.UNIT, "Megatron-core", found, least=30, workers=workers)


def build(spec, rows, settings):
    """A new seed in each turn, so that both sides build and store their permutations again."""
    ours, theirs = count(1), count(1)

    def load():
        seed = next(ours)
        names = (prefix.name for prefix in tokens.prefixes(settings.scale))
        feedline.load(spec, [f"stages.{name}_train.gpt.seed={seed}" for name in names]).close()

    def dataset():
        megatron_dataset(settings.scale, rows, next(theirs), spec.parent)

    load(), dataset()
    found = in_turns(partial(timed, load), partial(timed, dataset), settings.pairs)
    return row("megatron order, build", "s", "Megatron-core", found, most=1)


def measure(settings):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEEDLINE_CACHE"] = folder
        rows = settings.steps(ROWS)
        spec = imported(folder, settings.scale, rows)
        parts = [rate, build] if find_spec("megatron") else [rate]
        return [part(spec, rows, settings) for part in parts]
