"""Share work among all processors, where Python's lock would keep threads from gaining."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import BinaryIO, TypeVar

from feedline.util.cpus import usable_cpus

T = TypeVar("T")


def most_forks() -> int:
    # The system libraries of macOS do not survive a fork.
    return usable_cpus() if sys.platform == "linux" else 1


def in_forks(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Run the first task here, and each other in a fork. Only what they return is kept.

    A task whose fork fails is run again here, so its error is raised as if there were no forks.
    """
    with ExitStack() as stack:
        replies = [None, *(_started(task, stack) for task in tasks[1:])]
        return [_result(task, reply) for task, reply in zip(tasks, replies, strict=True)]


def _started(task: Callable[[], object], stack: ExitStack) -> BinaryIO | None:
    with suppress(OSError):
        reading, writing = os.pipe()
        reply = stack.enter_context(os.fdopen(reading, "rb"))
        with os.fdopen(writing, "wb") as out:
            if not (child := os.fork()):
                try:
                    reply.close()
                    out.write(pickle.dumps(task()))
                    out.flush()
                finally:
                    os._exit(0)
        stack.callback(_end, child)
        return reply
    return None


def _result(task: Callable[[], T], reply: BinaryIO | None) -> T:
    if reply:
        with suppress(EOFError, pickle.UnpicklingError):
            return pickle.loads(reply.read())  # type: ignore[no-any-return]
    return task()


def _end(child: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
