"""Text files as UTF-8, in blocks of whole lines, however they were saved."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from feedline.data.offsets import Ints
from feedline.errors import DataError
from feedline.formats import compressed
from feedline.storage.files import File
from feedline.util.text import encoding_of

MOST_RECORD = 64 << 20
TOO_LONG = f"the record is over {MOST_RECORD >> 20} MiB, which is the limit"
NOT_UTF8 = "not UTF-8 text. If the file is in another encoding, name it, as in encoding: cp1252"
MARK = codecs.BOM_UTF8
"""Files that were joined end to end keep theirs, so any line may start with it."""

_OTHER_FORMATS = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow"}


class Text:
    """A file's content as chunks of UTF-8, without a byte order mark."""

    def __init__(
        self, file: File, encoding: str | None, chunks: Iterator[bytes] | None = None
    ) -> None:
        rest = chunks or compressed.chunks(file)
        head = next(rest, b"")
        for magic, name in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise DataError(f"{file} is not text. It seems to be a file for type: {name}.")
        marked = encoding_of(head)
        # A byte order mark outranks the option, so that one source can hold both kinds of file.
        if encoding is None or marked in ("utf-8-sig", "utf-16", "utf-32"):
            encoding = marked
        self.origin: int | None = None
        """Where the text starts in the file, if its bytes lie there as they are."""
        if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
            if compressed.codec_of(file.read(0, 16)) is None:
                self.origin = len(MARK) * head.startswith(MARK)
            head = head.removeprefix(MARK)
        else:
            rest = _recoded(file, itertools.chain([head], rest), encoding)
            head = next(rest)
        self.in_place = self.origin is not None
        """Whether its line ends lie there as they are, too."""
        if b"\n" not in head and b"\r" in head[:-1]:
            self.in_place = False
            head, rest = head.replace(b"\r", b"\n"), (each.replace(b"\r", b"\n") for each in rest)
        self.head = head
        self._rest = rest

    def __iter__(self) -> Iterator[bytes]:
        return itertools.chain([self.head], self._rest)


def _recoded(file: File, chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in chunks:
            data = decoder.decode(chunk).encode()
            line += data.count(b"\n")
            yield data
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise DataError(
            f"{file}, line {line}: not {encoding} text. If the file is whole, name its encoding "
            "with the option encoding."
        ) from None


@dataclass(frozen=True)
class Block:
    data: bytes | None
    """Whole lines, each with its newline. None stands for one line that is too long."""
    line: int
    """The number of the first, from 1."""
    offset: int


def blocks(chunks: Iterable[bytes]) -> Iterator[Block]:
    held: list[bytes] = []
    line, offset, size = 1, 0, 0
    for chunk in chunks:
        first = chunk.find(b"\n") + 1
        if first and size + first > MOST_RECORD + 1:
            yield Block(None, line, offset)
            line, offset = line + 1, offset + size + first
            held, size, chunk = [], 0, chunk[first:]
        if end := chunk.rfind(b"\n") + 1:
            data = b"".join([*held, memoryview(chunk)[:end]])
            yield Block(data, line, offset)
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10))
            offset, held, size = offset + len(data), [], 0
        size += len(chunk) - end
        held = [*held, chunk[end:]] if size <= MOST_RECORD else []
    if size:
        yield Block(b"".join([*held, b"\n"]) if held else None, line, offset)


def bounds(data: bytes) -> tuple[Ints, Ints]:
    """Return where each line of a block starts and ends, without its LF or CRLF."""
    array = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(array == 10)
    starts = np.concatenate([[0], ends[:-1] + 1])
    return starts, ends - (array[ends - 1] == 13)


def filled(data: bytes, marks: bool = False) -> tuple[Ints, Ints, Ints]:
    """Return the bounds and the numbers of the lines that hold more than spaces, or `marks`."""
    starts, ends = bounds(data)
    array, mark = np.frombuffer(data, np.uint8), MARK * marks
    keep = ends > starts
    doubt = (array[starts] <= 32) & (array[ends - 1] <= 32) | marks & (array[starts] == MARK[0])
    for at in np.flatnonzero(keep & doubt).tolist():
        keep[at] = bool(data[starts[at] : ends[at]].removeprefix(mark).strip())
    return starts[keep], ends[keep], np.flatnonzero(keep)


def is_utf8(data: bytes) -> bool:
    try:
        if len(data) < 1 << 16:
            data.decode()
        elif not data.isascii():
            import pyarrow as pa

            # Several times faster than decoding, and without the GIL.
            buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int64)), pa.py_buffer(data)]
            pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)
    except ValueError:
        return False
    return True
