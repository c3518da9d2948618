"""The parts of a PNG or JPEG file that do not decide its pixels."""

from __future__ import annotations

import struct
import zlib
from contextlib import suppress

PNG = b"\x89PNG\r\n\x1a\n"
_MOST_PARTS = 1 << 20
_SCAN, _FRAMES = 0xFFDA, (0xFFC0, 0xFFC2)
# JFIF, the two kinds of table, the restart interval and comments.
_HARMLESS = {0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD, 0xFFFE}


def without_metadata(data: bytes) -> bytes:
    """Transparency and a valid EXIF chunk stay. Any other format is returned as it is."""
    if data.startswith(PNG):
        return _png(data)
    return _jpeg(data) if data.startswith(b"\xff\xd8") else data


def bare_jpeg_size(data: object) -> tuple[int, int] | None:
    """Return the height and width of a colour JPEG file that has no tag to turn it."""
    if not isinstance(data, bytes) or not data.startswith(b"\xff\xd8"):
        return None
    at, size = 2, None
    with suppress(struct.error):
        for _ in range(16):
            mark, length, bits, height, width, channels = struct.unpack_from(">HHBHHB", data, at)
            if mark == _SCAN:
                return size
            if mark in _FRAMES and (bits, channels) == (8, 3):
                size = height, width
            elif mark not in _HARMLESS:
                break
            at += 2 + length
    return None


def _png(data: bytes) -> bytes:
    kept, at = [PNG], len(PNG)
    for _ in range(_MOST_PARTS):
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if end > len(data):
            break
        name = data[at + 4 : at + 8]
        valid = (
            name == b"eXIf"
            and zlib.crc32(data[at + 4 : end - 4]).to_bytes(4) == data[end - 4 : end]
        )
        if name[:1].isupper() or name == b"tRNS" or valid:
            kept.append(data[at:end])
        at = end
    return b"".join([*kept, data[at:]])


def _jpeg(data: bytes) -> bytes:
    kept, at = [data[:2]], 2
    for _ in range(_MOST_PARTS):
        if len(head := data[at : at + 10]) < 10 or head[0] != 0xFF or head[1] in (0xDA, 0xFF):
            break
        end = at + 2 + int.from_bytes(head[2:4])
        # The segments of JFIF and Adobe say how colours are stored.
        if not 0xE0 <= head[1] <= 0xEF or head[4:].startswith((b"JFIF", b"Adobe", b"Exif")):
            kept.append(data[at:end])
        at = end
    return b"".join([*kept, data[at:]])
