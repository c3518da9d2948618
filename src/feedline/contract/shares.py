"""Which rows of a stream's files are one lane's in one pass. See `docs/guides/streaming.md`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.data import offsets
from feedline.data.offsets import Ints
from feedline.formats.streamed.cuts import Section


class Piece(NamedTuple):
    """What a lane takes of a section."""

    section: Section
    span: tuple[int, int] | None = None
    """For a file of lines: the bytes in which its rows start."""
    parts: int = 1
    own: tuple[int, ...] = (0,)
    """Row j of the section is in part j mod `parts`, and these parts are the lane's."""


class Stretch:
    """One of `count` runs of equal bytes, cut from all the files laid end to end in `order`."""

    def __init__(self, sizes: Ints, order: Ints, number: int, count: int) -> None:
        starts = offsets.from_sizes(sizes[order])
        self._number, self._count, self._total = number, count, max(int(starts[-1]), 1)
        # A byte is in the stretch if it is at or after `low`, and before `high`.
        self._low, self._high = (-(-self._total * at // count) for at in (number, number + 1))
        overlapping = np.searchsorted(starts[1:], self._total * number // count, side="right")
        # An empty file is opened too, since in some formats that is a fault.
        first = int(min(overlapping, np.searchsorted(starts[:-1], self._low)))
        last = int(np.searchsorted(starts[:-1], self._high + (number == count - 1)))
        self.files: list[int] = order[first:last].tolist()
        self._starts: list[int] = starts[first : last + 1].tolist()

    def pieces(self, at: int, sections: Sequence[Section]) -> list[Piece]:
        """Return the lane's pieces of `files[at]`, in order."""
        found = (self._piece(self._starts[at], each) for each in sections)
        return [piece for piece in found if piece]

    def within(self, at: int) -> tuple[int, int]:
        """Return the bytes of `files[at]` that lie in the stretch."""
        start, size = self._starts[at], self._starts[at + 1] - self._starts[at]
        low, high = (min(max(each - start, 0), size) for each in (self._low, self._high))
        return low, high

    def _piece(self, start: int, section: Section) -> Piece | None:
        count, total = self._count, self._total
        if count == 1:
            return Piece(section)
        if section.by_line:
            low, high = max(self._low - start, 0), min(self._high - start, section.stop)
            return Piece(section, (low, high)) if low < high else None
        start, size = start + section.start, section.stop - section.start
        parts = max(-(-size * count // total), 1)
        # No part is longer than a stretch, or under half of one, so few are worth trying.
        near = (self._low - start) * parts // max(size, 1)
        own = tuple(
            part
            for part in range(max(min(near, parts) - 1, 0), min(max(near, 0) + 4, parts))
            if self._number
            == min(
                (2 * parts * start + (2 * part + 1) * size) * count // (2 * parts * total),
                count - 1,
            )
        )
        return Piece(section, None, parts, own) if own else None
