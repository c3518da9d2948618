"""The values of a filler row, shaped and typed so that the batch looks like any other."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from feedline.batching.branches import Branch
from feedline.contract.stage import Stage
from feedline.contract.upstream import lookups
from feedline.data.chunk import LENGTH, Chunk
from feedline.data.columns import Column, Spans, Table
from feedline.data.fields import find, ragged
from feedline.data.per_token import flags, ids_by_field
from feedline.data.values import is_tensor, numeric
from feedline.data.widths import WIDTH
from feedline.errors import DataError


def filler_row(output: Stage, branch: Branch, row: Chunk, model: Table, same_batch: bool) -> Table:
    """Return zeros shaped like a sound row, of this row's planned length and group."""
    layout, length = branch.layout, None
    table: Table = {}
    for name, column in model.items():
        field = find(branch.fields, name)
        planned = name in layout.lengths or (field and field.is_ragged and not field.computed_by)
        size = None
        if row.packs is not None:
            # Full rows are all as long as the model, whatever a transform has made of them.
            # But where their length changes, only a model from this batch has the present one.
            own_length = layout.padded or (WIDTH in row.extras and not same_batch)
            size = row.refs[:, LENGTH].sum() if own_length and name in layout.lengths else None
        elif planned:
            with suppress(DataError):
                size = lookups(output).sizes(row, name).sum()
        length = size if name == (*layout.lengths, "input_ids")[0] else length
        table[name] = [[None] * len(row.refs)] if name in layout.carried else _blank(column, size)
    for name in layout.aligned:
        if name in table and length is not None:
            table[name] = _blank(model[name], length)
    for name, ids in ids_by_field(tuple(model), layout.lengths).items():
        own, tokens, blank = flags(model[name]), flags(model.get(ids)), flags(table.get(ids))
        if own and tokens and blank and own.lengths[0] == tokens.lengths[0]:
            table[name] = _blank(own, blank.lengths[0])
    if layout.single in table:
        with suppress(DataError):
            key = lookups(output).values(row, layout.single)[:1]
            table[layout.single] = key.tolist() if key.dtype == object else Spans.of(key)
    return table


def _blank(column: Column, size: Any) -> Column:
    spans = column if isinstance(column, Spans) else numeric(column)
    if spans is None:
        return [type(column[0])() if isinstance(column[0], str | bytes) else None]  # type: ignore[index]
    lengths = spans.lengths if size is None else np.array([size], np.int64)
    if isinstance(column, list):
        # Typed as its neighbours are, since it joins their list and the batch is typed from that.
        value: Any = column[0]
        shape: Any = spans.field.shape and (int(lengths[0]), *spans.field.shape[1:])
        number = 0 if shape else size or 0
        if is_tensor(value):
            return [value.new_full(shape, number)]
        if hasattr(value, "dtype"):
            return [np.full(shape, number, value.dtype)[()]]
        if isinstance(value, list) and not lengths[0]:
            return [[]]
    if not spans.field.shape:
        return Spans.of(np.full(1, size or 0)).cast(spans.field.dtype)
    field = spans.field if lengths[0] == spans.lengths[0] else ragged(spans.field)
    return Spans.made(field, 0, lengths)
