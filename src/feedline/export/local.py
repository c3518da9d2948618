"""The engine that writes parts on this machine's cores."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from contextlib import ExitStack
from functools import partial
from typing import Any

from feedline.builder import Graph
from feedline.contract.writer import Part
from feedline.errors import FeedlineError
from feedline.export.worker import Means, Worker, Written
from feedline.util.cpus import usable_cpus

# With fewer rows, starting processes takes longer than they save.
_ROWS_FOR_PROCESSES = 50_000
# The places in what the workers share with the command.
_ROWS, _STOP = range(2)

_own: Callable[[Part], Written]
"""In a process of the pool: what writes its parts."""


class Local:
    def open(self, graph: Graph) -> None:
        graph.open()

    def write(
        self,
        worker: Worker,
        parts: Iterable[Part],
        size: tuple[int, int] | None,
        advance: Callable[[int], None],
    ) -> Generator[Written]:
        """Many parts go to processes, since encoding may hold the GIL; a few share threads."""
        cpus, context = usable_cpus(), multiprocessing.get_context("spawn")
        lanes = max(min(size[0] if size else 2, cpus), 1)
        apart = lanes > 1 and size is not None and size[1] >= _ROWS_FOR_PROCESSES
        shared: Any = context.RawArray("q", 2) if apart else [0, 0]
        threads = -(-cpus // lanes)
        with ExitStack() as stack:
            writers: Executor
            write: Callable[[Part], Written]
            if apart:
                writers = ProcessPoolExecutor(lanes, context, _start, (worker, threads, shared))
                write = _write
            else:
                pool = stack.enter_context(ThreadPoolExecutor(cpus))
                writers = ThreadPoolExecutor(lanes)
                write = partial(worker, means=Means(pool, 2 * threads + 1, partial(_count, shared)))
            stack.callback(writers.shutdown, cancel_futures=True)
            stack.callback(shared.__setitem__, _STOP, 1)
            pending: set[Future[Written]] = set()
            waiting, sent, shown = iter(parts), 0, 0
            try:
                while True:
                    while len(pending) <= lanes and (part := next(waiting, None)):
                        pending.add(writers.submit(write, part))
                        sent += len(part.rows)
                    if not pending:
                        advance((sent or shared[_ROWS]) - shown)
                        return
                    done, pending = wait(pending, 0.2, FIRST_COMPLETED)
                    advance(-shown + (shown := shared[_ROWS]))
                    for future in done:
                        yield future.result()
            except BrokenExecutor:
                raise FeedlineError(
                    "a worker process died, perhaps for lack of memory. Run the command again: "
                    "it goes on from the files done."
                ) from None


def _count(shared: Any, more: int) -> None:
    # Without a lock, which a killed process would take with it. A lost count only slows the bar.
    shared[_ROWS] += more
    if shared[_STOP]:
        raise FeedlineError("the export was stopped")


def _start(worker: Worker, threads: int, shared: Any) -> None:
    global _own
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    means = Means(ThreadPoolExecutor(threads), 2 * threads, partial(_count, shared))
    _own = partial(worker, means=means)


def _write(part: Part) -> Written:
    return _own(part)


def _end_with_parent() -> None:
    """A killed export must not go on writing beside the one that takes over."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
