from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self, cast

import numpy as np
import pydantic

from feedline.contract import Chunk, Count, IndexedSource, Layout, Options, Step, Stream, register
from feedline.contract.source import Source, lane_places
from feedline.data.chunk import LENGTH, WHOLE
from feedline.data.columns import Spans, Table
from feedline.data.directory import packed
from feedline.data.fields import TOKENS, Field, Fields
from feedline.data.offsets import Array, Ints
from feedline.errors import DataError
from feedline.formats.tokens.megatron import read_index, split_range
from feedline.stages.sources._gpt_order import Order, shuffled, stored
from feedline.storage.files import File
from feedline.storage.index.file import Unit
from feedline.storage.index.writer import IndexWriter, InFile


class Gpt(Options):
    length: Count = pydantic.Field(
        le=2**26, description="Megatron's --seq-length. A row has one token more."
    )
    rows: Count | None = pydantic.Field(
        None,
        description="The rows that Megatron asks of these files. A pass is the fewest whole "
        "epochs that give as many. By default, one epoch.",
    )
    seed: int | None = pydantic.Field(
        None, ge=0, lt=2**32, description="Megatron's --seed. By default, the spec's seed."
    )


@register("megatron")
class Megatron(IndexedSource):
    """Megatron or fairseq `.bin`/`.idx` pairs, named by their prefix or by either file.

    Each sequence is one sample, in `input_ids`; with `gpt`, the source gives packed rows instead.
    Indexing and planning read only the `.idx`.
    """

    class Config(IndexedSource.Config):
        gpt: Gpt | None = pydantic.Field(
            None, description="Give the rows of Megatron-core's GPT data set, in its order."
        )

        @pydantic.model_validator(mode="after")
        def _check_gpt(self) -> Self:
            if self.gpt and (self.shuffle or self.slice_seed is not None):
                raise ValueError("gpt sets the whole order, so leave out shuffle and slice_seed")
            if self.gpt and self.partitions:
                raise ValueError("a row of gpt spans files, so leave out partitions")
            return self

    fields: Fields = {"input_ids": TOKENS}
    suffixes = (".idx", ".bin")
    implied_suffix = ".idx"

    _size: int | None = None
    """With `gpt`, the packed rows in a pass."""

    def units(self) -> list[Unit]:
        units = []
        for pattern, folder in self.patterns():
            pairs: dict[str, dict[str, File]] = {}
            for file in self.finder.find(pattern, folder, self.wants, self.implied_suffix):
                if not self.wants(file):
                    raise DataError(f"{file} is neither a .bin nor an .idx file")
                pairs.setdefault(file.path[:-4], {})[file.path[-4:].lower()] = file
            lone = [stem for stem, found in pairs.items() if len(found) == 1]
            self.finder.expect([stem + end for stem in lone for end in (".bin", ".idx")])
            for found in pairs.values():
                data, idx = (found.get(end) or self._beside(found, end) for end in (".bin", ".idx"))
                units.append(Unit([data, idx], digested=[idx]))
        return units

    def scan(self, unit: Unit, out: IndexWriter) -> None:
        found = read_index(unit.files[1], unit.files[0])
        column = InFile(Field("array", found.dtype, (None,)), found.starts, found.lengths)
        out.add(len(found.starts), {"input_ids": column})

    def index_options(self) -> Any:
        return {key: value for key, value in super().index_options().items() if key != "gpt"}

    def open(self) -> None:
        super().open()
        if self.config.gpt:
            # Lanes, and readers that look ahead, are in several passes at once.
            self._order = lru_cache(4)(self._order_of)
            self._size = len(self._order(0).starts)

    def describe(self) -> Stream:
        stream = super().describe()
        return replace(stream, level="rows", size=self._size) if self.config.gpt else stream

    def plan(self, step: Step, count: int) -> Chunk | None:
        if not self.config.gpt:
            return super().plan(step, count)
        if not len(places := lane_places(step, self._size or 0, count)):
            return None
        order = self._order(step.epoch.number + step.pass_)
        return order.rows(places, self.config.gpt.length, self.id | self.visit(step) << 32)

    def candidates(self) -> Iterator[Chunk]:
        return iter(()) if self.config.gpt else super().candidates()

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        if not self._in_rows(chunk):
            return super().read(chunk, names)
        table = super().read(chunk.lowered("samples"), names)
        return {name: packed(cast(Spans, column), chunk) for name, column in table.items()}

    def sizes(self, chunk: Chunk, name: str) -> Array:
        return chunk.refs[:, LENGTH] if self._in_rows(chunk) else super().sizes(chunk, name)

    def layout(self, layout: Layout) -> Layout:
        if not self.config.gpt:
            return layout
        return replace(layout, width=self.config.gpt.length, overlap=1, lengths=("input_ids",))

    def _in_rows(self, chunk: Chunk) -> bool:
        """Even with `gpt`, `feedline find` may ask about whole documents."""
        return bool(self.config.gpt) and WHOLE not in chunk.refs[:1, LENGTH]

    def _kept(self) -> range:
        if self.config.gpt and self.config.slice:
            return split_range(self.config.slice, self.rows or 0)
        return super()._kept()

    def _order_of(self, later: int) -> Order:
        gpt, kept = self.config.gpt, self._kept()
        seed = ((self.context.seed if gpt.seed is None else gpt.seed) + later) % 2**32
        options = kept.start, gpt.length, gpt.rows or 0, seed

        def make() -> Order:
            return shuffled(sequence_lengths(self, kept), *options)

        # A tiny source may have thousands of passes, and each would leave a file.
        if later and sum(map(len, self._order(0))) < 1 << 16:
            return make()
        try:
            return stored([self.identity(), kept.stop, *options], make)
        except DataError as error:
            raise error.reworded(f"{self}: {error}") from None

    def _beside(self, found: dict[str, File], suffix: str) -> File:
        (known,) = found.values()
        for end in (suffix, suffix.upper()):
            if file := self.finder.file(known.path[:-4] + end):
                return file
        hint = " Files with no index are read by type: tokens." if suffix == ".idx" else ""
        raise DataError(
            f"{str(known)[:-4]}{suffix} is missing, though {known.name} is there.{hint}"
        )


def sequence_lengths(source: Source, rows: range) -> Ints:
    """Return the tokens in each of a run of rows, with little memory beside the result."""
    lengths, block = np.empty(len(rows), np.int64), 1 << 16
    for at in range(0, len(rows), block):
        part = rows[at : at + block]
        lengths[at : at + block] = source.row_sizes(np.arange(part.start, part.stop), "input_ids")
    return lengths
