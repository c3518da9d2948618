"""`OUTPUT-00000.parquet`, with a column for each field."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.contract import register
from feedline.contract.writer import Part, Unfit, Writer
from feedline.data.columns import Table
from feedline.data.offsets import Ints
from feedline.export.writers._arrow import REFUSALS, converted
from feedline.export.writers._common_types import Common, widened

_ROW_GROUP = 32 << 20
_HELP = "Give it one type with a map stage, or leave it out."


@register("parquet")
class Parquet(Writer):
    names = r".*\.parquet"

    def encode(self, table: Table, numbers: Ints) -> Any:
        arrays = {}
        for name, column in table.items():
            try:
                arrays[name] = converted(column)
            except REFUSALS as error:
                raise Unfit(
                    f'field "{name}" does not fit a Parquet column: {error}. {_HELP}'
                ) from None
        return pa.table(arrays)

    def write(self, part: Part, pieces: Iterator[Any], folder: Path) -> None:
        # A file has one schema, which its last row may yet widen, so the rows wait on disk.
        with tempfile.TemporaryFile(dir=folder) as spill:
            try:
                common, count = Common(), 0
                for piece in pieces:
                    common.add(piece)
                    pickle.dump(piece, spill, 5)
                    count += 1
                spill.seek(0)
                tables = (pickle.load(spill) for _ in range(count))
                _write(folder / f"{part.name}.parquet", common.schema(), tables)
            except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
                raise Unfit(f"a field does not fit a Parquet column: {error}. {_HELP}") from None


def _write(path: Path, schema: Any, tables: Iterator[Any]) -> None:
    # Dictionaries only cost time on text and blobs, which seldom repeat, and zstd finds the rest.
    with (
        path.open("wb") as stream,
        pq.ParquetWriter(stream, schema, compression="zstd", use_dictionary=False) as out,
    ):
        held: list[Any] = []
        size = 0
        for table in tables:
            held += widened(table, schema)
            if (size := size + table.nbytes) >= _ROW_GROUP:
                out.write_table(pa.Table.from_batches(held))
                held, size = [], 0
        if held:
            out.write_table(pa.Table.from_batches(held))
