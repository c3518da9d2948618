"""Seeded data, made once. The peers read it too, so nothing here imports Feedline."""

import os
import shutil
import struct
from pathlib import Path

import numpy as np

VERSION = 1
_CODES = {"int32": 4, "uint16": 8}


def home():
    return Path(os.environ.get("BENCH_DATA", Path(__file__).resolve().parents[1] / "data/bench"))


def made(name, scale, write):
    """Return a folder that `write(folder, rng)` has filled. An interrupted one is made again."""
    folder = home() / f"{name}-x{scale:g}-v{VERSION}"
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial, np.random.default_rng(0))
        partial.rename(folder)
        if scale >= 1:
            # Or the disk would still be writing while the first turns are timed.
            os.sync()
    return folder


def write_megatron(prefix, lengths, dtype, rng):
    """Write documents of random tokens as a `.bin` and its `.idx`."""
    count = len(lengths)
    starts = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(dtype).itemsize
    with Path(f"{prefix}.idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, _CODES[dtype], count, count + 1))
        for array in lengths.astype("<i4"), starts, np.arange(count + 1, dtype="<i8"):
            index.write(array.data)
    rng.integers(1, 50_000, int(lengths.sum()), dtype).tofile(f"{prefix}.bin")


def read_megatron(prefix, dtype):
    """Return a corpus's mapped tokens, and the bounds of its documents among them."""
    (count,) = np.fromfile(f"{prefix}.idx", "<u8", 1, offset=18)
    lengths = np.fromfile(f"{prefix}.idx", "<i4", int(count), offset=34)
    return np.memmap(f"{prefix}.bin", dtype, "r"), np.append(0, np.cumsum(lengths, dtype=np.int64))
