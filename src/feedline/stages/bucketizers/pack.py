from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic

from feedline.contract import (
    Chunk,
    Count,
    InputConfig,
    Layout,
    Lookups,
    Natural,
    State,
    Step,
    Stream,
    Window,
    Windowed,
    register,
)
from feedline.contract.bad_samples import sifted
from feedline.contract.hooks import Regroups
from feedline.contract.masks import DropsPadding
from feedline.contract.scheduled import IN_ORDER, Entry, Scheduled
from feedline.data import columns, offsets
from feedline.data.chunk import LENGTH, START, WHOLE
from feedline.data.columns import Column, Spans, Table, bits
from feedline.data.fields import ANY, INTEGERS, TOKENS, Field, holds_ids, ragged
from feedline.data.offsets import Array, Ints, Mask
from feedline.data.widths import WIDTH, runs, tag
from feedline.errors import DataError
from feedline.stages.bucketizers import _joining, _lengths
from feedline.stages.bucketizers._cut_labels import check_cut
from feedline.stages.bucketizers._left_out import LeftOut


class LengthEntry(Entry):
    length: Count = pydantic.Field(le=2**26, description="The length from there on.")


@register("pack")
class Pack(Lookups, Scheduled, Regroups, DropsPadding, Windowed):
    """Fill rows of one length with documents. Only per-token and `carry` fields come through.

    `concat` joins documents and cuts anywhere, so nothing is padded; a last short row is dropped
    and counted. `best_fit` keeps documents whole, longest first within each window, and pads.
    """

    class Config(InputConfig):
        length: Count = pydantic.Field(le=2**26, description="Tokens in a row.")
        method: Literal["concat", "best_fit"] = pydantic.Field(
            "concat", description="Cut documents anywhere, or keep them whole and pad."
        )
        eos: Natural | None = pydantic.Field(
            None, description="A token to append to each document."
        )
        overlap: Literal[0, 1] = pydantic.Field(
            0, description="For concat: 1 gives rows of length + 1 that share a token."
        )
        window: Window = pydantic.Field(
            10_000, description="For best_fit: documents packed together."
        )
        too_long: Literal["error", "drop", "truncate", "split"] = pydantic.Field(
            "error", description="For best_fit: what happens to a document longer than a row."
        )
        boundaries: Literal["rows", "flat"] | None = pydantic.Field(
            None,
            description="rows adds position_ids and segment_ids. flat makes each batch one row, "
            "with position_ids and cumulative lengths.",
        )
        length_field: str = pydantic.Field("input_ids", description="The sequence field to pack.")
        aligned: list[str] | None = pydantic.Field(None, description=_lengths.ALIGNED)
        schedule: Annotated[list[LengthEntry], IN_ORDER] = pydantic.Field(
            [],
            description="Later lengths, in order of `at`, which counts rows. A change ends every "
            "later window and batch, which may be short. best_fit packs the rest of its open "
            "window again, and what too_long has cut stays cut.",
        )
        align: Count = pydantic.Field(
            1,
            description="For best_fit: pad each document to a multiple of this, for context "
            "parallelism. Positions and cumulative lengths include the padding, and its labels "
            "are -100.",
        )
        carry: list[str] = pydantic.Field(
            [],
            description="For best_fit: fields, such as images, that each row has as a list, with "
            "a value for each of its documents, in order. Each piece of a split document has it.",
        )

        @pydantic.model_validator(mode="after")
        def _check_method(self) -> Self:
            if self.method == "best_fit" and self.overlap:
                raise ValueError("overlap needs method: concat, whose rows follow each other")
            if self.method == "concat" and self.too_long in ("drop", "truncate"):
                raise ValueError("method: concat always splits; too_long needs method: best_fit")
            if self.method == "concat" and (self.align > 1 or self.carry):
                raise ValueError(f"{'carry' if self.carry else 'align'} needs method: best_fit")
            for length in (self.length, *(each.length for each in self.schedule)):
                if length % self.align:
                    raise ValueError(f"length {length} must be a multiple of align, {self.align}")
            return self

    kind = "bucketizer"
    accepts = ("samples",)
    scheduled = "length"
    editable = frozenset({"length", "schedule", "window", "too_long"})
    incidental = frozenset({"boundaries", "aligned", "carry"})
    examples = (
        {"length": 7},
        {"length": 5, "overlap": 1, "eos": 0, "schedule": [{"at": 4, "length": 9}]},
        {"length": 8, "method": "best_fit", "window": 6, "too_long": "split", "boundaries": "rows"},
    )

    def describe(self) -> Stream:
        config, name = self.config, self.config.length_field
        field = self.need(name, "length_field")
        if field.kind not in _lengths.UNTYPED and not field.shape:
            help = "put a tokenize stage before it" if field.kind == "text" else "set length_field"
            message = f'cannot pack "{name}", which is {field} and not a sequence of numbers'
            raise self.fault("bad-field", message, help, "length_field")
        _lengths.check_aligned(self)
        stream = super().describe() if config.method == "best_fit" else self.inputs[0].stream
        fields = {
            each: _packed(stream.fields.get(each) or stream.fields[ANY])
            for each in self._fields
            if each in stream.fields or each == name or each in (config.aligned or ())
        }
        if ANY in stream.fields and config.aligned is None:
            fields[ANY] = stream.fields[ANY]
        for at, each in enumerate(config.carry):
            computed_by = self.need(each, "carry", at).computed_by
            if each in self._fields:
                message, help = f'cannot both pack and carry "{each}"', "take it out of one of them"
                raise self.fault("bad-field", message, help, "carry", at)
            fields[each] = Field("object", computed_by=computed_by)
        self.context.widths_vary |= bool(config.schedule)
        self._left_out = LeftOut(self, self._fields)
        return replace(
            stream, level="rows", size=None, fields=_lengths.measured(fields, self._fields)
        )

    def drops_padding(self) -> bool:
        return self._left_out.padded

    def asks(self) -> Collection[str]:
        return [self.config.length_field]

    def open(self) -> None:
        config, stream = self.config, self.stream
        if (config.method, config.too_long) == ("best_fit", "error") and not stream.slow:
            for chunk in self.upstream.candidates():
                self.under(max(self.settings()))._check_fit(chunk, self._measure(chunk)[0])

    def start(self, previous: State | None) -> State:
        state = super().start(previous)
        if self.config.method == "concat":
            del state["windows"]
        return state

    def give(self, step: Step, count: int) -> Chunk | None:
        if self.config.method == "best_fit":
            rows = Windowed.plan(self, step, count)
        else:
            rows = _joining.join(self, step, count, self._measure)
        if not (rows and self.context.widths_vary):
            return rows
        return rows.with_extra(WIDTH, np.full(len(rows.refs), tag(self.name, self.config.length)))

    def arrange(self, step: Step, window: Chunk, key: int, last: bool) -> Chunk:
        from feedline.kernels.packing import best_fit

        width, rule = self.config.length, self.config.too_long
        lengths, bad = self._measure(window)
        # Pieces that were packed under an earlier length stay as they were cut.
        lengths = np.where(bad | (window.refs[:, LENGTH] == WHOLE), lengths, window.refs[:, LENGTH])
        if rule == "error":
            self._check_fit(window, lengths)
        _joining.drop_blanks(step, window, lengths, bad)
        over = (lengths > width).nonzero()[0]
        pieces = -(-lengths // width) if rule == "split" else np.minimum(lengths, 1)
        if rule == "drop":
            step.drop("too_long", window.take(over), int(lengths[over].sum()))
            pieces[over] = 0
        elif rule == "truncate":
            step.drop("truncated", Chunk.empty(), int((lengths[over] - width).sum()))
        if not pieces.any():
            return Chunk.empty()
        documents = np.repeat(np.arange(len(window)), pieces)
        starts = offsets.within(offsets.from_sizes(pieces)) * width
        sizes = np.minimum(lengths[documents] - starts, width)
        padded = -(-sizes // self.config.align) * self.config.align
        longest = np.argsort(width - padded, kind="stable")
        rows = best_fit(padded[longest], width)
        # Rows come in the order of the documents that opened them, not from longest to shortest.
        rows = longest[np.unique(rows, return_index=True)[1]][rows]
        order = longest[np.argsort(rows, kind="stable")]
        spans = window.spans(documents[order], starts[order], sizes[order])
        counts = np.bincount(rows)
        return Chunk(spans.refs, offsets.from_sizes(counts[counts > 0]), None, spans.extras)

    def without(self, chunk: Chunk, sources: Collection[int]) -> Chunk:
        kept = chunk.select(~np.isin(chunk.source, list(sources)))
        if self.config.method == "best_fit" or not len(kept):
            return kept
        length, overlap = self.config.length, self.config.overlap
        return Chunk.concat(
            [_joining.recut(rows, (n or length) + overlap) for n, rows in runs(kept)]
        )

    def candidates(self) -> Iterator[Chunk]:
        return iter(())

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        assert chunk.packs is not None
        documents, bad = chunk.lowered("samples"), chunk.extras.get("bad")
        sound = documents if bad is None else documents.take((~bad).nonzero()[0])
        known = self.inputs[0].stream.fields
        wanted = [each for each in self._fields if each in self.stream.fields]
        carried = [each for each in self.config.carry if names is None or each in names]
        # Where the fields are not known beforehand, only reading all of them tells.
        asked = None if ANY in known else wanted + carried
        table = self.upstream.read(sound, asked) if len(sound) else {}
        first, *others = self._fields
        found = _lengths.matching(self, table, first, others) if table else {}
        if table:
            self._left_out.look(sound, table | found)
            if self.config.too_long == "truncate":
                check_cut(self, sound, found, sound.refs[:, LENGTH])
        packed: Table = {}
        for name in found or wanted:
            column = found.get(name)
            if column is not None:
                column = self._ended(name, column).crop(sound.refs[:, START], sound.refs[:, LENGTH])
            if bad is not None and bad.any():
                column = _with_blanks(column, self.stream.fields.get(name), bad, chunk)
            assert column is not None
            if names is None or name in names:
                packed[name] = column.merged(chunk.packs)
        for name in carried:
            if table and name not in table:
                raise DataError(f'{self} cannot carry "{name}", which a sample does not have')
            packed[name] = _by_row(table.get(name, []), bad, chunk.packs)
        return packed

    def sizes(self, chunk: Chunk, name: str) -> Array:
        return chunk.refs[:, LENGTH]

    def tokens(self, chunk: Chunk) -> Ints:
        return chunk.refs[:, LENGTH]

    def layout(self, layout: Layout) -> Layout:
        config = self.config
        return replace(
            layout,
            width=config.length,
            padded=config.method == "best_fit",
            overlap=config.overlap,
            boundaries=config.boundaries,
            lengths=(config.length_field,),
            aligned=tuple(self._fields[1:]),
            last_width=last if (last := self.settings()[-1]) != config.length else None,
            align=config.align,
            carried=tuple(config.carry),
        )

    @property
    def _fields(self) -> list[str]:
        return [self.config.length_field, *_lengths.aligned_fields(self, self.config.length_field)]

    def _measure(self, chunk: Chunk) -> tuple[Ints, Mask]:
        """Return each document's tokens, and mark those that are bad, which have none."""
        name, eos = self.config.length_field, self.config.eos is not None
        sizes, bad = sifted(self, chunk, lambda part: self.upstream.sizes(part, name) + eos)
        return sizes.astype(np.int64, copy=False), bad

    def _check_fit(self, chunk: Chunk, lengths: Ints) -> None:
        if len(over := (lengths > self.config.length).nonzero()[0]):
            limit = f"rows of {self.config.length}"
            raise _lengths.too_long_error(self, chunk, over[0], lengths[over[0]], limit)

    def _ended(self, name: str, column: Spans) -> Spans:
        """Append the end token to ids and labels, 1 to a mask, the next position, or else 0."""
        if (eos := self.config.eos) is None:
            return column
        if name == self.config.length_field or holds_ids(name):
            column = column.cast("int64") if column.field.dtype in INTEGERS else column
        else:
            eos = name.endswith(("mask", "_masks"))
        ones = np.ones(len(column), np.int64)
        if name.endswith("position_ids") and column.field.dtype in INTEGERS and column.inner == 1:
            after, lengths = 0 * ones, column.lengths
            after[lengths > 0] = column.cast("int64").crop(lengths - 1, 1).flat().ravel() + 1
            return column.followed_by(Spans.made(column.field, after, ones))
        return column.followed_by(Spans.made(column.field, bits(eos, column.field.dtype), ones))


def _packed(field: Field) -> Field:
    return ragged(field) if field.shape else field


def _by_row(column: Column, bad: Array | None, packs: Ints) -> list[list[Any]]:
    """Return a list of values for each row, with None for a document that could not be read."""
    values = columns.to_list(column)
    if bad is not None:
        sound = iter(values)
        values = [None if each else next(sound) for each in bad.tolist()]
    return [values[start:stop] for start, stop in pairwise(packs.tolist())]


def _with_blanks(column: Spans | None, field: Field | None, bad: Array, chunk: Chunk) -> Spans:
    """Put zeros in place of the spans that could not be read."""
    declared = field if field and field.shape else TOKENS
    blanks = Spans.made(column.field if column else declared, 0, chunk.refs[bad, LENGTH])
    if column is None:
        return blanks
    joined = columns.concat([column, blanks])
    assert isinstance(joined, Spans)
    return joined.take(np.argsort(np.argsort(bad, kind="stable")))
