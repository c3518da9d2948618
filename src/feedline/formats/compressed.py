"""Read a file that may be compressed. Its first bytes tell, whatever its name."""

from __future__ import annotations

import bz2
import gzip
import lzma
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from feedline.errors import DataError
from feedline.storage import cache
from feedline.storage.files import File

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip")
MOST_RATIO = 500
"""Beyond a fixed allowance, a file may unpack to this many times its size."""
CHUNK = 8 << 20
"""Readers work on about this many bytes at a time."""

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\0)|(?P<lz4>\x04\x22\x4d\x18)"
    rb"|(?P<zip>PK\x03\x04)"
)
DAMAGE = (
    *(OSError, EOFError, ValueError, RuntimeError),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
)


def codec_of(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def check_unpacked(file: File, size: int, packed: int, free: int = 256 << 20) -> None:
    """Refuse a file where `packed` bytes of it unpack to far more than any real data does."""
    if size > free + MOST_RATIO * packed:
        raise DataError(
            f"{file} unpacks to over {free >> 20:,} MiB plus {MOST_RATIO} times its size, which is "
            "the limit. If the file is valid, store it with less compression."
        )


def chunks(file: File, codec: str | None = None, step: int | None = None) -> Iterator[bytes]:
    """Yield the unpacked content. `codec` names one that has no mark: brotli or snappy."""
    step = step or CHUNK
    with file.open() as raw:
        codec = codec or codec_of(raw.read(16))
        raw.seek(0)
        if codec is None:
            yield from iter(lambda: raw.read(min(step, file.size)), b"")
            return
        size = 0
        try:
            with unpacker(file, raw, codec) as stream:
                while data := stream.read(step):
                    check_unpacked(file, size := size + len(data), raw.tell())
                    yield data
        except DAMAGE as error:
            raise DataError(
                f"{file} is cut short or damaged: its {codec} data cannot be unpacked ({error}). "
                "Copy or download it again."
            ) from None


@contextmanager
def seekable(file: File, codec: str | None = None) -> Iterator[IO[bytes]]:
    """Open the unpacked content for reading in any order."""
    if not (codec or codec_of(file.read(0, 16))):
        with file.open() as stream:
            yield stream
        return
    # Beside the indexes, since the system's temporary folder is often small, or in memory.
    with tempfile.TemporaryFile(dir=cache.cache_folder()) as copy:
        copy.writelines(chunks(file, codec))
        copy.seek(0)
        yield copy


def unpacker(file: File, raw: IO[bytes], codec: str) -> Any:
    if codec == "zip":
        archive = zipfile.ZipFile(raw)
        names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MAC)", name)]
        if len(names) != 1:
            raise DataError(
                f"{file} is a ZIP archive of {len(names)} files, as a spreadsheet is too. "
                "Unpack it, or save the table as CSV."
            )
        return archive.open(names[0])
    if codec == "gzip":
        return gzip.GzipFile(fileobj=raw, mode="rb")
    if codec in ("bz2", "xz"):
        return bz2.BZ2File(raw) if codec == "bz2" else lzma.LZMAFile(raw)
    import pyarrow as pa

    if codec == "snappy":
        data, size = raw.read(), 0
        for at, byte in enumerate(data[:5]):
            size |= (byte & 127) << 7 * at
            if byte < 128:
                break
        check_unpacked(file, size, file.size)
        return pa.BufferReader(pa.decompress(data, size, codec))
    return pa.CompressedInputStream(pa.PythonFile(raw, "r"), codec)
