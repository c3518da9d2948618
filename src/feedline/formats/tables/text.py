"""Plain text, by the line or by the file."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from feedline.data.fields import Field
from feedline.formats import lines
from feedline.formats.tables.rows import Rows
from feedline.storage.files import File
from feedline.storage.index.writer import Encoded, InFile

_TEXT = Field("text")


def read_lines(file: File, encoding: str | None) -> Iterator[Rows]:
    text = lines.Text(file, encoding)
    for block in lines.blocks(text):
        if block.data is None:
            yield Rows(bad=[(0, f"line {block.line}", lines.TOO_LONG)])
        elif not block.data.isspace():
            origin = None if text.origin is None else text.origin + block.offset
            yield parse_lines(block.data, block.line, origin)


def parse_lines(data: bytes, line: int, origin: int | None) -> Rows:
    """Take whole lines, the first numbered `line`. They are copied unless they have an `origin`."""
    starts, ends, numbers = lines.filled(data)
    bad: list[tuple[int, str, str]] = []
    if not lines.is_utf8(data):
        keep = np.ones(len(starts), bool)
        for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            if not lines.is_utf8(data[start:end]):
                keep[row] = False
                bad.append((row - len(bad), f"line {line + numbers[row]}", lines.NOT_UTF8))
        starts, ends = starts[keep], ends[keep]
    column: InFile | Encoded
    if origin is None:
        places = zip(starts.tolist(), ends.tolist(), strict=True)
        column = Encoded(_TEXT, [data[start:end] for start, end in places])
    else:
        column = InFile(_TEXT, starts + origin, ends - starts)
    return Rows(len(starts), {"text": column}, bad=bad)


def read_whole(file: File, encoding: str | None) -> Iterator[Rows]:
    data = bytearray()
    for chunk in lines.Text(file, encoding):
        data += chunk
        if len(data) > lines.MOST_RECORD:
            yield Rows(bad=[(0, "as a whole", f"{lines.TOO_LONG}. Try sample_by: line")])
            return
    try:
        yield Rows(1, {"text": Encoded(_TEXT, [data.decode().replace("\r\n", "\n")])})
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        yield Rows(bad=[(0, f"line {line}", lines.NOT_UTF8)])
