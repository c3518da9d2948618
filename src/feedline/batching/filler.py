"""Find the samples that spoil a batch, and put filler in their place."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.batching.branches import Branch
from feedline.builder import Graph
from feedline.data import columns
from feedline.data.chunk import Chunk
from feedline.data.columns import Column, Spans, Table
from feedline.data.fields import find
from feedline.data.offsets import Mask
from feedline.data.values import numeric
from feedline.errors import DataError
from feedline.plan.planner import Reader
from feedline.runner.schedule import start_of


@dataclass(frozen=True)
class Salvaged:
    table: Table
    filler: Mask
    """For each reference."""
    errors: list[DataError]


class Skips:
    """One rank's bad samples. Each counts once, however many rows or epochs it spoils."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._seen: set[str] = set()

    def add(self, error: DataError) -> None:
        if str(error) in self._seen:
            return
        if len(self._seen) >= self._limit:
            message = f"{error}\n  That is more bad samples than runner.max_errors ({self._limit})."
            raise DataError(message) from error.__cause__
        self._seen.add(str(error))
        logging.getLogger("feedline").warning("replaced by filler: %s", error)


def salvage(graph: Graph, branch: Branch, batch: Chunk) -> Salvaged:
    """Read one item a row at a time. Unless bad samples are skipped, raise the first's error."""
    rows = batch.lowered("rows")
    found = [_row(graph, rows[at : at + 1]) for at in range(len(rows))]
    tables = [table for table, _, _ in found]
    errors = [error for _, _, each in found for error in each]
    if None in tables:
        model = next(filter(None, tables), None) or next(sound_rows(graph, branch), None)
        if model is None:
            raise DataError(f"{errors[0]}\n  No sound sample was found to shape filler after.")
        tables = [
            table or _filler(graph, branch, rows[at : at + 1], model)
            for at, table in enumerate(tables)
        ]
    filled = [table or {} for table in tables]
    if not errors or any(table.keys() != filled[0].keys() for table in filled):
        # No one row is to blame. The fault has passed, or it comes again here.
        return Salvaged(graph.output.read(batch, None), np.zeros(len(batch.refs), bool), [])
    table = {name: columns.concat([each[name] for each in filled]) for name in filled[0]}
    return Salvaged(table, np.concatenate([mask for _, mask, _ in found]), errors)


def sound_rows(graph: Graph, branch: Branch) -> Iterator[Table]:
    """Yield the branch's first rows that can be read. Every rank finds the same, on any resume."""
    reader, tried = Reader(start_of(graph, 0).place), 0
    for _ in range(10_000):
        if tried > 1000 or not len(rows := reader.read(1).lowered("rows")):
            return
        if rows.source[0] in branch.sources:
            for at in range(len(rows)):
                tried += 1
                with suppress(DataError):
                    yield graph.output.read(rows[at : at + 1], None)


def _row(graph: Graph, row: Chunk) -> tuple[Table | None, Mask, list[DataError]]:
    count = len(row.refs)
    try:
        return graph.output.read(row, None), np.zeros(count, bool), []
    except DataError as error:
        errors = {0: error}
    if row.packs is not None:
        # A pack leaves out the references that are marked bad, so try each one alone.
        alone = {at: _failure(graph, row, np.arange(count) != at) for at in range(count)}
        bad = np.array([error is not None for error in alone.values()])
        if bad.any() and _failure(graph, row, bad) is None:
            found = [_blamed(graph, row, at, error) for at, error in alone.items() if error]
            # With no sound span, only another row can tell which fields there are.
            table = None if bad.all() else graph.output.read(row.with_extra("bad", bad), None)
            return table, bad, found
    return None, np.ones(count, bool), [_blamed(graph, row, 0, errors[0])]


def _failure(graph: Graph, row: Chunk, left_out: Mask) -> DataError | None:
    try:
        graph.output.read(row.with_extra("bad", left_out), None)
    except DataError as error:
        return error
    return None


def _blamed(graph: Graph, row: Chunk, at: int, error: DataError) -> DataError:
    where = graph.context.sources[row.source[at]].at(int(row.row[at]))
    blamed = error if str(error).startswith(where) else DataError(f"{where}: {error}")
    if blamed is not error:
        blamed.__cause__ = error.__cause__
    if graph.context.runner.on_error == "raise":
        raise blamed from blamed.__cause__
    return blamed


def _filler(graph: Graph, branch: Branch, row: Chunk, model: Table) -> Table:
    """Return zeros shaped like a sound row, of this row's planned length and group."""
    layout, length = branch.layout, None
    table: Table = {}
    for name, column in model.items():
        field = find(branch.fields, name)
        planned = name in layout.lengths or (field and field.is_ragged and not field.computed_by)
        size = None
        if planned or row.packs is not None:
            with suppress(DataError):
                size = graph.output.sizes(row, name).sum()
        length = size if name == (*layout.lengths, "input_ids")[0] else length
        table[name] = _blank(column, size)
    for name in layout.aligned:
        if name in table and length is not None:
            table[name] = _blank(model[name], length)
    if layout.single in table:
        with suppress(DataError):
            key = graph.output.values(row, layout.single)[:1]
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
