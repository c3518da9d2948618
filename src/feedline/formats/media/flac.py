"""Whether a FLAC file goes on past the length in its header."""

from __future__ import annotations

import struct

from feedline.formats.media.framing import PLAIN, Bytes, Framing

_SYNC = b"\xff\xf8"


def check(data: Bytes, claimed: int) -> Framing:
    """Look at the file's end for the frame that should be the last, by its number."""
    # An encoder that cannot seek leaves the length open, which libsndfile gives as the largest.
    if claimed >= 1 << 36:
        return Framing(misread=True)
    head = data.header(data.after_tags() + 8, 10).ljust(10, b"\0")
    least, block = struct.unpack_from(">HH", head)
    largest = int.from_bytes(head[7:])
    if not (largest and least == block > 0 and 0 < claimed <= 0x110000 * block):
        return PLAIN
    # Frames are numbered in the manner of UTF-8.
    number = chr((claimed - 1) // block).encode("utf-8", "surrogatepass")
    tail = data.read(max(data.size - largest, 0), largest)
    at = len(tail)
    while (at := tail.rfind(_SYNC, 0, at)) >= 0:
        if tail.startswith(number, at + 4):
            return PLAIN
    tagged = b"TAG" in tail[-160:] or tail.endswith(bytes(8))
    return Framing(misread=_SYNC in tail and not tagged)
