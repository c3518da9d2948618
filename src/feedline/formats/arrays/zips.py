"""The members of a ZIP archive, as `.npz` and torch's files are."""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial

from feedline.errors import DataError
from feedline.formats.arrays.tensors import Extent
from feedline.storage.files import File

MAGIC = b"PK"

_LOCAL = struct.Struct("<4s22xHH")
_DAMAGE = (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error, OverflowError)


def members(file: File) -> dict[str, Extent]:
    """Return each member by name. One that is not compressed is checked, and left where it lies."""
    found = {}
    with file.open() as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                listed = [each for each in archive.infolist() if not each.filename.endswith("/")]
            for info in listed:
                if not 0 <= info.header_offset < file.size or info.filename in found:
                    raise ValueError(f"{info.filename} is listed wrongly")
                stream.seek(info.header_offset)
                magic, *lengths = _LOCAL.unpack(stream.read(_LOCAL.size))
                start = info.header_offset + _LOCAL.size + sum(lengths)
                if magic != b"PK\3\4" or start + info.compress_size > file.size:
                    raise ValueError(f"{info.filename} is not where it is listed")
                found[info.filename] = _extent(file, info, start)
        except (*_DAMAGE, OSError) as error:
            raise DataError(f"{file} is cut short or damaged: {error}. Copy it again.") from None
    return found


def _extent(file: File, info: zipfile.ZipInfo, start: int) -> Extent:
    packed = Extent(file, info.compress_size, start)
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DataError(
            f"{file} holds {info.filename} encrypted, or compressed by another method than deflate"
        )
    if info.compress_type == zipfile.ZIP_DEFLATED:
        return Extent(file, info.file_size, unpack=partial(_unpacked, file, info, start))
    crc = 0
    # Torch can be told to write no checksums.
    for piece in packed.pieces() if info.CRC else ():
        crc = zlib.crc32(piece, crc)
    if crc != info.CRC or info.file_size != info.compress_size:
        raise ValueError(f"{info.filename} does not match its checksum")
    return packed


def _unpacked(file: File, info: zipfile.ZipInfo, start: int) -> Iterator[bytes]:
    # Opening the archive again would read its whole directory for each member.
    with file.open() as stream:
        stream.seek(start)
        member, size = zipfile.ZipExtFile(stream, "r", info), 0
        try:
            while data := member.read(1 << 20):
                size += len(data)
                yield data
            if size != info.file_size:
                raise EOFError("it is smaller than stated")
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise DataError(f"{file} is damaged in {info.filename}: {error}") from None
