"""Samples from Python objects, and positions in iterables, which are read from the start."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from feedline.storage.index.values import packed
from feedline.util.threads import new_lock

Sample = dict[str, Any]

_MOST_RECALLED = 1 << 17
_TEXT, _ITEMS = frozenset({str}), [f"item{at}" for at in range(16)]


def as_sample(value: Any) -> Sample:
    """Name the parts of what a dataset gave."""
    if type(value) is dict and _TEXT.issuperset(map(type, value)):
        return value.copy()
    if type(value) is tuple and len(value) <= len(_ITEMS):
        return dict(zip(_ITEMS, value))  # noqa: B905 (a keyword doubles its time)
    if isinstance(value, Mapping):
        return {str(key): each for key, each in value.items()}
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None) or [f"item{at}" for at in range(len(value))]
        return dict(zip(names, value, strict=True))
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return {"value": value}


def checksums(sample: Sample) -> dict[str, int]:
    """Return a number for each plain value, which is the same in every process."""
    found = {}
    for name, value in sample.items():
        with suppress(TypeError, RuntimeError):  # Such as an object of the user's own class.
            found[name] = zlib.crc32(packed(value))
    return found


class Walk:
    """Reads an iterable by position. Going back, or on after a failure, starts it again."""

    def __init__(self, start: Callable[[], Iterator[Sample]]) -> None:
        self._start = start
        self._samples: Iterator[Sample] | None = None
        self._error: Exception | None = None
        self.position = 0

    def take(self, position: int, count: int) -> list[Sample]:
        """Return up to `count` samples from `position`, and none only at the end.

        A failure is raised once the samples before it have been taken.
        """
        if self._samples is None or position < self.position:
            self._samples, self._error, self.position = self._start(), None, 0
        found: list[Sample] = []
        try:
            while self._error is None and len(found) < count:
                sample = next(self._samples)
                if self.position >= position:
                    found.append(sample)
                self.position += 1
        except StopIteration:
            pass
        except Exception as error:
            self._error = error
        except BaseException:
            self._samples = None
            raise
        if self._error is not None and not found:
            self._samples = None
            raise self._error
        return found


class Recall:
    """Finds again the samples that a saved state refers to, each in as few walks as can be."""

    def __init__(self, start: Callable[[], Iterator[Sample]]) -> None:
        self._walk = Walk(start)
        self._found: dict[int, Sample | None] = {}
        self._lock = new_lock()

    def get(self, rows: list[int]) -> dict[int, Sample | None]:
        """Return the samples at these rows; None for those past the end."""
        with self._lock:
            if len(self._found) > _MOST_RECALLED:
                self._found.clear()
            for row in sorted(set(rows) - self._found.keys()):
                self._found[row] = next(iter(self._walk.take(row, 1)), None)
            return {row: self._found[row] for row in rows}
