"""The length of each packed row, where a schedule or an edit changes it within a run.

Each reference then has a tag, as an extra: a number for its `pack` stage, above the row's length.
A row with no tag, or 0, has the length that the spec gives it, and goes with any other.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from feedline.data.chunk import Chunk
from feedline.data.offsets import Ints
from feedline.util.keys import random_key

WIDTH = "packed_to"
_LENGTH = 2**32 - 1


def tag(stage: str, length: int) -> int:
    return random_key(stage) % 2**31 << 32 | length


def untagged(chunk: Chunk) -> Chunk:
    extras = {name: each for name, each in chunk.extras.items() if name != WIDTH}
    return Chunk(chunk.refs, chunk.packs, chunk.batches, extras)


def widths_of(chunk: Chunk) -> Ints | None:
    """Return the length of each item's rows; None if all have the spec's."""
    return chunk.firsts(chunk.extras[WIDTH]) & _LENGTH if WIDTH in chunk.extras else None


def before_change(chunk: Chunk, strict: bool) -> int:
    """Count the items before the first change of length.

    Unless `strict`, rows are compared only with those of the same stage, since a spec may mix
    rows of several lengths on purpose.
    """
    if WIDTH not in chunk.extras or not len(chunk):
        return len(chunk)
    tags = chunk.firsts(chunk.extras[WIDTH])
    tags = tags[tagged := tags.nonzero()[0]]
    _, firsts, owners = np.unique((tags >> 32) * (not strict), True, True)
    changed = (tags ^ tags[firsts][owners]) & _LENGTH != 0
    return int(tagged[changed.argmax()]) if changed.any() else len(chunk)


def runs(chunk: Chunk) -> list[tuple[int | None, Chunk]]:
    """Split a chunk wherever the length changes, and return each part after its length."""
    if (widths := widths_of(chunk)) is None:
        return [(None, chunk)]
    edges = [*np.flatnonzero(np.diff(widths, prepend=-1)).tolist(), len(chunk)]
    return [(int(widths[start]), chunk[start:stop]) for start, stop in pairwise(edges)]


def mixes_widths(batches: Chunk) -> bool:
    if WIDTH not in batches.extras or (bounds := batches.bounds) is None:
        return False
    widths = batches.extras[WIDTH] & _LENGTH
    most = np.maximum.reduceat(widths, bounds[:-1]).repeat(np.diff(bounds))
    return bool(((widths != most) & (widths > 0)).any())
