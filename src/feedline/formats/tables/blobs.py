"""Small encoded values, such as a tar's members: gzip, text, JSON and npy."""

from __future__ import annotations

import gzip
import io
import itertools
import json
import zlib
from functools import lru_cache
from typing import Any

import numpy as np

from feedline.data.offsets import Array
from feedline.errors import DataError
from feedline.formats.arrays import npy
from feedline.util.text import decoded

MOST_BYTES = 256 << 20
MOST_DEPTH = 100

_short_header = lru_cache(4096)(npy.read_header)


def unpacked(data: bytes) -> bytes:
    """Return the content of gzip data, and any other data as it is."""
    if not data.startswith(b"\x1f\x8b\x08"):
        return data
    out = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            while out.write(stream.read(1 << 20)):
                if out.tell() > MOST_BYTES:
                    raise DataError(f"it unpacks to over {MOST_BYTES >> 20} MiB, the limit")
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"its gzip data is damaged: {error}") from error
    return out.getvalue()


def text(data: bytes | str) -> str:
    if isinstance(data, str):
        return data
    try:
        return decoded(data)
    except UnicodeDecodeError as error:
        raise DataError(f"it is not UTF-{error.encoding.split('-')[1]} text: {error}") from None


def from_json(data: bytes | str) -> Any:
    try:
        return json.loads(text(data))
    except ValueError as error:
        raise DataError(f"it is not JSON: {error}") from None
    except RecursionError:
        raise DataError("its JSON is nested too deeply") from None


def too_deep(value: Any) -> bool:
    """Whether lists and dicts lie over `MOST_DEPTH` deep in a value."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MOST_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for each in itertools.chain(*inner) if type(each) in (dict, list)]
        if not level:
            return False
    return True


def from_npy(data: bytes) -> Array:
    # Samples share a few short headers, and parsing one takes far longer than all the rest.
    if data[6:7] == b"\1" and data[9:10] == b"\0":
        header = _short_header(data[: 10 + data[8]], "it")
    else:
        header = npy.read_header(data[: npy.HEAD], "it")
    if header.dtype.hasobject:
        raise DataError("it holds pickled objects, and loading those could run code")
    if (size := header.count * header.dtype.itemsize) > len(data) - header.start:
        raise DataError(f"it is cut short: {len(data) - header.start} of {size} bytes are there")
    if size < len(data) - header.start:
        raise DataError("it goes on after its array: it is damaged, or holds several")
    try:
        values = np.frombuffer(data, header.dtype, header.count, header.start)
        values = values.reshape(header.shape, order="F" if header.by_columns else "C")
    except (ValueError, OverflowError) as error:
        raise DataError(f"it has a damaged NumPy header: {error}") from None
    if not npy.is_unicode(values):
        raise DataError("it is damaged: an array of text is not Unicode")
    return values.astype(values.dtype.newbyteorder("="), order="C")
