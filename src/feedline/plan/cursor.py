"""A point in the global sequence of batches."""

from __future__ import annotations

from typing import NamedTuple

from feedline.plan.reader import Reader
from feedline.plan.snapshots import Position


class Cursor(NamedTuple):
    """It stays valid however far anything reads on."""

    epoch: int
    batches: int
    """How many come before it, over all ranks."""
    position: Position
    edited: bool = False
    """Whether the spec has been edited within this epoch."""
    removed: tuple[str, ...] = ()
    """Digests of the sources that those edits removed."""

    def after(self, batches: int) -> Cursor:
        segment, offset = self.position
        return self.moved(batches, Position(segment, offset + batches))

    def moved(self, batches: int, position: Position) -> Cursor:
        return self._replace(batches=self.batches + batches, position=position)

    def skipping(self, batches: int) -> Cursor:
        """Plan on for so many batches, or to the end, keeping none of them."""
        reader = Reader(self.position.detached())
        return self.moved(reader.skip(batches), reader.position)
