"""Wait for many slow things at once."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Sequence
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


def in_parallel(tasks: Sequence[Callable[[], object]], width: int = 16) -> None:
    """Run tasks on up to `width` threads. After an error none starts, and the first is raised.

    The threads are daemons that end with the call, so a fork or an exit finds no pool.
    """
    pending = enumerate(tasks)
    errors: dict[int, BaseException] = {}

    def work() -> None:
        for at, task in pending:
            if errors:
                return
            try:
                task()
            except BaseException as error:
                errors[at] = error

    helpers = [
        threading.Thread(target=work, name="feedline-read", daemon=True)
        for _ in range(min(len(tasks), width) - 1)
    ]
    for thread in helpers:
        thread.start()
    work()
    if all(isinstance(error, Exception) for error in list(errors.values())):
        for thread in helpers:
            thread.join()
    if errors:
        raise errors[min(errors)]


class Background(threading.Thread, Generic[T]):
    """One task, started at once on a daemon thread. Its error comes with its result."""

    def __init__(self, task: Callable[[], T]) -> None:
        super().__init__(target=self._do, args=(task,), name="feedline-ahead", daemon=True)
        self._error: BaseException | None = None
        self.start()

    def result(self) -> T:
        self.join()
        if self._error is not None:
            raise self._error
        return self._result

    def _do(self, task: Callable[[], T]) -> None:
        try:
            self._result = task()
        except BaseException as error:
            self._error = error


@atexit.register
def _finish() -> None:
    """A daemon thread that is inside PyArrow when the interpreter ends may abort the process."""
    for thread in threading.enumerate():
        if isinstance(thread, Background):
            thread.join(PATIENCE)
