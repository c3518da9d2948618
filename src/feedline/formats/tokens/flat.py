"""Flat files of token ids: bare, or behind a NumPy or llm.c header."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from feedline.data.offsets import Ints
from feedline.errors import DataError
from feedline.formats.arrays import npy
from feedline.formats.compressed import DAMAGE, codec_of, unpacker
from feedline.storage.files import File

_LLM_C = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_STEP = 1 << 23


@dataclass(frozen=True)
class Tokens:
    dtype: str
    start: int
    count: int


def find_tokens(file: File, dtype: str | None) -> Tokens:
    """Return where a file's tokens lie. `dtype` is needed only where there is no header."""
    head = file.read(0, npy.HEAD)
    found = _npy(file, head) if head.startswith(npy.MAGIC) else _llm_c(head)
    if found is None:
        refuse_compressed(file, head)
        if dtype is None:
            raise DataError(
                f"{file} has no header that gives the type of its tokens. Set dtype: uint16 fits "
                "vocabularies of up to 65,536, as in nanoGPT's files, and uint32 larger ones."
            )
        count, extra = divmod(file.size, np.dtype(dtype).itemsize)
        if extra:
            raise DataError(
                f"{file} has {file.size:,} bytes, which is not a whole number of {dtype} tokens. "
                "It is cut short, or dtype is wrong."
            )
        return Tokens(dtype, 0, count)
    if dtype not in (None, found.dtype):
        raise DataError(
            f"the header of {file} says {found.dtype}, but dtype is {dtype}. Remove dtype."
        )
    if (expected := found.start + found.count * np.dtype(found.dtype).itemsize) != file.size:
        raise DataError(
            f"{file} has {file.size:,} bytes, but its header describes {expected:,}. "
            "It is cut short or damaged. Copy it again."
        )
    return found


def refuse_compressed(file: File, head: bytes) -> None:
    """Bare ids may begin like a compressed file by chance, so only one that unpacks is refused."""
    if not (codec := codec_of(head)):
        return
    with suppress(*DAMAGE), file.open() as raw, unpacker(file, raw, codec) as stream:
        stream.read(1 << 12)
        raise DataError(
            f"{file} is compressed with {codec}, and its bytes are not token ids. Unpack it; on a "
            "server, store it with no Content-Encoding."
        )


def document_ends(file: File, tokens: Tokens, eos: int) -> Iterator[Ints]:
    """Yield, a stretch at a time, the position after each `eos`, and at last the file's end."""
    size, last = np.dtype(tokens.dtype).itemsize, 0
    if eos > np.iinfo(tokens.dtype).max:
        raise DataError(f"eos is {eos}, which the {tokens.dtype} tokens of {file} cannot be")
    with file.open() as stream:
        stream.seek(tokens.start)
        for first in range(0, tokens.count, _STEP):
            values = np.frombuffer(stream.read(_STEP * size), tokens.dtype)
            if len(ends := (values == eos).nonzero()[0] + first + 1):
                last = ends[-1]
                yield ends
    if last < tokens.count:
        yield np.array([tokens.count])


def _llm_c(head: bytes) -> Tokens | None:
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    dtype = _LLM_C.get((magic, version))
    return Tokens(dtype, 1024, count) if dtype else None


def _npy(file: File, head: bytes) -> Tokens:
    found = npy.read_header(head, file)
    dtype, shape = found.dtype, found.shape
    if dtype.kind not in "iu" or not dtype.isnative or (found.by_columns and len(shape) > 1):
        raise DataError(
            f"{file} holds {dtype.str} in shape {shape}, not little-endian integers row by row. "
            "Read it with type: arrays."
        )
    return Tokens(dtype.name, found.start, found.count)
