"""Read a file once, forward, a bounded piece at a time. Between pieces nothing is held open."""

from __future__ import annotations

import io
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

from feedline.storage.files import File

MOST_AHEAD = 4 << 20
_LEAST_AHEAD = 1 << 12


@dataclass(frozen=True)
class Passing(File):
    """Stands in for a file, so that its parsers read it through a window. One thread at a time."""

    window: Window = field(repr=False, compare=False)

    @classmethod
    def of(cls, file: File, keep: bool, ahead: int = 0) -> Passing:
        return cls(file.path, file.size, file.stamp, Window(file, keep, ahead))

    @property
    def listed(self) -> File:
        return self.window.file

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        yield cast(BinaryIO, Cursor(self.window.read, self.size))

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        return self.window.read(start, self.size if size is None else size)

    def mapped(self) -> None:
        return None

    def close(self) -> None:
        self.window.close()


class Window:
    """The piece of a file that was read last. The first has `ahead` bytes, and later ones grow.

    With `keep`, a remote file goes through the machine's cache. Otherwise it leaves no trace.
    """

    def __init__(self, file: File, keep: bool, ahead: int) -> None:
        self.file, self.keep = file, keep
        self.reached = 0
        """Where the last read ended."""
        self.stop: int | None = None
        """Where reading will probably end. Little is fetched beyond."""
        self._ahead, self._most = ahead, min(max(ahead, 1 << 20), MOST_AHEAD)
        self._start, self._data = 0, b""
        self._head = b""
        """Parsers look at the first bytes again, which must not move the window back."""
        self._rest: Generator[bytes, None, None] | None = None

    def read(self, start: int, size: int) -> bytes:
        if (end := min(start + size, self.file.size)) <= len(self._head):
            return self._head[start:end]
        parts = []
        while start < end:
            if not 0 <= start - self._start < len(self._data):
                self._move(start, end - start)
            parts.append(self._data[start - self._start : end - self._start])
            self.reached = start = start + len(parts[-1])
        return b"".join(parts)

    def chunks(self, start: int) -> Iterator[bytes]:
        """Yield all from `start` on, in the pieces in which it is fetched."""
        while start < self.file.size:
            if not 0 <= start - self._start < len(self._data):
                self._move(start, 1)
            found = [self._data[start - self._start :]]
            self.reached = self._start = start = start + len(found[0])
            self._data = b""
            yield found.pop()

    def exactly(self, start: int, size: int) -> bytes:
        """Fetch a range and no more. Several threads may do so at once."""
        window = Window(self.file, self.keep, 0)
        try:
            return window._fetch(start, min(start + size, self.file.size))[:size]
        finally:
            window.close()

    def close(self) -> None:
        if self._rest:
            self._rest.close()
        self._rest, self._data = None, b""

    def _move(self, start: int, size: int) -> None:
        ahead = min(max(self._ahead, _LEAST_AHEAD), self._most)
        if start == self._start + len(self._data) > 0:
            self._ahead = ahead = min(4 * ahead, self._most)
        if self.stop is not None and self.stop - start < ahead:
            ahead = max(self.stop - start, 0) + _LEAST_AHEAD
            self.stop, self._ahead = None, 4 * _LEAST_AHEAD
        data = self._fetch(start, min(start + max(size, ahead), self.file.size))
        self._start, self._data = start, data
        self._head = self._head if start else data[:16]

    def _fetch(self, start: int, end: int) -> bytes:
        """Return a range. More may follow it, from a server that ignores ranges."""
        if start >= end:
            return b""
        if self.keep:
            data = self.file.read(start, end - start)
            self.file.check_untouched()
            return data
        if start != self._start + len(self._data):
            self.close()
        rest, self._rest = self._rest or self.file.pieces(start, end), None
        parts = []
        # A reply is read to its end, since open files may outnumber a client's connections.
        for piece in rest:
            parts.append(piece)
            if (start := start + len(piece)) > end:
                self._rest = rest
                break
        return b"".join(parts)


class Seekable(io.RawIOBase):
    """A position in so many bytes. A subclass reads from there."""

    def __init__(self, size: int) -> None:
        self._size, self._at = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := (0, self._at, self._size)[whence] + offset) < 0:
            raise ValueError("negative seek position")
        self._at = at
        return at


class Cursor(Seekable):
    """A stream over a function that returns so many bytes from an offset."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        super().__init__(size)
        self._read = read

    def read(self, size: int = -1) -> bytes:
        data = self._read(self._at, self._size if size < 0 else size)
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
