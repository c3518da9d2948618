"""What a stage works on while it plans."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from feedline.data.chunk import Chunk
from feedline.data.offsets import Array, Ints
from feedline.plan.order import State, add_drops
from feedline.plan.reader import Reader
from feedline.plan.snapshots import Snapshot
from feedline.util.keys import random_key


class Generator:
    """Random draws that follow from a key alone, and are the same in every release."""

    def __init__(self, key: int) -> None:
        self._key = key

    def permutation(self, size: int) -> Ints:
        """Return the numbers below `size` in a random order."""
        from feedline.kernels.random import permute

        return permute(self._key, size, np.arange(size))

    def uniform(self, count: int, first: int = 0) -> Array:
        """Return `count` numbers of an endless sequence in [0, 1), from the `first` on."""
        from feedline.kernels.random import uniform

        return uniform(self._key, first, count)


class _Readers(dict[int, Reader]):
    """Made on first use, since a mixer may have thousands of inputs and need few."""

    def __init__(self, snapshot: Snapshot, limit: float) -> None:
        self._snapshot, self._limit = snapshot, limit

    def __missing__(self, index: int) -> Reader:
        position, revision = self._snapshot.inputs[index], self._snapshot.revision
        passes = revision.order.passes(index)
        self[index] = reader = Reader(position, passes, revision.sizes, self._limit)
        return reader


class Step:
    """What one call of `Stage.plan` works on.

    The call changes `state`, and reads from `inputs`, which has a `Reader` for each input by
    number. `position` is how many items the stage has given in this pass.
    """

    def __init__(self, snapshot: Snapshot, limit: float = math.inf) -> None:
        self._order = snapshot.revision.order
        self.state: State = copy.deepcopy(snapshot.state) if snapshot.state else {}
        self.inputs: Mapping[int, Reader] = _Readers(snapshot, limit)
        self.position = snapshot.given
        """How many items the stage has given in this pass."""
        self.name = self._order.name
        self.pass_ = snapshot.pass_
        self.epoch, self.ahead = snapshot.epoch, snapshot.ahead
        self.lane, self.lanes = snapshot.epoch.lane, snapshot.epoch.lanes
        self.dropped = snapshot.dropped

    @property
    def input(self) -> Reader:
        return self.inputs[0]

    @cached_property
    def key(self) -> int:
        """The random key, made from the seed, the stage's name, the epoch, pass and lane."""
        return (
            self.shared_key if self.lanes == 1 else random_key(self.shared_key, "lane", self.lane)
        )

    @cached_property
    def shared_key(self) -> int:
        """The key of what all lanes must agree on, such as the order that they share out."""
        return random_key(self.epoch.seed, self.name, self.epoch.number, self.pass_)

    def generator(self, *parts: int | str) -> Generator:
        """Return random draws for this pass. Each value of `parts` gives different draws."""
        return Generator(random_key(self.key, *parts))

    def drop(self, reason: str, chunk: Chunk, tokens: int | None = None) -> None:
        """Count items of an input as dropped. `tokens` overrides their own count."""
        if tokens or len(chunk):
            tokens = self._order.tokens(chunk, False) if tokens is None else tokens
            lost = {(self.name, reason): (int(chunk.opens.sum()), tokens)}
            self.dropped = add_drops(self.dropped, lost)
