"""Make Python bytes and text of values that lie in mapped files."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np

from feedline.data import offsets
from feedline.data.columns import ADDRESS, CACHED_BYTES, CODES, COUNT
from feedline.data.offsets import Ints
from feedline.data.pages import MEMORY, expect
from feedline.util.garbage import reuse_freed_pages

_LARGE, _SHORT, _MANY = 4096, 128, 128
_BYTES = np.ones(len(CODES), np.int64)
# Given no source, this makes bytes that their maker may fill before anyone else sees them.
_blank = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_HEADER = bytes.__basicsize__ - 1


def bytes_at(pieces: Ints) -> list[Any]:
    """Return each piece's bytes, or None where its count is -1."""
    expect(pieces, _BYTES)
    starts, sizes = pieces[:, ADDRESS], pieces[:, COUNT]
    if (total := int(sizes.sum())) <= _LARGE * len(sizes):
        pairs = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        return [None if end < start else MEMORY[start:end] for start, end in pairs]
    from feedline.kernels.memory import scatter

    reuse_freed_pages(30 << 20)
    # Outside the GIL, so that other threads go on while this one copies, or waits for the disk.
    values = [None if size < 0 else _blank(None, size) for size in sizes.tolist()]
    targets = np.fromiter(map(id, values), np.int64, len(values)) + _HEADER
    scatter(targets, pieces, total > CACHED_BYTES)
    return values


def texts_at(pieces: Ints) -> list[Any]:
    """Return `bytes_at` as text."""
    sizes = pieces[:, COUNT]
    if len(sizes) >= _MANY and sizes.min() >= 0 and sizes.sum() <= _SHORT * len(sizes):
        from feedline.kernels.memory import scatter

        # Labels and ids cost more to fetch one by one than to decode. Zeros lie between them here.
        expect(pieces, _BYTES)
        starts = offsets.from_sizes(sizes + 1)
        joined = np.zeros(starts[-1] - 1, np.uint8)
        scatter(starts[:-1] + joined.ctypes.data, pieces, False)
        with suppress(UnicodeDecodeError):
            if len(texts := str(joined.data, "utf-8").split("\0")) == len(sizes):
                return texts
    found = bytes_at(pieces)
    return [None if each is None else each.decode("utf-8", "surrogatepass") for each in found]
