"""Fetch ahead on threads, and hand over in order."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from time import perf_counter, thread_time

from feedline.runner.fetch import Fetched, Fetcher
from feedline.runner.schedule import Schedule, Stretch
from feedline.util.cpus import workers_for
from feedline.util.threads import PATIENCE
from feedline.util.turns import idle_seconds

# A hand-over costs up to a millisecond, so quick batches travel many at a time.
_BLOCK_SECONDS = 0.03
_LEAST_PAUSE, _MOST_PAUSE = 0.002, 0.005
_MOST_STEPS = 4096
_MOST_BYTES = 256 << 20

_running: weakref.WeakSet[Prefetcher] = weakref.WeakSet()


@dataclass
class Pace:
    """How much to fetch at a time. It is learnt as batches come, and kept between epochs."""

    threads: int
    most_threads: int
    steps: int = 1

    @classmethod
    def of(cls, workers: int | None) -> Pace:
        """Threads that nobody needs hold batches and fight for the GIL, so one starts unasked."""
        most = workers_for(workers)
        return cls(min(most, 1) if workers is None else most, most)

    def learn(self, fetched: Fetched, seconds: float, block_bytes: int) -> None:
        if count := len(fetched.batches):
            fits = min(block_bytes / max(fetched.size, 1), _BLOCK_SECONDS / max(seconds, 1e-6))
            # A block that the plan cut short is mostly overhead, and is no reason to shrink.
            if fits >= 1 and count < self.steps // 4:
                return
            self.steps = max(min(int(count * fits), 4 * self.steps, _MOST_STEPS), 1)


@dataclass
class _Slot:
    steps: int = 0
    fetched: Fetched | None = None
    error: BaseException | None = None
    begun: bool = False
    done: bool = False


class Prefetcher:
    """With no workers, fetches on the caller's thread. Threads never refer to the loader."""

    def __init__(self, schedule: Schedule, fetcher: Fetcher, pace: Pace, limit: int | None) -> None:
        self.schedule = schedule
        self.stopped = False
        self._fetcher, self._pace, self._limit = fetcher, pace, limit
        self._slots: deque[_Slot] = deque()
        self._in_hand = 0
        self._ended = self._flowing = False
        self._process = os.getpid()
        self._planning = threading.Lock()
        self._guard = threading.Lock()
        self._room, self._ready = threading.Condition(self._guard), threading.Condition(self._guard)
        self._threads: list[threading.Thread] = []
        _running.add(self)

    def start(self) -> None:
        while len(self._threads) < self._pace.threads:
            name = f"feedline-fetch-{len(self._threads)}"
            self._threads.append(threading.Thread(target=self._work, name=name, daemon=True))
            self._threads[-1].start()

    def get(self) -> Fetched | None:
        """Return the next batches, or None at the end of the epoch."""
        if not self._threads:
            stretch = self.schedule.next(min(self._pace.steps, self._limit or _MOST_STEPS))
            return None if stretch is None else self._fetch(stretch)
        if os.getpid() != self._process:
            raise RuntimeError(
                "an iterator cannot go on in a forked process; call iter(loader) there"
            )
        with self._guard:
            if self._in_hand and self._limit:
                self._room.notify()
            self._in_hand = 0
            # The second thread plans ahead. Any sooner, it would take the GIL from the first batch.
            if self._flowing and not self.stopped and self._pace.threads == 1:
                self._pace.threads = min(self._pace.most_threads, 2)
                self.start()
            while not self.stopped and not (self._slots and self._slots[0].done):
                self._ready.wait(_BLOCK_SECONDS if self._grow() else None)
            if self.stopped:
                return None
            self._flowing = True
            slot = self._slots.popleft()
            self._in_hand = slot.steps - 1
            self._room.notify()
        if slot.error is not None:
            raise slot.error
        return slot.fetched

    def stop(self) -> None:
        self.stopped = True
        if os.getpid() != self._process:
            return
        # A collection of garbage can get here on a worker, even one that holds the guard.
        if threading.current_thread() in self._threads:
            threading.Thread(target=self.stop, daemon=True).start()
            return
        with self._guard:
            self._slots.clear()
            self._room.notify_all()
            self._ready.notify_all()
        deadline = perf_counter() + PATIENCE
        for thread in self._threads:
            if thread.is_alive():
                thread.join(max(deadline - perf_counter(), 0))
        _running.discard(self)

    def _grow(self) -> bool:
        """Add a thread if the caller waits though all are fetching. Return whether more may follow.

        The wait for an epoch's first block says nothing, since no number of threads avoids it.
        """
        pace = self._pace
        if not self._flowing or self._ended or pace.threads == pace.most_threads:
            return False
        if sum(slot.begun and not slot.done for slot in self._slots) == pace.threads:
            pace.threads += 1
            self.start()
        return True

    def _fetch(self, stretch: Stretch) -> Fetched:
        start, own, idle = perf_counter(), thread_time(), idle_seconds()
        fetched = self._fetcher.fetch(stretch)
        threads = self._pace.threads
        size = min(self._fetcher.delivery.block_bytes, _MOST_BYTES // (threads + 2))
        # A server's delay is paid once for a block, so it calls for larger blocks, not smaller.
        seconds = perf_counter() - start - (idle_seconds() - idle) * 15 / 16
        # So does waiting for the GIL, which the other threads may hold for their share of the time.
        seconds = max(seconds / max(threads, 1), thread_time() - own)
        self._pace.learn(fetched, seconds, size)
        return fetched

    def _work(self) -> None:
        self._fetcher.delivery.enter_thread()
        while self._turn():
            if len(self._threads) > 1:
                self.schedule.plan_ahead()

    def _turn(self) -> bool:
        stretch = None
        with self._planning:
            with self._guard:
                start = perf_counter()
                while not (self.stopped or self._ended or (steps := self._allowance())):
                    self._room.wait()
                # The caller's GPU is idle until it has queued its step, for which it needs the GIL.
                if not self.stopped and (spare := (perf_counter() - start) / 4) > _LEAST_PAUSE:
                    self._room.wait(min(spare, _MOST_PAUSE))
                if self.stopped or self._ended:
                    return False
                self._slots.append(slot := _Slot(steps))
            try:
                stretch = self.schedule.next(steps)
            except BaseException as error:
                slot.error = error
            self._ended = stretch is None
        if stretch is not None:
            slot.begun = True
            slot.fetched = self._fetch(stretch)
        with self._guard:
            slot.done = True
            if self._slots and self._slots[0] is slot:
                self._ready.notify()
        return True

    def _allowance(self) -> int:
        """Return how many steps may be fetched now."""
        blocks = self._pace.threads + 2
        if self._limit is None:
            return self._pace.steps if len(self._slots) < blocks else 0
        steps = min(self._pace.steps, max(self._limit // blocks, 1))
        ahead = self._in_hand + sum(slot.steps for slot in self._slots)
        return steps if ahead + steps <= self._limit else 0


@atexit.register
def _stop_all() -> None:
    """A daemon thread that is inside torch when the interpreter ends would abort the process."""
    for each in list(_running):
        each.stopped = True
    for each in list(_running):
        each.stop()
