"""Worker processes that need no shared memory, and that never outlive their parent.

They are fresh interpreters, not `multiprocessing` children. So they work under any start method,
from a daemon process, and from a script with no main guard, and no thread's lock is ever forked.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any

from feedline.data.pickled import pickled
from feedline.errors import DataError, FeedlineError

_START = (
    "import sys; from multiprocessing.connection import Connection; "
    "line = Connection(int(sys.argv[1])); sys.path[:] = line.recv(); "
    f"from {__name__} import serve; serve(line, *map(int, sys.argv[2:]))"
)


class WorkerError(FeedlineError):
    """The workers cannot run at all, so no sample is to blame."""


class _Worker:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.line, theirs = Pipe()
        # Holds the number of the task at hand, which a stuck worker could not send.
        self.note = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.note.close)
        with theirs:
            numbers = theirs.fileno(), os.getpid(), self.note.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, numbers)],
                pass_fds=[theirs.fileno(), self.note.fileno()],
                stdin=subprocess.DEVNULL,
                env={"OMP_NUM_THREADS": "1", **os.environ},
            )
        self.line.send(sys.path)
        self.line.send(function)

    def position(self, first: int) -> int | None:
        """Return the task at hand, counted from `first`; None while the process starts."""
        noted = os.pread(self.note.fileno(), 8, 0)
        return first + int.from_bytes(noted) if noted else None

    def stop(self) -> int:
        with suppress(OSError):
            self.process.kill()
        return self.process.wait()


class Pool:
    """Shared by the fetching threads. Workers start on first use, and again after `close`."""

    def __init__(self, size: int, function: Callable[..., Any]) -> None:
        self._size, self._function = size, function
        self._workers: list[_Worker] = []
        self._adopt()

    def map(
        self, tasks: Sequence[Any], follow: Callable[[Callable[[], Any], int], None], *args: Any
    ) -> list[Any]:
        """Give the function a run of the tasks and `args` in each free worker; join its results.

        `follow` is told how to see which task it waits for.
        """
        if self._owner != os.getpid():
            self._adopt()
        follow(lambda: None, len(tasks))
        workers = self._borrow(len(tasks)) if tasks else []
        size = -(-len(tasks) // max(len(workers), 1))
        pending = set(workers)
        try:
            for at, worker in enumerate(workers):
                with suppress(OSError):
                    worker.line.send_bytes(pickled((tasks[at * size : (at + 1) * size], args)))
            replies = []
            for at, worker in enumerate(workers):
                follow(partial(worker.position, at * size), len(tasks))
                replies.append(self._reply(worker, pending))
        finally:
            self._give_back(workers, pending)
        for reply in replies:
            if isinstance(reply, BaseException):
                raise reply
        return [result for reply in replies for result in reply]

    def close(self) -> None:
        if self._owner == os.getpid():
            with self._changed:
                _stop(self._workers, self._owner)
                self._idle.clear()
                self._changed.notify_all()

    def _adopt(self) -> None:
        """Start afresh. After a fork, the workers belong to the other process."""
        self._owner, self._workers = os.getpid(), []
        self._idle: list[_Worker] = []
        self._changed = threading.Condition()
        weakref.finalize(self, _stop, self._workers, self._owner)

    def _borrow(self, most: int) -> list[_Worker]:
        with self._changed:
            while True:
                while len(self._workers) < self._size:
                    self._workers.append(worker := _Worker(self._function))
                    self._idle.append(worker)
                if self._idle:
                    taken, self._idle = self._idle[:most], self._idle[most:]
                    return taken
                self._changed.wait()

    def _give_back(self, workers: list[_Worker], broken: set[_Worker]) -> None:
        with self._changed:
            for worker in workers:
                if worker in broken:
                    worker.stop()
                    with suppress(ValueError):
                        self._workers.remove(worker)
                elif worker in self._workers:
                    self._idle.append(worker)
            self._changed.notify_all()

    def _reply(self, worker: _Worker, pending: set[_Worker]) -> Any:
        try:
            data = worker.line.recv_bytes()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(1)
            code = worker.stop()
            if worker not in self._workers:
                return WorkerError("the loader was closed while its processes were at work")
            how = f"signal {-code}" if code < 0 else f"exit code {code}"
            return DataError(f"its process ended with {how}")
        pending.remove(worker)
        return pickle.loads(data)


def _stop(workers: list[_Worker], owner: int) -> None:
    while workers and owner == os.getpid():
        workers.pop().stop()


def serve(line: Connection, parent: int, note: int) -> None:
    # Ctrl-C is for the parent to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    with suppress(EOFError, OSError):
        function = line.recv()
        while True:
            line.send_bytes(_answer(function, line.recv_bytes(), note))


def _answer(function: Callable[..., Any], request: bytes, note: int) -> bytes | memoryview:
    def noted(tasks: Sequence[Any]) -> Iterator[Any]:
        for at, task in enumerate(tasks):
            os.pwrite(note, at.to_bytes(8), 0)
            yield task

    try:
        tasks, args = pickle.loads(request)
        return pickled(function(noted(tasks), *args))
    except Exception as error:
        where = "".join(traceback.format_tb(error.__traceback__))
        try:
            sent = pickle.loads(pickle.dumps(error))
        except Exception:
            sent = RuntimeError(f"{type(error).__name__}: {error}")
        sent.add_note(f"In the worker process:\n{where}")
        return pickle.dumps(sent)


def _watch(parent: int) -> None:
    """End a worker that is busy, or whose pipe a forked sibling holds, when its parent is gone."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)
