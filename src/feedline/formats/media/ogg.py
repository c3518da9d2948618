"""Walk an Ogg file's pages: is it whole, and is it several recordings end to end?"""

from __future__ import annotations

import struct

from feedline.formats.media.framing import Bytes, CutShort, Framing

_PAGE = struct.Struct("<5sBq4s8xB")
_MARK, _FIRST, _LAST = b"OggS\0", 2, 4
_TAIL = 3 << 16
"""More than three pages of the largest size."""


def check(data: Bytes, thorough: bool) -> Framing:
    """Unless `thorough`, only the last pages are read, if they are of the first page's stream."""
    if not thorough and data.size > _TAIL:
        tail = data.read(data.size - _TAIL, _TAIL)
        at = tail.find(_MARK)
        if at >= 0 and tail[at + 14 : at + 18] == data.head[14:18]:
            found = _walk(tail[at:])
            if not found.runs:
                return found
    return _walk(data.read(0, data.size))


def _walk(content: bytes) -> Framing:
    starts, at, flags, granule, before = [0], 0, _FIRST, 0, 0
    while at + _PAGE.size <= len(content):
        mark, now, position, _, count = _PAGE.unpack_from(content, at)
        if mark != _MARK:
            # Tags may lie between recordings, and after the last.
            if not flags & _LAST or (following := content.find(_MARK, at)) < 0:
                break
            at = following
            continue
        if now & _FIRST and not flags & _FIRST:
            starts.append(at)
        if position > granule:
            before, granule = granule, position
        flags, at = now, at + _PAGE.size
        at += count + sum(content[at : at + count])
    left = content[at : at + 4]
    if at > len(content) or (left and (not flags & _LAST or _MARK.startswith(left))):
        raise CutShort("the file is cut short or damaged: an Ogg page is not whole")
    runs = tuple(zip(starts, [*starts[1:], at], strict=True)) if len(starts) > 1 else ()
    return Framing(runs=runs, last_page=granule - before, unfinished=not flags & _LAST)
