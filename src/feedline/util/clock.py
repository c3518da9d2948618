"""The time spent in each stage."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")


class _Nested(threading.local):
    seconds = 0.0


_nested = _Nested()


class Clock:
    """Adds up the time of calls on all threads, less that of other clocks' calls within them."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def run(self, function: Callable[..., T], *args: Any) -> T:
        before, start = _nested.seconds, perf_counter()
        try:
            return function(*args)
        finally:
            elapsed = perf_counter() - start
            self.seconds += elapsed - (_nested.seconds - before)
            _nested.seconds = before + elapsed
