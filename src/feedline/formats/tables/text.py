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
        if (data := block.data) is None:
            yield Rows(bad=[(0, f"line {block.line}", lines.TOO_LONG)])
            continue
        if data.isspace():
            continue
        starts, ends = lines.bounds(data)
        array = np.frombuffer(data, np.uint8)
        keep = ends > starts
        for at in np.flatnonzero(keep & (array[starts] <= 32) & (array[ends - 1] <= 32)).tolist():
            keep[at] = not data[starts[at] : ends[at]].isspace()
        bad: list[tuple[int, str, str]] = []
        if not lines.is_utf8(data):
            for row, at in enumerate(np.flatnonzero(keep).tolist()):
                if not lines.is_utf8(data[starts[at] : ends[at]]):
                    keep[at] = False
                    bad.append((row - len(bad), f"line {block.line + at}", lines.NOT_UTF8))
        starts, ends = starts[keep], ends[keep]
        column: InFile | Encoded
        if text.origin is None:
            places = zip(starts.tolist(), ends.tolist(), strict=True)
            column = Encoded(_TEXT, [data[start:end] for start, end in places])
        else:
            column = InFile(_TEXT, starts + text.origin + block.offset, ends - starts)
        yield Rows(len(starts), {"text": column}, bad=bad)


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
