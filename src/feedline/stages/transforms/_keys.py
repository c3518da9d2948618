"""Find a source's rows by the value of one field."""

from __future__ import annotations

import hashlib
import re
from typing import Any

import numpy as np

from feedline.contract import Chunk, Source
from feedline.contract.parts import content_key
from feedline.data.offsets import Array, Ints, Mask
from feedline.data.values import as_named
from feedline.errors import DataError
from feedline.formats.archives.webdataset import KEY, key_and_field
from feedline.storage.index.arrays import Made, stored

_VERSION = 1
_KINDS = {int: "a whole number", str: "text", bytes: "bytes"}
_SEGMENT = re.compile(r"-sub[0-9]+$")


class KeyIndex:
    """The keys in sorted order, each with its row. Text is kept as a digest of 128 bits.

    So are whole numbers that lie 2^64 or more apart. Others are kept as their low 64 bits.
    """

    def __init__(self, source: Source, name: str) -> None:
        self._source, self._name = source, name
        key = content_key(source, ["keys", _VERSION, name])
        (self._codes, self._rows), facts = stored(key, self._build)
        if "span" not in facts and facts["kind"] == _KINDS[int]:
            # An earlier index is left as it is, since the cache may be read-only.
            (self._codes, self._rows), facts = self._build()
        self._kind, self._example = facts["kind"], facts["example"]
        self._span = facts.get("span")

    def __str__(self) -> str:
        return f'"{self._name}" of "{self._source.name}", such as {self._example}'

    def check(self, keys: Array, name: str) -> None:
        """Refuse keys of another type, which could never match."""
        if (odd := _unlike(keys, self._kind)) is not None:
            raise DataError(
                f'"{name}", such as {odd!r:.80}, is {_kind(odd)}, but {self}, is {self._kind}. '
                "Store both keys with one type."
            )

    def find(self, keys: Array) -> Ints:
        """Return the row of each checked key, or -1."""
        rows = self._find(keys)
        if self._name == KEY and self._kind == "text":
            # A manifest names a member, with its extension. NeMo numbers a recording's segments.
            for spelt in (self._stem, lambda key: _SEGMENT.sub("", self._stem(key))):
                lost = ((rows < 0) & _given(keys)).nonzero()[0]
                rows[lost] = self._find(np.array(list(map(spelt, keys[lost])), object))
        return rows

    def _stem(self, name: str) -> str:
        """A tar's key ends at the first dot, but talk.part2.wav is not a name for talk.wav."""
        key, field = key_and_field(name) or (name, "")
        return key if "." not in field or field in self._source.fields else name

    def _find(self, keys: Array) -> Ints:
        rows, given = np.full(len(keys), -1), _given(keys)
        if self._span:
            # One outside it might share its low bits with a key, as -1 does with 2^64 - 1.
            (low, high), there = self._span, keys[given]
            given[given] = (there >= low) & (there <= high)
        codes = _coded(keys[given], bool(self._span))
        places = np.searchsorted(self._codes, codes).clip(max=len(self._codes) - 1)
        rows[given] = np.where(self._codes[places] == codes, self._rows[places], -1)
        return rows

    def _build(self, narrow: bool = True) -> Made:
        source, name, first = self._source, self._name, None
        span: list[int] = []
        coded, numbers = [], []
        for chunk in source.candidates():
            keys = as_named(source.values(chunk, name))
            if not (given := _given(keys)).any():
                continue
            keys = keys[given]
            first = keys[:1].tolist()[0] if first is None else first
            odd = _unlike(keys, _kind(first)) if type(first) in _KINDS else first
            if odd is not None:
                raise DataError(
                    f'the key "{name}" of {source} holds {odd!r:.80}. Keys must all be text, all '
                    "bytes or all whole numbers."
                )
            if narrow and type(first) is int:
                ends = [*span, int(keys.min()), int(keys.max())]
                if (span := [min(ends), max(ends)])[1] - span[0] >= 2**64:
                    return self._build(narrow=False)
            coded.append(_coded(keys, bool(span)))
            numbers.append(chunk.row[given])
        if first is None:
            raise DataError(f'{source} has no row with a key in "{name}". Check its path.')
        codes, rows = np.concatenate(coded), np.concatenate(numbers)
        del coded, numbers
        rows = rows[np.argsort(codes, kind="stable")]
        codes.sort()
        if (same := codes[1:] == codes[:-1]).any():
            pair = rows[int(same.argmax()) :][:2]
            key = as_named(source.values(Chunk.of(source.id, pair), name)).tolist()[0]
            raise DataError(
                f'the key "{name}" is {key!r:.80} twice: in {source.at(int(pair[0]))}, and in '
                f"{source.at(int(pair[1]))}. Remove one, or swap input and other."
            )
        return [codes, rows], {"kind": _kind(first), "example": f"{first!r:.80}", "span": span}


def _kind(key: Any) -> str:
    return _KINDS.get(type(key), f"of type {type(key).__name__}")


def _unlike(keys: Array, kind: str) -> Any:
    """Return the first key that is neither null nor of this kind, if any."""
    listed = (keys if keys.dtype == object else keys[:1]).tolist()
    odd = {each for each in set(map(type, listed)) - {type(None)} if _KINDS.get(each) != kind}
    return next(key for key in listed if type(key) in odd) if odd else None


def _given(keys: Array) -> Mask:
    if keys.dtype != object:
        return np.ones(len(keys), bool)
    return np.array([key is not None for key in keys.tolist()], bool)


def _coded(keys: Array, narrow: bool) -> Array:
    if narrow:
        return (keys % 2**64 if keys.dtype == object else keys).astype(np.uint64)
    raw = (k if type(k) is bytes else str(k).encode(errors="surrogatepass") for k in keys.tolist())
    return np.frombuffer(b"".join(hashlib.blake2b(k, digest_size=16).digest() for k in raw), "S16")
