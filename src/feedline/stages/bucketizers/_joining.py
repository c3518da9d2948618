"""Join documents end to end, and cut them into rows of one length.

The state holds "carry", the part of a document that is in no row yet, and with overlap "shared",
the last token of the last row.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from feedline.core.chunk import LENGTH, ORIGIN, ROW, SEEN, START, Chunk
from feedline.core.offsets import Ints
from feedline.core.plan import Step


def join(
    step: Step, rows: int, measure: Callable[[Chunk], Ints], stride: int, overlap: int
) -> Chunk | None:
    """Return up to so many rows, reading just the documents that they need."""
    nothing, state = Chunk.empty(), step.state
    shared, carry = state.pop("shared", nothing), state.pop("carry", nothing)
    held = _rejoined(shared, carry)
    have = int(held.refs[:, LENGTH].sum())
    ahead, lengths = _look_ahead(
        step, measure, rows * stride + overlap - have, stride + overlap - have
    )
    ends = have + np.cumsum(lengths)
    total = int(ends[-1]) if len(ends) else have
    rows = min(rows, (total - overlap) // stride)
    needed = rows * stride + overlap
    used = (
        len(ahead) if rows <= 0 else 0 if have >= needed else int(np.searchsorted(ends, needed)) + 1
    )
    step.input.skip(used)
    filled = lengths[:used].nonzero()[0]
    if len(filled) < used:
        step.drop("empty", ahead.take((lengths[:used] == 0).nonzero()[0]), 0)
    fresh = ahead.spans(filled, np.zeros(len(filled), np.int64), lengths[filled])
    if rows <= 0:
        step.input.finish()
        step.drop("last", Chunk.concat([carry, fresh]), total - len(shared))
        return None

    documents = Chunk.concat([held, fresh])
    out, last, end = _cut(documents, rows, stride, overlap)
    if overlap:
        assert out.packs is not None
        # A row's first token was the last row's too, and its document was counted there.
        out.refs[out.packs[int(not len(shared)) : -1], ORIGIN] |= SEEN
        state["shared"] = documents.spans(last, end - 1, np.ones(1, np.int64))
    if (left := documents.refs[last, LENGTH] - end)[0]:
        state["carry"] = documents.spans(last, end, left)
    for each in state.values():
        each.refs[:, ORIGIN] &= ~SEEN
    return out


def recut(rows: Chunk, width: int) -> Chunk:
    """Make full rows again from rows that have lost some spans. A short remainder is left out."""
    count = int(rows.refs[:, LENGTH].sum()) // width
    return _cut(rows.lowered("samples"), count, width, 0)[0] if count else Chunk.empty()


def _cut(documents: Chunk, rows: int, stride: int, overlap: int) -> tuple[Chunk, Ints, Ints]:
    """Return the rows, their last document, and where in that they end."""
    from feedline.kernels.packing import cut_rows

    lengths = np.ascontiguousarray(documents.refs[:, LENGTH])
    (which, starts, sizes), packs = cut_rows(lengths, rows, stride, overlap)
    spans = documents.spans(which, starts, sizes)
    return Chunk(spans.refs, packs, None, spans.extras), which[-1:], starts[-1:] + sizes[-1:]


def _rejoined(shared: Chunk, carry: Chunk) -> Chunk:
    """Return the shared token and the rest of its document as one span."""
    if not (len(shared) and len(carry)):
        return Chunk.concat([shared, carry])
    assert shared.refs[0, ROW] == carry.refs[0, ROW] and carry.refs[0, START]
    return carry.spans(np.zeros(1, np.int64), np.full(1, -1), carry.refs[:, LENGTH] + 1)


def _look_ahead(
    step: Step, measure: Callable[[Chunk], Ints], wanted: int, least: int
) -> tuple[Chunk, Ints]:
    """Peek at about `wanted` tokens of documents: at least `least`, unless the input ends."""
    if wanted <= 0:
        return Chunk.empty(), np.empty(0, np.int64)
    # Only a guess at how far to look, on which the rows do not depend.
    guess = step.epoch.scratch.setdefault((step.name, "mean"), [float(wanted)])
    count = min(int(wanted / guess[0] * 1.05) + 2, 4 * step.epoch.chunk)
    while True:
        ahead = step.input.peek(count)
        lengths = measure(ahead)
        if (total := int(lengths.sum())) >= least or len(ahead) < count:
            guess[0] = max(total / max(len(ahead), 1), 0.01)
            return ahead, lengths
        if not total and count > 1 << 22:
            raise step.barren(count)
        count *= 4
