"""Tell of users' code that does not return.

The stuck thread cannot speak, so another looks in now and then. The code that is watched pays once
for each call, and nothing for each sample.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import length_hint
from typing import TypeVar

from feedline.contract.bad_samples import where
from feedline.contract.stage import Stage
from feedline.data.chunk import Chunk

T = TypeVar("T")


@dataclass
class _Call:
    stage: Stage
    chunk: Chunk
    since: float
    position: Callable[[], int | None] = lambda: 0
    """Which of the call's steps is under way; None while it only waits for its turn."""
    steps: int = 1
    seen: int | None = 0

    def check(self) -> None:
        at, now = self.position(), time.monotonic()
        seconds = self.stage.context.runner.stall_seconds
        if at is None or at != self.seen:
            self.seen, self.since = at, now
        elif now - self.since > seconds:
            rows = self.chunk.lowered("rows")
            if at < self.steps == len(rows):
                sample = where(self.stage, rows[at : at + 1])
            else:
                sample = f"{len(rows):,} samples, starting with {where(self.stage, rows)}"
            message = f"has not returned after {seconds:g} seconds on {sample}"
            help = (
                "look for an endless loop or wait. If it is only slow, raise runner.stall_seconds"
            )
            self.stage.warn("stalled", message, help)
            self.since = float("inf")
            self.stage.context.announce()


class _Watcher:
    """Its thread starts with the first call, and ends when it finds none."""

    def __init__(self) -> None:
        self.calls: dict[int, _Call] = {}
        self._lock, self._awake = threading.Lock(), False

    def wake(self, seconds: float) -> None:
        with self._lock:
            if not self._awake:
                self._awake, pause = True, min(seconds / 4, 1)
                threading.Thread(None, self._run, "feedline-stalls", [pause], daemon=True).start()

    def _run(self, pause: float) -> None:
        while True:
            time.sleep(pause)
            with self._lock:
                if not self.calls:
                    self._awake = False
                    return
            self._check()

    def _check(self) -> None:
        for call in list(self.calls.values()):
            try:
                call.check()
            except Warning as error:
                # Warnings were made errors, but no caller is here to catch one.
                logging.getLogger("feedline").error("%s", error)


_watcher = _Watcher()
os.register_at_fork(after_in_child=_watcher.__init__)  # type: ignore[misc]


@contextmanager
def watched(stage: Stage, chunk: Chunk) -> Iterator[None]:
    """Warn if the body makes no progress on these rows for `runner.stall_seconds`."""
    thread = threading.get_ident()
    if len(chunk):
        _watcher.calls[thread] = _Call(stage, chunk, time.monotonic())
        _watcher.wake(stage.context.runner.stall_seconds)
    try:
        yield
    finally:
        _watcher.calls.pop(thread, None)


def follow(position: Callable[[], int | None], steps: int) -> None:
    """Say how to see which step this thread's call is at. With one for each row, it is named."""
    if call := _watcher.calls.get(threading.get_ident()):
        call.position, call.steps = position, steps


def followed(items: list[T]) -> Iterator[T]:
    """Go through a list, whose items are the steps of this thread's call."""
    left = iter(items)
    follow(lambda: max(len(items) - length_hint(left) - 1, 0), len(items))
    return left
