"""Walk the members of a tar archive: V7, ustar, GNU or PAX, plain or compressed.

Python's `tarfile` is not used, since it takes a damaged header for the end of the archive.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from feedline.errors import DataError
from feedline.formats.compressed import MOST_RATIO, codec_of, unpacker
from feedline.storage.files import File

MOST_HEADER_BYTES = 1 << 20

_BLOCK = 512
_PIECE = 1 << 20
_OCTAL = re.compile(rb"[ \0]*([0-7]*)[ \0]*")
_PAX_RECORD = re.compile(rb"([0-9]{1,8}) ([^=\n]*)=")


class Damage(Exception):
    """The archive cannot be read beyond `offset`. With `total`, what came before is suspect too."""

    def __init__(self, offset: int, cause: str, *, total: bool = False) -> None:
        super().__init__(cause)
        self.offset, self.total = offset, total


class Member(NamedTuple):
    name: str
    start: int
    size: int
    link: str | None = None
    """For a hard link, the earlier member whose content it has."""
    sparse: bool = False


class Archive:
    """Reads forward only. A member's content is there to be read until the next is asked for."""

    def __init__(self, file: File, stream: BinaryIO) -> None:
        head = stream.read(_BLOCK)
        stream.seek(0)
        codec = None if _sound(head) else codec_of(head)
        self.compressed = codec not in (None, "zip")
        self._stream = unpacker(file, stream, codec) if codec and self.compressed else stream
        self.file, self._size = file, file.size
        self._at = 0

    def __iter__(self) -> Iterator[Member]:
        """Yield the files and hard links."""
        extra: dict[bytes, bytes] = {}
        while header := self._header(awaited=bool(extra)):
            kind, start = header[156:157], self._at
            size = _number(header[124:136])
            if b"size" in extra and kind not in b"xXgLK":
                size = int(text) if (text := extra[b"size"]).isdigit() and len(text) < 20 else -1
            if size < 0:
                raise Damage(start - _BLOCK, "a header's size is not a number")
            if kind in b"xXgLK":
                if not extra:
                    first = start
                extra = self._extended(extra, kind, size, first)
            else:
                size = 0 if kind in b"123456" else size
                name = _text(extra.get(b"GNU.sparse.name") or extra.get(b"path") or _name(header))
                if kind == b"1":
                    yield Member(name, start, 0, _text(extra.get(b"linkpath") or header[157:257]))
                elif kind in b"\x0007S":
                    sparse = kind == b"S" or any(key.startswith(b"GNU.sparse.") for key in extra)
                    yield Member(name, start, size, None, sparse)
                extra = {}
            self.skip_to(start + size + -size % _BLOCK)

    def content(self, member: Member) -> Iterator[bytes]:
        """Yield the current member's content, in pieces."""
        return self._pieces(member.start + member.size)

    def _header(self, awaited: bool) -> bytes | None:
        """Return the next header. Zeros end an archive, but another may have been appended."""
        ended = False
        while True:
            block = self._read(_BLOCK)
            if not block and ended and not awaited:
                return None
            if block and block.count(0) == len(block):
                ended = True
            elif _sound(block):
                return block
            elif self._at == len(block) > 0:
                raise Damage(0, f"this is not a tar archive: it starts with {block[:12]!r}")
            elif len(block) < _BLOCK:
                raise self._cut()
            else:
                raise Damage(self._at - _BLOCK, "a header is damaged (its checksum is wrong)")

    def _extended(
        self, extra: dict[bytes, bytes], kind: bytes, size: int, first: int
    ) -> dict[bytes, bytes]:
        """Add what a PAX or GNU record says of the next member."""
        start = self._at
        if start + size - first > MOST_HEADER_BYTES:
            raise Damage(first, f"a member's headers take over {MOST_HEADER_BYTES:,} bytes")
        data = b"".join(self._pieces(start + size))
        if kind == b"g":
            return extra
        if kind in b"LK":
            return {**extra, b"path" if kind == b"L" else b"linkpath": data}
        at, extra = 0, dict(extra)
        while at < len(data) and data[at]:
            match = _PAX_RECORD.match(data, at)
            end = at + int(match[1]) if match else 0
            if not match or end <= match.end() or data[end - 1 : end] != b"\n":
                raise Damage(start, "a PAX header is damaged")
            extra[match[2]], at = data[match.end() : end - 1], end
        return extra

    def skip_to(self, end: int) -> None:
        if self.compressed:
            for _ in self._pieces(end):
                pass
        elif end > self._size:
            self._at = self._size
            raise self._cut()
        else:
            self._at = self._stream.seek(end)

    def _pieces(self, end: int) -> Iterator[bytes]:
        self._check_limit(end)
        while self._at < end:
            if not (data := self._read(min(end - self._at, _PIECE))):
                raise self._cut()
            yield data

    def _read(self, size: int) -> bytes:
        data: bytes
        if not self.compressed:
            data = self._stream.read(size)
        else:
            self._check_limit(self._at)
            try:
                data = self._stream.read(size)
            except DataError:
                raise
            except Exception as error:  # Each codec has errors of its own.
                if isinstance(error, EOFError) or "Truncated" in str(error):
                    raise self._cut() from None
                if isinstance(error, OSError) and error.errno:
                    raise
                cause = f"the compressed data is damaged ({error})"
                raise Damage(self._at, cause, total=True) from None
        self._at += len(data)
        return data

    def _check_limit(self, end: int) -> None:
        if self.compressed and end > (most := (1 << 30) + MOST_RATIO * self._size):
            cause = f"it unpacks to over {most:,} bytes. If that is right, unpack it yourself"
            raise Damage(self._at, cause)

    def _cut(self) -> Damage:
        return Damage(self._at, "the archive is cut short")


def _sound(header: bytes) -> bool:
    if len(header) != _BLOCK:
        return False
    # The low half of an Adler checksum is 1 + the sum of the bytes, exact for up to 256 of them.
    rest = header[:148], header[156:400], header[400:]
    total = sum(zlib.adler32(part) & 0xFFFF for part in rest) - 3 + 8 * ord(" ")
    stated = _number(header[148:156])
    # Some old writers added signed bytes.
    return stated == total or stated == total - 256 * sum(b > 127 for b in b"".join(rest))


def _number(field: bytes) -> int:
    """Return an octal number, or a base-256 one (GNU's, from 8 GiB up); -1 if it is neither."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    return int(match[1] or b"0", 8) if (match := _OCTAL.fullmatch(field)) else -1


def _name(header: bytes) -> bytes:
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + header[:100]
    return header[:100]


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="surrogateescape")
