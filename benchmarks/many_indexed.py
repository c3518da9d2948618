"""The same tokens in 100,000 files and in 8: a whole process to its first batch, and a batch."""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import tokens
from commands import command, first_batch, written
from corpora import made
from timing import epochs, in_turns, rate, row, timed

import feedline

FILES, FEW, DOCUMENTS_IN_FILE = 100_000, 8, 3


def specs(scale):
    def write(folder, rng):
        count = max(round(FILES * scale), 2 * FEW)
        lengths = rng.lognormal(np.log(600) - 0.5, 1, count * DOCUMENTS_IN_FILE).astype(int) + 1
        ends = np.cumsum(lengths)
        values = rng.integers(1, 50_000, ends[-1], np.uint16)
        values[ends - 1] = 0
        for name, files in ("many", count), ("few", FEW):
            (folder / name).mkdir()
            cuts = ends[np.arange(1, files) * len(ends) // files - 1]
            for at, part in enumerate(np.split(values, cuts)):
                part.tofile(folder / name / f"{at}.bin")

    folder = made("many-indexed", scale, write)
    source = {"type": "tokens", "dtype": "uint16", "eos": 0, "shuffle": True}
    rest = {
        "rows": {"type": "pack", "input": "text", "length": tokens.LENGTH},
        "batches": {"type": "batch", "input": "rows", "size": tokens.BATCH},
    }
    paths = [str(folder / name) for name in ("many", "few")]
    return [{"stages": {"text": {**source, "path": path}, **rest}} for path in paths]


def measure(settings):
    both, against = specs(settings.scale), f"the same tokens in {FEW} files"
    with tempfile.TemporaryDirectory() as name:
        files = [written(spec, Path(name) / f"{at}.yaml") for at, spec in enumerate(both)]
        for file in files:
            command("index", file)
        first_batch(files[1])
        starts = (partial(timed, first_batch, file) for file in files)
        found = in_turns(*starts, min(settings.pairs, 3))
    yield row("many indexed, load", "s", against, found, most=3)

    def batch_time(batches):
        return 1 / rate(batches, lambda batch: 1, settings.seconds(1.2))

    with ExitStack() as stack:
        loaders = [stack.enter_context(feedline.load(spec)) for spec in both]
        for loader in loaders:
            sum(1 for _ in loader)
        found = in_turns(*(partial(batch_time, epochs(each)) for each in loaders), settings.pairs)
    yield row("many indexed, batch", "s", against, found, most=2)
