"""The shape of a batch, for the fetch that fills it and for the figures that only count it."""

from __future__ import annotations

import numpy as np

from feedline.contract.upstream import Lookups, Upstream
from feedline.data import offsets
from feedline.data.chunk import Chunk
from feedline.data.offsets import Array, Ints
from feedline.data.stream import Layout


def shapes(layout: Layout, lengths: Array, bounds: Ints) -> tuple[Ints, Array]:
    """Return the rows and the padded width of each batch, given the length of each row."""
    rows = offsets.sizes(bounds)
    if layout.boundaries == "flat":
        return np.ones_like(rows), offsets.sums(lengths, bounds)
    widths = np.maximum.reduceat(lengths, bounds[:-1])
    if layout.multiple > 1:
        widths = -(-widths // layout.multiple) * layout.multiple
    return rows, np.maximum(widths, layout.width or 0) if layout.padded else widths


def row_bounds(chunk: Chunk) -> Ints:
    """Return the offsets of the items among the rows."""
    return np.arange(len(chunk) + 1) if chunk.batches is None else chunk.batches


def planned_lengths(
    output: Lookups | Upstream, layout: Layout, chunk: Chunk, tokens: Ints
) -> list[Array]:
    """Return each reference's length in each field that the plan measured, or else its tokens."""
    counted = layout.width is not None or (layout.lengths == ("input_ids",) and tokens.any())
    names = () if counted else layout.lengths
    return [output.sizes(chunk, name) for name in names] or [tokens]


def planned_shapes(layout: Layout, chunk: Chunk, lengths: Array) -> tuple[Ints, Array]:
    """Return `shapes` for one of the `planned_lengths`."""
    shifted = layout.overlap * (layout.labels == "shift")
    return shapes(layout, offsets.sums(lengths, chunk.packs) - shifted, row_bounds(chunk))
