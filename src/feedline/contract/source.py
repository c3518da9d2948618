"""What all sources share: slices, shuffles, and reading by row number."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import nullcontext
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from feedline.contract.declared import check_fields, conformed, is_plugin, json_safe
from feedline.contract.stage import Context, Stage, StageConfig
from feedline.contract.stalls import watched
from feedline.contract.upstream import Lookups, checked
from feedline.data import offsets
from feedline.data.chunk import Chunk
from feedline.data.columns import Table, take
from feedline.data.fields import ANY, Field, Fields
from feedline.data.offsets import Array, Ints
from feedline.data.stream import Stream
from feedline.data.values import keys_of, sizes_of
from feedline.errors import DataError, FeedlineError, suggest
from feedline.plan.step import Step
from feedline.spec.model import Count, Options
from feedline.util.keys import random_key

Share = Annotated[float, pydantic.Field(ge=0, le=1)]


def visit_of(epoch: int, pass_: int) -> int:
    # The stride is odd and large, so that no epoch's passes meet another's.
    return (epoch * 663_608_943 + pass_) % 2**30


def lane_turn(size: int, lanes: int) -> int:
    # Coprime, so that even a source of one row comes round to every lane.
    return next(m for m in itertools.count(size) if math.gcd(m, lanes) == 1)


def lane_places(step: Step, size: int, count: int) -> Ints:
    """Return a lane's next places in a pass: place i of pass p is lane (i + p * m) mod L's."""
    lanes = step.lanes
    first = (step.lane - step.pass_ * lane_turn(size, lanes)) % lanes + step.position * lanes
    return np.arange(first, min(first + count * lanes, size), lanes)


class Blocks(Options):
    blocks: Count = pydantic.Field(description="Files or row groups that are shuffled together.")


class Source(Lookups, Stage):
    """A source whose rows can be read by number.

    Set `rows` in `open`, and write `read_rows`. The base class adds slices, shuffles, resume and
    ranks.
    """

    class Config(StageConfig):
        fields: list[str] | None = pydantic.Field(
            None, min_length=1, description="Read only these fields."
        )
        shuffle: bool | Blocks = pydantic.Field(
            False,
            description="true: a new order of all rows on each pass. {blocks: N}: a new order of "
            "the files or row groups, with the rows of N of them shuffled together.",
        )
        slice: list[Share] | None = pydantic.Field(
            None,
            min_length=2,
            max_length=2,
            description="The fractions [from, to] of the rows to use, cut before shuffling.",
        )
        slice_seed: int | None = pydantic.Field(
            None, description="Cut the slice from a fixed random order, made from this seed alone."
        )

        @pydantic.model_validator(mode="after")
        def _check_slice(self) -> Self:
            if self.slice and self.slice[0] >= self.slice[1]:
                raise ValueError("slice is [from, to], and from must be the smaller")
            if self.slice is None and self.slice_seed is not None:
                raise ValueError("slice_seed needs a slice, such as slice: [0, 0.9]")
            return self

    kind = "source"
    incidental = frozenset({"fields"})

    fields: Fields = {ANY: Field()}
    """A `Field` for each name. Set it in `open`, or on the class so that validation knows it.
    Numbers are given the declared type, and a row that does not fit it is a bad sample."""
    rows: int | None = None
    """The number of rows. Set it in `open`."""
    bad_rows = 0
    """How many rows were left out at indexing, under `on_error: skip`."""

    def __init__(self, name: str, config: Any, inputs: Any, context: Context) -> None:
        super().__init__(name, config, inputs, context)
        self.id = len(context.sources)
        self.source_ids = [self.id]
        context.sources.append(self)

    # What a source provides.

    def read_rows(self, rows: Ints, names: Collection[str] | None) -> Table:
        """Return the named fields (None: all) of these rows, which ascend and never repeat.

        It is called on several threads at once.
        """
        raise self.fault("bad-plugin", "cannot be read", "write read_rows(self, rows, names)")

    def row_sizes(self, rows: Ints, name: str) -> Array:
        return sizes_of(_read(self, rows, [name])[name], name)

    def identity(self) -> str:
        """Return a digest of the data, so that a state from other data is refused."""
        return ""

    def blocks(self) -> Ints:
        """Return the offsets of the runs of rows that are cheap to read together."""
        return offsets.every(1024, self.rows or 0)

    def files_of(self, rows: Ints) -> Ints:
        """Return the number of each row's file."""
        return np.zeros(len(rows), np.int64)

    def where(self, row: int) -> tuple[str, int]:
        """Return a row's file, and its number there."""
        return self.name, row

    # The stage contract.

    def describe(self) -> Stream:
        if is_plugin(self):
            check_fields(self, self.fields)
        fields = self._offered()
        if self.config.fields:
            for at, name in enumerate(self.config.fields):
                if name not in fields and ANY not in fields:
                    help = suggest(name, fields, "Fields") + self.hint(name)
                    raise self.fault("unknown-field", f'has no field "{name}"', help, "fields", at)
            fields = {name: fields.get(name) or fields[ANY] for name in self.config.fields}
        size = None if self.rows is None else len(self._kept())
        return Stream("samples", fields, size, blocks=isinstance(self.config.shuffle, Blocks))

    def hint(self, name: str) -> str:
        """Return a sentence, with a space before it, on why a field may be missing."""
        return ""

    def signature(self) -> dict[str, Any]:
        rows = self.rows and int(self.rows)
        data = {"rows": rows, "digest": json_safe(self, "identity", self.identity())}
        if self.bad_rows:
            data["bad_rows"] = self.bad_rows
        return {**super().signature(), "data": data}

    def plan(self, step: Step, count: int) -> Chunk | None:
        size, shuffle = len(self._kept()), self.config.shuffle
        if not len(places := lane_places(step, size, count)):
            return None
        if shuffle is True:
            from feedline.kernels.random import permute

            places = permute(step.shared_key, size, places)
        elif shuffle:
            slot, key = (self.name, "blocks"), step.shared_key
            places = by_blocks(step, slot, key, self.__block_bounds, shuffle.blocks, places)
        return Chunk.of(self.id, self._rows_at(places), self.visit(step))

    @staticmethod
    def visit(step: Step) -> int:
        return visit_of(step.epoch.number, step.pass_)

    def candidates(self) -> Iterator[Chunk]:
        size = len(self._kept())
        for start in range(0, size, 1 << 18):
            yield Chunk.of(self.id, self._rows_at(np.arange(start, min(start + (1 << 18), size))))

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        foreign = self.type_name == "python" or is_plugin(self)
        with watched(self, chunk) if foreign else nullcontext():
            return _read(self, chunk.row, self.config.fields if names is None else names)

    def sizes(self, chunk: Chunk, name: str) -> Array:
        try:
            return self.row_sizes(chunk.row, name)
        except DataError:
            for row in chunk.row.tolist():
                try:
                    self.row_sizes(np.array([row]), name)
                except DataError as error:
                    raise error.at(self.at(row), self.name) from None
            raise

    def values(self, chunk: Chunk, name: str) -> Array:
        return keys_of(self.read(chunk, [name])[name])

    def tokens(self, chunk: Chunk) -> Ints:
        field = self.stream.fields.get("input_ids")
        if field is None or not field.shape:
            return np.zeros(len(chunk), np.int64)
        return self.sizes(chunk, "input_ids")

    def at(self, row: int) -> str:
        """Say where a row is, for a message."""
        file, number = self.where(row)
        return f"{self}, row {number}" + (f" of {file}" if file != self.name else "")

    def _offered(self) -> Fields:
        """Return all that the option `fields` may name."""
        return self.fields

    def _kept(self) -> range:
        rows = self.rows or 0
        if self.config.slice is None:
            return range(rows)
        return range(*(round(Fraction(str(share)) * rows) for share in self.config.slice))

    def _rows_at(self, places: Ints) -> Ints:
        """Turn places in the slice into row numbers."""
        kept = self._kept()
        if self.config.slice_seed is None:
            return places + kept.start if kept.start else places
        if self.config.shuffle is True:
            return self._drawn(places)
        return self.__subset[places]

    def _drawn(self, places: Ints) -> Ints:
        from feedline.kernels.random import permute

        key = random_key("slice", self.config.slice_seed)
        return permute(key, self.rows or 0, places + self._kept().start)

    # With two underscores, since a released plugin may use the name with one.
    @cached_property
    def __subset(self) -> Ints:
        return np.sort(self._drawn(np.arange(len(self._kept()))))

    def __block_bounds(self) -> Ints:
        kept = self._kept()
        if self.config.slice_seed is None:
            return np.clip(self.blocks(), kept.start, kept.stop) - kept.start
        return np.searchsorted(self.__subset, self.blocks())


def by_blocks(
    step: Step, slot: Hashable, key: int, blocks: Callable[[], Ints], together: int, places: Ints
) -> Ints:
    """Return what stands at ascending places once blocks are permuted, and shuffled in groups."""
    from feedline.kernels.random import permute

    made = step.epoch.scratch.get(slot)
    if made is None or made[0] != key:
        bounds = np.unique(blocks())
        order = permute(key, len(bounds) - 1, np.arange(len(bounds) - 1))
        made = key, bounds[order], offsets.from_sizes(offsets.sizes(bounds)[order])
        step.epoch.scratch[slot] = made
    _, starts, ends = made
    groups = ends[offsets.every(together, len(starts))]
    first, last = np.searchsorted(groups, places[[0, -1]], side="right") - 1
    mixed = []
    for group in range(first, last + 1):
        low, high = groups[group : group + 2].tolist()
        inside = places[slice(*np.searchsorted(places, [low, high]))] - low
        mixed.append(low + permute(random_key(key, group), high - low, inside))
    places = np.concatenate(mixed)
    block = np.searchsorted(ends, places, side="right") - 1
    return starts[block] + places - ends[block]


def samples_in(source: Source) -> int | None:
    """Return the samples in a source's slice, even if it gives them packed into rows."""
    return source.stream.size if source.stream.level == "samples" else len(source._kept())


def check_opened(source: Source) -> None:
    """One that plans its own order needs no number of rows."""
    if not isinstance(source.id, int) or [source.id] != source.source_ids:
        message = "sets self.id, by which its samples are known"
        raise source.fault("bad-plugin", message, "give your attribute another name")
    rows: Any = source.rows
    if hasattr(rows, "__index__") and rows >= 0:
        # JSON takes no NumPy integer. Set like this, since `rows` may be a property.
        vars(source)["rows"] = int(rows)
    elif rows is not None or type(source).plan is Source.plan:
        help = "set self.rows to the number of rows, in open"
        raise source.fault("bad-plugin", f"has rows = {rows!r:.60}", help)


def _read(source: Source, rows: Ints, names: Collection[str] | None) -> Table:
    if not is_plugin(source):
        return _named(source, source.read_rows(rows, names), len(rows), names)
    # Ascending and each once, which HDF5 demands, and is how a database would answer anyway.
    wanted, places = np.unique(rows, return_inverse=True)
    try:
        table = _named(source, source.read_rows(wanted, names), len(wanted), names)
    except FeedlineError:
        raise
    except Exception as error:
        message = f"read_rows raised {type(error).__name__}: {error}"
        raise DataError(message, transient=isinstance(error, OSError | MemoryError)) from error
    return {name: take(each, places) for name, each in conformed(table, source.fields).items()}


def _named(source: Source, given: Any, rows: int, names: Collection[str] | None) -> Table:
    table = checked(source, given, rows)
    if lacking := [name for name in names or () if name not in table]:
        help = suggest(lacking[0], table, "It gave")
        raise DataError(f'{source} gave no field "{lacking[0]}"; {help}')
    return table if names is None else {n: each for n, each in table.items() if n in names}
