from __future__ import annotations

import copy
import math
import sys
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pydantic

from feedline.contract import Chunk, Source, Step, Stream, Target, register
from feedline.contract.hooks import Demands, Previews
from feedline.contract.options import imported
from feedline.data.chunk import HELD
from feedline.data.columns import Table
from feedline.data.copies import collected, copied
from feedline.data.offsets import Array, Ints
from feedline.data.values import sizes_of
from feedline.errors import DataError, suggest
from feedline.stages.sources._iterables import Recall, Sample, Walk, as_sample, checksums
from feedline.util.keys import without_args
from feedline.util.threads import new_lock

_TRIED_FOR_KEYS = 1000
_MOST_SIZES = 1 << 18
# Their length is their rows, but an index picks a column.
_BY_COLUMN = {"pandas": 'to_dict("records")', "pyarrow": "to_pylist()"}


@register("python")
class Python(Demands, Previews, Source):
    """Any Dataset, sequence or iterable that a function or class of yours returns.

    A dict's keys are the fields; a tuple gives `item0`, `item1` and so on, and anything else
    `value`. What has `__len__` and `__getitem__` is read by row, each rank reading only its own.
    An iterable is read in full by every rank, and again on a resume, so it must give the same
    samples each time that `target` is called. Its lists and arrays are copied as they come.
    """

    class Config(Source.Config):
        target: Target = pydantic.Field(description="What to call for the data, as module:name.")
        args: dict[str, Any] | list[Any] = pydantic.Field(
            {}, repr=False, description="Its arguments: a mapping by name, or a list by position."
        )
        thread_safe: bool = pydantic.Field(
            False, description="Let several threads read a Dataset at once."
        )

    incidental = frozenset({"fields", "thread_safe"})

    _planned_with = False
    _iterable = False
    _keys: list[str] | None = None

    def demand(self, names: set[str]) -> set[str]:
        self._planned_with = bool(names)
        return names

    def open(self) -> None:
        self._target = imported(self, self.config.target, "target")
        self._lock: AbstractContextManager[Any] = (
            nullcontext() if self.config.thread_safe else new_lock()
        )
        self._sizes: dict[str, dict[int, float]] = {}
        self._first: dict[str, int] = {}
        data = self._call()
        self._iterable = self._is_iterable(data)
        if self._iterable:
            self._unread, self._last, self._recall = [data], None, Recall(self._samples)
            return
        try:
            self._data, self.rows = data, len(data)
        except Exception as error:
            raise DataError(f"len() of its data raised {_told(error)}") from error

    def close(self) -> None:
        if self._iterable:
            self._recall = Recall(self._samples)

    def describe(self) -> Stream:
        for option in ("shuffle", "slice"):
            if self._iterable and getattr(self.config, option):
                message = f"cannot {option} an iterable, which can only be read in order"
                help = (
                    "add a shuffle stage with a window, or a take stage, after it; or return "
                    "something with __len__ and __getitem__"
                )
                raise self.fault("needs-rows", message, help, option)
        costly = self._iterable or self._planned_with
        return replace(super().describe(), unsized=self._iterable, costly=costly, computes=costly)

    def signature(self) -> dict[str, Any]:
        return without_args(super().signature())

    def preview(self) -> Mapping[str, int]:
        # A fault is met again by the loop, which knows whether to skip it.
        with suppress(Exception):
            if not self._iterable:
                # What a Dataset draws at random differs between ranks, and does no harm.
                one, other = (checksums(self._fetch([0])[0]) for _ in range(2))
                return dict(one.items() & other.items())
            if not self._first and self._unread:
                data = self._call()
                # An iterator that `target` cannot make again would lose the sample.
                if data is not self._unread[0] or not isinstance(data, Iterator):
                    return checksums(as_sample(next(iter(data))))
        return self._first

    def plan(self, step: Step, count: int) -> Chunk | None:
        if not self._iterable:
            return super().plan(step, count)
        key = (self.name, "walk", step.pass_)
        walk = step.epoch.scratch.setdefault(key, Walk(self._samples))
        # Its size is not known, so the lanes move on by one row from pass to pass.
        lanes = step.lanes
        first = (step.lane - step.pass_) % lanes + step.position * lanes
        if not (found := walk.take(first, (count - 1) * lanes + 1)[::lanes]):
            del step.epoch.scratch[key]
            if walk.position <= first - lanes:
                raise self._changed(first - lanes)
            return None
        held = np.empty(len(found), object)
        held[:] = found
        rows = first + lanes * np.arange(len(found))
        return Chunk.of(self.id, rows, self.visit(step)).with_extra(HELD, held)

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        if not self._iterable:
            return super().read(chunk, names)
        rows = chunk.row.tolist()
        held: list[Any] = chunk.extras.get(HELD, np.zeros(len(rows))).tolist()
        # References from a saved state come without their samples.
        if lost := [at for at, each in enumerate(held) if not isinstance(each, dict)]:
            found = self._recall.get([rows[at] for at in lost])
            for at in lost:
                if (sample := found[rows[at]]) is None:
                    raise self._changed(rows[at])
                held[at] = sample
        return self._table(rows, held, self.config.fields if names is None else names)

    def read_rows(self, rows: Ints, names: Collection[str] | None) -> Table:
        if names is None and self._keys is None:
            self._find_keys()
        return self._table(rows.tolist(), self._fetch(rows.tolist(), names), names)

    def sizes(self, chunk: Chunk, name: str) -> Array:
        if self._iterable or not len(chunk):
            return self._measure(chunk, name)
        # The plan and the counts ask about a row several times, and a Dataset may be slow.
        if len(known := self._sizes.setdefault(name, {})) > _MOST_SIZES:
            known = self._sizes[name] = {}
        rows = chunk.row.tolist()
        if new := [at for at, row in enumerate(rows) if row not in known]:
            part = chunk.take(np.array(new))
            known.update(zip(part.row.tolist(), self._measure(part, name).tolist(), strict=True))
        return np.array([known[row] for row in rows])

    def _measure(self, chunk: Chunk, name: str) -> Array:
        column = self.read(chunk, [name])[name]
        try:
            return sizes_of(column, name)
        except DataError:
            for row, value in zip(chunk.row.tolist(), column, strict=True):  # type: ignore[arg-type]
                try:
                    sizes_of([value], name)
                except DataError as error:
                    raise DataError(f"{self.at(row)}: {error}") from None
            raise

    def _call(self) -> Any:
        if not callable(self._target):
            message = f"cannot call {self.config.target}, which is a {type(self._target).__name__}"
            raise self.fault("bad-target", message, "name a function that returns it", "target")
        args = copy.deepcopy(self.config.args)
        try:
            return self._target(**args) if isinstance(args, dict) else self._target(*args)
        except Exception as error:
            raise DataError(f"{self}: {self.config.target} raised {_told(error)}") from error

    def _is_iterable(self, data: Any) -> bool:
        """Tell an iterable from what can be read by row, and refuse what is neither."""
        kind, torch = type(data), sys.modules.get("torch.utils.data")
        if torch and isinstance(data, torch.IterableDataset):
            return True
        by_row = hasattr(kind, "__getitem__")
        if isinstance(data, Mapping):
            keys = suggest("", map(str, data), "Keys")
            help = f"return one of its values, or a list of samples. {keys}"
        elif (rows := _BY_COLUMN.get(kind.__module__.split(".")[0])) and hasattr(kind, "columns"):
            help = f"return its {rows}; or, for speed, save it for a parquet source"
        elif isinstance(data, Set):
            help = "a set's order differs between processes: return it sorted"
        elif isinstance(data, str | bytes) or not (by_row or hasattr(kind, "__iter__")):
            help = "return a Dataset, a sequence or an iterable of samples"
        else:
            return not (by_row and hasattr(kind, "__len__"))
        message = f"cannot read the {kind.__name__} that {self.config.target} returned"
        raise self.fault("bad-target", message, help, "target")

    def _samples(self) -> Iterator[Sample]:
        """Go through a new iterable, since two walks at once could disturb each other in one."""
        try:
            data = self._unread.pop()
        except IndexError:
            data = self._call()
        if isinstance(data, Iterator):
            if data is self._last:
                raise DataError(
                    f"{self}: {self.config.target} returned an iterator that was read before. "
                    "It must make a new one on each call."
                )
            self._last = data  # type: ignore[assignment]
        row = 0
        try:
            for value in data:
                # It is held while the iterable goes on, which may fill its buffers again.
                sample = copied(as_sample(value), math.inf)
                if not row:
                    self._note_first(sample)
                yield sample
                row += 1
        except Exception as error:
            raise DataError(f"{self.at(row)}: the iterable raised {_told(error)}") from error

    def _note_first(self, sample: Sample) -> None:
        """Only a warning, since the order may be the same and a value drawn at random."""
        if self._keys is None:
            self._keys = list(sample)
        for name, now in checksums(sample).items():
            if self._first.setdefault(name, now) != now:
                message = (
                    f'began with another "{name}" when it was read again. If its order '
                    "differs, ranks and resumes repeat and lose samples"
                )
                help = "shuffle with a shuffle stage, and draw random numbers in a map with rng"
                self.warn("unstable-iterable", message, help, "target")

    def _fetch(self, rows: list[int], names: Collection[str] | None = None) -> list[Sample]:
        data = self._data
        with self._lock:
            if len(rows) > 1 and callable(getattr(data, "__getitems__", None)):
                # On failure, the loop below finds the row to blame.
                with suppress(Exception):
                    if len(together := data.__getitems__(list(rows))) == len(rows):
                        return [as_sample(together[at]) for at in range(len(rows))]
            return collected(self._sample, rows, f"{self}: the dataset", names)

    def _sample(self, row: int) -> Sample:
        try:
            return as_sample(self._data[row])
        except Exception as error:
            raise DataError(f"{self.at(row)}: the dataset raised {_told(error)}") from error

    def _find_keys(self) -> None:
        """The first sound sample decides the fields, so that they are the same on every rank."""
        for row in range(min(self.rows or 0, _TRIED_FOR_KEYS)):
            with suppress(DataError):
                self._keys = list(self._fetch([row])[0])
                return

    def _table(
        self, rows: list[int], samples: list[Sample], names: Collection[str] | None
    ) -> Table:
        wanted = list(names if names is not None else self._keys or next(iter(samples), ()))
        needed = set(wanted)
        for row, sample in zip(rows, samples, strict=True):
            if sample.keys() == needed:
                continue
            if not needed <= sample.keys():
                name = min(needed - sample.keys())
                help = suggest(name, sample, "It has")
                raise DataError(f'{self.at(row)}: the sample has no field "{name}"; {help}')
            if names is None and len(sample) > len(needed):
                raise DataError(
                    f'{self.at(row)}: the sample has the field "{min(sample.keys() - needed)}", '
                    "which the first one lacks. Name the fields to keep in `fields`."
                )
        return {name: [sample[name] for sample in samples] for name in wanted}

    def _changed(self, row: int) -> DataError:
        return DataError(
            f"{self.at(row)}: the iterable ended before this row, which it had earlier. "
            f"{self.config.target} must give the same samples each time that it is called."
        )


def _told(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
