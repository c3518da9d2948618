"""Wait for many slow things at once."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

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
