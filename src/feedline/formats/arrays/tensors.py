"""Arrays that lie somewhere in a file, and how they become columns of an index."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.data.columns import CODES, Spans
from feedline.data.fields import Field
from feedline.data.offsets import Array
from feedline.errors import DataError
from feedline.formats.arrays import npy
from feedline.storage import cache
from feedline.storage.files import File
from feedline.storage.index.writer import Encoded, IndexWriter, InFile
from feedline.storage.mapping import mapped

MOST_AXES = 16
MOST_ROW_BYTES = 1 << 30
PART_BYTES = 1 << 24
"""How much is copied at a time."""

Fill = Callable[[int, int], Any]
"""Gives a column for the rows from one number to another."""


@dataclass(eq=False)
class Extent:
    """Some bytes of a file: as they lie from `start`, or as `unpack` gives them."""

    file: File
    size: int
    start: int | None = None
    unpack: Callable[[], Iterable[bytes]] | None = None
    _memory: Array | None = None

    def pieces(self) -> Iterator[bytes]:
        if self.start is None:
            assert self.unpack is not None
            yield from self.unpack()
            return
        with self.file.open() as stream:
            stream.seek(self.start)
            for done in range(0, self.size, PART_BYTES):
                yield stream.read(min(PART_BYTES, self.size - done))

    def head(self, size: int) -> bytes:
        if self.start is not None:
            return self.file.read(self.start, min(size, self.size))
        found = bytearray()
        for piece in self.pieces():
            found += piece
            if len(found) >= size:
                break
        return bytes(found[:size])

    @property
    def memory(self) -> Array:
        """All the bytes: mapped where they lie, or else from a temporary file."""
        # Not a cached_property, whose lock in Python 3.11 would unpack one file at a time.
        if self._memory is None:
            self._memory = self._load()
        return self._memory

    def _load(self) -> Array:
        if self.start is not None and (whole := self.file.mapped()) is not None:
            return whole[self.start : self.start + self.size]
        if self.size <= PART_BYTES:
            data = np.frombuffer(b"".join(self.pieces()), np.uint8)
        else:
            check_room(self.file, 2 * self.size)
            with tempfile.TemporaryFile(dir=cache.cache_folder()) as spool:
                spool.writelines(self.pieces())
                spool.seek(0)
                found = mapped(spool.fileno())
                data = np.fromfile(spool, np.uint8) if found is None else found
        if len(data) != self.size:
            raise DataError(f"{self.file} is damaged: it unpacks to another size than it states")
        return data


def check_room(file: File, size: int) -> None:
    if size > (free := shutil.disk_usage(cache.cache_folder()).free):
        raise DataError(
            f"{file} takes {size:,} bytes to unpack, but {cache.cache_folder()} has {free:,} free. "
            "Set FEEDLINE_CACHE to a folder with room, or save the arrays uncompressed."
        )


@dataclass(frozen=True)
class Tensor:
    """An array in an extent. `offset` and `strides` count bytes, and are checked against it."""

    extent: Extent
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    bfloat16: bool = False
    """Whether `dtype` only carries the bits of that type."""

    def __post_init__(self) -> None:
        file, numbers = self.extent.file, (*self.shape, *self.strides, self.offset)
        sound = all(type(each) is int and 0 <= each < 2**62 for each in numbers)
        if not sound or len(self.shape) != len(self.strides) or len(self.shape) > MOST_AXES:
            raise DataError(
                f"{file} is damaged: an array's shape is not up to {MOST_AXES} whole numbers"
            )
        steps = zip(self.shape, self.strides, strict=True)
        end = self.offset + sum((size - 1) * stride for size, stride in steps) + self.dtype.itemsize
        if all(self.shape) and end > self.extent.size:
            raise DataError(
                f"{file} is cut short or damaged: an array of shape {self.shape} needs {end:,} "
                f"bytes, and has {self.extent.size:,}. Copy the file again."
            )
        # Empty axes and strides of 0 let a few bytes stand for any amount of work.
        size = math.prod(size or 1 for size in self.shape) * max(self.dtype.itemsize, 1)
        if size > max(64 * self.extent.size, PART_BYTES) and self.shape[:1] != (0,):
            raise DataError(
                f"{file} is damaged: an array of shape {self.shape} is held in only "
                f"{self.extent.size:,} bytes"
            )

    @classmethod
    def packed(
        cls,
        extent: Extent,
        dtype: Any,
        shape: tuple[int, ...],
        by_columns: bool = False,
        **more: Any,
    ) -> Tensor:
        """Describe an array that has no gaps."""
        strides, step = [], np.dtype(dtype).itemsize
        for size in shape[:MOST_AXES] if by_columns else shape[::-1][:MOST_AXES]:
            strides.append(step)
            step *= size if type(size) is int else 1
        return cls(
            extent, np.dtype(dtype), shape, tuple(strides[:: 1 if by_columns else -1]), **more
        )

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def type_name(self) -> str:
        return "bfloat16" if self.bfloat16 else self.dtype.name

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def in_place(self) -> bool:
        """Whether each row can be read from the file as it lies."""
        step = self.dtype.itemsize
        for size, stride in zip(self.shape[:0:-1], self.strides[:0:-1], strict=True):
            if size > 1 and stride != step:
                return False
            step *= size
        return self.extent.start is not None and self.dtype.isnative and self.type_name in CODES

    def member(self, name: str) -> Tensor:
        """Return one field of an array of records."""
        assert self.dtype.fields is not None
        dtype, offset = self.dtype.fields[name][:2]
        inner = [math.prod(dtype.shape[at + 1 :]) * dtype.base.itemsize for at in range(dtype.ndim)]
        shape, strides = (*self.shape, *dtype.shape), (*self.strides, *inner)
        return Tensor(self.extent, dtype.base, shape, strides, self.offset + offset)

    def columns(self, start: int, stop: int | None = None) -> Tensor:
        """Return `[:, start:stop]` of a matrix, or `[:, start]`."""
        moved = replace(self, shape=(len(self), 1), offset=self.offset + start * self.strides[1])
        if stop is None:
            return replace(moved, shape=self.shape[:1], strides=self.strides[:1])
        return replace(moved, shape=(len(self), stop - start))

    def view(self) -> Array:
        if self.dtype.hasobject:
            raise DataError(f"{self.extent.file} holds records with Python objects in them")
        if not all(self.shape) or not self.dtype.itemsize:
            return np.zeros(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, self.extent.memory, self.offset, self.strides)

    def values(self, low: int = 0, high: int | None = None) -> Any:
        """Return some rows in a type that NumPy has; or, of an array with no axes, its value."""
        found = self.view()[low:high] if self.shape else self.view()
        if self.bfloat16:
            found = np.asarray(found.astype(np.int32) << 16).view(np.float32)
        if not npy.is_unicode(found):
            raise DataError(f"{self.extent.file} is damaged: an array of text is not Unicode.")
        return found.tolist() if self.dtype.kind in "US" else found

    def column(self, low: int, high: int, file: int = 0) -> Any:
        """Return rows as a `IndexWriter` takes them. `file` is the file's place in its unit."""
        field = Field("array", self.type_name, self.shape[1:])
        if self.in_place:
            start = (self.extent.start or 0) + self.offset + low * self.strides[0]
            count = self.shape[1] if field.shape else 1
            return InFile(field, start if self.row_bytes else 0, count, self.strides[0], file=file)
        if self.dtype.kind in "US":
            kind = Field("text" if self.dtype.kind == "U" else "bytes")
            return Encoded(kind, self.values(low, high))
        values = self.view()[low:high]
        return Spans.of(values, None, field) if self.bfloat16 else values

    def check(self, name: str) -> None:
        """Raise unless the rows can be samples."""
        file, what = self.extent.file, f'"{name}" in {self.extent.file}'
        if self.type_name not in CODES and not (self.dtype.kind in "US" and len(self.shape) == 1):
            raise DataError(
                f"{what} holds {self.dtype} in shape {self.shape}. An array must hold booleans, "
                "integers, floats, or one string for each sample. Leave it out with `fields`."
            )
        if self.row_bytes > MOST_ROW_BYTES:
            raise DataError(
                f"{what} has rows of {self.row_bytes:,} bytes, and the limit is "
                f"{MOST_ROW_BYTES:,}. The first axis must be the sample."
            )
        if not self.in_place:
            check_room(file, len(self) * self.row_bytes)

    @property
    def copied_bytes(self) -> int:
        """About how much memory it takes to put a row in the index."""
        return 0 if self.in_place else self.row_bytes + 64 * (self.dtype.kind in "US")


def write_parts(out: IndexWriter, rows: int, row_bytes: int, columns: Mapping[str, Fill]) -> None:
    """Write rows in parts that fit in memory, where `row_bytes` of each are copied."""
    step = max(PART_BYTES // row_bytes if row_bytes else rows, 1)
    for low in range(0, max(rows, 1), step):
        high = min(low + step, rows)
        out.add(high - low, {name: fill(low, high) for name, fill in columns.items()})
