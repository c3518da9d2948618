"""A point in the global sequence of batches, in which batch b is the next of lane b mod L."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.data.chunk import Chunk
from feedline.errors import FeedlineError
from feedline.plan.order import Drops, add_drops
from feedline.plan.reader import Reader
from feedline.plan.snapshots import Position
from feedline.util.threads import in_parallel

_AT_ONCE = 8

Steered = Mapping[str, Mapping[str, Any]]
"""By stage, the weights that the training loop has set."""


def lane_batches(batches: int, lane: int, lanes: int) -> int:
    """Return how many of the first so many batches are one lane's."""
    return (batches - lane + lanes - 1) // lanes


def followed(lanes: int, rank: int, world_size: int) -> range:
    """Return the lanes that hold a rank's batches."""
    stride = math.gcd(lanes, world_size)
    return range(rank % stride, lanes, stride)


class Cursor(NamedTuple):
    """It stays valid however far anything reads on. An output with no lanes is one lane."""

    epoch: int
    batches: int
    """How many come before it, over all ranks and lanes."""
    positions: Mapping[int, Position]
    """In each lane that is followed."""
    lanes: int = 1
    limit: int | None = None
    """With several lanes, where the sequence ends, since no rank sees another's lanes."""
    edited: bool = False
    """Whether the spec has been edited within this epoch."""
    removed: tuple[str, ...] = ()
    """Digests of the sources that those edits removed."""
    steered: Steered = {}

    @property
    def stride(self) -> int:
        """Every so many batches, one is in a lane that is followed."""
        return self.lanes // len(self.positions)

    @property
    def slow(self) -> bool:
        """Whether planning reads or computes samples."""
        return next(iter(self.positions.values())).segment.snapshot.epoch.slow

    def after(self, count: int) -> Cursor:
        """Move on by batches that have been read."""
        positions = {
            lane: Position(segment, offset + self._share(lane, count))
            for lane, (segment, offset) in self.positions.items()
        }
        return self._replace(batches=self.batches + count, positions=positions)

    def ready(self) -> int:
        """Return a handy number of batches to read at once, or 0 at the end."""
        lane = min(self.positions, key=lambda lane: (lane - self.batches) % self.lanes)
        return self._capped((Reader(self.positions[lane]).ready() or self.lanes > 1) * self.lanes)

    def read(self, count: int) -> tuple[Chunk, Cursor]:
        """Go through up to `count` batches. Return those of the followed lanes, in order."""
        if self.lanes == 1:
            reader = Reader(self.positions[0])
            chunk = reader.read(count)
            return chunk, self._moved(len(chunk), {0: reader})
        count = self._capped(count)
        readers = {
            at: Reader(each) for at, each in self.positions.items() if self._share(at, count)
        }

        epoch = next(iter(self.positions.values())).segment.snapshot.epoch
        width = _AT_ONCE if epoch.slow and not epoch.one_thread else 1
        reads = [partial(each.read, self._share(at, count)) for at, each in readers.items()]
        parts = dict(zip(readers, in_parallel(reads, width), strict=True))
        moved = self._moved(count, readers)
        first = (min(self.positions) - self.batches) % self.stride
        picks = (self.batches + np.arange(first, count, self.stride)) % self.lanes
        return Chunk.woven(parts, picks) if parts else Chunk.empty(), moved

    def skipping(self, count: int, keep: bool = False) -> Cursor:
        """Plan on for so many batches, or to the end. With `keep`, this cursor can read them."""
        readers = {at: Reader(it if keep else it.detached()) for at, it in self.positions.items()}
        count = self._capped(count)
        skipped = [reader.skip(self._share(lane, count)) for lane, reader in readers.items()]
        return self._moved(skipped[0] if self.lanes == 1 else count, readers)

    def along(
        self, lane: int, count: int, chunk: int
    ) -> Generator[tuple[Chunk, int], None, Position]:
        """Go through one lane's part of so many batches, planning `chunk` references at once.

        Yield its batches, with how many of all lanes' come before them. Return where it ends.
        """
        segment, offset = self.positions[lane]
        reader = Reader(segment.detached(offset, replace(segment.snapshot.epoch, chunk=chunk)))
        while (left := self._share(lane, count) - reader.consumed) and (most := reader.ready()):
            before = (lane - self.batches) % self.lanes + reader.consumed * self.lanes
            yield reader.read(min(left, most)), before
        return self._moved(count, {lane: reader}).positions[lane]

    def spare(self) -> Chunk:
        """Return a batch from beyond the limit, in a lane that is followed."""
        position = next(iter(self.positions.values()))
        while not len(chunk := Reader(position).peek(1)):
            position = position.drawn()[0].inputs[0]
        return chunk

    def drops(self) -> Drops:
        """Return all that the followed lanes have dropped on the way here."""
        return add_drops(*(each.drops() for each in self.positions.values()))

    def _share(self, lane: int, count: int) -> int:
        before = lane_batches(self.batches, lane, self.lanes)
        return lane_batches(self.batches + count, lane, self.lanes) - before

    def _capped(self, count: int) -> int:
        return count if self.limit is None else max(min(count, self.limit - self.batches), 0)

    def _moved(self, count: int, readers: Mapping[int, Reader]) -> Cursor:
        for lane, reader in readers.items():
            if reader.consumed != self._share(lane, count):
                raise FeedlineError(f"lane {lane} has ended, though its stages said it is endless")
        positions = {**self.positions, **{lane: each.position for lane, each in readers.items()}}
        return self._replace(batches=self.batches + count, positions=positions)
