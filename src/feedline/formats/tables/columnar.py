"""Parquet and Arrow files, a bounded number of rows at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from feedline.data import offsets
from feedline.data.offsets import Array
from feedline.errors import DataError
from feedline.formats import compressed
from feedline.formats.tables.rows import Rows
from feedline.storage.files import File
from feedline.storage.index import arrow
from feedline.storage.index.writer import InFile, unit_bytes

_PART = 32 << 20


class ParquetPlan:
    """What a file's footer says of the columns that are asked for."""

    def __init__(self, file: File, stream: Any, fields: Collection[str] | None) -> None:
        reader = pq.ParquetFile(stream)
        self._meta, self.schema = reader.metadata, reader.schema_arrow
        self.names = self.schema.names
        self.kept = kept_names(file, self.names, fields)
        # By number, since a name with a dot in it would also select inside a struct.
        self._paths = reader.reader.column_paths
        self.leaves = [at for at, path in enumerate(self._paths) if path[0] in self.kept]
        self.groups = [self._meta.row_group(at) for at in range(self._meta.num_row_groups)]
        self.sizes = [sum(_size(group.column(at)) for at in self.leaves) for group in self.groups]
        _check_size(file, max(sum(self.sizes), self._meta.num_rows))

    def far_times(self, stream: Any, number: int) -> str | None:
        """Name a column of Spark's INT96 times that nanoseconds can't hold, as 9999-12-31."""
        for at in self.leaves:
            if self._meta.schema.column(at).physical_type != "INT96":
                continue
            coarse, fine = (
                pq.ParquetFile(stream, metadata=self._meta, coerce_int96_timestamp_unit=unit).reader
                for unit in ("us", "ns")
            )
            times = coarse.read_row_group(number, [at], use_threads=False)
            try:
                times.cast(fine.read_row_groups([], [at], use_threads=False).schema)
            except pa.ArrowInvalid:
                return str(self._paths[at][0])
        return None

    def batches(self, stream: Any, number: int, size: int, buffer: int) -> Iterator[Any]:
        """Yield a row group in batches of about `size` bytes, reading `buffer` bytes at a time."""
        group, paths, leaves = self.groups[number], self._paths, self.leaves
        # Repeated text stays a dictionary until it is known how large it will be.
        repeated = [paths[at][0] for at in leaves if _repeats(group.column(at), paths[at])]
        source = pq.ParquetFile(
            stream, metadata=self._meta, read_dictionary=repeated, buffer_size=buffer,
            pre_buffer=False, page_checksum_verification=True,
            coerce_int96_timestamp_unit="us" if self.far_times(stream, number) else "ns",
        )  # fmt: skip
        step = min(max(size * group.num_rows // max(self.sizes[number], 1), 1), 1 << 20)
        count = 0
        for batch in source.reader.iter_batches(step, [number], leaves, use_threads=False):
            batch.validate(full=True)
            count += len(batch)
            yield batch
        if count != group.num_rows:
            raise ValueError(f"row group {number} has {count:,} of its {group.num_rows:,} rows")


def read_parquet(file: File, fields: Collection[str] | None) -> Iterator[Rows]:
    with compressed.seekable(file) as stream, blamed(file, "Parquet"):
        plan, total = ParquetPlan(file, stream, fields), 0
        yield _no_rows(plan.schema, plan.kept)
        for number in range(len(plan.groups)):
            first = True
            for batch in plan.batches(stream, number, _PART, 1 << 20):
                _check_size(file, total := total + _decoded_size(batch))
                for part in _pieces(batch):
                    yield Rows(len(part), {name: part[name] for name in plan.kept}, block=first)
                    first = False


def misread_parquet(file: File, fields: Collection[str] | None) -> str | None:
    """Name a column of far times or of permuted tensors."""
    with compressed.seekable(file) as stream, blamed(file, "Parquet"):
        plan = ParquetPlan(file, stream, fields)
        far = (plan.far_times(stream, number) for number in range(len(plan.groups)))
        return permuted(_no_rows(plan.schema, plan.kept)) or next(filter(None, far), None)


def permuted(rows: Rows) -> str | None:
    """Name a column of tensors whose axes are stored in another order."""
    return next((name for name, each in rows.columns.items() if arrow.is_permuted(each.type)), None)


def _size(column: Any) -> int:
    """Estimate how large a column of a row group is when unpacked."""
    return int(max(column.total_uncompressed_size, 4 * column.num_values))


def _repeats(column: Any, path: list[str]) -> bool:
    small = column.total_uncompressed_size < 256 * column.num_values
    plain = not any("DELTA" in each for each in column.encodings)
    text = len(path) == 1 and column.physical_type == "BYTE_ARRAY"
    return bool(text and plain and small and column.has_dictionary_page)


def read_arrow(file: File, fields: Collection[str] | None) -> Iterator[Rows]:
    with compressed.seekable(file) as stream, blamed(file, "Arrow"):
        head = stream.read(6)
        stream.seek(0)
        mapped = file.mapped() if compressed.codec_of(file.read(0, 16)) is None else None
        source = stream if mapped is None else pa.py_buffer(mapped)
        if head == b"ARROW1":
            reader = pa.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(source)
        kept = kept_names(file, reader.schema.names, fields)
        yield _no_rows(reader.schema, kept)
        for run in _runs(file, (batch.select(kept) for batch in batches)):
            columns = {name: _column([batch[name] for batch in run], mapped) for name in kept}
            yield Rows(sum(map(len, run)), columns)


def _runs(file: File, batches: Iterable[Any]) -> Iterator[list[Any]]:
    """Group small batches, since every part of an index costs time when it is opened."""
    run, total, mark = [], 0, 0
    for batch in batches:
        batch.validate(full=True)
        _check_size(file, total + _decoded_size(batch))
        for part in _pieces(batch):
            run.append(part)
            if (total := total + _decoded_size(part)) - mark >= _PART or len(run) > 4096:
                yield run
                run, mark = [], total
    if run:
        yield run


def _column(chunks: list[Any], mapped: Array | None) -> Any:
    """Point at text and sequences that lie in the file as they are. The rest is copied."""
    chunks = list(map(arrow.plain, chunks))
    starts, counts = [], []
    for chunk in chunks:
        if mapped is None or (flat := arrow.flatten(chunk)) is None:
            return pa.chunked_array(chunks)
        field, data, lengths = flat
        start = data.ctypes.data - mapped.ctypes.data
        if field.is_number or not data.size or not 0 <= start <= len(mapped) - data.nbytes:
            return pa.chunked_array(chunks)
        counts.append(np.full(len(chunk), field.shape[0]) if lengths is None else lengths)
        steps = offsets.from_sizes(np.maximum(counts[-1], 0))[:-1]
        starts.append(start + steps * unit_bytes(field, None))
    return InFile(field, np.concatenate(starts), np.concatenate(counts))


def _check_size(file: File, size: int) -> None:
    # Columns of one repeated value, such as masks, shrink to nearly nothing in sound files too.
    compressed.check_unpacked(file, size, file.size, free=4 << 30)


def kept_names(file: File, names: list[str], fields: Collection[str] | None) -> list[str]:
    kept = [name for name in names if not fields or name in fields]
    for name, count in Counter(kept).items():
        if count > 1:
            raise DataError(
                f'{file} has {count} columns named "{name}". Rename them, or leave them out with '
                "the option fields."
            )
    return kept


def _no_rows(schema: Any, kept: list[str]) -> Rows:
    return Rows(0, {name: pa.nulls(0, schema.field(name).type) for name in kept}, schema.names)


def _decoded_size(batch: Any) -> int:
    size = len(batch)
    for values in batch.columns:
        if pa.types.is_dictionary(values.type) and arrow.is_bytes(values.type.value_type):
            lengths = pc.binary_length(values.dictionary.cast(pa.large_binary()))
            size += (pc.sum(lengths.take(values.indices)).as_py() or 0) + 4 * len(values)
        else:
            size += values.nbytes
    return int(size)


def _pieces(batch: Any) -> Iterator[Any]:
    size = _decoded_size(batch)
    step = len(batch) if size < 2 * _PART else _PART * len(batch) // size
    for start in range(0, len(batch), step := max(step, 1)):
        yield batch.slice(start, step)


@contextmanager
def blamed(file: File, format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise DataError(
            f"{file} cannot be read as {format}: {cause}\n  It is of another format, cut short "
            "or damaged. Check the stage's type, or copy the file again."
        ) from None
