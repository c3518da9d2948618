"""Join documents end to end, and cut them into rows of one length.

The state holds "carry", the part of a document that is in no row yet, and with overlap "shared",
the last token of the last row.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from feedline.contract import Chunk, Stage, Step
from feedline.contract.order import never_yields
from feedline.data.chunk import LENGTH, ORIGIN, ROW, SEEN, START
from feedline.data.offsets import Ints, Mask

Measure = Callable[[Chunk], tuple[Ints, Mask]]


def join(stage: Stage, step: Step, rows: int, measure: Measure) -> Chunk | None:
    """Return up to so many rows, reading just the documents that they need."""
    stride, overlap = stage.config.length, stage.config.overlap
    nothing, state = Chunk.empty(), step.state
    shared, carry = state.pop("shared", nothing), state.pop("carry", nothing)
    held = _rejoined(shared, carry)
    have = int(held.refs[:, LENGTH].sum())
    ahead, lengths, bad = _look_ahead(
        stage, step, measure, rows * stride + overlap - have, stride + overlap - have
    )
    ends = have + np.cumsum(lengths)
    total = int(ends[-1]) if len(ends) else have
    rows = min(rows, (total - overlap) // stride)
    needed = rows * stride + overlap
    used = (
        len(ahead) if rows <= 0 else 0 if have >= needed else int(np.searchsorted(ends, needed)) + 1
    )
    step.input.skip(used)
    fresh, sizes = ahead[:used], lengths[:used]
    if not sizes.all():
        drop_blanks(step, ahead, sizes, bad[:used])
        fresh, sizes = fresh.take(sizes.nonzero()[0]), sizes[sizes > 0]
    # One copy, in which whole samples become spans.
    joined = Chunk.concat([held, fresh])
    documents = Chunk(
        joined.refs if len(held) and len(fresh) else joined.refs.copy(), extras=joined.extras
    )
    documents.refs[len(held) :, LENGTH] = sizes
    if rows <= 0:
        step.input.finish()
        step.drop("last", Chunk.concat([carry, fresh]), total - len(shared))
        return None

    out, last, end = _cut(documents, rows, stride, overlap)
    if overlap:
        assert out.packs is not None
        # A row's first token was the last row's too, and its document was counted there.
        out.refs[out.packs[int(not len(shared)) : -1], ORIGIN] |= SEEN
        state["shared"] = documents.spans(last, end - 1, np.ones(1, np.int64))
    if (left := documents.refs[last, LENGTH] - end)[0]:
        state["carry"] = documents.spans(last, end, left)
    for key in state.keys() & {"shared", "carry"}:
        state[key].refs[:, ORIGIN] &= ~SEEN
    return out


def drop_blanks(step: Step, documents: Chunk, lengths: Ints, bad: Mask) -> None:
    """Count the documents that give no token."""
    for reason, mask in (("empty", (lengths == 0) & ~bad), ("bad", bad)):
        step.drop(reason, documents.take(mask.nonzero()[0]), 0)


def recut(rows: Chunk, width: int) -> Chunk:
    """Make full rows again from rows that have lost some spans. A short remainder is left out."""
    count = int(rows.refs[:, LENGTH].sum()) // width
    return _cut(rows.lowered("samples"), count, width, 0)[0] if count else Chunk.empty()


def _cut(documents: Chunk, rows: int, stride: int, overlap: int) -> tuple[Chunk, Ints, Ints]:
    """Return the rows, their last document, and where in that they end."""
    from feedline.kernels.packing import cut_rows

    spans, which, packs = cut_rows(documents.refs, rows, stride, overlap)
    extras, last = {name: each[which] for name, each in documents.extras.items()}, which[-1:]
    end = spans[-1:, START] + spans[-1:, LENGTH] - documents.refs[last, START]
    return Chunk(spans, packs, None, extras), last, end


def _rejoined(shared: Chunk, carry: Chunk) -> Chunk:
    """Return the shared token and the rest of its document as one span."""
    if not (len(shared) and len(carry)):
        return Chunk.concat([shared, carry])
    assert shared.refs[0, ROW] == carry.refs[0, ROW] and carry.refs[0, START]
    return carry.spans(np.zeros(1, np.int64), np.full(1, -1), carry.refs[:, LENGTH] + 1)


def _look_ahead(
    stage: Stage, step: Step, measure: Measure, wanted: int, least: int
) -> tuple[Chunk, Ints, Mask]:
    """Peek at about `wanted` tokens of documents: at least `least`, unless the input ends."""
    if wanted <= 0:
        return Chunk.empty(), np.empty(0, np.int64), np.empty(0, bool)
    # Only a guess at how far to look, on which the rows do not depend.
    guess = step.epoch.scratch.setdefault((step.name, "mean"), [float(wanted)])
    count = min(int(wanted / guess[0] * 1.05) + 2, 4 * step.ahead)
    # No further than what is planned, where that is enough, since joining segments is a copy.
    # A stream is measured a whole segment at a time, which keeps a tokenizer's threads busy.
    streamed, ready = stage.stream.streamed, step.input.ready() or 1
    count = ready if streamed else min(count, ready)
    while True:
        ahead = step.input.peek(count)
        lengths, bad = measure(ahead)
        if (total := int(lengths.sum())) >= least or len(ahead) < count:
            guess[0] = max(total / max(len(ahead), 1), 0.01)
            return ahead, lengths, bad
        if not total and count > 1 << 22:
            raise never_yields(stage, count)
        count = count + max(count, step.ahead) if streamed else 4 * count
