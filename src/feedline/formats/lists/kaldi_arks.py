"""What an entry of a Kaldi `.scp` list points to: a binary matrix or a WAV file in an archive."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass

import numpy as np

from feedline.data.offsets import Array
from feedline.errors import DataError
from feedline.storage.files import File

HEAD = 24
"""So many bytes hold the header of any matrix."""
MOST_BYTES = 1 << 30

_SPAN = r"(?:([0-9]{1,10}):([0-9]{1,10})|:?)"
_PLACE = re.compile(rf"(.+?)(?::([0-9]{{1,18}}))?(?:\[{_SPAN}(?:,{_SPAN})?\])?", re.DOTALL)
_VALUES = {b"FM": "<f4", b"DM": "<f8", b"FV": "<f4", b"DV": "<f8"}
_CODES = {b"CM": "u1", b"CM2": "<u2", b"CM3": "u1"}


@dataclass(frozen=True, slots=True)
class Place:
    """`path:offset[first:last,first:last]`, where all but the path may be left out."""

    path: str
    offset: int | None
    rows: slice
    columns: slice


def is_command(entry: str) -> bool:
    return entry.endswith("|") or entry.startswith("|") or entry == "-"


def place_of(entry: str, field: str) -> Place:
    if is_command(entry):
        # The command is not shown, since one that downloads may hold a password.
        raise DataError(
            f'"{field}" is a shell command (a Kaldi pipe), and Feedline runs no code from data. '
            "Run the commands yourself and list the files that they write, or leave "
            f'"{field}" out with `fields`.'
        )
    if (match := _PLACE.fullmatch(entry)) is None:
        raise DataError(f'"{field}" has no path')
    offset, *ends = (None if each is None else int(each) for each in match.groups()[1:])
    pairs = (ends[:2], ends[2:])
    rows, columns = (slice(low, None if high is None else high + 1) for low, high in pairs)
    return Place(match[1], offset, rows, columns)


@dataclass(frozen=True, slots=True)
class Matrix:
    kind: bytes
    stored: tuple[int, int]
    """Its rows and columns, before any range is cut."""
    shape: tuple[int, ...]
    start: int
    size: int
    scale: tuple[float, ...]

    @property
    def is_double(self) -> bool:
        return self.kind.startswith(b"D")


def read_header(file: File, place: Place, head: bytes) -> Matrix:
    """Parse the `HEAD` bytes at a place."""
    offset, kind = place.offset or 0, head[2:6].partition(b" ")[0]
    where, at, head = f"{file}, byte {offset:,}", len(kind) + 3, head.ljust(HEAD, b"\0")
    if not head.startswith(b"\0B") or (kind not in _VALUES and kind not in _CODES):
        raise DataError(
            f"{where}: there is no binary Kaldi matrix. The list may be out of date; an archive "
            "in text form can be converted with Kaldi's copy-feats."
        )
    scale: tuple[float, ...] = ()
    if kind in _CODES:
        scale = struct.unpack_from("<2f", head, at)
        rows, columns = struct.unpack_from("<2i", head, at + 8)
        size = rows * columns * np.dtype(_CODES[kind]).itemsize + 8 * columns * (kind == b"CM")
        at += 16
    else:
        rows, columns = struct.unpack_from("<xixi", head, at)
        columns, at = (columns, at + 10) if kind.endswith(b"M") else (1, at + 5)
        size = rows * columns * np.dtype(_VALUES[kind]).itemsize
    if min(rows, columns) < 0 or (rows and not columns) or offset + at + size > file.size:
        raise DataError(f"{where}: a matrix of {rows} by {columns} is damaged or cut short")
    if max(size, 4 * rows * columns, 1024 * columns * (kind == b"CM")) > MOST_BYTES:
        raise DataError(f"{where}: the matrix is over {MOST_BYTES >> 30} GiB, which is the limit")
    # Kaldi lets a range of rows end up to three late, since segments' times are rounded.
    for span, length, slack in ((place.rows, rows, 3), (place.columns, columns, 0)):
        if span.stop is not None and not span.start < min(span.stop, length) >= span.stop - slack:
            raise DataError(f"{where}: the range is outside the matrix of {rows} by {columns}")
    shape = len(range(rows)[place.rows]), len(range(columns)[place.columns])
    return Matrix(
        kind, (rows, columns), shape[: 1 if b"V" in kind else 2], offset + at, size, scale
    )


def read_matrix(file: File, place: Place) -> Array:
    found = read_header(file, place, file.read(place.offset or 0, HEAD))
    data, (rows, columns) = file.read(found.start, found.size), found.stored
    if found.kind in _VALUES:
        values = np.frombuffer(data, _VALUES[found.kind]).reshape(rows, columns)[place.rows]
    elif found.kind == b"CM":
        marks = _scaled(np.frombuffer(data, "<u2", 4 * columns), found.scale).reshape(columns, 4)
        codes = np.frombuffer(data, "u1", offset=8 * columns).reshape(columns, rows)[:, place.rows]
        values = _levels(marks).take(codes.T + np.arange(0, 256 * columns, 256, dtype=np.int32))
    else:
        codes = np.frombuffer(data, _CODES[found.kind]).reshape(rows, columns)
        values = _scaled(codes[place.rows], found.scale)
    return values[:, place.columns].reshape(found.shape)


@np.errstate(all="ignore")
def _scaled(codes: Array, scale: tuple[float, ...]) -> Array:
    step = np.float32(scale[1] / np.iinfo(codes.dtype).max)
    return np.float32(scale[0]) + step * codes.astype(np.float32)


_MARKS = np.array([0, 64, 192, 255])
_BAND = np.searchsorted(_MARKS[1:], np.arange(256))
_SHARE = ((np.arange(256) - _MARKS[_BAND]) / np.diff(_MARKS)[_BAND]).astype("f4")


@np.errstate(all="ignore")
def _levels(marks: Array) -> Array:
    """Return what each byte means in each column: 0, 64, 192 and 255 are its four marks."""
    levels: Array = marks[:, _BAND] + np.diff(marks)[:, _BAND] * _SHARE
    return levels


def read_wave(file: File, offset: int) -> bytes:
    head = file.read(offset, 8)
    size = 8 + int.from_bytes(head[4:], "little")
    if not head.startswith(b"RIFF") or size > min(file.size - offset, MOST_BYTES):
        raise DataError(f"{file}, byte {offset:,}: there is no whole WAV file of up to 1 GiB")
    return file.read(offset, size)
