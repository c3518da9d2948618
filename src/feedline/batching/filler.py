"""Find the samples that spoil a batch, and put filler in their place."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from feedline.batching.blanks import filler_row
from feedline.batching.branches import Branch, branches
from feedline.contract.bad_samples import blamed, check_allowed, where
from feedline.contract.order import first_pass
from feedline.contract.stage import Stage
from feedline.contract.upstream import Upstream, read
from feedline.data import columns, offsets
from feedline.data.chunk import Chunk
from feedline.data.columns import Table
from feedline.data.offsets import Mask
from feedline.errors import DataError

_Found = tuple[Table | None, Mask, list[DataError]]


@dataclass(frozen=True)
class Filled:
    table: Table
    filler: Mask
    """For each reference."""
    errors: list[DataError]


def with_filler(output: Stage, branch: Branch, batch: Chunk) -> Filled:
    """Read one item that has bad samples. Unless those are skipped, raise the first's error."""
    route = _from_batched_map(output, batch)
    if not route:
        return _by_row(output, branch, batch, output)
    # A function of whole batches, such as mixup, is never given a part of one.
    mapped, below = route[0], route[0].inputs[0]
    rows = np.arange(batch.row_count)
    batch = batch.with_extra(
        "place", rows if batch.packs is None else rows.repeat(offsets.sizes(batch.packs))
    )
    try:
        given = Filled(below.read(batch, None), np.zeros(len(batch.refs), bool), [])
    except DataError:
        given = with_filler(below, _branch_of(below, batch), batch)
    if given.filler.any():
        batch = batch.with_extra("bad", given.filler)
    try:
        table = _fed([mapped], given.table).read(batch, None)
    except DataError as error:
        message = f"in the batch that starts at {where(output, batch)}: {error}"
        error = blamed(output, batch, error).reworded(message)
        check_allowed(error, 0, output.context.runner)
        model, alone = _model(output, branch, error), batch.lowered("rows")
        tables = [filler_row(output, branch, alone[at : at + 1], model, False) for at in rows]
        table = {name: columns.concat([each[name] for each in tables]) for name in model}
        return Filled(
            table,
            np.ones(len(batch.refs), bool),
            [*given.errors, *[error] * len(rows)][: len(rows)],
        )
    rest = _fed(route[1:], table) if route[1:] else None
    try:
        return replace(given, table=rest.read(batch, None) if rest else table)
    except DataError:
        found = _by_row(rest or output, branch, batch, output)
    known = {error.where for error in given.errors}
    errors = given.errors + [error for error in found.errors if error.where not in known]
    return Filled(found.table, given.filler | found.filler, errors)


def _from_batched_map(output: Stage, batch: Chunk) -> list[Stage]:
    """Return the stages from the last map that takes this batch whole, if any, to the output."""
    route = [output]
    while route[0].inputs and route[0].upstream.level == "batches":
        if route[0].type_name == "map" and route[0].config.batched:
            return route
        route.insert(0, next(s for s in route[0].inputs if batch.source[0] in s.source_ids))
    return []


def _branch_of(stage: Stage, batch: Chunk) -> Branch:
    return next(each for each in branches(stage, check=False) if batch.source[0] in each.sources)


def _fed(route: list[Stage], table: Table) -> Stage:
    """Return a copy of the last stage of a route, whose first reads `table` and not its input."""

    def read(chunk: Chunk, names: Collection[str] | None) -> Table:
        rows = chunk.lowered("rows").firsts(chunk.extras["place"])
        return {n: columns.take(c, rows) for n, c in table.items() if names is None or n in names}

    stage = copy.copy(route[0].inputs[0])
    stage.read = read  # type: ignore[method-assign]
    for each in route:
        below, stage = stage, copy.copy(each)
        stage.upstream = Upstream([below])
    return stage


def _model(output: Stage, branch: Branch, error: DataError) -> Table:
    if (model := next(sound_rows(output, branch), None)) is None:
        raise DataError(
            f"{error}\n  Filler copies the shape of a valid sample, and none was found."
        )
    return model


def _by_row(reader: Stage, branch: Branch, batch: Chunk, output: Stage) -> Filled:
    """`reader` gives this batch's rows as `output` would."""
    runs, found = zip(*_runs(reader, batch.lowered("rows")), strict=True)
    tables = [table for table, _, _ in found]
    errors = [error for _, _, each in found for error in each]
    if None in tables:
        neighbour = _row_of(next(filter(None, tables), {}), 0)
        model = neighbour or _model(output, branch, errors[0])
        tables = [
            table or filler_row(output, branch, run, model, bool(neighbour))
            for run, table in zip(runs, tables, strict=True)
        ]
    filled = [table or {} for table in tables]
    if not errors or any(table.keys() != filled[0].keys() for table in filled):
        # No one row is to blame. The fault has passed, or it comes again here.
        return Filled(reader.read(batch, None), np.zeros(len(batch.refs), bool), [])
    table = {name: columns.concat([each[name] for each in filled]) for name in filled[0]}
    return Filled(table, np.concatenate([mask for _, mask, _ in found]), errors)


def _runs(reader: Stage, rows: Chunk) -> Iterator[tuple[Chunk, _Found]]:
    """Read spoiled rows in short runs, and one by one only where a run fails.

    Halving would take fewer reads, but would decode a sample again at each level.
    """
    size = math.isqrt(len(rows))
    for run in (rows[at : at + size] for at in range(0, len(rows), size)):
        if len(run) > 1:
            with suppress(DataError):
                yield run, (read(reader, run, None), np.zeros(len(run.refs), bool), [])
                continue
        for row in (run[at : at + 1] for at in range(len(run))):
            yield row, _row(reader, row)


def sound_rows(output: Stage, branch: Branch, mend: bool = False) -> Iterator[Table]:
    """Yield the branch's first rows that can be read. Every rank finds the same, on any resume.

    Behind a function of whole batches, every batch may be spoiled. `mend` goes on into those.
    """
    spoiled = []
    items = (chunk[at : at + 1] for chunk in first_pass(output) for at in range(len(chunk)))
    own = (item for item in islice(items, 10_000) if item.source[0] in branch.sources)
    for part in islice((part for item in own for part in _parts(output, item)), 1000):
        try:
            yield from map(partial(_row_of, output.read(part, None)), range(part.row_count))
        except DataError:
            spoiled += [part] * (mend and part.batches is not None)
    for batch in spoiled:
        with suppress(DataError):
            found = with_filler(output, branch, batch)
            sound = np.flatnonzero(batch.lowered("rows").totals(found.filler) == 0)
            yield from map(partial(_row_of, found.table), sound)


def _row_of(table: Table, at: int) -> Table:
    return {name: columns.take(each, np.full(1, at)) for name, each in table.items()}


def _parts(output: Stage, item: Chunk) -> Iterator[Chunk]:
    """Split an item into the smallest parts that may be read."""
    parts = item if _from_batched_map(output, item) else item.lowered("rows")
    return (parts[at : at + 1] for at in range(len(parts)))


def _row(output: Stage, row: Chunk) -> _Found:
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
