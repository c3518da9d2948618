"""Doubts about a CSV source's columns, from their indexed values."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data.columns import to_list
from feedline.data.offsets import Ints, Mask
from feedline.formats.tables import csv, csv_doubts, csv_types
from feedline.formats.tables.rows import Doubt
from feedline.storage.index.store import Store

_SAMPLED = 256
_SEARCHED_PARTS = 4
# Other marks for a missing value, a spreadsheet's errors, and numbers with separators.
_NO_WORD = re.compile(r"[-?.]|\\N|(?i:na|none|missing)|#[A-Z/0]+[!?]|[-+]?\d[\d,.\s]*")


def doubts(store: Store, options: csv.Options) -> Iterator[tuple[int, Doubt]]:
    """Yield each with the number of its file."""
    if len(store.indexes) > 1:
        yield from islice(_other_headers(store), 1)
    for name, column in store.columns.items():
        if column.field.kind == "text" and name not in options.types and store.rows:
            yield from islice(_stray_text(store, name, options), 1)


def _other_headers(store: Store) -> Iterator[tuple[int, Doubt]]:
    """Spark writes no header by default, so each of its files would name other columns."""
    seen: set[str] = set()
    for at, index in enumerate(store.indexes):
        names = {*index.meta["left_out"], *(index.parts[0]["columns"] if index.parts else ())}
        if seen and names and names.isdisjoint(seen):
            yield at, csv_doubts.OTHER_HEADER
        seen |= names


def _stray_text(store: Store, name: str, options: csv.Options) -> Iterator[tuple[int, Doubt]]:
    def look(rows: Ints) -> tuple[Any, Mask, Mask]:
        """Return the cells, which of them are numbers, and which are other text."""
        cells = np.array([each or "" for each in to_list(store.columns[name].read(rows))], object)
        written = pa.array(cells, pa.large_string())
        numbers: Any = csv_types.declared(written, "float", options.decimal)[0]
        valid = numbers.is_valid().to_numpy(zero_copy_only=False)
        return cells, valid, ~valid & (cells != "")

    sample = np.unique(np.linspace(0, store.rows - 1, _SAMPLED, dtype=np.int64))
    cells, numbers, text = look(sample)
    others = (each.strip() for each in cells[text])
    words = sum(each not in csv_types.MISSING and not _NO_WORD.fullmatch(each) for each in others)
    if numbers.sum() < max(3 * words, 1) or words > 1 + numbers.sum() // 10:
        return
    for at, first, count in islice(_text_parts(store, name), _SEARCHED_PARTS):
        cells, _, text = look(store.unit_bounds[at] + np.arange(first, first + count))
        if text.any():
            row = int(text.argmax())
            line = csv.line_of(store.units[at].files[0], options, first + row)
            message = f'line {line} has {cells[row][:40]!r} in "{name}", so its numbers stay text'
            help = (
                f"for numbers, set types: {{{name}: float}}, under which NA and the like are None "
                f"and other text is a bad row; for text, set types: {{{name}: text}}"
            )
            yield at, Doubt("text-among-numbers", message, help)


def _text_parts(store: Store, name: str) -> Iterator[tuple[int, int, int]]:
    """Yield the file, first row and size of each part in which a column is not all numbers."""
    for at, index in enumerate(store.indexes):
        first = 0
        for part in index.parts:
            if part["rows"] and name in part["columns"] and "text" not in part["columns"][name]:
                yield at, first, part["rows"]
            first += part["rows"]
