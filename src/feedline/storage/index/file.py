"""An index file: aligned blobs, then a JSON footer that describes them.

The last 28 bytes are the footer's size (uint64), the format's version, the CRC-32 of the blobs
and that of the footer (uint32 each), and `MAGIC`. Every number is little-endian.
"""

from __future__ import annotations

import json
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data.offsets import Array
from feedline.errors import DataError
from feedline.storage import cache
from feedline.storage.files import File
from feedline.storage.index.writer import IndexWriter
from feedline.storage.mapping import mapped
from feedline.util.keys import digest

MAGIC = b"FEEDLINE"
VERSION = 1

_TAIL = struct.Struct("<QIII8s")
SMALL = 1 << 16
_DAY = 24 * 3600
# Each takes two descriptors.
_MOST_HELD = 4


@dataclass(frozen=True)
class Unit:
    """What one index is built from: usually one file."""

    files: Sequence[File]
    """The files that columns may point into; the first names the unit in messages."""
    digested: Sequence[File] | None = None
    """The files whose content identifies the unit; by default all. Of the rest, sizes count."""
    tag: Any = None
    """Anything else, JSON-safe, that decides the rows, such as a group in a file's name."""
    name: str = ""
    """What to call a unit that has no files."""

    def __str__(self) -> str:
        return self.name or str(self.files[0])

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep remote files at hand between taking their digests and scanning them."""
        with ExitStack() as stack:
            files = set(self.files if self.digested is None else self.digested)
            for file in sorted(files, key=repr)[:_MOST_HELD]:
                stack.enter_context(file.held())
            yield

    def identity(self, content: Callable[[File], str | None]) -> str | None:
        digests = [
            content(file) for file in (self.files if self.digested is None else self.digested)
        ]
        sizes = [file.size for file in self.files]
        return None if None in digests else digest([sizes, digests, self.tag])


@dataclass(frozen=True)
class Index:
    key: str
    data: Array
    parts: list[dict[str, Any]]
    bad: list[tuple[int, str, str]]
    """For the first bad rows: the good rows before it, where it is, and what is wrong."""
    bad_count: int
    meta: dict[str, Any]


def open_index(key: str) -> Index | None:
    """Return a cached index, or None if it is missing, damaged or of another version."""
    path = cache.entry("indexes", key)
    with suppress(OSError, ValueError, struct.error), path.open("rb") as stream:
        found = os.fstat(stream.fileno())
        data = mapped(stream.fileno(), needed=True) if found.st_size > SMALL else None
        if data is None:
            data = np.frombuffer(stream.read(), np.uint8)
        size, version, body_crc, footer_crc, magic = _TAIL.unpack(data[-_TAIL.size :].tobytes())
        end = len(data) - _TAIL.size - size
        footer = data[max(end, 0) : -_TAIL.size].tobytes()
        if (magic, version, footer_crc) != (MAGIC, VERSION, zlib.crc32(footer)):
            return None
        # A large index is read through only if something has written or copied it since.
        if len(data) <= SMALL or int(found.st_mtime) != _seal(body_crc):
            if zlib.crc32(data[:end].data) != body_crc:
                return None
            if len(data) > SMALL:
                _stamp(path, body_crc)
        if time.time() - found.st_atime > _DAY:
            # Pruning goes by this time, which some disks do not keep by themselves.
            _stamp(path, body_crc)
        return Index(key, data, **json.loads(footer))
    return None


def build_index(key: str, scan: Callable[[IndexWriter], None]) -> Index:
    """Return an index, calling `scan` to write it unless another process has done so."""
    if index := open_index(key):
        return index
    path = cache.entry("indexes", key)
    with cache.locked(path):
        if index := open_index(key):
            return index
        with cache.published(path) as stream:
            writer = IndexWriter(stream)
            scan(writer)
            footer = json.dumps(writer.footer(), separators=(",", ":")).encode()
            stream.write(footer)
            stream.write(_TAIL.pack(len(footer), VERSION, writer.crc, zlib.crc32(footer), MAGIC))
            stream.flush()
            if stream.tell() > SMALL:
                os.fsync(stream.fileno())
        _stamp(path, writer.crc)
        # Still under the lock, which keeps `feedline cache prune` away.
        if index := open_index(key):
            return index
    raise DataError(
        f"the index {path} does not read back as written. Check that disk.", transient=True
    )


def damaged(what: str) -> DataError:
    """Return the error for damage that an index's time hid from `open_index`."""
    folder = cache.folder_of("indexes")
    return DataError(
        f"the index that holds {what} is damaged. Check that disk, and `touch` every file under "
        f"{folder}. The next start checks each, and builds damaged ones again.",
        transient=True,
    )


def _seal(crc: int) -> int:
    """The modification time that vouches for a checksum: a moment in 2020, which no write gives."""
    return 1_580_000_000 + crc % 20_000_000


def _stamp(path: Path, crc: int) -> None:
    with suppress(OSError):
        os.utime(path, (time.time(), _seal(crc)))
