"""Shuffled tokens, rows and tars that are not in the page cache: bytes read for each delivered."""

import gc
import mmap
import os
import resource
from itertools import islice
from pathlib import Path

import numpy as np
import tar
import tokens
from corpora import made
from timing import in_turns, row

import feedline

ROWS, WIDTH = 2_000_000, 64
# So little of the data is read that a page is seldom wanted twice.
SHARE = 0.02


def evict(files):
    # A page stays while an earlier loader has it mapped.
    gc.collect()
    for file in files:
        with Path(file).open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def amplification(spec, files, stored, settings):
    """`stored(batch)` gives the bytes that a batch stands for."""
    # Indexes are built and kernels loaded here, so that only data is read in a turn.
    with feedline.load(spec) as first:
        size = stored(next(iter(first)))
    del first
    steps = max(round(SHARE * sum(Path(file).stat().st_size for file in files) / size), 1)
    last = list(spec["stages"])[-1]
    spec = {"stages": {**spec["stages"], "some": {"type": "take", "input": last, "count": steps}}}
    delivered = []

    def read():
        evict(files)
        with feedline.load(spec) as loader:
            before = disk_bytes()
            delivered.append(sum(map(stored, islice(loader, steps))))
            return disk_bytes() - before

    read()
    found = in_turns(read, lambda: delivered[-1], settings.pairs)
    assert found["feedline"], "nothing was read from a disk: put BENCH_DATA on a local one"
    return found


def batched(source, size):
    batches = {"type": "batch", "input": "data", "size": size}
    return {"stages": {"data": {**source, "shuffle": True}, "batches": batches}}


def measure(settings):
    scale, against = settings.scale, "the bytes delivered"
    files = [f"{prefix}.bin" for prefix in tokens.prefixes(scale)]
    found = amplification(tokens.spec(scale), files, lambda it: 2 * tokens.count(it), settings)
    yield row("cold tokens", "bytes", against, found, most=8)

    def write(folder, rng):
        np.save(folder / "x.npy", rng.random((max(round(ROWS * scale), 512), WIDTH), np.float32))

    file = made("cold-rows", scale, write) / "x.npy"
    spec = batched({"type": "arrays", "path": str(file)}, 256)
    found = amplification(spec, [file], lambda it: sum(v.nbytes for v in it.values()), settings)
    yield row("cold rows", "bytes", against, found, most=2 * mmap.PAGESIZE / (4 * WIDTH))

    files = tar.shards(scale)
    spec = batched({"type": "webdataset", "path": files}, tar.BATCH)
    found = amplification(spec, files, lambda it: sum(map(len, it["jpg"])), settings)
    yield row("cold tars", "bytes", against, found, most=2)
