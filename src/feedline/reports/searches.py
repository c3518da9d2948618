"""What `feedline find` can look for."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from feedline.builder import Graph
from feedline.contract.bad_samples import bisected
from feedline.contract.hooks import Joins
from feedline.contract.places import Places
from feedline.contract.source import Source
from feedline.data.chunk import Chunk
from feedline.data.offsets import Array, Ints, Mask
from feedline.errors import DataError, FeedlineError, suggest
from feedline.reports.finding import Search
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
    places = Places(source)
    if not (files := list(range(len(places.units))) if file is None else places.files(file)):
        names = {str(u) if "/" in (file or "") else str(u).rpartition("/")[2] for u in places.units}
        raise FeedlineError(f'{source} has no file "{file}"; {suggest(file, names, "Files")}')
    numbers = np.array([min(row, 2**62)])
    if places.bounds and not any(len(places.rows(at, numbers)) for at in files):
        raise _no_row(places, files, row)
    is_wanted = places.test(dict.fromkeys(files, numbers))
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


def _no_row(places: Places, files: list[int], row: int) -> FeedlineError:
    source, bounds, unit = places.source, places.bounds, places.units[files[0]]
    lasts = [bounds[at + 1] - 1 for at in files if bounds[at + 1] > bounds[at]]
    most = max((source.where(last)[1] + 1 for last in lasts), default=0)
    place = f" of {unit}" if len(files) == 1 and unit.files else ""
    why = f"{'the longest file' if len(files) > 1 else 'it'} has {plural(most, 'row')}"
    why = "it is a bad row, which was left out" if row < most else f"{why}, counted from 0"
    return FeedlineError(f"{source} has no row {row}{place}: {why}")
