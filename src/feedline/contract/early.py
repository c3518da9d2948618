"""Run a transform while planning, because the order depends on what it computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cached_property, partial
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np

from feedline.contract.bad_samples import bisected, blamed
from feedline.contract.stage import Stage
from feedline.data import offsets
from feedline.data.chunk import LENGTH, ORIGIN, SEEN, START, WHOLE, Chunk
from feedline.data.columns import Spans, Table
from feedline.data.fields import ANY
from feedline.data.offsets import Array, Ints
from feedline.data.values import EXACT, keys_of, sizes_of
from feedline.errors import DataError
from feedline.util.cpus import workers_for
from feedline.util.threads import in_parallel, new_lock

_AT_ONCE = 256
_WORTH_A_THREAD = 0.005
_MEMO_BYTES = 64 << 20
_ENTRY_BYTES = 400

Facts = dict[tuple[str, str], Any]
"""A row's sizes and small values, by ("size" or "value", field)."""


def distinct(samples: Chunk) -> tuple[Chunk, Ints]:
    """Return each sample once and whole, and where among those each reference's is."""
    refs = _whole(samples)
    _, firsts, places = np.unique(refs, axis=0, return_index=True, return_inverse=True)
    return Chunk(refs, extras=samples.extras).take(firsts), places.ravel()


def _whole(samples: Chunk) -> Ints:
    refs = samples.refs.copy()
    refs[:, ORIGIN] &= ~SEEN
    refs[:, START], refs[:, LENGTH] = 0, WHOLE
    return refs


class _Memo:
    """Keeps the latest entries, in two generations of bounded size."""

    def __init__(self) -> None:
        self._young: dict[bytes, Any] = {}
        self._old: dict[bytes, Any] = {}
        self._size = 0
        self._lock = new_lock()

    def get(self, key: bytes) -> Any:
        return self._young.get(key) or self._old.get(key)

    def put(self, key: bytes, value: Any, size: int) -> None:
        with self._lock:
            if self._size > _MEMO_BYTES:
                self._old, self._young, self._size = self._young, {}, 0
            self._young[key] = value
            self._size += size + _ENTRY_BYTES


class Early:
    """Answers the plan's questions about computed fields, and remembers recent answers."""

    def __init__(self, stage: Stage, compute: Callable[[Chunk], Table], names: set[str]) -> None:
        self._stage, self._compute, self._names = stage, compute, names - {ANY}
        self._facts, self._arrays = _Memo(), _Memo()
        self._row_seconds = 0.0

    def faults(self, chunk: Chunk) -> dict[int, DataError]:
        """Return the error of each item that has a bad row."""
        items = np.arange(len(chunk))
        if chunk.batches is not None:
            items = np.repeat(items, offsets.sizes(chunk.batches))
        pairs = zip(items.tolist(), self._known(chunk), strict=True)
        return {item: facts for item, facts in pairs if isinstance(facts, DataError)}

    def sizes(self, chunk: Chunk, name: str) -> Array:
        sizes = np.array(self._ask(chunk, "size", name) or np.empty(0, np.int64))
        if chunk.packs is None:
            return sizes
        spread = np.zeros(len(chunk.refs), sizes.dtype)
        spread[chunk.packs[:-1]] = sizes
        return spread

    def values(self, chunk: Chunk, name: str) -> Array:
        found = self._ask(chunk, "value", name)
        # NumPy would make floats of integers that no one type holds, such as 64-bit hashes.
        numbers = all(
            isinstance(n, float) or (isinstance(n, int) and abs(n) <= EXACT) for n in found
        )
        keys = np.array(found) if numbers else keys_of(found)
        return keys if chunk.packs is None else np.repeat(keys, offsets.sizes(chunk.packs))

    def tokens(self, chunk: Chunk) -> Ints:
        known = [facts if isinstance(facts, dict) else {} for facts in self._known(chunk)]
        return np.array([facts.get(("size", "input_ids"), 0) for facts in known], np.int64)

    def recall(self, chunk: Chunk) -> Table | None:
        """Return the results of these rows, if they are all sequences that planning left here."""
        rows = [self._arrays.get(key) for key in self._keys(chunk)]
        if not rows or None in rows:
            return None
        return {
            name: Spans.of(
                np.concatenate([row[name] for row in rows]),
                np.array([len(row[name]) for row in rows]),
            )
            for name in rows[0]
        }

    def _ask(self, chunk: Chunk, what: str, name: str) -> list[Any]:
        found, rows = [], chunk.lowered("rows")
        for at, facts in enumerate(self._known(chunk)):
            try:
                if isinstance(facts, DataError):
                    raise facts.reworded(str(facts)) from facts.__cause__
                if (what, name) in facts:
                    found.append(facts[what, name])
                else:
                    column = self._stage.read(rows[at : at + 1], [name])[name]
                    answer = sizes_of(column, name) if what == "size" else keys_of(column)
                    found += answer.tolist()
            except DataError as error:
                raise blamed(self._stage, rows[at : at + 1], error) from error.__cause__
        return found

    def _keys(self, chunk: Chunk) -> list[bytes]:
        data = (_whole(chunk) if self._stage.stream.level == "samples" else chunk.refs).tobytes()
        bounds = np.arange(len(chunk.refs) + 1) if chunk.packs is None else chunk.packs
        return [data[a:b] for a, b in pairwise((bounds * chunk.refs[:1].nbytes).tolist())]

    def _known(self, chunk: Chunk) -> list[Facts | DataError]:
        keys, rows = self._keys(chunk), chunk.lowered("rows")
        known = [self._facts.get(key) for key in keys]
        if chunk.batches is not None and self._stage.stream.level == "batches":
            # A batch at a time, since the transform may be one of whole batches.
            for at, (start, stop) in enumerate(pairwise(chunk.batches.tolist())):
                if None in known[start:stop]:
                    with suppress(DataError):
                        table = self._results(chunk[at : at + 1])
                        known[start:stop] = self._note(keys[start:stop], table)
        missing = np.array([at for at, facts in enumerate(known) if facts is None], np.int64)

        def learn(places: Ints) -> None:
            start = perf_counter()
            for first, run, made in bisected(self._results, rows.take(places)):
                own = places[first : first + len(run)].tolist()
                for at, facts in zip(own, self._note([keys[at] for at in own], made), strict=True):
                    known[at] = facts
            self._row_seconds = (perf_counter() - start) / len(places)

        if count := len(missing):
            threads = max(min(self._threads, int(count * self._row_seconds / _WORTH_A_THREAD)), 1)
            pieces = np.array_split(missing, min(max(-(-count // _AT_ONCE), threads), count))
            self._stage.clock.run(in_parallel, [partial(learn, each) for each in pieces], threads)
        return known

    @cached_property
    def _threads(self) -> int:
        """Without streams or lanes, a cache is the cure, and old code may count on one thread."""
        context = self._stage.context
        shared = self._stage.stream.streamed or context.lanes > 1
        return workers_for(context.runner.workers) if shared else 1

    def _results(self, rows: Chunk) -> Table:
        made = self._compute(rows)
        if lacking := self._names - made.keys():
            raise DataError(f'{self._stage} gave no field "{min(lacking)}"')
        return made

    def _note(self, keys: list[bytes], made: Table | DataError) -> list[Any]:
        if isinstance(made, DataError):
            if not made.transient:
                self._facts.put(keys[0], made, 1 << 16)
            return [made]
        # The entry that is always there keeps a row with no facts from looking unknown.
        known: list[Facts] = [{("row", ""): True} for _ in keys]
        for name in made.keys() & {*self._names, "input_ids"}:
            for what, answers in _answers(name, made[name]):
                for facts, answer in zip(known, answers, strict=True):
                    if answer is not ...:
                        facts[what, name] = answer
        for key, facts in zip(keys, known, strict=True):
            self._facts.put(key, facts, 0)
        spans = {n: c for n, c in made.items() if isinstance(c, Spans) and c.field.is_ragged}
        if len(spans) == len(made) and all(c.field.dtype != "bfloat16" for c in spans.values()):
            lists = [column.tolist() for column in spans.values()]
            for key, row in zip(keys, zip(*lists, strict=True), strict=False):
                self._arrays.put(key, dict(zip(made, row, strict=True)), sum(a.nbytes for a in row))
        return known


def _answers(name: str, column: Any) -> Iterator[tuple[str, list[Any]]]:
    """Yield each row's size and value, with `...` where it has none, or one too large to keep."""
    with suppress(DataError):
        yield "size", sizes_of(column, name).tolist()
    if not (isinstance(column, Spans) and column.field.shape):
        yield "value", [each if _is_small(each) else ... for each in keys_of(column).tolist()]


def _is_small(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return len(value) <= 256
    return value is None or isinstance(value, int | float | Decimal)
