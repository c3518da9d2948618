"""What `feedline find` can look for."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import pairwise, takewhile
from typing import cast

import numpy as np

from feedline.builder import Graph
from feedline.contract.bad_samples import bisected, sifted
from feedline.contract.early import distinct
from feedline.contract.expression import Expression
from feedline.contract.hooks import Joins
from feedline.contract.parts import paths
from feedline.contract.places import Places
from feedline.contract.source import Source
from feedline.contract.stage import Stage
from feedline.data import offsets
from feedline.data.chunk import LENGTH, WHOLE, Chunk
from feedline.data.offsets import Ints, Mask
from feedline.errors import DataError, Diagnostic, FeedlineError, KeyPath, SpecError, suggest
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


def by_expression(graph: Graph, text: str, only: Source | None) -> list[Search]:
    """Look for what an expression holds for, in each source whose samples get its fields."""
    ways = list(paths(graph.output))
    if only:
        ways = [each for each in ways if each[0] is only] or [[only]]
    try:
        tests = _tests(text, ways)
    except SpecError as error:
        found = error.diagnostics[0]
        raise FeedlineError("; ".join(filter(None, [found.message, found.help]))) from None
    graph.announce()
    return [_search(graph, source, test) for source, test in tests.items()]


class _Where(Stage):
    """Stands where a filter with the expression would, but outside the plan."""

    def __init__(self, stage: Stage, text: str) -> None:
        super().__init__("--where", None, [stage], stage.context)
        self.expression = Expression(self, text, test=True)

    def holds(self, chunk: Chunk) -> Mask:
        uncut = (chunk.refs[:, LENGTH] == WHOLE).all()
        whole, places = (chunk, np.arange(len(chunk))) if uncut else distinct(chunk)
        # Few at a time, since the fields may be long texts, or images to decode.
        numbers = all(f.is_number and not f.computed_by for f in self.expression.fields.values())
        bounds = offsets.every(1 << 20 if numbers else 1024, len(whole)).tolist()
        found = [sifted(self, whole[a:b], self.expression.values)[0] for a, b in pairwise(bounds)]
        return np.concatenate([np.empty(0, bool), *found])[places]

    def _finding(self, code: str, message: str, help: str, option: KeyPath) -> Diagnostic:
        return Diagnostic(code, f"{self} {message}", help)

    def __str__(self) -> str:
        return self.name


def _tests(text: str, ways: list[list[Stage]]) -> dict[Source, Callable[[Chunk], Mask]]:
    """Test each source's samples at the first stage on their way that has all the fields."""
    lacking: list[SpecError] = []

    @cache
    def after(stage: Stage) -> _Where | None:
        try:
            return _Where(stage, text)
        except SpecError as error:
            if error.diagnostics[0].code == "bad-expression":
                raise
            lacking.append(error)
            return None

    chosen: dict[Source, _Where] = {}
    for source, *later in ways:
        stages = [source, *takewhile(lambda each: each.stream.level == "samples", later)]
        for where in filter(None, map(after, stages)):
            chosen[cast(Source, source)] = where
            # Where the names are not known yet, a later stage may be the one that makes them.
            if where.expression.fields.keys() <= where.inputs[0].stream.fields.keys():
                break
    if not chosen:
        raise lacking[-1]
    for where in set(chosen.values()):
        where.expression.open(index=False)
    return {source: where.holds for source, where in chosen.items()}


def _search(graph: Graph, source: Source, test: Callable[[Chunk], Mask]) -> Search:
    """Look for the samples of a source that pass a test, as they are or joined to others."""
    joins = (each for each in graph.stages if isinstance(each, Joins) and each.other is source)
    if (join := next(joins, None)) is None:
        return Search(source, [source.id], lambda chunk: np.where(test(chunk), chunk.row, -1))

    def joined(chunk: Chunk) -> Ints:
        rows = _rows_of_other(join, chunk)
        matched = (rows >= 0).nonzero()[0]
        rows[matched[~test(Chunk.of(source.id, rows[matched]))]] = -1
        return rows

    return Search(source, join.source_ids, joined)


def _rows_of_other(join: Joins, chunk: Chunk) -> Ints:
    """A sample that cannot be read is never delivered, so it matches no row."""
    found = np.full(len(chunk), -1)
    for at, part, answer in bisected(join.rows_of_other, chunk) if len(chunk) else ():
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
