"""The rows that hold each value of a field, listed once, and read as a source's rows are."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from feedline.contract import Chunk, Source, Stage, Step, add_drops
from feedline.contract.bad_samples import sifted
from feedline.contract.order import first_reader
from feedline.contract.parts import content_key
from feedline.contract.source import Blocks, by_blocks, lane_turn
from feedline.data import offsets
from feedline.data.chunk import ORIGIN
from feedline.data.offsets import Array, Ints
from feedline.data.values import as_named
from feedline.errors import DataError
from feedline.storage.index.arrays import Made, stored
from feedline.util.keys import random_key

MOST_VALUES = 100_000
_VERSION = 1
_ROW_BITS = 46


def text_of(value: Any) -> str:
    """Spell a value as a spec does."""
    if value is None or isinstance(value, bool | np.bool_):
        return json.dumps(value if value is None else bool(value))
    if not isinstance(value, str | int | float | np.number):
        raise DataError(f"blend_by needs its key to be text or a number, and not {value!r:.60}")
    return str(value)


class Values:
    """A row is known by its number among the rows of all the stage's sources."""

    def __init__(self, stage: Stage, key: str) -> None:
        self._stage, self._key, runner = stage, key, stage.context.runner
        self._sources: list[Source] = [stage.context.sources[at] for at in stage.source_ids]
        self._firsts = offsets.from_sizes([each.rows or 0 for each in self._sources])
        what = ["values", _VERSION, key, stage.name, runner.on_error, runner.max_errors]
        (self._rows, self._bounds), facts = stored(content_key(stage.inputs[0], what), self._build)
        self.numbers: dict[str, int] = {name: at for at, name in enumerate(facts["names"])}
        self.digest: str = facts["digest"]
        self.dropped = {(by, why): (a, b) for by, why, a, b in facts["dropped"]}
        """What the stages before left out of a pass."""

    def rows(self, name: str) -> Ints:
        at = self.numbers.get(name)
        return self._rows[:0] if at is None else self._rows[self._bounds[at] : self._bounds[at + 1]]

    def chunks(self, name: str) -> Iterator[Chunk]:
        rows = self.rows(name)
        return (self.chunk(rows[at : at + (1 << 18)], 0) for at in range(0, len(rows), 1 << 18))

    def chunk(self, rows: Ints, visit: int) -> Chunk:
        which = np.searchsorted(self._firsts, rows, side="right") - 1
        chunk = Chunk.of(0, rows - self._firsts[which], visit)
        chunk.refs[:, ORIGIN] += np.array(self._stage.source_ids)[which]
        return chunk

    def ordered(self, step: Step, name: str, lap: int, places: Ints) -> Ints:
        """Return the rows at some places of a value's pass, shuffled as the sources ask."""
        from feedline.kernels.random import permute

        rows, key = self.rows(name), random_key(step.shared_key, name, lap)
        shuffles = [each.config.shuffle for each in self._sources]
        if together := max(each.blocks if isinstance(each, Blocks) else 0 for each in shuffles):
            slot = step.name, "blocks", name
            places = by_blocks(
                step, slot, key, lambda: np.searchsorted(rows, self._blocks), together, places
            )
        elif any(shuffles):
            places = permute(key, len(rows), places)
        return rows[places]

    def of(self, chunk: Chunk) -> Ints:
        """Return the number of each sample's value."""
        names, which = _distinct(self._stage.upstream.values(chunk, self._key))
        return np.array([self.numbers[name] for name in names], np.int64)[which]

    @cached_property
    def _blocks(self) -> Ints:
        pairs = zip(self._sources, self._firsts, strict=False)
        return np.concatenate([source.blocks() + first for source, first in pairs])

    def _build(self) -> Made:
        stage, seen, parts, lost = self._stage, dict[str, int](), [np.empty(0, np.int64)], 0
        firsts = np.zeros(len(stage.context.sources), np.int64)
        firsts[stage.source_ids] = self._firsts[:-1]

        def number(part: Chunk) -> Ints:
            names, which = _distinct(stage.upstream.values(part, self._key))
            return np.array([seen.setdefault(name, len(seen)) for name in names], np.int64)[which]

        reader = first_reader(stage.inputs[0])
        while count := reader.ready():
            numbers, bad = sifted(stage, chunk := reader.read(count), number)
            if len(seen) > MOST_VALUES:
                message = f'finds over {MOST_VALUES:,} values in "{self._key}", which is the limit'
                raise stage.fault("too-many-items", message, "name a field with fewer", "key")
            parts.append((numbers << _ROW_BITS | firsts[chunk.source] + chunk.row)[~bad])
            lost += int(bad.sum())
        reader.finish()
        # Sorted, so that the lists follow from the data alone, and not from the order of this pass.
        names = sorted(seen, key=lambda name: (len(name) if name.isdecimal() else math.inf, name))
        ranks = np.argsort([seen[name] for name in names])
        for part in parts[1:]:
            part += (ranks[part >> _ROW_BITS] - (part >> _ROW_BITS)) << _ROW_BITS
        rows = np.concatenate(parts)
        del parts
        rows.sort()
        bounds = np.searchsorted(rows, np.arange(len(names) + 1) << _ROW_BITS)
        rows &= (1 << _ROW_BITS) - 1
        digest = hashlib.blake2b(json.dumps([names, bounds.tolist()]).encode(), digest_size=8)
        digest.update(rows.astype("<i8", copy=False).data)
        drops = add_drops(reader.position.drops(), {(stage.name, "bad"): (lost, 0)} if lost else {})
        dropped = [[*key, *counts] for key, counts in drops.items()]
        return [rows, bounds], {"names": names, "digest": digest.hexdigest(), "dropped": dropped}


class ValueReader:
    """What a mixer needs of a `Reader`. Its position is in the state, under "at".

    Place i of lap p has the position p * m + i, which tells its lane as a source's does.
    """

    empty = False

    def __init__(self, values: Values, step: Step, name: str, passes: float | None) -> None:
        self._values, self._step, self._name, self._passes = values, step, name, passes
        self._number, self._size = values.numbers.get(name, 0), len(values.rows(name))
        self._turn = lane_turn(self._size, step.lanes)

    def available(self, count: int) -> int:
        return len(self._next(count))

    def finish(self) -> None:
        """Nothing is dropped after a value's last row."""

    def peek(self, count: int) -> Chunk:
        return self._chunk(self._next(count))

    def read(self, count: int) -> Chunk:
        if len(positions := self._next(count)):
            self._step.state["at"][self._number] = positions[-1] + 1
        return self._chunk(positions)

    def _chunk(self, positions: Ints) -> Chunk:
        if not len(positions):
            return Chunk.empty()
        values, step, (laps, places) = self._values, self._step, np.divmod(positions, self._turn)
        cuts = [0, *(np.diff(laps).nonzero()[0] + 1).tolist(), len(laps)]
        rows = [
            values.ordered(step, self._name, int(laps[first]), places[first:stop])
            for first, stop in itertools.pairwise(cuts)
        ]
        chunk = values.chunk(np.concatenate(rows), Source.visit(step))
        return chunk.revisited(laps) if laps[-1] else chunk

    def _next(self, count: int) -> Ints:
        step, size, turn = self._step, self._size, self._turn
        if not size:
            return np.empty(0, np.int64)
        at = int(step.state["at"][self._number])
        first = at + (step.lane - step.pass_ * turn - at) % step.lanes
        # Of each `turn` positions of a lane, `size` are places.
        stop = first + (count + -(-count // size) * (turn - size)) * step.lanes
        if self._passes is None:
            stop = min(stop, (max(at - 1, 0) // turn + 1) * turn)
        elif self._passes < math.inf:
            whole, part = divmod(Fraction(str(self._passes)), 1)
            stop = min(stop, whole * turn + math.floor(part * size))
        positions = np.arange(first, stop, step.lanes)
        return positions[positions % turn < size][:count]


def _distinct(keys: Array) -> tuple[list[str], Ints]:
    """Return the texts of some values, and for each key which of them it has."""
    if keys.dtype != object:
        found, which = np.unique(keys, return_inverse=True)
        return list(map(text_of, found)), which
    listed = keys.tolist()
    if set(map(type, listed)) != {str}:
        listed = list(map(text_of, as_named(keys)))
    numbers = {name: at for at, name in enumerate(dict.fromkeys(listed))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, listed), np.int64, len(listed))
