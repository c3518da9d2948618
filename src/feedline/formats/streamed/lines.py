"""Text and JSON lines in blocks.

The content is the text as UTF-8, with its line ends and blank lines, and without a byte order
mark. A bookmark is an offset in it (in the file, where that is plain UTF-8) and a row's number.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from feedline.data.offsets import Ints
from feedline.formats import compressed, lines
from feedline.formats.streamed.cuts import Cut, Request, digest_of
from feedline.formats.streamed.unpacking import STEP
from feedline.formats.tables.rows import Rows
from feedline.storage.passing import Passing

_TWO_LINES = re.compile(rb"\s*+[^\n]++\n\s*+[^\n]*+\n")
TOO_LONG = Rows(bad=[(0, "", lines.TOO_LONG)])


def open_text(file: Passing, encoding: str | None, step: int = STEP) -> lines.Text:
    """Open a file with just enough of its start at hand to tell how it is written."""
    chunks, head = compressed.chunks(file, step=step), b""
    while len(head) < compressed.CHUNK and not _TWO_LINES.match(head):
        if not (more := b"".join(itertools.islice(chunks, max(len(head) // step, 1)))):
            break
        head += more
    return lines.Text(file, encoding, itertools.chain([head], chunks))


def in_place(file: Passing, encoding: str | None) -> lines.Text | None:
    """Return the text of a file whose lines lie in it as they are."""
    if compressed.codec_of(file.read(0, 16)):
        return None
    text = open_text(file, encoding, 1 << 12)
    return text if text.in_place else None


class Lines:
    """Hands out whole lines, from an offset on."""

    def __init__(self, file: Passing, offset: int, chunks: Iterator[bytes] | None = None) -> None:
        """Without `chunks`, the lines are read from the file as they lie there."""
        self.offset, self._held = offset, bytearray()
        self._window, self._in_place = file.window, chunks is None
        self._chunks = file.window.chunks(offset) if chunks is None else chunks

    @classmethod
    def of(cls, file: Passing, text: lines.Text) -> Lines:
        return cls(file, text.origin or 0) if text.in_place else cls(file, 0, iter(text))

    @property
    def reached(self) -> int:
        return self.offset if self._in_place else self._window.reached

    def take(self, size: int) -> bytes | None:
        """Return lines up to the first border at or after `size` bytes, and b"" at the end.

        A line that is too long comes alone, as None.
        """
        if (data := self.peek(size)) is None:
            self.skip_line()
        else:
            self._drop(min(len(data), len(self._held)))
        return data

    def peek(self, size: int) -> bytes | None:
        held, searched = self._held, size - 1
        while len(held) < size and self._more():
            pass
        start = held.rfind(b"\n", 0, searched) + 1
        while (end := held.find(b"\n", searched)) < 0:
            searched = max(len(held), searched)
            if len(held) - start > lines.MOST_RECORD or not self._more():
                end = len(held)
                break
        if end - start > lines.MOST_RECORD:
            if not start:
                return None
            end = start - 1
        with memoryview(held) as view:
            data = bytes(view[: end + 1])
        return data if data.endswith(b"\n") or not data else data + b"\n"

    def skip_to(self, offset: int) -> None:
        while offset > self.offset + len(self._held):
            self._drop(len(self._held))
            if self._in_place:
                self.offset, self._chunks = offset, self._window.chunks(offset)
            elif not self._more():
                return
        self._drop(max(offset - self.offset, 0))

    def skip_line(self, stop: float = np.inf) -> None:
        """Pass the next line end, but give up at `stop`."""
        while not (end := self._held.find(b"\n") + 1):
            self._drop(len(self._held))
            if self.offset >= stop or not self._more():
                return
        self._drop(end)

    def before(self, sign: bytes, most: int) -> int:
        """Return how far it is to the next `sign`, or to the end, but at most `most`."""
        searched = 0
        while (at := self._held.find(sign, searched, most)) < 0:
            if (searched := len(self._held)) >= most or not self._more():
                return min(searched, most)
        return at

    def _more(self) -> bool:
        self._held += (chunk := next(filter(None, self._chunks), b""))
        return bool(chunk)

    def _drop(self, count: int) -> None:
        del self._held[:count]
        self.offset += count


def cuts(
    request: Request,
    text: lines.Text | None,
    parse: Callable[[bytes], Rows],
    starts_of: Callable[[bytes], Ints],
) -> Iterator[Cut]:
    """Cut a file that has a row on each line. `text` is None where it is read by line."""
    file = request.file
    offset, first = request.bookmark or (0, 0)
    stop = 2**62
    if text:
        source = Lines.of(file, text)
        source.skip_to(offset)
    else:
        start, stop = request.span or (0, file.size)
        source = _enter(file, offset if request.bookmark else start, stop, bool(request.bookmark))
    while (offset := source.offset) < stop:
        data = source.take(min(request.size, stop - offset))
        if data == b"":
            return
        rows = TOO_LONG if data is None else parse(data)
        if count := rows.count + len(rows.bad):
            starts = None if text else offset + (starts_of(data) if data else np.zeros(1, np.int64))
            after = None if source.offset >= stop else [source.offset, first + count]
            digest = digest_of([data or b""])
            found = [Cut([rows], first, digest, after, source.reached, starts, data or b"")]
            # An open file may wait here for long, and the block has its own copy.
            del rows, data
            yield found.pop()
            first += count


def _enter(file: Passing, start: int, stop: int, at_border: bool) -> Lines:
    """Go to the first line that starts at or after a byte."""
    file.window.stop = stop
    if start >= stop:
        return Lines(file, stop)
    if not at_border and start <= len(lines.MARK):
        if file.read(0, len(lines.MARK)) == lines.MARK:
            start, at_border = len(lines.MARK), True
        at_border |= not start
    if at_border:
        return Lines(file, start)
    found = Lines(file, start - 1)
    found.skip_line(stop)
    return found


def row_starts(file: Passing, starts_of: Callable[[bytes], Ints]) -> Iterator[Ints]:
    """Yield where the rows of a file that is read by line start, without parsing them."""
    source = _enter(file, 0, file.size, at_border=False)
    while (offset := source.offset) < file.size:
        data = source.take(1 << 20)
        yield offset + (np.zeros(1, np.int64) if data is None else starts_of(data))
