"""Wait for many slow things at once."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")

PATIENCE = 5.0
"""Seconds to wait, when closing, for a thread that is stuck in users' code or on a server."""

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    """Return a lock that is free in a forked process, where the thread that held it is gone."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_locks)


class Tasks(Generic[T]):
    """Tasks that any number of threads take in order. After an error none starts."""

    def __init__(self, tasks: Sequence[Callable[[], T]]) -> None:
        self.pending = deque(enumerate(tasks))
        self.errors: dict[int, BaseException] = {}
        self.helpers: list[threading.Thread] = []
        self._results: list[Any] = [None] * len(tasks)

    def work(self) -> None:
        with suppress(IndexError):  # None is left.
            while not self.errors:
                at, task = self.pending.popleft()
                try:
                    self._results[at] = task()
                except BaseException as error:
                    self.errors[at] = error

    def add_helper(self, work: Callable[[], None]) -> None:
        helper = threading.Thread(target=work, name="feedline-read", daemon=True)
        helper.start()
        self.helpers.append(helper)

    def results(self) -> list[T]:
        """Return all the results, or raise the first task's error."""
        if self.errors:
            raise self.errors[min(self.errors)]
        return self._results


def in_parallel(tasks: Sequence[Callable[[], T]], width: int = 16) -> list[T]:
    """Run tasks on up to `width` threads, and return their results.

    The threads are daemons that end with the call, so a fork or an exit finds no pool.
    """
    group = Tasks(tasks)
    for _ in range(min(len(tasks), width) - 1):
        group.add_helper(group.work)
    group.work()
    if all(isinstance(error, Exception) for error in list(group.errors.values())):
        for helper in group.helpers:
            helper.join()
    return group.results()


class Background(threading.Thread, Generic[T]):
    """One task, started at once on a daemon thread. Its error comes with its result."""

    def __init__(self, task: Callable[[], T]) -> None:
        self._task = Tasks([task])
        super().__init__(target=self._task.work, name="feedline-ahead", daemon=True)
        self.start()

    def result(self) -> T:
        self.join()
        return self._task.results()[0]


@atexit.register
def _finish() -> None:
    """A daemon thread that is inside PyArrow when the interpreter ends may abort the process."""
    for thread in threading.enumerate():
        if isinstance(thread, Background):
            thread.join(PATIENCE)
