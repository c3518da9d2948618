"""The bytes of remote files that this machine keeps, shared by all its processes.

A file is cut into segments. A segment's cache file has room for all its bytes, followed by a
record (start, end and CRC-32, uint32 each) for each run that is there. So any range can be kept
without downloading its neighbours, readers need no lock, and damage is found, not delivered.
The room that is not written to takes no disk, and is not counted.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import struct
import threading
import time
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from feedline.storage.cache import on_disk

VERSION = 1
SEGMENT = 1 << 20

# The most that one checksum covers, and so the most that is read beside what is wanted.
_RUN = 1 << 14
_RECORD = 12
_PAGE = 4096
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
        if not os.access(path, os.R_OK):
            return [None] * len(spans)
        with suppress(OSError), _opened(path, os.O_RDONLY) as fd:
            tail = os.pread(fd, max(os.fstat(fd).st_size - size, 0), size)
            records = np.frombuffer(tail, "<u4", len(tail) // _RECORD * 3).reshape(-1, 3)
            try:
                found = [_read(fd, records, *span) for span in spans]
            except ValueError:
                self.remove(path)
            else:
                with suppress(OSError):
                    os.utime(fd)
                return found
        return [None] * len(spans)

    def put(self, file: Holding, number: int, start: int, data: bytes | memoryview) -> bool:
        """Keep bytes that lie at `start` in a segment. Return whether there was room."""
        if self._limit is not None and self._limit < len(data):
            return False
        path, size, end = self._path(file, number), file.segment_size(number), start + len(data)
        cuts = [start, *range(start - start % _RUN + _RUN, end, _RUN), end]
        with suppress(OSError), self._usage() as usage:
            length, held = _measured(path)
            tail = max(length - size, 0) // _RECORD * _RECORD
            growth = size + tail + (len(cuts) - 1) * _RECORD - held
            if length:
                growth = min(growth, len(data) + 3 * _PAGE)
            # A new segment must fit whole, and leave room for the others to fill.
            spare = (self._limit or 0) // 20 if not length and len(data) < size else 0
            if tail > SEGMENT // 2 or not self._make_room(usage, growth + spare):
                return False
            view = memoryview(data)
            records = b"".join(
                struct.pack("<3I", low, high, zlib.crc32(view[low - start : high - start]))
                for low, high in pairwise(cuts)
            )
            before = usage.bytes
            usage.set(before + growth)
            if not (length or os.access(folder := path.rpartition("/")[0], os.F_OK)):
                Path(folder).mkdir()
            with _opened(path, os.O_WRONLY | os.O_CREAT) as fd:
                if os.pwrite(fd, data, start) == len(data):
                    os.pwrite(fd, records, size + tail)
                    # Some file systems count blocks only once they have reached the disk.
                    usage.bytes = before + min(max(on_disk(os.fstat(fd)) - held, len(data)), growth)
                    return True
        return False

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Within this, many small writes take the lock only once."""
        with ExitStack() as stack:
            with suppress(OSError):
                if self._limit != 0:
                    stack.enter_context(self._usage())
            yield

    def trim(self) -> None:
        """Get under the limit, which may be lower than an earlier run's. 0 leaves others' alone."""
        self._next_scan = 0
        if self._limit and self._folder.is_dir():
            with suppress(OSError), self._usage() as usage:
                if usage.bytes > self._limit:
                    paths = self._scan(usage)
                    while paths and usage.bytes > self._limit:
                        usage.remove(paths.pop())

    def remove(self, path: str) -> None:
        with self._usage() as usage:
            usage.remove(path)

    def _make_room(self, usage: _Usage, size: int) -> bool:
        if usage.most is None:
            usage.most = usage.bytes + shutil.disk_usage(self._folder).free - _KEPT_FREE
        most = usage.most if self._limit is None else min(usage.most, self._limit)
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
        usage.set(sum(on_disk(stat) for stat, _ in found) + _Usage.SIZE)
        self._idle = []
        return [path for _, path in sorted(found, key=lambda each: -each[0].st_mtime_ns)]

    def _path(self, file: Holding, number: int) -> str:
        return f"{self._folder}/{file.key[:2]}/{file.key}.{number}"

    @contextmanager
    def _usage(self) -> Iterator[_Usage]:
        """Hold the right to change the cache."""
        if held := _held.usages.get(self._folder):
            yield held
            return
        if not self._folder.is_dir():
            self._folder.mkdir(parents=True, exist_ok=True)
        with _opened(f"{self._folder}/usage", os.O_RDWR | os.O_CREAT) as fd:
            # Not filelock, whose polling would take longer than the write.
            fcntl.flock(fd, fcntl.LOCK_EX)
            try:
                usage = _Usage(fd)
                if not usage.bytes:
                    self._scan(usage)
                _held.usages[self._folder] = usage
                yield usage
                usage.set(usage.bytes)
            finally:
                _held.usages.pop(self._folder, None)
                # Closing would not release it if a child was forked meanwhile.
                fcntl.flock(fd, fcntl.LOCK_UN)


class _Held(threading.local):
    def __init__(self) -> None:
        self.usages: dict[Path, _Usage] = {}


_held = _Held()


class _Usage:
    """The cache's size, in a file. It is raised before a write, so a crash only overstates it."""

    SIZE = 20

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        text = os.pread(descriptor, self.SIZE, 0)
        self.bytes = int(text) if len(text) == self.SIZE and text.isdigit() else 0
        self.most: int | None = None
        """What the disk has room for."""

    def set(self, count: int) -> None:
        self.bytes = max(count, 0)
        os.pwrite(self._descriptor, b"%0*d" % (self.SIZE, self.bytes), 0)

    def remove(self, path: str) -> None:
        size = _measured(path)[1]
        Path(path).unlink(missing_ok=True)
        self.set(self.bytes - size)


shared = cache(RemoteCache)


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


def _measured(path: str) -> tuple[int, int]:
    """Return a file's length, and the bytes that it takes."""
    try:
        found = os.stat(path)  # noqa: PTH116 (called for every write, and Path is slow)
    except FileNotFoundError:
        return 0, 0
    return found.st_size, on_disk(found)


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
