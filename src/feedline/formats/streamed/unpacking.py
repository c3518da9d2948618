"""The content of a compressed file, with no copy on disk."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

from feedline.errors import DataError
from feedline.formats import compressed
from feedline.storage.files import File
from feedline.storage.passing import Cursor

STEP = 1 << 17
"""So much is unpacked at a time."""
_MOST_WHOLE = 1 << 30


def whole(file: File) -> bytes:
    """Unpack a file whose format must be read from the end."""
    out = io.BytesIO()
    for chunk in compressed.chunks(file):
        if out.write(chunk) and out.tell() > _MOST_WHOLE:
            raise DataError(
                f"{file} is compressed as a whole, so a stream must hold it in memory, and it has "
                f"over {_MOST_WHOLE >> 30} GiB. Unpack it, or read it without stream: true."
            )
    return out.getvalue()


def opened(file: File, codec: str | None) -> Any:
    """Return a stream of the content. With a `codec`, it seeks only forward."""
    return _Forward(compressed.chunks(file, codec, STEP)) if codec else Cursor(file.read, file.size)


class _Forward(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._held, self._at = chunks, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or offset < self._at:
            raise io.UnsupportedOperation("a compressed stream cannot seek back")
        while self._at < offset and self._take(offset - self._at):
            pass
        return self._at

    def readinto(self, buffer: Any) -> int:
        part = self._take(len(buffer))
        buffer[: len(part)] = part
        return len(part)

    def read(self, size: int = -1) -> bytes:
        parts, end = [], 2**62 if size < 0 else self._at + size
        while self._at < end and (part := self._take(end - self._at)):
            parts.append(part)
        return b"".join(parts)

    def _take(self, most: int) -> memoryview:
        held = self._held or memoryview(next(self._chunks, b""))
        part, self._held = held[:most], held[most:]
        self._at += len(part)
        return part
