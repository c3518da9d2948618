"""The header of NumPy's `.npy` files."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.data.offsets import Array
from feedline.errors import DataError

MAGIC = b"\x93NUMPY"
HEAD = 1 << 16
"""So many bytes hold any header that is accepted."""


@dataclass(frozen=True)
class Header:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    by_columns: bool
    start: int
    """Where the values begin."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def read_header(head: bytes, name: object) -> Header:
    """Parse the first `HEAD` bytes of the file called `name`."""
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        version = npy.read_magic(stream)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"version {version} is unknown")
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read(stream, max_header_size=HEAD)
        if version == (3, 0) and dtype.names:
            # It differs from version 2 only in that the names of fields are UTF-8.
            dtype.names = tuple(each.encode("latin-1").decode() for each in dtype.names)
        if any(size < 0 or isinstance(size, bool) for size in shape):
            raise ValueError(f"the shape is {shape}")
        if dtype.subdtype:
            raise ValueError(f"the type is {dtype}")
    except Exception as error:
        # Python 3.11 fails so if another thread parses a header while this one collects garbage.
        if isinstance(error, SystemError) and "recursion depth mismatch" in str(error):
            return read_header(head, name)
        raise DataError(f"{name} has a damaged NumPy header: {str(error)[:200]}") from None
    return Header(dtype, shape, by_columns, stream.tell())


def is_unicode(values: Array) -> bool:
    """Whether any text in an array is valid. NumPy does not check, and Python would crash on it."""
    if values.dtype.names:
        return all(is_unicode(values[name]) for name in values.dtype.names)
    if values.dtype.kind != "U" or not values.nbytes:
        return True
    return bool(np.ascontiguousarray(values).view(f"{values.dtype.byteorder}u4").max() <= 0x10FFFF)
