"""What a cache holds for one source: a run of indexes, each of consecutive rows.

Only sound rows are stored. An index's `meta` has its "rows", the "bad" ones among them, "why" the
first of those are bad, and which fields are "wide": int64, though stored narrower. Since the first
release it also has its "revision", the plugins' "code", and the bad rows to "retry" at each load.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from feedline.contract import Chunk
from feedline.contract.bad_samples import bisected
from feedline.contract.hooks import CACHE_REVISION
from feedline.data import columns, offsets
from feedline.data.columns import Column, Spans, Table
from feedline.data.directory import Located
from feedline.data.fields import Field
from feedline.data.offsets import Array, Ints
from feedline.data.values import keys_of, sizes_of
from feedline.errors import DataError
from feedline.storage.index import values as encoding
from feedline.storage.index.file import Index, Unit
from feedline.storage.index.store import Store
from feedline.storage.index.writer import Encoded, IndexWriter

_RUN_BYTES = 16 << 20
_MOST_EXPLAINED = 200
_UNIT = Unit([], name="the cache")


def fill(
    out: IndexWriter,
    rows: Chunk,
    read: Callable[[Chunk], Table],
    on_bad: Callable[[Chunk, DataError, int], None],
    code: str,
) -> None:
    """Write the values of some rows. `on_bad` is told of each bad one, and how many there are."""
    bad: list[int] = []
    retry: list[int] = []
    why: list[str] = []
    wide: set[str] = set()
    start, size = 0, 16
    while start < len(rows):
        tables, used = [], 0
        for first, run, found in bisected(read, rows[start : start + size], start):
            if isinstance(found, DataError):
                bad.append(first)
                retry += [first] * bool(system_error(found))
                why += [str(found)[:1000]] * (len(why) < _MOST_EXPLAINED)
                on_bad(run, found, len(bad))
            else:
                tables.append(found)
        if tables and tables[0]:
            encoded = {}
            for name, column in _joined(tables).items():
                encoded[name] = kept = _encoded(name, column, wide)
                if isinstance(kept, Spans):
                    used += int(kept.lengths.sum()) * kept.inner * 4
                else:
                    used += sum(len(each or "") for each in kept.values)
            out.add(len(column), encoded)
        # Runs grow until they hold enough to be worth a call, by what the data alone decides.
        start, size = start + size, max(min(8 * size, 4096, size * _RUN_BYTES // (used + 1)), 1)
    out.meta = {"rows": len(rows), "bad": bad, "why": why, "wide": sorted(wide)}
    out.meta |= {"revision": CACHE_REVISION, "code": code, "retry": retry}


def system_error(error: BaseException | None) -> OSError | None:
    """Return the `OSError` behind an error, if any. What it met may be different another time."""
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def _joined(tables: Sequence[Table]) -> Table:
    for table in tables:
        if differing := table.keys() ^ tables[0].keys():
            raise DataError(f'"{min(differing)}" is in only some samples')
    return {name: columns.concat([table[name] for table in tables]) for name in tables[0]}


def _encoded(name: str, column: Column, wide: set[str]) -> Spans | Encoded:
    try:
        kept = encoding.encode(name, column)
    except TypeError as error:
        raise DataError(
            f'cannot store "{name}", which holds {error}. It stores numbers, arrays, tensors, '
            "text, bytes, dates and times, and lists and dicts of those."
        ) from None
    if isinstance(kept, Spans) and (narrow := encoding.narrowed(kept)) is not kept:
        wide.add(name)
        return narrow
    return kept


class Stored:
    def __init__(self, indexes: Sequence[Index]) -> None:
        self.store = Store([_UNIT] * len(indexes), indexes, encoding.decode)
        starts = offsets.from_sizes([index.meta["rows"] for index in indexes]).tolist()
        pairs = list(zip(starts, (index.meta for index in indexes), strict=False))
        self.bad = np.array([at + row for at, meta in pairs for row in meta["bad"]], np.int64)
        self._why: dict[int, str] = {
            at + row: why
            for at, meta in pairs
            for row, why in zip(meta["bad"], meta["why"], strict=False)
        }
        wide = {name for index in indexes for name in index.meta["wide"]}
        self.fields: dict[str, Field] = {}
        for name, column in self.store.columns.items():
            field = column.field
            if field.kind == "object":
                field = Field()
            elif name in wide and "int" in field.dtype:
                field = replace(field, dtype="int64")
            self.fields[name] = field
        self._wide = wide

    def why(self, row: int) -> str:
        return self._why.get(row, "it could not be computed")

    def read(self, rows: Ints, name: str) -> Column:
        rows, field = self._places(rows), self.fields[name]
        if field.kind != "unknown":
            column = self.store.columns[name].read(rows)
            return column.cast(field.dtype) if isinstance(column, Spans) else column
        # The runs differ in type or shape, and each gives its values as they were stored.
        stores, bounds = self._runs
        runs = np.searchsorted(bounds, rows, side="right") - 1
        values: list[object] = [None] * len(rows)
        for run in np.unique(runs).tolist():
            if (stored := stores[run].columns.get(name)) is None:
                raise DataError(f'"{name}" is in only some samples')
            places = (runs == run).nonzero()[0]
            column = stored.read(rows[places] - bounds[run])
            if isinstance(column, Spans) and name in self._wide and "int" in column.field.dtype:
                column = column.cast("int64")
            for place, value in zip(places.tolist(), columns.to_list(column), strict=True):
                values[place] = value
        return values

    def sizes(self, rows: Ints, name: str) -> Array:
        if self.fields[name].shape:
            return self.store.columns[name].sizes(self._places(rows))
        return sizes_of(self.read(rows, name), name)

    def any(self, name: str) -> bool:
        """Whether a field of numbers is other than 0 in some row."""
        rows = self.store.rows
        runs = (np.arange(at, min(at + (1 << 20), rows)) for at in range(0, rows, 1 << 20))
        return any(keys_of(self.store.columns[name].read(run)).any() for run in runs)

    def located(self, name: str) -> Located | None:
        found = self.store.columns[name].located() if name in self.fields else None
        return None if found is None or len(self.bad) else replace(found, field=self.fields[name])

    def _places(self, rows: Ints) -> Ints:
        return rows - np.searchsorted(self.bad, rows) if len(self.bad) else rows

    @cached_property
    def _runs(self) -> tuple[list[Store], Ints]:
        stores = [
            Store([_UNIT], [replace(index, parts=[part])], encoding.decode)
            for index in self.store.indexes
            for part in index.parts
        ]
        return stores, offsets.from_sizes([store.rows for store in stores])
