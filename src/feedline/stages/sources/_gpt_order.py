"""The order of Megatron-core's `GPTDataset`. `docs/reference/tokens.md` has the rule.

It is the one order that NumPy's generator draws, and that is stored, since Megatron's is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feedline.data.chunk import ORIGIN, SEEN, Chunk
from feedline.data.offsets import Ints
from feedline.errors import DataError
from feedline.storage.index.file import build_index
from feedline.storage.index.writer import IndexWriter
from feedline.util.keys import digest

VERSION = 1
MOST = 2**32
"""The most documents, counted once for each epoch, and the most rows, in one pass."""


class Order(NamedTuple):
    """Both arrays are as `feedline.kernels.gpt_rows` describes."""

    documents: Ints
    starts: Ints

    def rows(self, places: Ints, length: int, origin: int) -> Chunk:
        from feedline.kernels.gpt_rows import row_spans

        starts = self.starts[places]
        refs, packs = row_spans(self.documents, starts, length + 1, origin)
        # A row's first token is another row's last, and its document is counted there.
        refs[packs[:-1][starts > 0], ORIGIN] |= SEEN
        return Chunk(refs, packs)


def shuffled(lengths: Ints, first: int, length: int, asked: int, seed: int) -> Order:
    """Order the documents of these `lengths`, numbered from `first`, for so many rows or more."""
    from feedline.kernels.gpt_rows import BITS, row_starts

    tokens = int(lengths.sum())
    if not tokens:
        return Order(*np.empty((2, 0), np.int64))
    epochs = -(-(asked * length + 1) // tokens)
    rows = (epochs * tokens - 1) // length
    if max(rows, epochs * len(lengths)) > MOST:
        raise DataError(
            f"gpt.rows is {asked:,}, which takes {epochs:,} epochs of {len(lengths):,} documents, "
            f"but a pass holds at most {MOST:,} documents and as many rows. Ask for fewer rows."
        )
    # A last epoch of which under 80% is needed stays at the end, so that all before it is read.
    before = ((epochs - 1) * tokens - 1) // length
    apart = epochs > 1 and asked - before < int(0.8 * ((tokens - 1) // length))
    generator = np.random.RandomState(seed)

    def shuffle(values: Ints, border: int) -> Ints:
        for part in np.split(values, [border] * apart):
            generator.shuffle(part)
        return values

    once = np.arange(first << BITS, (first + len(lengths)) << BITS, 1 << BITS)
    once |= lengths
    documents = shuffle(once if epochs == 1 else np.tile(once, epochs), -len(lengths))
    return Order(documents, shuffle(row_starts(documents, rows, length), before))


def stored(key: object, make: Callable[[], Order]) -> Order:
    """Map an order from the cache, making it first unless some process has."""

    def write(out: IndexWriter) -> None:
        out.meta["arrays"] = [
            [out.keep([each.view(np.uint8).data]), each.nbytes] for each in make()
        ]

    index = build_index(digest(["gpt", VERSION, key]), write)
    return Order(*(index.data[at : at + size].view(np.int64) for at, size in index.meta["arrays"]))
