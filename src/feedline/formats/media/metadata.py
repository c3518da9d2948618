"""Take from a PNG or JPEG file what does not decide its pixels."""

from __future__ import annotations

import zlib

PNG = b"\x89PNG\r\n\x1a\n"
_MOST_PARTS = 1 << 20


def without_metadata(data: bytes) -> bytes:
    """Transparency and a valid EXIF chunk stay. Any other format is returned as it is."""
    if data.startswith(PNG):
        return _png(data)
    return _jpeg(data) if data.startswith(b"\xff\xd8") else data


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
