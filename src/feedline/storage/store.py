"""The indexes of a source, read as one table."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from feedline.core import offsets
from feedline.core.columns import Table
from feedline.core.offsets import Array, Ints
from feedline.storage.column import Part, StoredColumn
from feedline.storage.files import File
from feedline.storage.index import Index, Unit

Decode = Callable[[str, bytes, Unit], Any]


def decode_json(codec: str, data: bytes, unit: Unit) -> Any:
    return json.loads(data)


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
        files = _Maps()
        self.columns = {
            name: StoredColumn(name, parts, firsts, files.get, decode)
            for name in dict.fromkeys(name for part in parts for name in part.columns)
        }

    def read(self, rows: Ints, names: Collection[str]) -> Table:
        return {name: self.columns[name].read(rows) for name in names}

    def unit_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.unit_bounds, rows, side="right") - 1

    def where(self, row: int) -> tuple[str, int]:
        """Return a row's file, and its number there, counting from 0 and counting bad rows."""
        at = int(self.unit_of(np.array([row]))[0])
        row -= int(self.unit_bounds[at])
        return str(self.units[at]), row + sum(bad[0] <= row for bad in self.indexes[at].bad)


class _Maps:
    """Maps each file once, for all the columns that point into it."""

    def __init__(self) -> None:
        self._maps: dict[str, Array | None] = {}
        self._lock = threading.Lock()

    def get(self, file: File) -> Array | None:
        with self._lock:
            if file.path not in self._maps:
                self._maps[file.path] = file.mapped()
            return self._maps[file.path]
