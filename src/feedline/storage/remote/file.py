"""A file on a server, read through the machine's cache."""

from __future__ import annotations

import io
import logging
import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache as once
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from feedline.data import offsets
from feedline.data.deferred import Read, Shared, finish
from feedline.data.offsets import Array, Ints
from feedline.storage import cache
from feedline.storage.files import File
from feedline.storage.passing import Seekable
from feedline.storage.remote.cache import SEGMENT, Holding, RemoteCache
from feedline.storage.remote.clients import Info, version_of
from feedline.storage.remote.retries import Link
from feedline.storage.remote.volley import FEWEST, LONGEST, Ask, volley
from feedline.storage.urls import Url

log = logging.getLogger("feedline")

MOST_SPOOLED = 4 << 30
# Unwanted bytes that may be downloaded to save requests: in one gap, and as a share of the rest.
_WIDEST_GAP, _GAP_SHARE = 1 << 18, 0.2
_LONGEST_REQUEST = 8 * SEGMENT
_LONGEST_STREAM = 256 * SEGMENT


class _Spools(threading.local):
    """For each file that this thread is indexing, the segments that the cache had no room for."""

    def __init__(self) -> None:
        self.of: dict[str, tuple[BinaryIO, set[int]]] = {}


_spools = _Spools()


@dataclass(frozen=True, slots=True)
class RemoteFile(File):
    """Its `path` has neither login nor query, so it may be shown and stored."""

    url: Url = field(repr=False, compare=False)
    info: Info = field(repr=False, compare=False)
    link: Link = field(repr=False, compare=False)
    cache: RemoteCache = field(repr=False, compare=False)
    holding: Holding = field(repr=False, compare=False)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with io.BufferedReader(_Stream(self), 1 << 16) as stream:
            yield stream

    @contextmanager
    def held(self) -> Iterator[None]:
        with cache.one_at_a_time(self.holding.key), ExitStack() as stack:
            with suppress(OSError):
                if self.size <= MOST_SPOOLED:
                    spool = tempfile.TemporaryFile(buffering=0, dir=cache.cache_folder())  # noqa: SIM115
                    _spools.of[self.holding.key] = stack.enter_context(spool), set()
                    stack.callback(_spools.of.pop, self.holding.key)
            yield

    @property
    def encoded(self) -> bool:
        return self.info.encoded

    def touched(self) -> File | None:
        # Each reply is checked against the version that was listed.
        return None

    def mapped(self) -> Array | None:
        return None

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        start = min(start, self.size)
        size = self.size - start if size is None else min(size, self.size - start)
        return self.ranges(np.array([start]), np.array([size])).tobytes()

    def pieces(self, start: int, end: int) -> Generator[bytes, None, None]:
        if start > SEGMENT and self.link.client(self.url).ranges is False:
            _warn_of_whole_files(self.url.origin)
        return self.link.pieces(self.url, self.info, start, end, or_more=True)

    def ranges(self, starts: Ints, sizes: Ints) -> Array:
        data, tasks = self.request(starts, sizes)
        finish(tasks)
        return data

    def request(self, starts: Ints, sizes: Ints) -> Read:
        out = np.empty(int(sizes.sum()), np.uint8)
        wanted = self._from_disk(_split(starts, sizes), out)
        if not wanted:
            return out, []
        client = self.link.client(self.url)
        if client.ranges is None and sum(high - low for low, high, _ in wanted) < self.size:
            list(self.link.pieces(self.url, self.info, 0, 1))
        if client.ranges is False:
            return out, [partial(self._from_whole, wanted, out)]
        return out, [_Range(self, group, out) for group in _grouped(wanted)]

    def segments(self, first: int) -> Generator[tuple[bytes, bool], None, None]:
        """Yield whole segments from one on, each with whether it is on this machine now."""
        number, ahead = first, SEGMENT
        while number * SEGMENT < self.size:
            size = self.holding.segment_size(number)
            if data := self._kept(number, [(0, size)])[0]:
                yield data, True
                number += 1
                continue
            # Requests grow, so that a look at a header costs little and a long read few.
            start, buffer = number * SEGMENT, bytearray()
            end, ahead = min(start + ahead, self.size), min(4 * ahead, _LONGEST_STREAM)
            with closing(self.link.pieces(self.url, self.info, start, end, or_more=True)) as pieces:
                for piece in pieces:
                    buffer += piece
                    while 0 < (size := self.holding.segment_size(number)) <= len(buffer):
                        data, buffer = bytes(memoryview(buffer)[:size]), buffer[size:]
                        yield data, self._keep(number, data)
                        number += 1

    def _kept(self, number: int, spans: list[tuple[int, int]]) -> list[bytes | None]:
        spool, numbers = _spools.of.get(self.holding.key, (None, ()))
        if spool is None or number not in numbers:
            return self.cache.get(self.holding, number, spans)
        found: list[bytes | None] = []
        for low, high in spans:
            spool.seek(number * SEGMENT + low)
            found.append(spool.read(high - low))
        return found

    def _keep(self, number: int, data: bytes) -> bool:
        if self.cache.put(self.holding, number, 0, data):
            return True
        if found := _spools.of.get(self.holding.key):
            with suppress(OSError):
                found[0].seek(number * SEGMENT)
                if found[0].write(data) == len(data):
                    found[1].add(number)
                    return True
        return False

    def _from_disk(self, wanted: list[_Want], out: Array) -> list[_Want]:
        """Fill in what this machine has, and return the rest."""
        missing = []
        for number, group in _by_segment(wanted).items():
            base = number * SEGMENT
            found = self._kept(number, [(low - base, high - base) for low, high, _ in group])
            for want, data in zip(group, found, strict=True):
                if data is None:
                    missing.append(want)
                else:
                    _fill([want], want[0], data, out)
        return missing

    def _from_whole(self, wanted: list[_Want], out: Array) -> None:
        """Read from a server that ignores ranges: once for the machine, if the cache has room."""
        with cache.one_at_a_time(f"{self.holding.key}-all"), closing(self.segments(0)) as segments:
            groups = _by_segment(self._from_disk(wanted, out))
            if not groups:
                return
            for number, (data, kept) in enumerate(segments):
                _fill(groups.pop(number, []), number * SEGMENT, data, out)
                if not kept:
                    _warn_of_whole_files(self.url.origin)
                    if not groups:
                        return


_Want = tuple[int, int, int]
"""A start and an end within one segment of the file, and where the bytes go in the result."""


class _Range(Shared):
    """What one request fetches."""

    def __init__(self, file: RemoteFile, wanted: list[_Want], out: Array) -> None:
        self._file, self._wanted, self._out = file, wanted, out
        self._start, self._end = wanted[0][0], max(high for _, high, _ in wanted)

    def __call__(self) -> None:
        file = self._file
        self._take(b"".join(file.link.pieces(file.url, file.info, self._start, self._end)))

    @classmethod
    def together(cls, tasks: Sequence[_Range]) -> Sequence[_Range]:
        if len(tasks) <= FEWEST:
            return tasks
        files = {id(task._file): task._file for task in tasks}
        targets = {key: file.link.client(file.url).target(file.url) for key, file in files.items()}
        asks = {
            task: Ask(target, task._start, task._end)
            for task in tasks
            if (target := targets[id(task._file)]) and task._end - task._start <= LONGEST
        }
        done: set[_Range] = set()
        with ExitStack() as stack:
            for task, answer in zip(asks, volley(list(asks.values())), strict=True):
                if answer and not task._is_changed(answer[0]):
                    if not done:
                        stack.enter_context(task._file.cache.writing())
                    task._take(answer[1])
                    done.add(task)
        return [task for task in tasks if task not in done]

    def _is_changed(self, headers: dict[str, str]) -> bool:
        size = headers["content-range"].rpartition("/")[2]
        return self._file.info.differs(int(size) if size.isdecimal() else None, version_of(headers))

    def _take(self, data: bytes) -> None:
        file, start, view = self._file, self._start, memoryview(data)
        _fill(self._wanted, start, view, self._out)
        for base in range(start - start % SEGMENT, self._end, SEGMENT):
            part = view[max(base - start, 0) : base + SEGMENT - start]
            file.cache.put(file.holding, base // SEGMENT, max(start - base, 0), part)


def _split(starts: Ints, sizes: Ints) -> list[_Want]:
    places = offsets.from_sizes(sizes).tolist()
    return sorted(
        (max(base, start), min(base + SEGMENT, start + size), place + max(base - start, 0))
        for start, size, place in zip(starts.tolist(), sizes.tolist(), places, strict=False)
        if size
        for base in range(start - start % SEGMENT, start + size, SEGMENT)
    )


def _by_segment(wanted: list[_Want]) -> dict[int, list[_Want]]:
    groups: dict[int, list[_Want]] = {}
    for want in wanted:
        groups.setdefault(want[0] // SEGMENT, []).append(want)
    return groups


def _grouped(wanted: list[_Want]) -> list[list[_Want]]:
    """Return what to ask for in each request. The narrowest gaps are bridged first."""
    if len(wanted) == 1:
        return [wanted]
    starts, ends, _ = np.array(wanted).T
    ends = np.maximum.accumulate(ends)
    gaps = np.maximum(starts[1:] - ends[:-1], 0)
    order = np.argsort(gaps, kind="stable")
    bridged = np.empty(len(gaps), bool)
    bridged[order] = np.cumsum(gaps[order]) <= _GAP_SHARE * (ends[-1] - starts[0] - gaps.sum())
    groups = [[wanted[0]]]
    for want, near in zip(wanted[1:], (bridged & (gaps <= _WIDEST_GAP)).tolist(), strict=True):
        if not near or want[0] - groups[-1][0][0] >= _LONGEST_REQUEST:
            groups.append([])
        groups[-1].append(want)
    return groups


def _fill(wanted: list[_Want], start: int, data: bytes | memoryview, out: Array) -> None:
    source, target = memoryview(data), out.data
    for low, high, place in wanted:
        target[place : place + high - low] = source[low - start : high - start]


@once
def _warn_of_whole_files(origin: str) -> None:
    log.warning(
        "%s ignores range requests, and the cache has no room for its files, so they are "
        "downloaded again and again. Raise runner.cache_limit, or use another server.",
        origin,
    )


class _Stream(Seekable):
    def __init__(self, file: RemoteFile) -> None:
        super().__init__(file.size)
        self._file, self._rest = file, file.segments(0)
        self._number, self._data = -1, b""

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        number, start = divmod(self._at, SEGMENT)
        if number != self._number:
            # A generator that has raised is spent, so forget it until it has given its segment.
            expected, self._number = self._number + 1, -2
            if number != expected:
                self._rest.close()
                self._rest = self._file.segments(number)
            self._data, self._number = next(self._rest)[0], number
        data = memoryview(self._data)[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def close(self) -> None:
        self._rest.close()
        super().close()
