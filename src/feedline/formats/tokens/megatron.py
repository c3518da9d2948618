"""The `.idx` files of Megatron, fairseq and their relatives."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np

from feedline.data.offsets import Array, Ints
from feedline.errors import DataError
from feedline.storage.files import File

MAGIC = b"MMIDIDX\0\0"
DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    8: "uint16",
    9: "uint32",
    10: "uint64",
}
# Writers disagree on which float each of these codes means, so the sizes decide.
_FLOAT_CODES = (6, 7)
_CODES = {name: code for code, name in DTYPES.items()}


@dataclass(frozen=True)
class Sequences:
    dtype: str
    starts: Ints
    """Byte offsets in the `.bin`."""
    lengths: Ints


def read_index(idx: File, data: File) -> Sequences:
    """Parse an index, and check it against the size of its `.bin`."""
    raw = idx.mapped()
    raw = np.frombuffer(idx.read(), np.uint8) if raw is None else raw
    head = raw[:34].tobytes()
    if head.startswith(b"TNTIDX\0\0"):
        raise DataError(
            f"{idx} is in the old TNTIDX layout, whose writers disagree on whether token ids are "
            "stored plus one. Write it again with --dataset-impl mmap."
        )
    if len(head) < 26 or not head.startswith(MAGIC):
        cause = "is cut short" if MAGIC.startswith(head[:9]) else "does not start with MMIDIDX"
        raise DataError(f"{idx} is not a Megatron index: it {cause}")
    version, code, count = struct.unpack_from("<QBQ", head, 9)
    if version != 1:
        raise DataError(f"{idx} has version {version}, and only version 1 is known")
    if code not in DTYPES and code not in _FLOAT_CODES:
        raise DataError(f"{idx} has the unknown type code {code} at byte 17")
    first = _first_length(idx, head, count)
    lengths = raw[first : first + 4 * count].view("<i4").astype(np.int64)
    starts: Array = raw[first + 4 * count : first + 12 * count].view("<i8").astype(np.int64)
    dtype = DTYPES.get(code) or ("float32" if data.size == 4 * lengths.sum() else "float64")
    ends = starts + lengths * np.dtype(dtype).itemsize
    if len(wrong := ((lengths < 0) | (starts < 0) | (ends < starts)).nonzero()[0]):
        raise DataError(f"{idx} is damaged: sequence {wrong[0]} has a negative length or offset")
    if (needed := int(ends.max(initial=0))) != data.size:
        raise DataError(
            f"{data} has {data.size:,} bytes, but {idx.name} describes {needed:,}. "
            + ("It is cut short, or the" if needed > data.size else "The")
            + " two files are not a pair. Copy both again."
        )
    if (ends - starts).sum() != data.size:
        raise DataError(f"{idx} is damaged: its lengths do not add up to the size of {data.name}")
    return Sequences(dtype, starts, lengths)


def split_range(shares: Sequence[float], count: int) -> range:
    """Return the sequences between two fractions, with the rounding of Megatron's floats."""
    return range(*(round(share * count) for share in shares))


def _first_length(idx: File, head: bytes, count: int) -> int:
    """Tell the layouts apart by size: fairseq's has no documents, and modes may follow."""
    if idx.size == 26 + 12 * count:
        return 26
    expected = 34 + 12 * count + 8 * int.from_bytes(head[26:], "little")
    if idx.size not in (expected, expected + count):
        raise DataError(
            f"{idx} has {idx.size:,} bytes, but its header describes {expected:,}. "
            "It is cut short or damaged. Copy it again."
        )
    return 34


class PairWriter:
    """Writes a `.bin` as sequences come, and its `.idx` at `finish`. The streams stay open.

    Each sequence is one document. Four bytes for each are kept in memory.
    """

    def __init__(self, data: IO[bytes], index: IO[bytes], dtype: str) -> None:
        if dtype not in _CODES:
            raise DataError(f"a Megatron file holds one of {', '.join(_CODES)}, and not {dtype}")
        self._data, self._index = data, index
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._lengths = bytearray()

    def add(self, tokens: Array, lengths: Ints) -> None:
        """Append sequences, given end to end in `tokens`."""
        if tokens.ndim != 1 or len(tokens) != lengths.sum() or lengths.min(initial=0) < 0:
            raise ValueError(f"the lengths do not describe an array of shape {tokens.shape}")
        if (longest := lengths.max(initial=0)) >= 2**31:
            raise DataError(f"a sequence of {longest:,} tokens is too long for a Megatron index")
        if len(tokens) and tokens.dtype != self._dtype:
            if tokens.dtype.kind not in "iub":
                raise DataError(f"token ids must be integers, but are {tokens.dtype}")
            limits = np.iinfo(self._dtype)
            for token in int(tokens.min()), int(tokens.max()):
                if not limits.min <= token <= limits.max:
                    raise DataError(f"the token id {token} does not fit in {self._dtype.name}")
        self._data.write(np.ascontiguousarray(tokens, self._dtype).data)
        self._lengths += lengths.astype("<i4").tobytes()

    def widen(self, dtype: str) -> None:
        """Change to a wider type. The `.bin` is rewritten in place, so it must be readable."""
        old, new = self._dtype, np.dtype(dtype).newbyteorder("<")
        count, step = self._data.tell() // old.itemsize, 1 << 20
        # From the end, so that no token is overwritten before it has been read.
        for start in reversed(range(0, count, step)):
            self._data.seek(start * old.itemsize)
            block = np.frombuffer(self._data.read(min(step, count - start) * old.itemsize), old)
            self._data.seek(start * new.itemsize)
            self._data.write(block.astype(new).data)
        self._data.seek(count * new.itemsize)
        self._dtype = new

    def finish(self) -> None:
        lengths = np.frombuffer(self._lengths, "<i4")
        code, count = _CODES[self._dtype.name], len(lengths)
        starts = (np.cumsum(lengths, dtype=np.int64) - lengths) * self._dtype.itemsize
        self._index.write(MAGIC + struct.pack("<QBQQ", 1, code, count, count + 1))
        for array in lengths, starts.astype("<i8"), np.arange(count + 1, dtype="<i8"):
            self._index.write(array.data)
