"""The bytes of remote files that this machine keeps, shared by all its processes.

A file is cut into segments. A segment's cache file has room for all its bytes, followed by a
record (start, end and CRC-32, uint32 each) for each run that is there. So any range can be kept
without downloading its neighbours, readers need no lock, and damage is found, not delivered.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import time
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

VERSION = 1
SEGMENT = 1 << 20

# The most that one checksum covers, and so the most that is read beside what is wanted.
_RUN = 1 << 14
_RECORD = 12
_KEPT_FREE = 1 << 30


class Holding:
    """Names one version of a file in the cache. While it lives, this process won't evict that."""

    def __init__(self, key: str, size: int) -> None:
        self.key, self.size = key, size
        _holdings.add(self)

    def __reduce__(self) -> tuple[type[Holding], tuple[str, int]]:
        return Holding, (self.key, self.size)

    def segment_size(self, number: int) -> int:
        return min(SEGMENT, self.size - number * SEGMENT)


_holdings: weakref.WeakSet[Holding] = weakref.WeakSet()


class RemoteCache:
    """When it is full, files that are not in use make room, the least recently read first.

    Those in use stay: an epoch reads each byte once, so replacing them would lose every hit.
    Nothing here fails. What cannot be written or trusted is just not kept.
    """

    def __init__(self, folder: Path, limit: int | None) -> None:
        self._folder, self._limit = folder / f"remote-v{VERSION}", limit
        self._idle: list[str] = []
        self._next_scan = 0.0

    def get(
        self, file: Holding, number: int, spans: Sequence[tuple[int, int]]
    ) -> list[bytes | None]:
        """Return each span of a segment, or None where it is not all there."""
        path, size = self._path(file, number), file.segment_size(number)
        with suppress(OSError), _opened(path, os.O_RDONLY) as fd:
            tail = os.pread(fd, max(os.fstat(fd).st_size - size, 0), size)
            records = np.frombuffer(tail, "<u4", len(tail) // _RECORD * 3).reshape(-1, 3)
            try:
                found = [_read(fd, records, *span) for span in spans]
            except ValueError:
                self._discard(path)
            else:
                with suppress(OSError):
                    os.utime(fd)
                return found
        return [None] * len(spans)

    def put(self, file: Holding, number: int, start: int, data: bytes | memoryview) -> bool:
        """Keep bytes that lie at `start` in a segment. Return whether there was room."""
        path, size = self._path(file, number), file.segment_size(number)
        cuts = [start, *range(start - start % _RUN + _RUN, start + len(data), _RUN)]
        view = memoryview(data)
        runs = zip(cuts, [*cuts[1:], start + len(data)], strict=True)
        records = [(a, b, zlib.crc32(view[a - start : b - start])) for a, b in runs]
        with suppress(OSError), self._usage() as usage:
            held = _size(path)
            tail = max(held - size, 0) // _RECORD * _RECORD
            growth = size + tail + len(records) * _RECORD - held
            # Segments that start out nearly empty must leave room for each other's records.
            spare = (self._limit or 0) // 20 if not held and len(data) < size else 0
            if tail > SEGMENT // 2 or not self._make_room(usage, growth + spare):
                return False
            usage.set(usage.bytes + growth)
            if not held:
                Path(path).parent.mkdir(exist_ok=True)
            with _opened(path, os.O_WRONLY | os.O_CREAT) as fd:
                if os.pwrite(fd, data, start) == len(data):
                    os.pwrite(fd, np.array(records, "<u4").tobytes(), size + tail)
                    return True
        return False

    def trim(self) -> None:
        """Get under the limit, which may be lower than an earlier run's."""
        self._next_scan = 0
        if self._limit is not None and self._folder.is_dir():
            with suppress(OSError), self._usage() as usage:
                if usage.bytes > self._limit:
                    paths = self._scan(usage)
                    while paths and usage.bytes > self._limit:
                        usage.remove(paths.pop())

    def _make_room(self, usage: _Usage, size: int) -> bool:
        most = usage.bytes + shutil.disk_usage(self._folder).free - _KEPT_FREE
        most = most if self._limit is None else min(most, self._limit)
        while size <= most < usage.bytes + size:
            if not self._idle and (begun := time.monotonic()) >= self._next_scan:
                self._idle = self._scan(usage)
                used = _in_use()
                self._idle = [path for path in self._idle if _key(path) not in used]
                self._next_scan = begun + 200 * (time.monotonic() - begun)
            elif self._idle:
                usage.remove(self._idle.pop())
            else:
                break
        return usage.bytes + size <= most

    def _scan(self, usage: _Usage) -> list[str]:
        """Count what is really there, and return its paths, the most recently read first."""
        found = [(each.stat(), str(each)) for each in self._folder.glob("??/*")]
        usage.set(sum(stat.st_size for stat, _ in found) + _Usage.SIZE)
        self._idle = []
        return [path for _, path in sorted(found, key=lambda each: -each[0].st_mtime_ns)]

    def _discard(self, path: str) -> None:
        with self._usage() as usage:
            usage.remove(path)

    def _path(self, file: Holding, number: int) -> str:
        return f"{self._folder}/{file.key[:2]}/{file.key}.{number}"

    @contextmanager
    def _usage(self) -> Iterator[_Usage]:
        """Hold the right to change the cache."""
        if not self._folder.is_dir():
            self._folder.mkdir(parents=True, exist_ok=True)
        with _opened(f"{self._folder}/usage", os.O_RDWR | os.O_CREAT) as fd:
            # Not filelock, whose polling would take longer than the write.
            fcntl.flock(fd, fcntl.LOCK_EX)
            try:
                usage = _Usage(fd)
                if not usage.bytes:
                    self._scan(usage)
                yield usage
            finally:
                # Closing would not release it if a child was forked meanwhile.
                fcntl.flock(fd, fcntl.LOCK_UN)


class _Usage:
    """The cache's size, in a file. It is raised before a write, so a crash only overstates it."""

    SIZE = 20

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        text = os.pread(descriptor, self.SIZE, 0)
        self.bytes = int(text) if len(text) == self.SIZE and text.isdigit() else 0

    def set(self, count: int) -> None:
        self.bytes = max(count, 0)
        os.pwrite(self._descriptor, b"%0*d" % (self.SIZE, self.bytes), 0)

    def remove(self, path: str) -> None:
        size = _size(path)
        Path(path).unlink(missing_ok=True)
        self.set(self.bytes - size)


@cache
def shared(folder: Path, limit: int | None) -> RemoteCache:
    return RemoteCache(folder, limit)


def _read(descriptor: int, records: np.ndarray, start: int, end: int) -> bytes | None:
    """Return a span if runs cover it. Raise `ValueError` if one is damaged."""
    near = sorted(records[(records[:, 0] < end) & (records[:, 1] > start)].tolist())
    runs, reached = [], start
    for low, high, crc in near:
        if low <= reached < min(high, end):
            runs.append((low, high, crc))
            reached = high
    if reached < end:
        return None
    first = runs[0][0]
    data = memoryview(os.pread(descriptor, min(reached, SEGMENT) - first, first))
    if any(zlib.crc32(data[low - first : high - first]) != crc for low, high, crc in runs):
        raise ValueError
    return bytes(data[start - first : end - first])


def _in_use() -> set[str]:
    while True:
        # Another thread may list a file meanwhile.
        with suppress(RuntimeError):
            return {each.key for each in _holdings}


def _key(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0]


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116 (called for every write, and Path is slow)
    except FileNotFoundError:
        return 0


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
