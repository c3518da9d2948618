"""The shape of a batch, for the fetch that fills it and for the figures that only count it."""

from __future__ import annotations

import numpy as np

from feedline.contract.upstream import Lookups, Upstream
from feedline.data import offsets
from feedline.data.chunk import Chunk
from feedline.data.offsets import Array, Ints
from feedline.data.stream import Layout
from feedline.data.widths import widths_of


def shapes(
    layout: Layout, lengths: Array, bounds: Ints, own: Ints | None = None
) -> tuple[Ints, Array]:
    """Return the rows and the padded width of each batch, given the length of each row.

    `own` has the length that each batch's rows were packed to, where that varies.
    """
    rows = offsets.sizes(bounds)
    if layout.boundaries == "flat":
        return np.ones_like(rows), offsets.sums(lengths, bounds)
    widths = np.maximum.reduceat(lengths, bounds[:-1])
    if layout.multiple > 1:
        widths = -(-widths // layout.multiple) * layout.multiple
    least = (layout.width or 0) if own is None else np.where(own, own, layout.width or 0)
    return rows, np.maximum(widths, least) if layout.padded else widths


def aligned(layout: Layout, lengths: Array) -> Array:
    """Return the lengths of packed documents, with the padding after each."""
    return lengths if layout.align == 1 else -(-lengths // layout.align) * layout.align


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
    lengths = offsets.sums(aligned(layout, lengths), chunk.packs) - shifted
    return shapes(layout, lengths, row_bounds(chunk), widths_of(chunk))
