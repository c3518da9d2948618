"""`OUTPUT-00000.parquet`, with a column for each field."""

from __future__ import annotations

import datetime
import itertools
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.contract import register
from feedline.contract.writer import Part, Unfit, Writer
from feedline.data import offsets
from feedline.data.columns import Column, Spans, Table
from feedline.data.offsets import Ints
from feedline.data.values import numeric

_ROW_GROUP = 32 << 20
_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_HELP = "Give it one type with a map stage, or leave it out."


@register("parquet")
class Parquet(Writer):
    names = r".*\.parquet"

    def encode(self, table: Table, numbers: Ints) -> Any:
        arrays = {}
        for name, column in table.items():
            try:
                arrays[name] = _arrow(column)
            except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
                raise Unfit(
                    f'field "{name}" does not fit a Parquet column: {error}. {_HELP}'
                ) from None
        return pa.table(arrays)

    def write(self, part: Part, pieces: Iterator[Any], folder: Path) -> None:
        # A file has one schema, which its last row may yet widen, so the rows wait on disk.
        with tempfile.TemporaryFile(dir=folder) as spill:
            try:
                schema, count = pa.schema([]), 0
                for piece in pieces:
                    schema = pa.unify_schemas([schema, piece.schema], promote_options="permissive")
                    pickle.dump(piece, spill, 5)
                    count += 1
                spill.seek(0)
                tables = (pickle.load(spill) for _ in range(count))
                _write(folder / f"{part.name}.parquet", schema, tables)
            except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
                raise Unfit(f"a field does not fit a Parquet column: {error}. {_HELP}") from None


def _write(path: Path, schema: Any, tables: Iterator[Any]) -> None:
    # Dictionaries only cost time on text and blobs, which seldom repeat, and zstd finds the rest.
    with (
        path.open("wb") as stream,
        pq.ParquetWriter(stream, schema, compression="zstd", use_dictionary=False) as out,
    ):
        held, size = [schema.empty_table()], 0
        for table in tables:
            held.append(table)
            if (size := size + table.nbytes) >= _ROW_GROUP:
                out.write_table(pa.concat_tables(held, promote_options="permissive"))
                held, size = held[:1], 0
        if held[1:]:
            out.write_table(pa.concat_tables(held, promote_options="permissive"))


def _arrow(column: Column) -> Any:
    if not isinstance(column, Spans):
        shaped = all(getattr(value, "ndim", 0) for value in column)
        if (spans := numeric(column) if shaped else None) is None:
            return _inferred(list(map(_plain, column)))
        column = spans
    if column.field.dtype == "bfloat16":
        column = column.cast("float32")
    values, shape = pa.array(column.flat().reshape(-1)), column.field.shape
    for size in reversed(shape[column.field.is_ragged :]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    if not column.field.is_ragged:
        return values
    bounds = offsets.from_sizes(column.lengths)
    if bounds[-1] >= 2**31:
        return pa.LargeListArray.from_arrays(bounds, values)
    return pa.ListArray.from_arrays(bounds.astype(np.int32), values)


def _plain(value: Any) -> Any:
    plain = value.tolist() if hasattr(value, "tolist") else value
    # A time that Python cannot hold would become a bare count.
    return value if type(plain) is int and isinstance(value, _TIMES) else plain


def _inferred(values: list[Any]) -> Any:
    if not any(issubclass(kind, _TIMES) for kind in set(map(type, values))):
        return pa.array(values)
    # In one array, Arrow would force every time into the unit of the first.
    runs = [pa.table({"value": list(run)}) for _, run in itertools.groupby(values, type)]
    return pa.concat_tables(runs, promote_options="permissive")["value"].combine_chunks()
