"""Run a transform while planning, because the order depends on what it computes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cache, cached_property, partial
from itertools import pairwise, repeat
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from feedline.contract.bad_samples import bisected, blamed
from feedline.contract.stage import Stage
from feedline.data import offsets
from feedline.data.chunk import LENGTH, ORIGIN, SEEN, START, WHOLE, Chunk
from feedline.data.columns import CARRIERS, Column, Spans, Table, to_list
from feedline.data.copies import immutable
from feedline.data.fields import ANY
from feedline.data.offsets import Array, Ints
from feedline.data.pickled import frozen, thawed
from feedline.data.values import EXACT, keys_of, sizes_of
from feedline.errors import DataError
from feedline.plan.snapshots import Epoch
from feedline.util.cpus import workers_for
from feedline.util.threads import in_parallel, new_lock

_AT_ONCE = 256
_WORTH_A_THREAD = 0.005
_MEMO_BYTES = 64 << 20
_ENTRY_BYTES = 400

Answers = dict[tuple[str, str], list[Any]]
"""The sizes and small values of rows that were computed together, by ("size" or "value", field)."""
Facts = tuple[Answers | DataError, int]
"""Those, and a row's place among them."""


class _Results(NamedTuple):
    """What is kept of rows that were computed together."""

    lists: dict[str, list[Any]]
    form: tuple[tuple[str, bool], ...]
    """Each field, and whether it holds sequences. Empty unless all fields are kept."""
    frozen: Collection[str]
    """The fields that are kept as bytes, so that each reader gets values of its own."""

    def value(self, name: str, place: int) -> Any:
        return thawed(self.lists[name][place]) if name in self.frozen else self.lists[name][place]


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
    """Keeps what was computed for the latest rows, in two generations of bounded size.

    A row's entry is one integer, since the collector would walk over a container for each.
    """

    def __init__(self) -> None:
        self._generations: list[tuple[dict[bytes, int], list[Any]]] = [({}, [])]
        self._size = 0
        self._lock = new_lock()

    def get(self, keys: list[bytes]) -> list[Any]:
        """Return for each row what was put for it, and the row's place in that; or None."""
        found: list[Any] = [None] * len(keys)
        for entries, runs in self._generations:
            if None in found:
                found = [
                    newer if newer or entry is None else (runs[entry >> 32], entry & 0xFFFFFFFF)
                    for newer, entry in zip(found, map(entries.get, keys), strict=True)
                ]
        return found

    def put(self, keys: list[bytes], run: Any, size: int) -> None:
        size += _ENTRY_BYTES * len(keys)
        with self._lock:
            if self._size + size > _MEMO_BYTES:
                self._generations, self._size = [({}, []), self._generations[0]], 0
            entries, runs = self._generations[0]
            first = len(runs) << 32
            runs.append(run)
            entries.update(zip(keys, range(first, first + len(keys)), strict=True))
            self._size += size


class Early:
    """Answers the plan's questions about computed fields, and remembers recent answers."""

    shares = False
    """Whether any result was a refilled buffer, or may be one and is too large or odd to copy."""

    def __init__(self, stage: Stage, compute: Callable[[Chunk], Table], names: set[str]) -> None:
        self._stage, self._compute, self._names = stage, compute, names - {ANY}
        self._facts, self._kept = _Memo(), _Memo()
        self._row_seconds = 0.0
        self._begun: set[int] = set()

    def begin(self, epoch: Epoch) -> None:
        """Forget all when a lane starts anew, since what users' code reads may have changed."""
        if (slot := (self._stage.name, "early")) not in epoch.scratch:
            epoch.scratch[slot] = True
            if epoch.lane in self._begun:
                self._facts, self._kept, self._begun = _Memo(), _Memo(), set()
            self._begun.add(epoch.lane)

    def faults(self, chunk: Chunk) -> dict[int, DataError]:
        """Return the error of each item that has a bad row."""
        items = np.arange(len(chunk))
        if chunk.batches is not None:
            items = np.repeat(items, offsets.sizes(chunk.batches))
        pairs = zip(items.tolist(), self._known(chunk, self._keys(chunk)), strict=True)
        return {item: error for item, (error, _) in pairs if isinstance(error, DataError)}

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
        known, key = self._known(chunk, self._keys(chunk)), ("size", "input_ids")
        found = [it[key][at] if isinstance(it, dict) and key in it else 0 for it, at in known]
        return np.array(found, np.int64)

    def recall(self, chunk: Chunk) -> Table | None:
        """Return the results of these rows, if planning left all of them here."""
        rows = self._kept.get(self._keys(chunk))
        if None in rows or len(forms := {kept.form for kept, _ in rows}) != 1:
            return None
        table: Table = {}
        for name, sequences in forms.pop():
            table[name] = found = [kept.value(name, at) for kept, at in rows]
            if sequences:
                table[name] = Spans.of(np.concatenate(found), np.array(list(map(len, found))))
        return table or None

    def offer(self, chunk: Chunk, made: Table) -> None:
        """Take what was computed for a stage that reads whole samples, if any row is new."""
        if self._stage.stream.level != "samples":
            return
        if self._names <= made.keys():
            keys = self._keys(chunk)
            if None in self._facts.get(keys):
                self._note(keys, made)
        elif not all(map(self._may_keep, made.values())):
            # Not kept, so nothing else looks at whether these could be copied.
            self.shares = True

    def _ask(self, chunk: Chunk, what: str, name: str) -> list[Any]:
        found, rows, keys, asked = [], chunk.lowered("rows"), self._keys(chunk), (what, name)
        large = cache(partial(self._values, keys, name))
        for at, (answers, place) in enumerate(self._known(chunk, keys)):
            try:
                if isinstance(answers, DataError):
                    raise answers.reworded(str(answers)) from answers.__cause__
                if asked in answers and (answer := answers[asked][place]) is not ...:
                    found.append(answer)
                elif what == "value" and (kept := large()[at]) is not ...:
                    found.append(kept)
                else:
                    column = self._stage.read(rows[at : at + 1], [name])[name]
                    answer = sizes_of(column, name) if what == "size" else keys_of(column)
                    found += answer.tolist()
            except DataError as error:
                raise blamed(self._stage, rows[at : at + 1], error) from error.__cause__
        return found

    def _values(self, keys: list[bytes], name: str) -> list[Any]:
        """Return the kept values, which may be too large to be facts; `...` where there is none."""
        return [
            it[0].value(name, it[1])
            if it and name in it[0].lists and (name, True) not in it[0].form
            else ...
            for it in self._kept.get(keys)
        ]

    def _keys(self, chunk: Chunk) -> list[bytes]:
        refs = _whole(chunk) if self._stage.stream.level == "samples" else chunk.refs
        data, width = refs.tobytes(), refs.itemsize * refs.shape[1]
        if chunk.packs is None:
            return np.frombuffer(data, f"V{width}").tolist()  # type: ignore[no-any-return]
        return [data[a:b] for a, b in pairwise((chunk.packs * width).tolist())]

    def _known(self, chunk: Chunk, keys: list[bytes]) -> list[Facts]:
        known, rows = self._facts.get(keys), chunk.lowered("rows")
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

    def _note(self, keys: list[bytes], made: Table | DataError) -> list[Facts]:
        if isinstance(made, DataError):
            if not made.transient:
                self._facts.put(keys, made, 1 << 16)
            return [(made, 0)]
        names = made.keys() & {*self._names, "input_ids"}
        answers = {(what, n): found for n in names for what, found in _answers(n, made[n])}
        self._facts.put(keys, answers, 0)
        self._keep(keys, made)
        return list(zip(repeat(answers), range(len(keys))))

    def _keep(self, keys: list[bytes], made: Table) -> None:
        """Spare a second run: at fetch, or at least for a value that is too large to be a fact."""
        form = tuple((name, isinstance(column, Spans)) for name, column in made.items())
        kept = {name: column for name, column in made.items() if self._may_keep(column)}
        as_bytes = {}
        for name, column in made.items():
            if isinstance(column, Spans):
                self.shares |= bool(column.field.shape)
            elif name not in kept:
                if self.shares or self._by_batch or not (found := frozen(column)):
                    self.shares = True
                else:
                    as_bytes[name] = found
        kept |= as_bytes
        if len(kept) < len(made):
            kept = {n: c for n, c in kept.items() if n in self._names and isinstance(c, list)}
            form = ()
        size = sum(map(_bytes_of, kept.values()))
        # Tokens cost so much to make that they are kept whatever their size.
        if kept and (size < _MEMO_BYTES or all(isinstance(c, Spans) for c in kept.values())):
            lists = {name: list(to_list(column)) for name, column in kept.items()}
            self._kept.put(keys, _Results(lists, form, set(as_bytes)), size)

    def _may_keep(self, column: Column) -> bool:
        if isinstance(column, Spans):
            return column.field.is_ragged and column.field.dtype != "bfloat16"
        return not self._by_batch and immutable(column)

    @property
    def _by_batch(self) -> bool:
        """At fetch, a batch may be computed with other rows, such as filler."""
        return self._stage.stream.level == "batches"


def _bytes_of(column: Column) -> int:
    if not isinstance(column, Spans):
        return sum(map(sys.getsizeof, column))
    return int(column.lengths.sum()) * column.inner * CARRIERS[column.field.dtype].itemsize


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
