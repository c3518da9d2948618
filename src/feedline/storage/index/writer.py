"""What a reader writes into an index: columns, or where in the data their values lie."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from feedline.data import offsets
from feedline.data.columns import CARRIERS, CODES, Spans
from feedline.data.fields import TOKENS, Field
from feedline.data.offsets import Array, Ints

_ALIGN = 64
_MOST_NOTED = 1000


@dataclass(frozen=True)
class InFile:
    """Values that stay in a data file: listed one by one, or evenly spaced from `starts`."""

    field: Field
    starts: Ints | int
    """Byte offsets."""
    counts: Ints | int
    """Steps along the first axis of an array (1 for a number), else bytes; -1 for a null."""
    stride: int = 0
    codec: str | None = None
    """Counts are then bytes, which the source's `decode` turns into a value when it is read."""
    file: int | None = 0
    """Which of the unit's files; None for the index itself, at offsets from `IndexWriter.keep`."""


@dataclass(frozen=True)
class Encoded:
    """Text, bytes or nulls to keep in the index; with a `codec`, decoded when they are read."""

    field: Field
    values: Sequence[bytes | str | None]
    codec: str | None = None


@dataclass(frozen=True)
class Constant:
    """One text or byte string for all the rows of a part, kept once."""

    value: str | bytes
    codec: str | None = None


@dataclass(frozen=True)
class Parsed:
    """Numbers read from text. The text is given instead if another part holds more than numbers."""

    numbers: Any
    text: Any
    """Both are PyArrow arrays."""


def unit_bytes(field: Field, codec: str | None) -> int:
    """Return the size of what a column's counts count."""
    if codec or field.kind != "array":
        return 1
    return CARRIERS[field.dtype].itemsize * math.prod(size or 0 for size in field.shape[1:])


class IndexWriter:
    """Takes a unit's rows a part at a time, so that no file needs to fit in memory."""

    def __init__(self, stream: BinaryIO, *, checksum: bool = True) -> None:
        self.crc, self._checksum = 0, checksum
        self.rows = 0
        self.meta: dict[str, Any] = {}
        """Anything JSON-safe that the source wants back when it opens the index."""
        self._stream = stream
        self._size = 0
        self._parts: list[dict[str, Any]] = []
        self._bad: list[tuple[int, str, str]] = []
        self._bad_count = 0

    def add(self, rows: int, columns: Mapping[str, Any], *, block: bool = False) -> None:
        """Add rows. With `block`, they start a block for `shuffle: {blocks: N}`, as a file does.

        A column is a NumPy array, `Spans`, a PyArrow array, `InFile`, `Encoded` or `Constant`. One
        that a part lacks is null there. A part of no rows only tells the fields.
        """
        described = {name: self._column(values) for name, values in columns.items()}
        self._parts.append({"rows": rows, "block": block or not self._parts, "columns": described})
        self.rows += rows

    def bad(self, where: str, cause: str, *, after: int = 0) -> None:
        """Note a row that cannot be indexed, `after` so many good rows that are not added yet.

        Opening the source then fails, or under `on_error: skip` counts the row as dropped.
        """
        self._bad_count += 1
        if len(self._bad) < _MOST_NOTED:
            self._bad.append((self.rows + after, where, cause))

    def keep(self, pieces: Iterable[bytes | memoryview]) -> int:
        """Copy bytes into the index, end to end, and return where they start."""
        self._write(bytes(-self._size % _ALIGN))
        start = self._size
        for piece in pieces:
            self._write(piece)
        return start

    def footer(self) -> dict[str, Any]:
        return {
            "parts": self._parts,
            "bad": self._bad,
            "bad_count": self._bad_count,
            "meta": self.meta,
        }

    def _column(self, values: Any) -> dict[str, Any]:
        if isinstance(values, InFile):
            found = self._placed(values.field, values.starts, values.counts, values.stride)
            file = {} if values.file is None else {"file": values.file}
            return {**found, **file, "codec": values.codec}
        if isinstance(values, Encoded):
            raw = [
                v.encode(errors="surrogatepass") if isinstance(v, str) else v for v in values.values
            ]
            counts = np.array([-1 if value is None else len(value) for value in raw], np.int64)
            data = np.frombuffer(b"".join(value for value in raw if value), np.uint8)
            return {**self._runs(values.field, data, counts, 1), "codec": values.codec}
        if isinstance(values, Constant):
            one = values.value
            field = Field("object" if values.codec else "text" if isinstance(one, str) else "bytes")
            one = one.encode(errors="surrogatepass") if isinstance(one, str) else one
            start = self._blob(np.frombuffer(one, np.uint8))
            return {**self._placed(field, start, len(one), 0), "codec": values.codec}
        if isinstance(values, Parsed):
            return {**self._arrow(values.numbers), "text": self._serialized(values.text)}
        if isinstance(values, Spans):
            return self._array(values.field, values.flat(), values.lengths)
        if isinstance(values, np.ndarray):
            values = values.astype(values.dtype.newbyteorder("="), copy=False)
            return self._array(Field("array", values.dtype.name, values.shape[1:]), values, None)
        return self._arrow(values)

    def _array(self, field: Field, data: Array, lengths: Ints | None) -> dict[str, Any]:
        if field.dtype not in CODES:
            raise TypeError(f"an index cannot hold arrays of {field.dtype}")
        unit = unit_bytes(field, None)
        if field.is_ragged and lengths is not None:
            return self._runs(field, data, lengths, unit)
        count = (field.shape[0] or 0) if field.shape else 1
        return self._placed(field, self._blob(data), count, count * unit)

    def _arrow(self, values: Any) -> dict[str, Any]:
        from feedline.storage.index import arrow

        values = arrow.plain(values)
        if blank := arrow.blank(values):
            return {**self._placed(TOKENS, 0, 0, 0), "blank": blank}
        if (flat := arrow.flatten(values)) is None:
            found = {**_named(Field("object")), "arrow": self._serialized(values)}
            return found | arrow.integer_facts(values)
        field, data, counts = flat
        if field.kind == "array":
            return self._array(field, data, counts) | arrow.integer_facts(values)
        assert counts is not None
        return self._runs(field, data, counts, 1)

    def _serialized(self, values: Any) -> list[int]:
        from feedline.storage.index import arrow

        blob = arrow.serialize(values)
        return [self._blob(blob), len(blob)]

    def _runs(self, field: Field, data: Array, counts: Ints, unit: int) -> dict[str, Any]:
        starts = offsets.from_sizes(np.maximum(counts, 0))[:-1] * unit + self._blob(data)
        return self._placed(field, starts, counts, 0)

    def _placed(
        self, field: Field, starts: Ints | int, counts: Ints | int, stride: int
    ) -> dict[str, Any]:
        if not isinstance(starts, np.ndarray):
            return {**_named(field), "even": [int(starts), int(stride), int(counts)]}
        pairs = np.empty((len(starts), 2), np.int64)
        pairs[:, 0], pairs[:, 1] = starts, counts
        return {**_named(field), "pairs": self._blob(pairs), "nulls": bool((pairs[:, 1] < 0).any())}

    def _blob(self, array: Array) -> int:
        return self.keep([np.ascontiguousarray(array).reshape(-1).view(np.uint8).data])

    def _write(self, data: bytes | memoryview) -> None:
        self._stream.write(data)
        if self._checksum:
            self.crc = zlib.crc32(data, self.crc)
        self._size += len(data)


def _named(field: Field) -> dict[str, Any]:
    return {"field": [field.kind, field.dtype, field.shape]}
