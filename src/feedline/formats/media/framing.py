"""Tell a whole media file from one that was cut short, by the sizes that its container states.

The decoders do not: most give what is there, with no complaint.
"""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from feedline.errors import DataError

# A file that was written to a pipe states a size at least this large, for "unknown".
_UNKNOWN = 0x7F000000
_MOST_CHUNKS = 1 << 20


@dataclass(frozen=True, slots=True)
class Framing:
    """What a container shows of its sound, beyond what libsndfile makes of the header."""

    frames: int | None = None
    """The true length, where it had to be counted."""
    misread: bool = False
    """Whether libsndfile would stop early."""
    runs: tuple[tuple[int, int], ...] = ()
    """The stretches of bytes that hold the sound, where there are several."""
    last_page: int = 0
    """How many frames the last Ogg page holds."""
    unfinished: bool = False
    """Whether it lacks the mark of its end, and so may have been cut between two pages."""


PLAIN = Framing()


class CutShort(DataError):
    """The file ends before its container does."""


class Bytes:
    """A stream, read by position."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.size = stream, stream.seek(0, io.SEEK_END)
        self.head = self.read(0, 256)

    def read(self, start: int, size: int) -> bytes:
        if start >= self.size:
            return b""
        self.stream.seek(start)
        return self.stream.read(size)

    def header(self, start: int, size: int) -> bytes:
        return self.head[start : start + size] if start + size <= 256 else self.read(start, size)

    def after_tags(self) -> int:
        """Return where the content starts, behind any ID3 tags."""
        at = 0
        while size := id3_size(self.header(at, 10)):
            at += size
        return at

    def need(self, end: int) -> None:
        if end > self.size:
            raise CutShort(f"the file is cut short: it has {self.size:,} of its {end:,} bytes")


def id3_size(head: bytes) -> int:
    if len(head) < 10 or head[:3] != b"ID3":
        return 0
    size = sum(
        (byte & 0x7F) << shift for byte, shift in zip(head[6:], (21, 14, 7, 0), strict=False)
    )
    return size + (20 if head[5] & 0x10 else 10)


def check(data: Bytes) -> Framing:
    """Raise if the file is shorter than its container says."""
    head = data.head
    if len(head) < 32:
        return PLAIN
    if head[:4] in (b"RIFF", b"RIFX", b"RF64", b"FORM"):
        return _chunked(data)
    if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        _boxes(data)
    elif head[:4] == b"\x1a\x45\xdf\xa3":
        _elements(data)
    elif head[:4] == b"caff":
        for name, start, size in _chunks(data, 8, ">4sq", 1):
            data.need(start + size if name == b"data" else 0)
    elif head[:6] == b"riff.\x91":
        data.need(size if (size := struct.unpack_from("<q", head, 16)[0]) < 1 << 62 else 0)
    elif head[:4] in (b".snd", b"dns."):
        start, size = struct.unpack_from(">II" if head[0] == 46 else "<II", head, 4)
        data.need(start + size if size < _UNKNOWN else 0)
    elif head[:7] == b"NIST_1A":
        _sphere(data)
    elif head[::188] == b"GG" and data.read(376, 1) == b"G":
        # An MPEG transport stream is a row of packets of 188 bytes.
        data.need(data.size + -data.size % 188)
    return PLAIN


def _chunks(data: Bytes, at: int, layout: str, align: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's name, and its content's start and size."""
    width = struct.calcsize(layout)
    for _ in range(_MOST_CHUNKS):
        if len(head := data.header(at, width)) < width:
            return
        name, size = struct.unpack(layout, head)
        if size < 0:
            return
        yield name, at + width, size
        at += width + size + size % align


def _chunked(data: Bytes) -> Framing:
    """WAV, AIFF and AVI."""
    head = data.head
    order = "<" if head[:4] in (b"RIFF", b"RF64") else ">"
    (total,) = struct.unpack_from(f"{order}I", head, 4)
    if head[8:12] == b"AVI ":
        data.need(total + 8 if total < _UNKNOWN else 0)
        return PLAIN
    for name, start, size in _chunks(data, 12, f"{order}4sI", 2):
        if name not in (b"data", b"SSND"):
            continue
        if head[:4] == b"RF64" and head[12:16] == b"ds64":
            size = int.from_bytes(head[28:36], "little")
        elif size >= _UNKNOWN:
            break
        # Writers differ on whether the size counts a last byte of padding.
        if total + 8 != data.size:
            data.need(start + size - 1)
        if size == 0 and name == b"data" and start < data.size:
            # A recording that is truly empty may still be followed by its tags.
            after, place, length = next(_chunks(data, start, f"{order}4sI", 2), (b"", 0, 0))
            return Framing(misread=not (after.strip().isalnum() and place + length <= data.size))
        break
    return PLAIN


def _boxes(data: Bytes) -> None:
    """MP4 and its relatives."""
    at = 0
    for _ in range(_MOST_CHUNKS):
        head = data.header(at, 16)
        # Some phones put data of their own after the last box.
        if len(head) < 8 or not head[4:8].isalnum():
            return
        size = int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4])
        if size < 8:
            return
        at += size
        data.need(at if head[4:8] in (b"mdat", b"moov", b"moof") else 0)


def _elements(data: Bytes) -> None:
    """Matroska and WebM. A live recording leaves sizes open, so such elements are entered."""
    at = 0
    while (head := data.header(at, 12)) and head[0] >= 0x10:
        name = 9 - head[0].bit_length()
        data.need(at + name + 1)
        width = 9 - head[name].bit_length()
        data.need(at := at + name + width)
        unknown = (1 << 7 * width) - 1
        if (size := int.from_bytes(head[name : name + width]) & unknown) != unknown:
            data.need(at := at + size)
            if head[:4] == b"\x18\x53\x80\x67":
                return


def _sphere(data: Bytes) -> None:
    head = data.read(0, 1024)
    names = (b"sample_count", b"channel_count", b"sample_n_bytes")
    found = [re.search(name + rb" -i (\d{1,18})", head) for name in names]
    if b"embedded" not in head and all(found):
        count, channels, width = (int(each[1]) for each in found if each)
        # Some corpora count the samples of all channels together.
        if data.size != 1024 + count * width:
            data.need(1024 + count * channels * width)
