"""One column of a store. Its values lie in indexes or data files, in many parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from feedline.data import columns, deferred
from feedline.data.columns import ADDRESS, CODES, COUNT, Column, Spans
from feedline.data.directory import Located
from feedline.data.fields import Field
from feedline.data.offsets import Array, Ints
from feedline.data.values import keys_of, sizes_of
from feedline.errors import DataError
from feedline.storage.files import File
from feedline.storage.index.copying import bytes_at, texts_at
from feedline.storage.index.file import Unit, damaged
from feedline.storage.index.reconcile import field_of, fields_of, reconcile
from feedline.storage.index.values import CODEC
from feedline.storage.index.writer import unit_bytes

# Words of a line of the table that the `resolve` kernel reads.
_UNIT, _ORIGIN = 5, 7


@dataclass(frozen=True, slots=True)
class Part:
    unit: Unit
    index: Array
    rows: int
    block: bool
    columns: dict[str, dict[str, Any]]


class StoredColumn:
    def __init__(
        self,
        name: str,
        parts: Sequence[Part],
        firsts: Ints,
        origin: Callable[[File], int],
        decode: Callable[[str, bytes, Unit], Any],
    ) -> None:
        self.name = name
        self._parts, self._firsts, self._origin, self._decode = parts, firsts, origin, decode
        self.field, self._entries = reconcile([part.columns.get(name) for part in parts])
        present = [entry for entry in self._entries if entry]
        kinds = fields_of(present)
        coded = any(entry.get("codec") or "arrow" in entry for entry in present)
        # Whether one call of the kernel gives the whole answer, whichever parts are asked for.
        self._uniform = not coded and self.field.kind != "object"
        if self.field.dtype != "int64":
            self._uniform &= len({kind.dtype for kind in kinds}) == 1
        lines = [self._line(*pair) for pair in zip(parts, self._entries, strict=True)]
        self._table = np.array(lines, np.int64)
        self._outside = self._table[:, _ORIGIN] == 0
        self._outside &= [bool(entry and "file" in entry) for entry in self._entries]
        self._unmapped = bool(self._outside.any())
        self._arrows: dict[int, Any] = {}
        if self.field.kind == "object":
            self.field = replace(self.field, filled=self._filled())

    def _filled(self) -> Field | None:
        """Return the column's type without its nulls, if that is numbers which Python keeps."""
        entries = []
        for part, entry in enumerate(self._entries):
            if entry and "arrow" in entry:
                if (found := self._spans(self._arrow(part)[:0])) is None:
                    return None
                entry = {**entry, "field": ["array", found.field.dtype, found.field.shape]}
            if entry and (entry.get("codec") or field_of(entry).dtype in ("", "uint64")):
                return None
            entries += [entry] if entry else []
        field = reconcile(entries)[0] if entries else Field()
        return replace(field, dtype=_as_python(field.dtype)) if field.kind == "array" else None

    @staticmethod
    def _line(part: Part, entry: dict[str, Any] | None) -> list[int]:
        if entry is None or "arrow" in entry:
            return [0, 0, 0, -1, 0, 1, 0, 0]
        index = part.index.ctypes.data
        place = [index + entry["pairs"], 0, 0, 0] if "pairs" in entry else [0, *entry["even"]]
        kind, dtype, shape = entry["field"]
        place += _code_and_unit(kind, dtype, tuple(shape), entry.get("codec"))
        if "file" not in entry:
            return [*place, len(part.index), index]
        size = part.unit.files[entry["file"]].size if part.unit.files else 2**62
        return [*place, size, index + entry["copy"] if "copy" in entry else 0]

    def located(self) -> Located | None:
        if self._uniform and self.field.kind == "array":
            return Located(self.field, self._firsts, self._table, self)
        return None

    def sizes(self, rows: Ints) -> Array:
        """Return lengths, or a number field's values. Those of arrays come from the index alone."""
        if self._uniform and self.field.shape:
            return self._resolve(rows)[0][:, COUNT]
        return sizes_of(self.read(rows), self.name)

    def read(self, rows: Ints) -> Column:
        return read_together([self], rows)[0]

    def keys(self, rows: Ints) -> Array:
        """Of sequences with nulls, return an array or None for each row, which is quick."""
        parts, there = self._locate(rows)[1], np.zeros(len(rows), bool)
        for part, chosen in _groups(parts, np.argsort(parts, kind="stable")):
            there[chosen] = bool(entry := self._entries[part])
            if entry and "arrow" in entry:
                valid = self._arrow(part).is_valid().take(rows[chosen] - self._firsts[part])
                there[chosen] = valid.to_numpy(zero_copy_only=False)
        keys, found = np.full(len(rows), None), self.read(rows[there])
        keys[there] = keys_of(found.as_plain(False) if isinstance(found, Spans) else found)
        return keys

    def _finish(self, rows: Ints, pieces: Ints, parts: Ints, owners: tuple[Any, ...]) -> Column:
        if self._uniform:
            return self._values(self.field, pieces, owners)
        order = np.argsort(parts, kind="stable")
        found = [
            self._of_part(part, rows[chosen], pieces[chosen], owners)
            for part, chosen in _groups(parts, order)
        ]
        joined = columns.concat(found) if found else []
        if isinstance(joined, Spans) and self.field.kind == "array":
            joined = replace(joined.cast(self.field.dtype), field=self.field)
        return columns.take(joined, np.argsort(order))

    def _of_part(self, part: int, rows: Ints, pieces: Ints, owners: tuple[Any, ...]) -> Column:
        entry, unit = self._entries[part], self._parts[part].unit
        if entry is None:
            return [None] * len(rows)
        if "arrow" in entry:
            return self._from_arrow(part, rows - self._firsts[part])
        if codec := entry.get("codec"):
            data = bytes_at(pieces)
            try:
                return [None if each is None else self._decode(codec, each, unit) for each in data]
            except ValueError as error:
                # Only what Feedline itself wrote is sure to have parsed once.
                if "file" in entry or codec not in ("json", CODEC):
                    raise
                raise damaged(f'field "{self.name}" of {unit}') from error
        field, nulls = field_of(entry), (pieces[:, COUNT] < 0).tolist()
        if field.kind != "array":
            return self._values(field, pieces, owners)
        if self.field.kind == "array":
            return Spans(field, pieces, None, owners).cast(self.field.dtype)
        # Beside nested values or nulls, numbers are plain Python too, in whichever part they lie.
        full = Spans(field, pieces[np.logical_not(nulls)], None, owners).as_plain()
        if self.field.filled and not any(nulls):
            return full.cast(_as_python(field.dtype))
        values = iter(full.tolist())
        return [None if null else next(values) for null in nulls]

    def _values(self, field: Field, pieces: Ints, owners: tuple[Any, ...]) -> Column:
        if field.kind == "array":
            return Spans(field, pieces, None, owners)
        if field.kind != "text":
            return bytes_at(pieces)
        try:
            return texts_at(pieces)
        except UnicodeDecodeError as error:
            raise DataError(f'field "{self.name}" is not UTF-8 text: {error}') from None

    def _arrow(self, part: int) -> Any:
        from feedline.storage.index.arrow import deserialize

        if part not in self._arrows:
            start, size = (self._entries[part] or {})["arrow"]
            self._arrows[part] = deserialize(self._parts[part].index[start : start + size])
        return self._arrows[part]

    def _from_arrow(self, part: int, rows: Ints) -> Column:
        from feedline.storage.index.arrow import to_python

        values = self._arrow(part)
        found = self._spans(values.take(rows)) if self.field.filled else None
        return to_python(values, rows, self.name) if found is None else found

    @staticmethod
    def _spans(values: Any) -> Spans | None:
        """Return numbers, or sequences of them, that hold no null."""
        from feedline.storage.index.arrow import flatten

        if (flat := flatten(values)) is None or flat[0].dtype in ("", "uint64"):
            return None
        field, data, counts = flat
        sizes = [len(values), *field.shape] if counts is None else [counts.sum(), *field.shape[1:]]
        steps = [size or 0 for size in sizes]
        return Spans.of(data.reshape(steps), counts).as_plain().cast(_as_python(field.dtype))

    def _resolve(self, rows: Ints) -> tuple[Ints, Ints]:
        from feedline.kernels.memory import resolve

        pieces, parts = np.empty((len(rows), 3), np.int64), np.empty(len(rows), np.int64)
        if (at := resolve(self._firsts, self._table, rows, pieces, parts)) >= 0:
            raise DataError(f'field "{self.name}" of row {rows[at]} is outside its file')
        return pieces, parts

    def _locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Resolve rows to addresses, giving one to each file that has none yet."""
        if self._unmapped:
            parts = np.searchsorted(self._firsts, rows, side="right") - 1
            for part in np.unique(parts[self._outside.take(parts, mode="clip")]).tolist():
                # In this order, since other threads read both without a lock.
                self._table[part, _ORIGIN] = self._origin(self._file(part))
                self._outside[part] = False
            self._unmapped = bool(self._outside.any())
        return self._resolve(rows)

    def _file(self, part: int) -> File:
        return self._parts[part].unit.files[(self._entries[part] or {})["file"]]


@lru_cache(1024)
def _code_and_unit(kind: Any, dtype: str, shape: Any, codec: str | None) -> tuple[int, int]:
    unit = unit_bytes(Field(kind, dtype, shape), codec)
    return CODES["uint8" if codec else dtype or "uint8"], unit


def read_together(stored: Sequence[StoredColumn], rows: Ints) -> list[Column]:
    """Read columns. Of a remote file, neighbouring values come in one request."""
    found = [(column, *column._locate(rows)) for column in stored]
    owners: tuple[Any, ...] = ()
    if deferred.in_use():
        # Arrays wait until it is known which parts of them the batch takes.
        owners = deferred.bring(
            [
                (pieces, pieces[:, ADDRESS] >= deferred.FIRST, column._table[parts, _UNIT])
                for column, pieces, parts in found
                if not (column._uniform and column.field.kind == "array")
            ]
        )
    return [each._finish(rows, pieces, parts, (each, *owners)) for each, pieces, parts in found]


def _as_python(dtype: str) -> str:
    return "float64" if "float" in dtype else "int64" if "int" in dtype else dtype


def _groups(parts: Ints, order: Ints) -> Iterator[tuple[int, Ints]]:
    """Cut `order`, which sorts by part, into each part's positions."""
    found, starts = np.unique(parts[order], return_index=True)
    return zip(found.tolist(), np.split(order, starts[1:]), strict=False)
