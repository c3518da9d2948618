"""Read columns of a stage's inputs, whichever of them each item came from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from feedline.core import columns, offsets
from feedline.core.chunk import Chunk, Level
from feedline.core.columns import Table
from feedline.core.offsets import Array, Ints
from feedline.errors import DataError

if TYPE_CHECKING:
    from feedline.core.stage import Stage


def partition(chunk: Chunk, groups: Ints) -> tuple[list[tuple[int, Chunk]], Ints | None]:
    """Split items by group. Also return where each stands in the parts laid end to end."""
    from feedline.kernels.grouping import ranks

    sizes = np.bincount(groups)
    present = sizes.nonzero()[0].tolist()
    if len(present) < 2:
        return [(group, chunk) for group in present], None
    places = ranks(groups, sizes)
    order = np.empty_like(places)
    order[places] = np.arange(len(places))
    ordered, ends = chunk.take(order), offsets.from_sizes(sizes).tolist()
    return [(group, ordered[ends[group] : ends[group + 1]]) for group in present], places


class Upstream:
    """The inputs of a stage, seen as one. A source's id tells which input holds it."""

    def __init__(self, inputs: Sequence[Stage]) -> None:
        self._stages: list[Stage] = []
        self._groups: dict[int, int] = {}
        self._route = np.zeros(0, np.int64)
        for stage in inputs:
            self.add(stage, stage.source_ids)

    def add(self, stage: Stage, sources: Sequence[int]) -> None:
        """Send questions about these sources to `stage`."""
        if (needed := max(sources, default=-1) + 1) > len(self._route):
            self._route = np.concatenate([self._route, np.zeros(needed, np.int64)])
        self._route[list(sources)] = self._groups.setdefault(id(stage), len(self._stages))
        if len(self._groups) > len(self._stages):
            self._stages.append(stage)

    @property
    def level(self) -> Level:
        return self._stages[0].stream.level

    def split(self, chunk: Chunk) -> tuple[list[tuple[Stage, Chunk]], Ints | None]:
        """Split a chunk among the inputs, as `partition` does."""
        chunk = chunk.lowered(self.level)
        if len(self._stages) == 1 or not len(chunk):
            return [(self._stages[0], chunk)], None
        sources = chunk.firsts(chunk.source)
        parts, places = partition(chunk, self._route.take(sources, mode="clip"))
        return [(self._stages[group], part) for group, part in parts], places

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        """Return the named fields (None: all), with one value for each row of the chunk."""
        parts, places = self.split(chunk)
        tables = [stage.clock.run(stage.read, part, names) for stage, part in parts]
        if places is None:
            return tables[0]
        for (stage, _), table in zip(parts, tables, strict=True):
            if differing := table.keys() ^ tables[0].keys():
                raise DataError(
                    f'field "{min(differing)}" is in only one of "{parts[0][0].name}" and '
                    f'"{stage.name}", which are mixed. Leave it out, with `fields` on the source '
                    "or `keep` on a collate stage."
                )
        places = _inner(places, [part.batches for _, part in parts])
        return {
            name: columns.take(columns.concat([table[name] for table in tables]), places)
            for name in tables[0]
        }

    def sizes(self, chunk: Chunk, name: str) -> Array:
        """Return for each reference the length of a sequence field, or a number field's value."""
        return self._ask(chunk, lambda stage, part: stage.sizes(part, name))

    def values(self, chunk: Chunk, name: str) -> Array:
        """Return for each reference the value of a small field, such as a label."""
        return self._ask(chunk, lambda stage, part: stage.values(part, name))

    def tokens(self, chunk: Chunk) -> Ints:
        """Return for each reference its number of tokens; 0 where that is not indexed."""
        return self._ask(chunk, lambda stage, part: stage.tokens(part))

    def candidates(self) -> Iterator[Chunk]:
        for stage in self._stages:
            yield from stage.candidates()

    def _ask(self, chunk: Chunk, ask: Callable[[Stage, Chunk], Array]) -> Array:
        if not len(chunk.refs):
            return np.empty(0, np.int64)
        parts, places = self.split(chunk)
        answers = [ask(stage, part) for stage, part in parts]
        if places is None:
            return answers[0]
        return np.concatenate(answers)[_inner(places, [part.bounds for _, part in parts])]


def _inner(places: Ints, bounds: Sequence[Ints | None]) -> Ints:
    """Turn the places of items into the places of what they hold."""
    joined = offsets.join(bounds, [0] * len(bounds))
    return places if joined is None else offsets.take(joined, places)[1]
