"""A MosaicML Streaming shard: a count, offsets, a JSON description, then the samples.

A sample is a uint32 size for each column of variable size, then all its values.
"""

from __future__ import annotations

import decimal
import io
import itertools
import json
import math
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import IO, Any

import numpy as np

from feedline.data import offsets
from feedline.data.columns import CODES, Spans
from feedline.data.fields import Field
from feedline.data.offsets import Array, Ints
from feedline.errors import DataError
from feedline.formats import compressed, lines
from feedline.formats.tables.rows import Rows
from feedline.storage.files import File
from feedline.storage.index.writer import Encoded, InFile

_NUMBERS = {"int": "int64", **{name: name for name in CODES if name not in ("bool", "bfloat16")}}
_AS_STORED = {"str": Field("text"), **dict.fromkeys(("bytes", "jpeg", "png"), Field("bytes"))}
_SPELLED = {"str_int": int, "str_float": float}
# An array's type code is its width in bits, plus 1 if signed or 2 if a float.
_DTYPES = {
    np.dtype(name).itemsize * 8 + "uif".index(np.dtype(name).kind): name
    for name in _NUMBERS.values()
}
# Lists of images, and where in the value their count stands.
_LISTS = {"jpeg_array": 0, "jpegarray": 0, "list[jpeg]": 4, "list[png]": 4, "list[pil]": 4}
_PART = 32 << 20
_MOST_HEADER = 256 << 20


def codec_of(file: File) -> str | None:
    named = {"br": "brotli", "snappy": "snappy"}.get(file.name.lower().rpartition(".")[2])
    return named or compressed.codec_of(file.read(0, 16))


def read(file: File, expected: int | None, fields: Collection[str] | None) -> Iterator[Rows]:
    codec = codec_of(file)
    with compressed.seekable(file, codec) as stream:
        size = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        bounds, columns = header(file, stream, size, expected)
        first = 0
        while first < len(bounds) - 1:
            last = max(int(np.searchsorted(bounds, bounds[first] + _PART, "right")) - 1, first + 1)
            last = min(last, first + 1 + _PART // 16 // len(columns))
            start = int(bounds[first])
            data = stream.read(int(bounds[last]) - start)
            part = Part(data, bounds[first : last + 1] - start, None if codec else start)
            yield part.rows(columns, fields, first)
            first = last


def header(
    file: File, stream: IO[bytes], size: int | None, expected: int | None
) -> tuple[Ints, list[tuple[str, str, int | None]]]:
    """Return the samples' offsets, and each column's name, encoding and fixed size."""
    count = int.from_bytes(stream.read(4), "little")
    fault = f"{file} is not an MDS shard, or it is cut short or damaged"
    start = 4 * count + 8
    listed = stream.read(start - 4) if start <= (_MOST_HEADER if size is None else size) else b""
    if len(listed) < start - 4:
        amount = "" if size is None else f"{size:,} "
        raise DataError(f"{fault}: its {amount}bytes cannot hold {count:,} samples")
    bounds = np.frombuffer(listed, "<u4").astype(np.int64)
    if size not in (None, bounds[-1]):
        raise DataError(f"{fault}: it has {size:,} bytes, and should have {bounds[-1]:,}")
    if expected not in (None, count):
        raise DataError(
            f"{file} has {count:,} samples, but index.json says {expected:,}. "
            "Copy the dataset again."
        )
    if not start < bounds[0] < start + lines.MOST_RECORD or (np.diff(bounds) < 0).any():
        raise DataError(f"{fault}: its offsets are out of order")
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        about = json.loads(stream.read(int(bounds[0]) - start))
        keys = ("column_names", "column_encodings", "column_sizes")
        columns = list(zip(*(about[key] for key in keys), strict=True))
        distinct = len(set(about["column_names"])) == len(columns) > 0
        if distinct and all(_is_column(*column) for column in columns):
            return bounds, columns
    raise DataError(f"{fault}: its description of the columns is not valid")


def _is_column(name: Any, encoding: Any, size: Any) -> bool:
    if not (isinstance(name, str) and isinstance(encoding, str)):
        return False
    if encoding in _NUMBERS:
        return type(size) is int and size == np.dtype(_NUMBERS[encoding]).itemsize
    return size is None or (type(size) is int and 0 <= size < 2**32)


class Part:
    """Some samples in memory. `origin` is where they lie in the file, unless it is compressed."""

    def __init__(self, data: bytes, bounds: Ints, origin: int | None) -> None:
        self.data, self.bounds, self.origin = data, bounds, origin

    def rows(
        self, columns: list[tuple[str, str, int | None]], fields: Collection[str] | None, first: int
    ) -> Rows:
        starts, lengths = self.bounds[:-1], offsets.sizes(self.bounds)
        varied = [at for at, (_, _, size) in enumerate(columns) if size is None]
        head = 4 * len(varied)
        sizes = np.tile(np.array([size or 0 for _, _, size in columns], np.int64), (len(starts), 1))
        if (whole := lengths >= head).any() and varied:
            stated = self._gathered(starts[whole], head).view("<u4")
            sizes[np.ix_(np.flatnonzero(whole), np.array(varied))] = stated
        good = sizes.sum(axis=1) + head == lengths
        cause = "the sizes of its values do not add up to its own"
        bad = [
            (at - before, f"sample {first + at}", cause)
            for before, at in enumerate(np.flatnonzero(~good).tolist())
        ]
        sizes = sizes[good]
        places = starts[good, None] + head + np.cumsum(sizes, axis=1) - sizes
        found = {
            name: self._column(encoding, places[:, at], sizes[:, at])
            for at, (name, encoding, _) in enumerate(columns)
            if len(sizes) and (not fields or name in fields)
        }
        return Rows(len(sizes), found, [name for name, _, _ in columns], bad)

    def _gathered(self, starts: Ints, size: int) -> Array:
        array = np.frombuffer(self.data, np.uint8)
        return np.lib.stride_tricks.sliding_window_view(array, size)[starts]

    def _values(self, starts: Ints, sizes: Ints) -> list[bytes]:
        places = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        return [self.data[start:end] for start, end in places]

    def _column(self, encoding: str, starts: Ints, sizes: Ints) -> Any:
        # Numbers are copied, so that planning with them needs no shard.
        if dtype := _NUMBERS.get(encoding):
            return self._gathered(starts, np.dtype(dtype).itemsize).view(dtype)[:, 0]
        # A value that fails here is kept as it is, and says what is wrong when it is read.
        with suppress(ValueError, LookupError, OverflowError, struct.error):
            if kind := _SPELLED.get(encoding):
                return np.array(list(map(kind, self._values(starts, sizes))), kind)
            if encoding.startswith("ndarray"):
                return self._arrays(encoding, starts, sizes)
        field = _AS_STORED.get(encoding) or Field("bytes" if encoding == "pil" else "object")
        codec = None if encoding in _AS_STORED else encoding or "unnamed"
        if self.origin is None:
            return Encoded(field, self._values(starts, sizes), codec)
        return InFile(field, starts + self.origin, sizes, codec=codec)

    def _arrays(self, encoding: str, starts: Ints, sizes: Ints) -> Any:
        """Return arrays that differ at most in length as a numeric column, or raise ValueError."""
        values = self._values(starts, sizes)
        found = [_array_layout(encoding, value) for value in values]
        ((dtype, inner),) = {(dtype, shape[1:]) for dtype, shape, _ in found}
        skips = np.array([skip for _, _, skip in found])
        counts = np.array([shape[0] for _, shape, _ in found], np.int64)
        field = Field("array", dtype, (int(counts[0]) if encoding.count(":") > 1 else None, *inner))
        if self.origin is not None:
            return InFile(field, starts + skips + self.origin, counts)
        flat = np.frombuffer(b"".join(self._values(starts + skips, sizes - skips)), dtype)
        if field.is_ragged:
            return Spans.of(flat.reshape(-1, *inner), counts)
        return flat.reshape(len(counts), -1, *inner)


def _array_layout(encoding: str, data: bytes) -> tuple[str, tuple[int, ...], int]:
    """Return an array's type and shape, and where its elements start."""
    _, dtype, listed = (*encoding.split(":"), "", "")[:3]
    at = 0 if dtype else 1
    dtype = _NUMBERS[dtype] if dtype else _DTYPES[data[0]]
    if listed:
        shape = tuple(map(int, listed.split(",")))
    else:
        axes, width = divmod(data[at], 4)
        shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, at + 1)
        at += 1 + (axes << width)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size != len(data) - at or min(shape, default=0) < 0 or 0 in shape[1:] or max(shape) >> 32:
        raise ValueError(f"{len(data) - at:,} bytes are not an array of shape {shape}")
    return dtype, shape, at


def decode(encoding: str, data: bytes) -> Any:
    """Return a value that is neither stored as it is given, nor part of a numeric column."""
    try:
        if encoding == "json":
            return json.loads(data)
        if kind := {**_SPELLED, "str_decimal": decimal.Decimal}.get(encoding):
            return kind(data.decode())
        if encoding == "pil":
            return _image(data)
        if encoding in _LISTS:
            files = _listed(data, _LISTS[encoding])
            return list(map(_image, files)) if encoding == "list[pil]" else files
        if encoding.startswith("ndarray"):
            dtype, shape, at = _array_layout(encoding, data)
            return np.frombuffer(data, dtype, offset=at).reshape(shape).copy()
    except (ValueError, LookupError, ArithmeticError, OSError, RecursionError, struct.error) as e:
        raise DataError(f"a value of the encoding {encoding} is damaged: {e}") from None
    cause = (
        "is a pickle, and loading it could run code" if encoding == "pkl" else "is not supported"
    )
    raise DataError(
        f"a column has the encoding {encoding}, which {cause}. Leave the column out with the "
        "option fields, or write it as json, ndarray or bytes."
    )


def _listed(data: bytes, at: int) -> list[bytes]:
    """Split a count, as many sizes, and then the items."""
    (count,) = struct.unpack_from("<I", data, at)
    sizes = struct.unpack_from(f"<{count}I", data, at + 4)
    ends = list(itertools.accumulate(sizes, initial=at + 4 + 4 * count))
    if ends[-1] != len(data):
        raise ValueError(f"its {count:,} images take {ends[-1]:,} bytes, and it has {len(data):,}")
    return [data[start:end] for start, end in itertools.pairwise(ends)]


def _image(data: bytes) -> bytes:
    """Turn bare pixels into an image file, so that all images are decoded alike."""
    from PIL import Image

    width, height, length = struct.unpack_from("<III", data)
    mode, pixels = data[12 : 12 + length].decode(), data[12 + length :]
    if not 0 < width * height <= 8 * len(pixels):
        raise ValueError(f"{len(pixels):,} bytes are not an image of {width} by {height}")
    image, out = Image.frombytes(mode, (width, height), pixels), io.BytesIO()
    image.save(out, "PNG" if mode in ("1", "L", "LA", "RGB", "RGBA") else "TIFF", compress_level=0)
    return out.getvalue()
