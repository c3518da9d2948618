"""Find one field of samples from many sources in a single call, with no sorting by source."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.data.chunk import LENGTH, START, Chunk
from feedline.data.columns import COUNT, Spans
from feedline.data.fields import Field, unify
from feedline.data.offsets import Ints


@dataclass(frozen=True)
class Located:
    """Where a source keeps a numeric field, in the arrays that the `resolve` kernel takes."""

    field: Field
    firsts: Ints
    table: Ints
    owner: Any


def packed(column: Spans, chunk: Chunk) -> Spans:
    """Cut a column of whole samples to the spans that a chunk means, and join those into rows."""
    assert chunk.packs is not None
    return column.crop(chunk.refs[:, START], chunk.refs[:, LENGTH]).merged(chunk.packs)


class Directory:
    def __init__(self, field: Field, columns: Mapping[int, Located]) -> None:
        self.field = field
        self._owners = (columns,)
        self._lines = np.zeros((max(columns) + 1, 3), np.int64)
        for source, each in columns.items():
            self._lines[source] = each.firsts.ctypes.data, each.table.ctypes.data, len(each.table)

    @classmethod
    def of(cls, columns: Mapping[int, Located]) -> Directory | None:
        """Return None where the sources' values could not be delivered as they are stored."""
        fields = {each.field for each in columns.values()}
        field: Field | None = next(iter(fields))
        for each in fields:
            field = field and unify(field, each)
        if field is None or (field.dtype != "int64" and len({f.dtype for f in fields}) > 1):
            return None
        return cls(field, columns)

    def read(self, chunk: Chunk) -> Spans | None:
        """Return None if any row needs its source's attention, as one in an unopened file does."""
        pieces = self._resolve(chunk, True)
        return None if pieces is None else Spans(self.field, pieces, None, self._owners)

    def lengths(self, chunk: Chunk) -> Ints | None:
        pieces = self._resolve(chunk, False) if self.field.shape else None
        return None if pieces is None else pieces[:, COUNT]

    def _resolve(self, chunk: Chunk, addressed: bool) -> Ints | None:
        from feedline.kernels.memory import resolve_mixed

        pieces = np.empty((len(chunk.refs), 3), np.int64)
        return pieces if resolve_mixed(self._lines, chunk.refs, pieces, addressed) else None
