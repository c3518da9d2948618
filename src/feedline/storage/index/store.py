"""The indexes of a source, read as one table."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from feedline.data import offsets, pages
from feedline.data.columns import Table
from feedline.data.deferred import Region
from feedline.data.offsets import Array, Ints
from feedline.storage.cache import check_unchanged
from feedline.storage.files import File
from feedline.storage.index.column import Part, StoredColumn, read_together
from feedline.storage.index.file import Index, Unit
from feedline.storage.unmapped import Unmapped
from feedline.util import sample_json
from feedline.util.threads import new_lock

Decode = Callable[[str, bytes, Unit], Any]


def decode_json(codec: str, data: bytes, unit: Unit) -> Any:
    return sample_json.parse(data, "surrogatepass")


class Store:
    """Rows are numbered through all units. A data file is opened when it is first read."""

    def __init__(
        self, units: Sequence[Unit], indexes: Sequence[Index], decode: Decode = decode_json
    ) -> None:
        self.units, self.indexes = units, indexes
        self.unit_bounds = offsets.from_sizes(
            [sum(part["rows"] for part in index.parts) for index in indexes]
        )
        self.rows = int(self.unit_bounds[-1])
        parts = [
            Part(unit, index.data, **part)
            for unit, index in zip(units, indexes, strict=True)
            for part in index.parts
        ]
        firsts = offsets.from_sizes([part.rows for part in parts])
        self.blocks: Ints = np.unique(firsts[[*(part.block for part in parts), True]])
        """The offsets of the files or row groups that hold any rows."""
        parts = [part for part in parts if part.rows] or parts
        firsts = offsets.from_sizes([part.rows for part in parts])
        files = _Maps(units)
        self.columns = {
            name: StoredColumn(name, parts, firsts, files.origin, decode)
            for name in dict.fromkeys(name for part in parts for name in part.columns)
        }

    def read(self, rows: Ints, names: Collection[str]) -> Table:
        found = read_together([self.columns[name] for name in names], rows)
        return dict(zip(names, found, strict=True))

    def unit_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.unit_bounds, rows, side="right") - 1

    def where(self, row: int) -> tuple[str, int]:
        """Return a row's file, and its number there, counting from 0 and counting bad rows."""
        at = int(self.unit_of(np.array([row]))[0])
        row -= int(self.unit_bounds[at])
        return str(self.units[at]), row + sum(bad[0] <= row for bad in self.indexes[at].bad)


class _Maps:
    """Maps each file once, for all the columns that point into it."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self._units = units
        self._maps: dict[File, tuple[int, Array | Region]] = {}
        self._lock = new_lock()

    def origin(self, file: File) -> int:
        """Return the address of a file's first byte."""
        with self._lock:
            if file not in self._maps:
                self._maps[file] = self._placed(file)
            return self._maps[file][0]

    def _placed(self, file: File) -> tuple[int, Array | Region]:
        data = file.mapped()
        check_unchanged(file)
        if data is not None:
            pages.read_exactly(address := data.ctypes.data, len(data))
            return address, data
        if type(file) is not File:
            return (region := Region(file)).origin, region
        rest, region = self._rest
        return region.origin + rest.starts[file], region

    @cached_property
    def _rest(self) -> tuple[Unmapped, Region]:
        rest = Unmapped([file for unit in self._units for file in unit.files if type(file) is File])
        return rest, Region(rest)
