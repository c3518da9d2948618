"""The fields that are made from token ids: causal labels and document boundaries."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from feedline.data import columns, offsets
from feedline.data.chunk import LENGTH, Chunk
from feedline.data.columns import RAMP, Column, Spans, Table
from feedline.data.fields import INTEGERS, TOKENS, holds_ids, prefix_of
from feedline.data.offsets import Ints, Mask
from feedline.data.per_token import IGNORE, flags, hidden, ids_by_field
from feedline.data.stream import Layout
from feedline.errors import DataError

LostMask = Callable[[str, Ints], Spans | None]
"""Given the name and lengths of some ids, returns their stored attention mask, if it was lost."""


def with_token_fields(table: Table, chunk: Chunk, layout: Layout, lost: LostMask) -> Table:
    """Return the table with what the layout adds."""
    table, filler = dict(table), chunk.extras.get("filler")
    ids = {p: c for name, c in table.items() if (p := prefix_of(name, "input_ids")) is not None}
    if layout.labels:
        if not ids or not all(isinstance(c, Spans) and c.field.shape for c in ids.values()):
            raise DataError("collate cannot make labels, since input_ids is not a sequence of ids")
        for prefix, column in ids.items():
            stored = table.get(name := f"{prefix}labels")
            if isinstance(column, Spans) and (stored is None or _has_gaps(stored)):
                mask = flags(table.get(f"{prefix}attention_mask"))
                made = hidden(column, mask or lost(f"{prefix}input_ids", column.lengths))
                table[name] = made if stored is None else _completed(stored, made)
    for name, column in table.items():
        if isinstance(column, Spans) and column.field.dtype in INTEGERS:
            is_class = name == "label" and filler is not None and not column.field.shape
            if is_class or prefix_of(name, "labels") is not None:
                table[name] = _ignoring(column, chunk, layout, filler)
    if chunk.packs is not None:
        table.update(_per_token(chunk, chunk.packs, layout))
    elif layout.source_ids:
        table["source_id"] = Spans.of(chunk.source)
    if layout.labels == "shift":
        _shift(table, ids, layout)
    return table


def _has_gaps(labels: Column) -> bool:
    """Nulls anywhere in a field of sequences make it a list, in every batch."""
    own = flags(labels) if isinstance(labels, list) else None
    return own is not None and own.field.dtype in INTEGERS


def _completed(stored: Column, made: Spans) -> Column:
    """Return the stored labels, and the made ones in the rows that have none."""
    own, rows = flags(stored), np.arange(len(made))
    assert own is not None
    both = columns.concat([own.cast("int64"), made.cast("int64")])
    gaps = np.array([each is None for each in columns.to_list(stored)], bool)
    return columns.take(both, rows + gaps * len(rows))


def check_packed(table: Table, chunk: Chunk, layout: Layout, packed: Collection[str]) -> None:
    """Refuse packed rows whose fields a transform has put out of step with each other."""
    first = layout.lengths[0]
    found = {n: c.lengths for n, c in table.items() if isinstance(c, Spans) and c.field.shape}
    if (ids := found.get(first)) is None:
        return
    planned = offsets.sums(chunk.refs[:, LENGTH], chunk.packs)
    followers = [n for n, own in ids_by_field(tuple(table), (first,)).items() if own == first]
    others = {name: found[name] for name in (*layout.aligned, *followers) if name in found}
    if layout.boundaries or layout.source_ids:
        others["position_ids" if layout.boundaries else "source_id"] = planned
    for name, own in others.items():
        # Labels that the transform made itself may have any length, as for span corruption.
        if len(odd := ((own != ids) & ((own == planned) | (name in packed))).nonzero()[0]):
            raise DataError(
                f'a transform after pack changed the length of a row: "{first}" has {ids[odd[0]]} '
                f'values, but "{name}" has {own[odd[0]]}. Add or drop tokens before pack; its '
                "eos option appends one."
            )


def flat_boundaries(chunk: Chunk, bounds: Ints, layout: Layout) -> tuple[Spans, Ints, list[int]]:
    """Return all batches' cumulative lengths end to end, their counts, and the longest segments."""
    assert chunk.packs is not None
    lengths, ends = chunk.refs[:, LENGTH].copy(), chunk.packs[bounds]
    if layout.labels == "shift":
        lengths[chunk.packs[1:] - 1] -= layout.overlap
    counts = offsets.sums(lengths > 0, ends)
    lengths, ends = lengths[lengths > 0], offsets.from_sizes(counts)
    running = offsets.from_sizes(lengths)
    batch = np.repeat(np.arange(len(counts)), counts + 1)
    cumulative = running[np.arange(len(batch)) - batch] - running[ends[batch]]
    longest = np.maximum.reduceat(lengths, ends[:-1]).tolist()
    return Spans.of(cumulative.astype(np.int32), counts + 1), counts + 1, longest


def _ignoring(column: Spans, chunk: Chunk, layout: Layout, filler: Mask | None) -> Spans:
    """Take filler, and perhaps each document's first token, out of the loss."""
    firsts = layout.boundaries is not None and bool(column.field.shape)
    # With or without filler in it, so that a batch's type does not depend on its luck.
    if column.field.shape or column.field.dtype.startswith("u"):
        column = column.cast("int64")
    if not firsts and (filler is None or not filler.any()):
        return column
    values, lengths = column.flat(), column.lengths
    blank = np.zeros(len(chunk.refs), bool) if filler is None else filler
    spans, packs = chunk.refs[:, LENGTH], chunk.packs
    if packs is not None and column.field.shape and (lengths == offsets.sums(spans, packs)).all():
        values[np.repeat(blank, spans)] = IGNORE
        # Once shifted, the label after filler would be learnt from filler.
        follows = np.roll(blank, 1) & (offsets.within(packs) > 0) & (layout.labels == "shift")
        values[offsets.from_sizes(spans)[:-1][firsts | follows]] = IGNORE
    elif firsts:
        raise DataError(
            "a transform after pack changed the length of labels, so documents are lost"
        )
    else:
        values[np.repeat(offsets.sums(blank, packs) > 0, lengths)] = IGNORE
    return Spans.of(values, lengths, column.field)


def _per_token(chunk: Chunk, packs: Ints, layout: Layout) -> Table:
    lengths = chunk.refs[:, LENGTH]
    made = {}
    if layout.boundaries:
        made["position_ids"] = Spans.made(TOKENS, 0, lengths, RAMP)
    if layout.boundaries == "rows":
        made["segment_ids"] = Spans.made(TOKENS, offsets.within(packs) + 1, lengths)
    if layout.source_ids:
        made["source_id"] = Spans.made(TOKENS, chunk.source, lengths)
    return {name: column.merged(packs) for name, column in made.items()}


def _shift(table: Table, prefixes: Any, layout: Layout) -> None:
    """Line up each label, and its loss mask, with the token before it."""
    targets = {
        f"{p}{role}": pad for p in prefixes for role, pad in [("labels", IGNORE), ("loss_mask", 0)]
    }
    tokens = next(iter(prefixes.values())).lengths
    for name, column in table.items():
        if not (isinstance(column, Spans) and column.field.shape):
            continue
        field, lengths = column.field, column.lengths
        if layout.overlap:
            if holds_ids(name) or (lengths == tokens).all():
                table[name] = column.crop(int(name in targets), lengths - layout.overlap)
        elif name in targets:
            column = column.cast("int64") if targets[name] else column
            last = Spans.made(column.field, targets[name], np.minimum(lengths, 1))
            shifted = column.crop(1, lengths).followed_by(last)
            kept = column.field if not field.is_ragged else shifted.field
            table[name] = Spans(kept, shifted.pieces, shifted.rows, shifted.owners)
