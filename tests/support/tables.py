"""What the tests of tables and text share."""

import bz2
import gzip
import io
import json
import lzma
import struct
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support.helpers import chain, run

import feedline

SKIP = {"on_error": "skip", "max_errors": 10**6}


def zipped(data):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", data)
    return out.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "zip": zipped,
}

# Each turns clean text into the bytes that some program would save.
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \t\n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    **{name: lambda text, pack=pack: pack(text.encode()) for name, pack in PACKERS.items()},
}


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def stage(kind, path, **options):
    paths = list(map(str, path)) if isinstance(path, list) else str(path)
    return {"type": kind, "path": paths, **options}


def rows(kind, path, runner=None, **options):
    """Return a source's samples as plain values."""
    found = run(chain(stage(kind, path, **options), runner=runner or {}))
    return [{key: value for key, value in row.items() if key != "is_filler"} for row in found]


def batch(kind, path, **options):
    """Return all of a source as one batch."""
    spec = chain(stage(kind, path, **options), {"type": "batch", "size": 10**6})
    with feedline.load(spec) as loader:
        (found,) = loader
    return found


def refusal(kind, path, runner=None, **options):
    with pytest.raises(feedline.FeedlineError) as caught:
        rows(kind, path, runner, **options)
    return str(caught.value)


def exactly(values):
    """Return a form in which 1, 1.0 and True differ, and the order of keys counts."""
    return json.dumps(values)


def mds_shard(columns, samples):
    """Return a shard. `columns` maps names to an encoding and a size; values are bytes."""
    about = {
        "column_names": list(columns),
        "column_encodings": [encoding for encoding, _ in columns.values()],
        "column_sizes": [size for _, size in columns.values()],
    }
    bodies = [
        b"".join(struct.pack("<I", len(s[name])) for name in columns if columns[name][1] is None)
        + b"".join(s[name] for name in columns)
        for s in samples
    ]
    config = json.dumps(about).encode()
    bounds = 4 * len(samples) + 8 + len(config) + np.cumsum([0, *map(len, bodies)])
    return b"".join([struct.pack("<I", len(samples)), bounds.astype("<u4"), config, *bodies])


def write_mds(folder, columns, shards, suffix="", pack=bytes):
    listed = []
    for at, samples in enumerate(shards):
        name = f"shard.{at:05}.mds"
        write(folder / (name + suffix), pack(mds_shard(columns, samples)))
        packed = {"basename": name + suffix} if suffix else None
        files = {"raw_data": {"basename": name}, "zip_data": packed}
        listed.append({"format": "mds", "samples": len(samples), **files})
    write(folder / "index.json", json.dumps({"shards": listed, "version": 2}))
    return folder
