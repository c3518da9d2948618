"""What `feedline find` can look for."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from feedline.builder import Graph
from feedline.contract.bad_samples import bisected
from feedline.contract.file_source import FileSource
from feedline.contract.hooks import Joins
from feedline.contract.indexed import IndexedSource
from feedline.contract.rounds import BY_BYTE, FILE_SHIFT
from feedline.contract.source import Source
from feedline.data.chunk import Chunk
from feedline.data.offsets import Array, Ints, Mask
from feedline.errors import DataError, FeedlineError, suggest
from feedline.reports.finding import Search
from feedline.storage.index.file import Unit
from feedline.util.words import plural


def source_named(graph: Graph, name: str) -> Source:
    """Return a source of the output, which may be one that a join only looks rows up in."""
    sources = {each.name: each for each in graph.stages if isinstance(each, Source)}
    if name not in sources:
        help = suggest(name, sources, "Sources")
        raise FeedlineError(f'the output "{graph.output.name}" has no source "{name}"; {help}')
    return sources[name]


def by_row(graph: Graph, source: Source, row: int, file: str | None) -> Search:
    """Look for a row as `peek` numbers it: in the files that `file` names, or else in each."""
    if isinstance(source, FileSource) and source.streamed:
        is_wanted = _in_stream(source, row, _files(source, source.listed, file))
    else:
        is_wanted = _in_index(source, row, file)
    return _search(graph, source, lambda chunk: is_wanted(chunk.row))


def _search(graph: Graph, source: Source, test: Callable[[Chunk], Mask]) -> Search:
    """Look for the samples of a source that pass a test, as they are or joined to others."""
    joins = (each for each in graph.stages if isinstance(each, Joins) and each.other is source)
    if (join := next(joins, None)) is None:
        return Search(source, [source.id], lambda chunk: np.where(test(chunk), chunk.row, -1))

    def joined(chunk: Chunk) -> Ints:
        rows = _answers(join.rows_of_other, chunk, -1)
        matched = (rows >= 0).nonzero()[0]
        rows[matched[~test(Chunk.of(source.id, rows[matched]))]] = -1
        return rows

    return Search(source, join.source_ids, joined)


def _answers(ask: Callable[[Chunk], Array], chunk: Chunk, bad: int | bool) -> Array:
    """A sample that cannot be read is never delivered, so it gets the answer `bad`."""
    found = np.full(len(chunk), bad)
    for at, part, answer in bisected(ask, chunk) if len(chunk) else ():
        if not isinstance(answer, DataError):
            found[at : at + len(part)] = answer
        elif answer.transient:
            raise answer
    return found


def _files(source: Source, units: Sequence[Unit], name: str | None) -> list[int]:
    """Return the units that a path names: in full, from the working folder, or by its end."""
    if name is None:
        return list(range(len(units)))
    names = [[str(unit), *map(str, unit.files)] for unit in units]
    implied = getattr(source, "implied_suffix", "")
    for typed in name, name + implied:
        whole = {typed, str(Path(typed).absolute())}
        if found := [at for at, each in enumerate(names) if whole.intersection(each)]:
            return found
        end = "/" + typed.removeprefix("./")
        if found := [at for at, each in enumerate(names) if any(n.endswith(end) for n in each)]:
            return found
    near = {each[0] if "/" in name else each[0].rpartition("/")[2] for each in names}
    raise FeedlineError(f'{source} has no file "{name}"; {suggest(name, near, "Files")}')


def _in_index(source: Source, row: int, file: str | None) -> Callable[[Ints], Mask]:
    if isinstance(source, IndexedSource):
        units, bounds = source.store.units, source.store.unit_bounds.tolist()
    elif source.rows is None:
        _files(source, [], file)
        return lambda rows: rows == row
    else:
        units, bounds = _own_files(source, source.rows)
    files, wanted, most = _files(source, units, file), [], 0
    for at in files:
        if not (rows := range(bounds[at], bounds[at + 1])):
            continue
        most = max(most, source.where(rows[-1])[1] + 1)
        # Bad rows have numbers in the file but no place in the index, so the row may come earlier.
        rows = rows[: row + 1]
        if source.where(rows[-1])[1] > row:
            rows = rows[: bisect_left(rows, row, key=lambda each: source.where(each)[1]) + 1]
        wanted += [rows[-1]] * (source.where(rows[-1])[1] == row)
    if not wanted:
        place = f" of {units[files[0]]}" if len(files) == 1 and units[files[0]].files else ""
        why = f"{'the longest file' if len(files) > 1 else 'it'} has {plural(most, 'row')}"
        why = "it is a bad row, which was left out" if row < most else f"{why}, counted from 0"
        raise FeedlineError(f"{source} has no row {row}{place}: {why}")
    found = np.array(wanted)
    return lambda rows: np.isin(rows, found)


def _own_files(source: Source, rows: int) -> tuple[list[Unit], list[int]]:
    """Return the files of a source that keeps no list of them, and the bounds of their rows."""
    units, bounds = [], [0]
    while (first := bounds[-1]) < rows:
        units.append(Unit([], name=(name := source.where(first)[0])))
        bounds.append(bisect_left(range(rows), True, first, key=_differs(source, name)))
    return units, bounds


def _differs(source: Source, name: str) -> Callable[[int], bool]:
    return lambda row: source.where(row)[0] != name


def _in_stream(source: FileSource, row: int, files: list[int]) -> Callable[[Ints], Mask]:
    chosen = np.zeros(len(source.listed), bool)
    chosen[files] = row < BY_BYTE

    @cache
    def by_byte(file: int) -> int:
        start = source.line_start(source.listed[file], row)
        return -1 if start is None else file << FILE_SHIFT | BY_BYTE | start

    def is_wanted(rows: Ints) -> Mask:
        inside = chosen[rows >> FILE_SHIFT]
        entered = np.unique(rows[inside & (rows & BY_BYTE > 0)] >> FILE_SHIFT).tolist()
        numbered = inside & (rows % (1 << FILE_SHIFT) == row)
        return numbered | np.isin(rows, np.array(list(map(by_byte, entered)), np.int64))

    return is_wanted
