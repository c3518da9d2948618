"""Let tasks wait for servers at the same time, though only one of them runs at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter, thread_time
from typing import Any, TypeVar

from feedline.util.threads import Tasks

T = TypeVar("T")

_MOST_HELPERS = 15


class _Group(Tasks[Any]):
    def __init__(self, tasks: Sequence[Callable[[], Any]], outer: _Group | None) -> None:
        super().__init__(tasks)
        self.outer = outer
        self.turn: threading.Lock = outer.turn if outer else threading.Lock()

    def help(self) -> None:
        with self.turn:
            _current.group = self
            self.work()


class _Current(threading.local):
    group: _Group | None = None
    idle = 0.0


_current = _Current()


def in_turns(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Run tasks in order. While one is `waiting`, another thread goes on with the next.

    So local data costs no thread, and users' code runs on no more threads at once than they chose.
    The main thread keeps its tasks to itself, as `runner.workers: 0` promises.
    """
    if len(tasks) < 2 or threading.current_thread() is threading.main_thread():
        return [task() for task in tasks]
    group = _current.group = _Group(tasks, _current.group)
    if not group.outer:
        group.turn.acquire()
    try:
        group.work()
        if group.helpers:
            with waiting():
                for helper in group.helpers:
                    helper.join()
    finally:
        _current.group = group.outer
    return group.results()


def idle_seconds() -> float:
    """Return how long this thread has been `waiting` so far, apart from its work in between."""
    return _current.idle


@contextmanager
def waiting() -> Iterator[None]:
    """Give up the turn. The caller must hold no lock that another task may want."""
    start = perf_counter() - thread_time()
    with _turn_given_up():
        yield
    _current.idle += perf_counter() - thread_time() - start


@contextmanager
def _turn_given_up() -> Iterator[None]:
    if (own := _current.group) is None:
        yield
        return
    group: _Group | None = own
    while group:
        if group.pending and not group.errors and len(group.helpers) < _MOST_HELPERS:
            group.add_helper(group.help)
        group = group.outer
    _current.group = None
    own.turn.release()
    try:
        yield
    finally:
        own.turn.acquire()
        _current.group = own
