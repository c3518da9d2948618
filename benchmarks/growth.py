"""What happens to time and memory with ten times the data and steps, 256 ranks, or 2,000 files."""

import ctypes
import gc
import importlib
import json
import re
import sys
import tempfile
import time
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import stream
import tokens
from commands import command, first_batch, python, written
from corpora import made, write_megatron
from timing import epochs, in_turns, rate, row, timed

import feedline
from feedline.builder import build

# About a second of each workload on two cores.
STEPS = {"tokens": 10_000, "ragged": 10_000, "rows": 30_000, "tar": 2_000, "images": 16}
GROUPED = {"stratify": {}, "group_batch": {"size": 256}, "blend_by": {"on_exhausted": "continue"}}
RANKS, FILES = 256, 2_000
# By default the batches fetched ahead follow the machine's pace, which would drown what is sought.
AHEAD = {"tokens": 16, "ragged": 64, "rows": 128, "tar": 4, "images": 2}
# Even so, they differ by about a block from one reading to the next.
NOISE = 4_000_000


def skip(batches, steps):
    deque(islice(batches, steps), maxlen=0)


def seconds_a_batch(batches, seconds):
    return 1 / rate(batches, lambda batch: 1, seconds)


def step_times(ours, theirs, settings, seconds=0.6):
    turns = (partial(seconds_a_batch, each, settings.seconds(seconds)) for each in (ours, theirs))
    return in_turns(*turns, settings.pairs)


def private_bytes():
    """Memory that is no mapped file, once the threads have fetched all that they may."""
    spent = -1.0
    while time.process_time() - spent > 0.002:
        spent = time.process_time()
        time.sleep(0.05)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory_at(spec, ahead, marks):
    """Return private memory near each of some steps: the least of a few readings up to it."""
    found, done, gap = [], 0, max(marks[0] // 16, 1)
    # Or each reading would search all that torch has imported.
    gc.freeze()
    with feedline.load({**spec, "runner": {"prefetch": ahead}}) as loader:
        batches = epochs(loader)
        for mark in marks:
            readings = []
            for step in range(max(mark - 8 * gap, done + 1), mark + 1, gap):
                skip(batches, step - done)
                done = step
                readings.append(private_bytes())
            found.append(min(readings))
    return found


def apart(reading, *args):
    """Call a function of this file in a new process, whose memory holds nothing else."""
    return json.loads(python(__file__, reading.__name__, json.dumps(args)))


def grouped_memory(name, rows):
    """Return private memory in the middle of an epoch that is ordered by a label."""

    def write(folder, rng):
        np.savez(folder / "labels.npz", label=rng.integers(1000, size=rows))

    path = made(f"labels{rows}", 1, write) / "labels.npz"
    stages = {"rows": {"type": "arrays", "path": str(path), "shuffle": True}}
    stages["ordered"] = {"type": name, "input": "rows", "key": "label", **GROUPED[name]}
    if name != "group_batch":
        stages["batches"] = {"type": "batch", "input": "ordered", "size": 256}
    with feedline.load({"stages": stages, "runner": {"prefetch": 16}}) as loader:
        skip(batches := iter(loader), 200)
        return private_bytes(), timed(skip, batches, 500) / 500


def grouped(name, settings):
    rows = max(int(1_000_000 * settings.scale), 200_000)
    (small, early), (large, late) = (apart(grouped_memory, name, n) for n in (rows, 10 * rows))
    found = in_turns(lambda: late, lambda: early, 1)
    each = (large - small) / (9 * rows)
    checks = [(f"10x the data adds {each:.1f} bytes a row, of at most 32", each <= 32)]
    return [row(f"{name} x10", "s", "a tenth of the data", found, checks=checks)]


def source_rows(spec):
    graph = build(spec)
    graph.open()
    try:
        return sum(source.stream.size for source in graph.sources)
    finally:
        graph.close()


def tenfold(name, settings):
    workload, steps = importlib.import_module(name), settings.steps(STEPS[name])
    small, large = workload.spec(settings.scale), workload.spec(10 * settings.scale)
    added = source_rows(large) - source_rows(small)
    with feedline.load(large) as grown, feedline.load(small) as plain:
        skip(late := epochs(grown), 10 * steps)
        skip(early := epochs(plain), steps)
        found = step_times(late, early, settings, 2.0 if name == "images" else 0.6)

    first, later = apart(memory_at, small, AHEAD[name], [steps, 10 * steps])
    (larger,) = apart(memory_at, large, AHEAD[name], [steps])
    by_steps, by_data = later - first, larger - first
    noise = f"give or take {NOISE / 1e6:g} MB"
    checks = [
        (
            f"10x the steps adds {by_steps / 1e6:.1f} MB of private memory ({noise})",
            by_steps <= NOISE,
        ),
        (
            f"10x the data adds {by_data / 1e6:.1f} MB ({noise}): {by_data / max(added, 1):.1f} "
            "bytes a row, of at most 32",
            by_data <= 32 * added + NOISE,
        ),
    ]
    memory = {"first": first, "later": later, "larger": larger, "added_rows": added}
    against = "a tenth of the data and steps"
    return [row(f"{name} x10", "s", against, found, most=1.3, checks=checks, memory=memory)]


def ranks(settings):
    spec = tokens.spec(settings.scale)
    with feedline.load(spec, rank=0, world_size=RANKS) as one, feedline.load(spec) as alone:
        found = step_times(epochs(one), epochs(alone), settings, 1.0)
    return [row(f"one rank of {RANKS}", "s", "a step alone", found, most=60)]


def files(settings):
    count = max(settings.steps(FILES), 16)

    def write(folder, rng):
        for at in range(count):
            lengths = tokens.document_lengths(rng, 50_000)
            write_megatron(folder / f"corpus{at}", lengths, "uint16", rng)

    folder, turns = made("files", min(settings.scale, 1), write), []
    with tempfile.TemporaryDirectory() as name:
        for used in count, 8:
            paths = [folder / f"corpus{at}" for at in range(used)]
            spec = tokens.blended(paths, [8 - at % 8 for at in range(used)])
            command("index", spec_file := written(spec, Path(name) / f"{used}.yaml"))
            turns.append(partial(timed, first_batch, spec_file))
        # Kernels are compiled in a turn that does not count.
        turns[1]()
        found = in_turns(*turns, min(settings.pairs, 3))
    return [row(f"{count:,} files", "s", "8 files, as whole processes", found, most=3)]


def streamed(settings):
    """Text with no tokenizer, whose store of recent tokens would hide what is sought."""

    def write(folder, rng):
        for at in range(10 * len(corpus)):
            (folder / f"{at}.parquet").hardlink_to(corpus[at % len(corpus)])

    corpus, steps = stream.files(settings.scale, "parquet"), settings.steps(400)
    large, small = (
        stream.spec("parquet", str(path), lanes=2, shuffle={"blocks": 4})
        for path in (made("stream-x10", settings.scale, write), corpus[0].parent)
    )
    with feedline.load(large) as grown, feedline.load(small) as plain:
        found = step_times(iter(grown), iter(plain), settings)
    first, later = apart(memory_at, small, 16, [steps, 10 * steps])
    (larger,) = apart(memory_at, large, 16, [steps])
    # A reading may fall before or after a lane reads its next blocks.
    noise = NOISE + 2 * 4 * 2**20
    checks = [
        (f"10x the {what} adds {more / 1e6:.1f} MB (give or take {noise / 1e6:.0f})", more <= noise)
        for what, more in (("steps", later - first), ("files", larger - first))
    ]
    memory = {"first": first, "later": later, "larger": larger}
    against = "a tenth of the files"
    return [row("streamed x10", "s", against, found, most=1.3, checks=checks, memory=memory)]


CHECKS = {name: partial(tenfold, name) for name in STEPS}
CHECKS |= {"ranks": ranks, "files": files, "streamed": streamed}
CHECKS |= {name: partial(grouped, name) for name in GROUPED}

if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
