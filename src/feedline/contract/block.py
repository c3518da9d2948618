"""Consecutive rows of a streamed file, in memory, with the types of the stream's first block."""

from __future__ import annotations

import io
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.data import columns
from feedline.data.columns import Column, Spans, Table
from feedline.data.fields import Field, Fields
from feedline.data.offsets import Array, Ints
from feedline.data.values import sizes_of
from feedline.errors import DataError
from feedline.formats.streamed.cuts import Cut
from feedline.storage.index.convert import as_python, converted
from feedline.storage.index.file import Index, Unit
from feedline.storage.index.store import Store
from feedline.storage.index.writer import IndexWriter, InFile


class Block:
    """Rows are numbered from 0, and the bad ones count. Any thread may read the others."""

    count: int
    first: int
    """The number in the file of its first row; after a span's start above 0, counted from there."""
    starts: Ints | None
    """In a section that is `by_line`, the byte at which each row starts."""
    bad: Mapping[int, str]
    """What is wrong with each bad row."""
    unknown: Sequence[str] = ()
    """Keys that the first block did not have, and that are passed over."""
    digest: str
    next: Any
    """The bookmark of the following block; None if this is known to be the section's last."""
    reached: int
    """About how far into the file's stored bytes reading has come."""
    nbytes: int
    fields: Fields
    names: Sequence[str]
    """All the fields that the file has here, whether or not they were read."""

    def __init__(self, cut: Cut, unit: Unit, decode: Callable[[str, bytes, Unit], Any]) -> None:
        self.first, self.starts, self.digest = cut.first, cut.starts, cut.digest
        self.next, self.reached = cut.next, cut.reached
        self.count = 0
        bad = self.bad = {}
        for part in cut.parts:
            for before, (after, _, cause) in enumerate(part.bad):
                bad[self.count + after + before] = cause
            self.count += part.count + len(part.bad)
        self.names = list({n: None for part in cut.parts for n in (*part.names, *part.columns)})
        index = _in_memory(cut)
        self.nbytes = index.data.nbytes + (0 if cut.starts is None else cut.starts.nbytes)
        self.unit, self.store = unit, Store([unit], [index], decode)
        self.fields = {name: column.field for name, column in self.store.columns.items()}
        self._unparsed = np.array(sorted(bad), np.int64)
        self._converted: dict[str, Column] = {}

    def read(self, rows: Ints, names: Collection[str] | None) -> Table:
        """Return the named fields (None: all) of rows that are not bad."""
        rows = self._stored(rows)
        return {
            name: self._column(rows, name) for name in (self.fields if names is None else names)
        }

    def sizes(self, rows: Ints, name: str) -> Array:
        rows, stored = self._stored(rows), self.store.columns.get(name)
        if stored and stored.field == self.fields[name]:
            return stored.sizes(rows)
        return sizes_of(self._column(rows, name), name)

    def has_only_empty_lists(self, name: str) -> bool:
        field = self.fields[name]
        if not (field.filled or field).is_ragged:
            return False
        column = self._all_of(name)[0]
        return not (column.lengths.any() if isinstance(column, Spans) else any(column))

    def conform(self, fields: Fields, typed: bool, advice: str) -> None:
        """Take on these fields. Rows that would change are bad. A `typed` file may be refused."""
        self.unknown = [name for name in self.fields if name not in fields]
        have, self.fields = self.fields, fields
        if not self.store.rows:
            return
        bad = dict(self.bad)
        for name, field in fields.items():
            if typed and name not in have:
                raise DataError(
                    f'{self.unit} has no field "{name}", which the first file has. Leave it out '
                    "with the option fields, or read the files without stream: true."
                )
            if have.get(name) == field or _takes_anything(field):
                continue
            if name in have or field.kind == "array":
                for row, cause in self._convert(name, have.get(name), typed).items():
                    bad.setdefault(row, f"{cause}. {advice}")
        self.bad = dict(sorted(bad.items()))

    def _convert(self, name: str, have: Field | None, typed: bool) -> dict[int, str]:
        column, causes = self._all_of(name)
        found = converted(column, field := self.fields[name])
        field = field.filled or field
        if typed and found.foreign:
            have = have and (have.filled or have)
            raise DataError(
                f'{self.unit}: field "{name}" is {have} here, but {field} in the first file. Give '
                "the files one type, or leave the field out with the option fields."
            )
        self._converted[name] = found.column
        if isinstance(found.column, Spans):
            self.nbytes += found.column.pieces.nbytes + found.column.owners[0].nbytes
        for at, value in found.failed.items():
            unfit = f"{_shown(value)}, which does not fit {field}, its type in the first block"
            causes.setdefault(at, f'field "{name}" is {unfit}')
        places = np.delete(np.arange(self.count), self._unparsed)[list(causes)].tolist()
        return dict(zip(places, causes.values(), strict=True))

    def _all_of(self, name: str) -> tuple[Column, dict[int, str]]:
        """Return a column, and why some of its values, which are then None, cannot be decoded."""
        rows = np.arange(self.store.rows)
        with suppress(DataError):
            return self._column(rows, name), {}
        values, causes = [], {}
        for at in rows.tolist():
            try:
                values += as_python(self._column(rows[at : at + 1], name))
            except DataError as error:
                values.append(None)
                causes[at] = str(error).rstrip(".")
        return values, causes

    def _stored(self, rows: Ints) -> Ints:
        """Return the places of rows among those that could be parsed."""
        rows = np.ascontiguousarray(rows, np.int64)
        return rows - np.searchsorted(self._unparsed, rows) if len(self._unparsed) else rows

    def _column(self, rows: Ints, name: str) -> Column:
        if name in self._converted:
            return columns.take(self._converted[name], rows)
        if name not in self.store.columns:
            return [None] * len(rows)
        found = self.store.columns[name].read(rows)
        return as_python(found) if _takes_anything(self.fields[name]) else found


def _takes_anything(field: Field) -> bool:
    return field.kind == "object" and not field.filled


def _shown(value: Any) -> str:
    return "null or missing" if value is None else reprlib.repr(value)


def _in_memory(cut: Cut) -> Index:
    """Write a block as an index is written, so that it gives the same values."""
    out = IndexWriter(stream := io.BytesIO(), checksum=False)
    if any(isinstance(each, InFile) for part in cut.parts for each in part.columns.values()):
        out.keep([cut.data])
    for part in cut.parts:
        if part.count:
            found = {
                name: replace(each, file=None) if isinstance(each, InFile) else each
                for name, each in part.columns.items()
            }
            out.add(part.count, found)
    return Index("", np.frombuffer(stream.getvalue(), np.uint8), **out.footer())
