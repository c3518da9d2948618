"""`feedline plan` over 100 billion tokens in 128 lanes, against the same with no lanes."""

import tempfile
from functools import partial
from pathlib import Path

import plan
import tokens
from commands import command, written
from timing import in_turns, row

LANES = 128


def measure(settings):
    steps, spec = settings.steps(10 * plan.STEPS), tokens.spec(10 * settings.scale)
    lanes = {"type": "lanes", "input": "batches", "count": LANES}
    with tempfile.TemporaryDirectory() as name:
        files = [
            written({"stages": spec["stages"] | more}, Path(name) / f"{len(more)}.yaml")
            for more in ({"train": lanes}, {})
        ]
        command("index", files[0])
        turns = (partial(plan.tokens_a_second, "plan", each, steps, set()) for each in files)
        found = in_turns(*turns, min(settings.pairs, 3))
    return [row(f"plan, {LANES} lanes", tokens.UNIT, "no lanes", found)]
