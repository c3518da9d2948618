"""Find the samples that spoil a batch, and put filler in their place."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from feedline.batching.branches import Branch
from feedline.contract.bad_samples import blamed, check_allowed
from feedline.contract.order import first_pass
from feedline.contract.stage import Stage
from feedline.contract.upstream import lookups
from feedline.data import columns
from feedline.data.chunk import Chunk
from feedline.data.columns import Column, Spans, Table
from feedline.data.fields import find
from feedline.data.offsets import Mask
from feedline.data.values import numeric
from feedline.errors import DataError


@dataclass(frozen=True)
class Filled:
    table: Table
    filler: Mask
    """For each reference."""
    errors: list[DataError]


def with_filler(output: Stage, branch: Branch, batch: Chunk) -> Filled:
    """Read one item a row at a time. Unless bad samples are skipped, raise the first's error."""
    rows = batch.lowered("rows")
    found = [_row(output, rows[at : at + 1]) for at in range(len(rows))]
    tables = [table for table, _, _ in found]
    errors = [error for _, _, each in found for error in each]
    if None in tables:
        model = next(filter(None, tables), None) or next(sound_rows(output, branch), None)
        if model is None:
            raise DataError(f"{errors[0]}\n  No sound sample was found to shape filler after.")
        tables = [
            table or _filler(output, branch, rows[at : at + 1], model)
            for at, table in enumerate(tables)
        ]
    filled = [table or {} for table in tables]
    if not errors or any(table.keys() != filled[0].keys() for table in filled):
        # No one row is to blame. The fault has passed, or it comes again here.
        return Filled(output.read(batch, None), np.zeros(len(batch.refs), bool), [])
    table = {name: columns.concat([each[name] for each in filled]) for name in filled[0]}
    return Filled(table, np.concatenate([mask for _, mask, _ in found]), errors)


def sound_rows(output: Stage, branch: Branch) -> Iterator[Table]:
    """Yield the branch's first rows that can be read. Every rank finds the same, on any resume."""
    items = (chunk[at : at + 1] for chunk in first_pass(output) for at in range(len(chunk)))
    own = (
        item.lowered("rows") for item in islice(items, 10_000) if item.source[0] in branch.sources
    )
    for row in islice((rows[at : at + 1] for rows in own for at in range(len(rows))), 1000):
        with suppress(DataError):
            yield output.read(row, None)


def _row(output: Stage, row: Chunk) -> tuple[Table | None, Mask, list[DataError]]:
    count = len(row.refs)
    try:
        return output.read(row, None), np.zeros(count, bool), []
    except DataError as error:
        errors = {0: error}
    if row.packs is not None:
        # A pack leaves out the references that are marked bad, so try each one alone.
        alone = {at: _failure(output, row, np.arange(count) != at) for at in range(count)}
        bad = np.array([error is not None for error in alone.values()])
        if bad.any() and _failure(output, row, bad) is None:
            found = [_blamed(output, row, at, error) for at, error in alone.items() if error]
            # With no sound span, only another row can tell which fields there are.
            table = None if bad.all() else output.read(row.with_extra("bad", bad), None)
            return table, bad, found
    return None, np.ones(count, bool), [_blamed(output, row, 0, errors[0])]


def _failure(output: Stage, row: Chunk, left_out: Mask) -> DataError | None:
    try:
        output.read(row.with_extra("bad", left_out), None)
    except DataError as error:
        return error
    return None


def _blamed(output: Stage, row: Chunk, at: int, error: DataError) -> DataError:
    error = blamed(output, row, error, at)
    check_allowed(error, 0, output.context.runner)
    return error


def _filler(output: Stage, branch: Branch, row: Chunk, model: Table) -> Table:
    """Return zeros shaped like a sound row, of this row's planned length and group."""
    layout, length = branch.layout, None
    table: Table = {}
    for name, column in model.items():
        field = find(branch.fields, name)
        planned = name in layout.lengths or (field and field.is_ragged and not field.computed_by)
        size = None
        if planned or row.packs is not None:
            with suppress(DataError):
                size = lookups(output).sizes(row, name).sum()
        length = size if name == (*layout.lengths, "input_ids")[0] else length
        table[name] = _blank(column, size)
    for name in layout.aligned:
        if name in table and length is not None:
            table[name] = _blank(model[name], length)
    if layout.single in table:
        with suppress(DataError):
            key = lookups(output).values(row, layout.single)[:1]
            table[layout.single] = key.tolist() if key.dtype == object else Spans.of(key)
    return table


def _blank(column: Column, size: Any) -> Column:
    spans = column if isinstance(column, Spans) else numeric(column)
    if spans is None:
        return [type(column[0])() if isinstance(column[0], str | bytes) else None]  # type: ignore[index]
    if not spans.field.shape:
        return Spans.of(np.full(1, size or 0, columns.CARRIERS[spans.field.dtype]))
    lengths = spans.lengths if size is None else np.array([size], np.int64)
    field = spans.field
    if lengths[0] != spans.lengths[0]:
        field = replace(field, shape=(None, *field.shape[1:]))
    return Spans.made(field, 0, lengths)
