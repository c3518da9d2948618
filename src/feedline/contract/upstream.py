"""Read columns of a stage's inputs, whichever of them each item came from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, Protocol

import numpy as np

from feedline.data import columns, offsets
from feedline.data.chunk import LENGTH, Chunk, Level
from feedline.data.columns import Column, Spans, Table
from feedline.data.directory import Directory, Located, packed
from feedline.data.fields import Field, unify
from feedline.data.offsets import Array, Ints
from feedline.data.stream import Stream
from feedline.data.values import joined_keys
from feedline.errors import DataError
from feedline.util.clock import Clock
from feedline.util.turns import in_turns


class Node:
    """A stage, as far as its columns go."""

    stream: Stream

    def __init__(self, name: str, inputs: Sequence[Node]) -> None:
        self.name = name
        self.source_ids: list[int] = [each for stage in inputs for each in stage.source_ids]
        self.upstream = Upstream(inputs)
        self.clock = Clock()

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        """Return the named fields (None: all) of this stage's items, with a value for each row."""
        return self.upstream.read(chunk, names)


class Lookups(Node):
    """For a stage that changes what is known of items without reading them. See `Upstream`."""

    def sizes(self, chunk: Chunk, name: str) -> Array:
        return self.upstream.sizes(chunk, name)

    def values(self, chunk: Chunk, name: str) -> Array:
        return self.upstream.values(chunk, name)

    def tokens(self, chunk: Chunk) -> Ints:
        return self.upstream.tokens(chunk)

    def candidates(self) -> Iterator[Chunk]:
        return self.upstream.candidates()

    def located(self, name: str) -> Mapping[int, Located] | None:
        return self.upstream.located(name) if type(self).read is Node.read else None


def lookups(stage: Node) -> Lookups | Upstream:
    """Return what answers questions about a stage's items."""
    return stage if isinstance(stage, Lookups) else stage.upstream


def read(stage: Node, chunk: Chunk, names: Collection[str] | None) -> Table:
    """Return a stage's `read`, timed and checked."""
    return checked(stage, stage.clock.run(stage.read, chunk, names), chunk.row_count)


def checked(stage: Node, table: Any, rows: int) -> Table:
    """Refuse columns of another length than was asked for, which kernels would trust."""
    if not isinstance(table, Mapping):
        raise DataError(f"{stage} must give a dict of lists, but gave a {type(table).__name__}")
    found: Table = {}
    for name, column in table.items():
        if not isinstance(name, str):
            raise DataError(f"{stage} must name its fields with text, but one is {name!r}")
        if not isinstance(column, Spans | list):
            if isinstance(column, str | bytes | Mapping) or not np.iterable(column):
                raise DataError(f'{stage} must give a list for each field, but "{name}" is not one')
            column = list(column)
        if len(column) != rows:
            raise DataError(f'{stage} gave {len(column):,} values of "{name}" for {rows:,} rows')
        found[name] = column
    return found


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


class Completion(Protocol):
    """Makes fields for the inputs of a mix that lack them."""

    def read(
        self, parts: Sequence[tuple[Any, Chunk]], names: Collection[str] | None
    ) -> list[Table]: ...

    def origin(self, stage: Node, name: str) -> str: ...


class Upstream:
    """A stage's `self.upstream`, which answers questions about the samples of its inputs."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self._stages: list[Node] = []
        self._groups: dict[int, int] = {}
        self._inputs = inputs
        self.completion: Completion | None = None
        self._shared: dict[str, Field | None] = {}
        self._names: list[str] | None = None
        self._directories: dict[str, Directory | None] = {}
        self._route = np.zeros(0, np.int64)
        for stage in inputs:
            self.add(stage, stage.source_ids)

    def add(self, stage: Node, sources: Sequence[int]) -> None:
        """Send questions about these sources to `stage`."""
        if (needed := max(sources, default=-1) + 1) > len(self._route):
            self._route = np.concatenate([self._route, np.zeros(needed, np.int64)])
        self._route[list(sources)] = self._groups.setdefault(id(stage), len(self._stages))
        if len(self._groups) > len(self._stages):
            self._stages.append(stage)

    @property
    def level(self) -> Level:
        return self._stages[0].stream.level

    def split(self, chunk: Chunk) -> tuple[list[tuple[Node, Chunk]], Ints | None]:
        """Split a chunk among the inputs, as `partition` does."""
        chunk = chunk.lowered(self.level)
        if len(self._stages) == 1 or not len(chunk):
            return [(self._stages[0], chunk)], None
        sources = chunk.firsts(chunk.source)
        parts, places = partition(chunk, self._route.take(sources, mode="clip"))
        return [(self._stages[group], part) for group, part in parts], places

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        """Return the named fields (None: all), with one value for each row of the chunk."""
        if len(self._inputs) > 1 and (table := self._read_directly(chunk, names)):
            return table
        parts, places = self.split(chunk)
        if self.completion is None:
            tables = in_turns([partial(read, stage, part, names) for stage, part in parts])
        else:
            tables = self.completion.read(parts, names)
        if len(self._inputs) > 1 and self.level != "batches":
            # Or a batch's types would depend on which of the inputs it happens to hold.
            tables = [{n: self._widened(n, each) for n, each in table.items()} for table in tables]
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
            name: columns.take(columns.mixed([table[name] for table in tables]), places)
            for name in tables[0]
        }

    def sizes(self, chunk: Chunk, name: str) -> Array:
        """Return for each reference the length of a sequence field, or a number field's value."""
        if (lengths := self._lengths(chunk, name)) is not None:
            return lengths
        return self._ask(
            chunk, lambda stage, part: lookups(stage).sizes(part, self._like(stage, name))
        )

    def values(self, chunk: Chunk, name: str) -> Array:
        """Return for each reference the value of a small field, such as a label."""
        return self._ask(chunk, lambda stage, part: lookups(stage).values(part, name))

    def tokens(self, chunk: Chunk) -> Ints:
        """Return for each reference its number of tokens; 0 where that is not indexed."""
        if (lengths := self._lengths(chunk, "input_ids")) is not None:
            return lengths
        return self._ask(chunk, lambda stage, part: lookups(stage).tokens(part))

    def candidates(self) -> Iterator[Chunk]:
        """Yield the samples that are known to come through in some epoch."""
        for stage in self._stages:
            yield from lookups(stage).candidates()

    def located(self, name: str) -> Mapping[int, Located] | None:
        """Say where each source keeps a field, if it comes through just as it is stored."""
        found: dict[int, Located] = {}
        for stage in self._inputs:
            known = isinstance(stage, Lookups) or type(stage).read is Node.read
            if not (
                known and name in stage.stream.fields and (columns := lookups(stage).located(name))
            ):
                return None
            found.update(columns)
        return found or None

    def _like(self, stage: Node, name: str) -> str:
        """Name the field of an input that is as long as this one."""
        return self.completion.origin(stage, name) if self.completion else name

    def _widened(self, name: str, column: Column) -> Column:
        if name not in self._shared:
            fields = [stage.stream.fields.get(name) for stage in self._inputs]
            shared = reduce(lambda one, other: one and other and unify(one, other), fields)
            self._shared[name] = (shared or Field()) if len(set(fields)) > 1 else None
        return columns.widened(column, self._shared[name])

    def _directory(self, name: str) -> Directory | None:
        if name not in self._directories:
            # Packed rows are located only where a source has cut them itself.
            found = self.located(name) if self.level != "batches" else None
            self._directories[name] = Directory.of(found) if found else None
        return self._directories[name]

    def _lengths(self, chunk: Chunk, name: str) -> Ints | None:
        directory = self._directory(name) if len(self._inputs) > 1 else None
        if directory is None:
            return None
        return chunk.refs[:, LENGTH].copy() if self.level == "rows" else directory.lengths(chunk)

    def _read_directly(self, chunk: Chunk, names: Collection[str] | None) -> Table | None:
        if names is None:
            if self._names is None:
                self._names = [*{name: 0 for each in self._inputs for name in each.stream.fields}]
            names = self._names
        table: Table = {}
        for name, directory in [(name, self._directory(name)) for name in names]:
            if directory is None or (column := directory.read(chunk)) is None:
                return None
            table[name] = packed(column, chunk) if self.level == "rows" else column
        return table

    def _ask(self, chunk: Chunk, ask: Callable[[Node, Chunk], Array]) -> Array:
        if not len(chunk.refs):
            return np.empty(0, np.int64)
        parts, places = self.split(chunk)
        answers = in_turns([partial(ask, stage, part) for stage, part in parts])
        if places is None:
            # Not a view of the plan, which a plugin might change in place.
            return np.require(answers[0], requirements="O")
        return joined_keys(answers)[_inner(places, [part.bounds for _, part in parts])]


def _inner(places: Ints, bounds: Sequence[Ints | None]) -> Ints:
    """Turn the places of items into the places of what they hold."""
    joined = offsets.join(bounds, [0] * len(bounds))
    return places if joined is None else offsets.take(joined, places)[1]
