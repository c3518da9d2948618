"""The values of one field for some rows: numbers that stay where they are, or a list."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.data import deferred, offsets, pages
from feedline.data.fields import INTEGERS, Field, ragged, unify
from feedline.data.offsets import Array, Ints, Mask
from feedline.errors import DataError

# A piece's type code is its place here. NumPy has no bfloat16, so that travels as its bits.
DTYPES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "bfloat16"),
)
CODES = {name: code for code, name in enumerate(DTYPES)}
CARRIERS = {name: np.dtype("int16" if name == "bfloat16" else name) for name in DTYPES}
# Pieces that are in no memory: their address is one value to repeat, or to count up from.
CONSTANT, RAMP = 13, 14
ADDRESS, COUNT, CODE = range(3)
CACHED_BYTES = 2 << 20
"""More than this is copied past the processor's caches."""
_STRIDES = np.array([*(CARRIERS[name].itemsize for name in DTYPES), 0, 1])
_STORED = _STRIDES * (np.arange(len(_STRIDES)) < CONSTANT)


def bits(value: float, dtype: str) -> int:
    """Return the bit pattern of `value` in `dtype`, as a CONSTANT piece holds it."""
    if dtype == "bfloat16":
        return bits(value, "float32") >> 16
    if value == 0 or dtype == "int64":
        return int(value)
    return int(np.array(value, dtype).view(f"i{CARRIERS[dtype].itemsize}"))


@dataclass(frozen=True, slots=True)
class Spans:
    """A numeric column that has not been copied yet: for each row, pieces of memory to join.

    Cutting, packing and mixing only rewrite pieces. The one copy is `gather`, into the batch.
    """

    field: Field
    pieces: Ints
    """Address, length along the first axis, and type code of each piece."""
    rows: Ints | None = None
    """The offsets of the rows among the pieces; None where each row is one piece."""
    owners: tuple[Any, ...] = ()
    """What keeps the addresses valid."""

    @classmethod
    def of(cls, values: Array, lengths: Ints | None = None, field: Field | None = None) -> Spans:
        """Point into an array: at each entry of its first axis, or at runs of `lengths`.

        Give the `field` where the array cannot tell it, as with the bits of bfloat16.
        """
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
        step = values.itemsize * math.prod(values.shape[1:])
        pieces = np.empty((len(values if lengths is None else lengths), 3), np.int64)
        shape: tuple[int | None, ...] = values.shape[1:]
        if lengths is None:
            starts = np.arange(len(values))
            pieces[:, COUNT] = values.shape[1] if shape else 1
        else:
            starts, shape = offsets.from_sizes(lengths)[:-1], (None, *shape)
            pieces[:, COUNT] = lengths
        pieces[:, ADDRESS] = values.ctypes.data + starts * step
        field = field or Field("array", values.dtype.name, shape)
        pieces[:, CODE] = CODES["bfloat16" if field.dtype == "bfloat16" else values.dtype.name]
        return cls(field, pieces, None, (values,))

    @classmethod
    def made(cls, field: Field, first: Ints | int, lengths: Ints, code: int = CONSTANT) -> Spans:
        """Make rows that repeat the bit pattern `first`, or, as a RAMP, count up from it."""
        pieces = np.empty((len(lengths), 3), np.int64)
        pieces[:, ADDRESS] = first
        pieces[:, COUNT] = lengths
        pieces[:, CODE] = code
        return cls(field, pieces)

    def __len__(self) -> int:
        return len(self.pieces) if self.rows is None else len(self.rows) - 1

    @property
    def inner(self) -> int:
        """The number of elements in one step along the first axis."""
        return math.prod(size or 0 for size in self.field.shape[1:])

    @property
    def lengths(self) -> Ints:
        return offsets.sums(self.pieces[:, COUNT], self.rows)

    def take(self, rows: Ints) -> Spans:
        bounds = self.rows
        if bounds is not None:
            bounds, rows = offsets.take(bounds, rows)
        return Spans(self.field, self.pieces.take(rows, axis=0), bounds, self.owners)

    def crop(self, start: Ints | int, length: Ints | int) -> Spans:
        """Keep `length` steps of each row from `start`, or as many of them as it has."""
        counts = self.pieces[:, COUNT]
        if self.rows is not None:
            each, before = offsets.sizes(self.rows), offsets.from_sizes(counts)
            start = np.repeat(start + before[self.rows[:-1]], each) - before[:-1]
            length = np.repeat(length, each) if isinstance(length, np.ndarray) else length
        low = np.minimum(np.maximum(start, 0), counts)
        pieces = self.pieces.copy()
        pieces[:, COUNT] = np.maximum(np.minimum(start + length, counts) - low, 0)
        pieces[:, ADDRESS] += low * _STRIDES[pieces[:, CODE]] * self.inner
        return Spans(ragged(self.field), pieces, self.rows, self.owners)

    def followed_by(self, other: Spans) -> Spans:
        """Append each row of `other` to the same row here."""
        order = np.arange(2 * len(self)).reshape(2, -1).T.ravel()
        return _join([self, other], self.field).take(order).merged(np.arange(0, len(order) + 1, 2))

    def merged(self, bounds: Ints) -> Spans:
        """Join the rows in each run of `bounds` into one."""
        rows = bounds if self.rows is None else self.rows[bounds]
        return Spans(self.field, self.pieces, rows, self.owners)

    def cast(self, dtype: str) -> Spans:
        """Deliver as another type. Only widening integers to int64 is free of a copy."""
        if dtype == self.field.dtype:
            return self
        field = replace(self.field, dtype=dtype)
        if dtype == "int64" and CODES[self.field.dtype] <= CODES["int32"]:
            return Spans(field, self.pieces, self.rows, self.owners)
        values = self.flat()
        if self.field.dtype == "bfloat16":
            values = (values.astype(np.int32) << 16).view(np.float32)
        if dtype == "bfloat16":
            wide = values.astype(np.float32).view(np.uint32)
            # To the nearest, and to even on a tie, as torch rounds. A NaN stays one.
            halves = np.where(np.isnan(values), 0x7FC0, (wide + 0x7FFF + (wide >> 16 & 1)) >> 16)
            return Spans.of(halves.astype(np.uint16), self.lengths, field)
        with np.errstate(invalid="ignore"):
            result = values.astype(dtype)
            rounds = values.dtype.kind == result.dtype.kind == "f"
            if not rounds and (
                (result.astype(values.dtype) != values).any()
                or ((result < 0) != (values < 0)).any()
            ):
                raise DataError(f"a value of type {self.field.dtype} does not fit in {dtype}")
        return Spans.of(result, self.lengths, field)

    def gather(
        self, to: int, pads: Ints | None = None, pad: float = 0, left: bool = False,
        streaming: bool = False,
    ) -> None:  # fmt: skip
        """Write the rows end to end at address `to`, each with `pads` steps of `pad`.

        `streaming` writes past the processor's caches, which is faster for what overflows them.
        """
        from feedline.kernels.memory import gather

        dtype, rows = self.field.dtype, self.rows
        source: Any = near({"": self})[""] if deferred.in_use() else self
        pages.expect(source.pieces, _STORED * self.inner)
        if pads is None:
            ends = [0, len(self.pieces)] if rows is None else rows[[0, -1]]
            rows, pads = np.array(ends, np.int64), np.zeros(1, np.int64)
        gather(
            *(to, CODES[dtype], CARRIERS[dtype].itemsize, self.inner, source.pieces),
            np.arange(len(self) + 1) if rows is None else rows,
            *(pads, bits(pad, dtype), left, streaming and not to % 64),
        )

    def flat(self) -> Array:
        """Copy the rows into one array, joined along their first axis."""
        shape = (int(self.pieces[:, COUNT].sum()), *(size or 0 for size in self.field.shape[1:]))
        out = np.empty(shape, CARRIERS[self.field.dtype])
        self.gather(out.ctypes.data)
        return out

    def tolist(self) -> list[Any]:
        """Return a Python number or a new array for each row."""
        values = (self.cast("float32") if self.field.dtype == "bfloat16" else self).flat()
        if not self.field.shape:
            return list(values.tolist())
        bounds = offsets.from_sizes(self.lengths).tolist()
        rows = values.tolist() if self.field.plain else values
        return [rows[start:stop] for start, stop in itertools.pairwise(bounds)]

    def as_plain(self, plain: bool = True) -> Spans:
        return replace(self, field=replace(self.field, plain=plain))


Column = Spans | list[Any]
Table = dict[str, Column]


def near(table: Table) -> Table:
    """Read what numeric columns point to in remote files, all at once and each byte once."""
    if not deferred.in_use():
        return table
    away = {
        name: replace(column, pieces=column.pieces.copy())
        for name, column in table.items()
        if isinstance(column, Spans) and _is_far(column.pieces).any()
    }
    wanted = [
        (each.pieces, _is_far(each.pieces), _STRIDES[each.pieces[:, CODE]] * each.inner)
        for each in away.values()
    ]
    owners = deferred.bring(wanted)
    return table | {name: replace(it, owners=(it.owners, owners)) for name, it in away.items()}


def _is_far(pieces: Ints) -> Mask:
    return (pieces[:, ADDRESS] >= deferred.FIRST) & (pieces[:, CODE] < CONSTANT)


def to_list(column: Column) -> list[Any]:
    return column.tolist() if isinstance(column, Spans) else column


def unpacked(column: Column) -> Column:
    """Return numbers from among nulls as a list, whether or not these rows hold a null."""
    return column.tolist() if isinstance(column, Spans) and column.field.plain else column


def take(column: Column, rows: Ints) -> Column:
    return column.take(rows) if isinstance(column, Spans) else [column[i] for i in rows.tolist()]


def widened(column: Column, shared: Field | None) -> Column:
    """Give one input's column the type that it has in a mix, whether or not it meets the others."""
    if shared is None or not isinstance(column, Spans):
        return column
    if shared.filled:
        return column.as_plain()
    if shared.dtype:
        return column.cast(shared.dtype)
    if column.field.plain:
        return column.tolist()
    # It may join a list, where integers become Python's and bfloat16 has no NumPy type.
    column = column.cast("float32") if column.field.dtype == "bfloat16" else column
    if column.field.shape:
        return column
    if column.field.dtype in ("float16", "float32"):
        return list(column.flat())
    return column.cast("int64") if column.field.dtype in INTEGERS - {"uint64"} else column


def mixed(columns: Sequence[Column]) -> Column:
    """Join `widened` columns. Types that still differ are settled batch by batch, from a list."""
    if len({each.field.dtype for each in columns if isinstance(each, Spans)}) != 1:
        return [value for column in columns for value in to_list(column)]
    return concat(columns)


def concat(columns: Sequence[Column]) -> Column:
    """Lay columns end to end. Numbers stay uncopied where their types agree."""
    if len(columns) == 1:
        return columns[0]
    spans = [column for column in columns if isinstance(column, Spans)]
    field: Field | None = spans[0].field if len(spans) == len(columns) else None
    for column in spans:
        if field is not None and column.field is not field:
            field = unify(field, column.field)
    if field is None:
        return [value for column in columns for value in to_list(column)]
    return _join([column.cast(field.dtype) for column in spans], field)


def _join(columns: Sequence[Spans], field: Field) -> Spans:
    return Spans(
        field,
        np.concatenate([column.pieces for column in columns]),
        offsets.join([c.rows for c in columns], [len(c.pieces) for c in columns]),
        tuple(column.owners for column in columns),
    )
