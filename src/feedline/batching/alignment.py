"""Pad each document of a packed row to a multiple of `align`."""

from __future__ import annotations

from collections.abc import Callable

from feedline.batching.shapes import aligned
from feedline.data import offsets
from feedline.data.chunk import LENGTH, Chunk
from feedline.data.columns import RAMP, Spans, Table, bits
from feedline.data.fields import TOKENS, prefix_of, ragged
from feedline.data.stream import Layout
from feedline.errors import DataError

Pad = Callable[[str, Spans], tuple[Spans, float]]
"""Returns a field in the type that it is delivered in, and the value that pads it."""


def with_alignment(table: Table, chunk: Chunk, layout: Layout, pad: Pad) -> tuple[Table, Chunk]:
    """Return the table with that padding, and the chunk as if its documents included it."""
    assert chunk.packs is not None
    lengths, refs, table = chunk.refs[:, LENGTH], chunk.refs.copy(), dict(table)
    refs[:, LENGTH] = aligned(layout, lengths)
    planned, gaps = offsets.sums(lengths, chunk.packs), refs[:, LENGTH] - lengths
    for name in [] if layout.boundaries else list(table):
        if (prefix := prefix_of(name, "input_ids")) is not None:
            table.setdefault(f"{prefix}attention_mask", Spans.made(TOKENS, 1, planned))
    for name, column in table.items():
        if not (isinstance(column, Spans) and column.field.shape):
            continue
        if (column.lengths != planned).any():
            if name in layout.lengths:
                raise DataError(
                    f'a transform after pack changed the length of "{name}", so its documents '
                    "cannot be aligned. Add or drop tokens before pack."
                )
            continue
        if name == "position_ids" and layout.boundaries:
            # They run on, since a model takes each 0 for the start of a document.
            table[name] = Spans.made(TOKENS, 0, refs[:, LENGTH], RAMP).merged(chunk.packs)
            continue
        column, value = pad(name, column)
        field = ragged(column.field)
        documents = Spans.of(column.flat(), lengths, field)
        padding = Spans.made(field, bits(value, field.dtype), gaps)
        table[name] = documents.followed_by(padding).merged(chunk.packs)
    return table, Chunk(refs, chunk.packs, chunk.batches, chunk.extras)
