"""A whole process up to its first batch of tokens, with the kernel cache empty and filled."""

import os
import shutil
import statistics
import tempfile
from pathlib import Path

import tokens
from commands import command, first_batch, python, written
from timing import row, timed


def measure(settings):
    times = {"cold": [], "warm": [], "torch": []}
    with tempfile.TemporaryDirectory() as name:
        spec_file = written(tokens.spec(settings.scale), Path(name) / "spec.yaml")
        command("index", spec_file)
        kernels = Path(name) / "kernels"
        env = {**os.environ, "NUMBA_CACHE_DIR": str(kernels)}
        for _ in range(min(settings.pairs, 3)):
            shutil.rmtree(kernels, ignore_errors=True)
            for state in "cold", "warm":
                times[state].append(timed(first_batch, spec_file, env))
            times["torch"].append(timed(python, "-c", "import torch"))
    for state in "cold", "warm":
        ratios = [a / b for a, b in zip(times[state], times["torch"], strict=True)]
        found = {
            "feedline": statistics.median(times[state]),
            "baseline": statistics.median(times["torch"]),
            "ratio": statistics.median(ratios),
            "ratios": ratios,
        }
        yield row(f"startup {state}", "s", "import torch alone", found)
