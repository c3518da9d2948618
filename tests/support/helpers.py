"""Small corpora and specs that many tests share."""

import json
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

import feedline

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def write_megatron(prefix, documents, dtype="int32"):
    """Write a .bin/.idx pair, and return the stage that reads it."""
    lengths = np.array([len(each) for each in documents], np.int32)
    starts = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(lengths) + 1)
    bounds = np.arange(len(lengths) + 1, dtype=np.int64)
    Path(f"{prefix}.idx").write_bytes(
        header + b"".join(a.tobytes() for a in (lengths, starts, bounds))
    )
    Path(f"{prefix}.bin").write_bytes(b"".join(np.asarray(d, dtype).tobytes() for d in documents))
    return {"type": "megatron", "path": str(prefix)}


def numbered(source, lengths):
    """Documents in which every token tells its source, row and place: see `origin`."""
    return [
        [source * 10**8 + row * 1000 + at + 1 for at in range(n)] for row, n in enumerate(lengths)
    ]


def origin(token):
    """Return the source and row of a token from `numbered`."""
    return int(token) // 10**8, int(token) % 10**8 // 1000


def corpus(folder, source, lengths, **options):
    """Write numbered documents, and return the stage that reads them."""
    stage = write_megatron(Path(folder) / f"corpus{source}", numbered(source, lengths), "int64")
    return {**stage, **options}


def chain(*stages, **top):
    """Return a spec in which each stage feeds the next. They are named s0, s1, ..."""
    named = {}
    for at, stage in enumerate(stages):
        named[f"s{at}"] = {**stage, "input": f"s{at - 1}"} if at else stage
    return {"stages": named, **top}


def plain(value):
    """Return a batch as lists and numbers, to compare."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def run(spec, *args, **options):
    """Return one epoch of a spec, as plain values."""
    with feedline.load(spec, *args, **options) as loader:
        return [plain(batch) for batch in loader]


def threads():
    """The fetching threads that are alive."""
    return [each for each in threading.enumerate() if each.name.startswith("feedline-fetch")]


def through_json(state):
    return json.loads(json.dumps(state))


def cli(*args, **options):
    """Run the real command, and return the finished process."""
    command = [sys.executable, "-m", "feedline", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(folder, name, **columns):
    """Write columns as JSON lines, with each row's number in "id", and return their stage."""
    rows = [
        dict(zip(columns, row, strict=True), id=at)
        for at, row in enumerate(zip(*columns.values(), strict=True))
    ]
    path = Path(folder) / f"{name}.jsonl"
    path.write_text(json_lines(rows))
    return {"type": "jsonl", "path": str(path)}
