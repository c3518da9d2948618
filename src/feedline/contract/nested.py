"""A value inside a field, such as `meta.lang`: picked out once, and mapped from the cache."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from feedline.contract.bad_samples import bisected
from feedline.contract.parts import content_key
from feedline.contract.stage import Stage
from feedline.data import offsets
from feedline.data.chunk import Chunk
from feedline.data.offsets import Array, Ints
from feedline.errors import DataError
from feedline.expressions.syntax import Path
from feedline.storage.index.arrays import Made, stored

_VERSION = 1
_AT_ONCE = 1 << 14
_MOST_CHARACTERS = 1024
# What a row's eight bytes hold. A row that is not kept is read again when it is asked for.
_NOT_KEPT, _NULL, _BOOL, _INT, _FLOAT, _TEXT = range(6)
_CODES = {type(None): _NULL, bool: _BOOL, int: _INT, float: _FLOAT, str: _TEXT}

Pick = Callable[[Chunk], Array]


def indexed(stage: Stage, path: Path, pick: Pick) -> Pick:
    """Return a quicker `pick`, if the stage's input always holds the same samples."""
    key = content_key(stage.inputs[0], ["nested", _VERSION, path])
    return pick if key is None else _Index(stage, key, pick).values


class _Index:
    """A row is known by its number among the rows of all the stage's sources."""

    def __init__(self, stage: Stage, key: str, pick: Pick) -> None:
        self._stage, self._pick = stage, pick
        sizes = [stage.context.sources[at].rows or 0 for at in stage.source_ids]
        # The last entry is for a source that has left the spec since a state was saved.
        self._firsts = np.full(len(stage.context.sources) + 1, -1)
        self._firsts[stage.source_ids] = offsets.from_sizes(sizes)[:-1]
        self._rows = sum(sizes)
        (self._codes, self._words, self._text, self._ends), _ = stored(key, self._build)

    def values(self, chunk: Chunk) -> Array:
        firsts = self._firsts.take(chunk.source, mode="clip")
        if not len(chunk) or (firsts < 0).any():
            return self._pick(chunk)
        codes, words = self._codes[firsts + chunk.row], self._words[firsts + chunk.row]
        if (codes == codes[0]).all() and codes[0] != _NOT_KEPT:
            return self._decoded(codes[0], words)
        found = np.empty(len(chunk), object)
        for code in np.unique(codes).tolist():
            rows = np.flatnonzero(codes == code)
            kept = code != _NOT_KEPT
            found[rows] = self._decoded(code, words[rows]) if kept else self._pick(chunk.take(rows))
        return found

    def _decoded(self, code: int, words: Ints) -> Array:
        if code == _TEXT:
            numbers, which = np.unique(words, return_inverse=True)
            spans = zip(self._ends[numbers].tolist(), self._ends[numbers + 1].tolist(), strict=True)
            texts = [str(self._text[a:b].data, "utf-8", "surrogatepass") for a, b in spans]
            return np.array(texts, object)[which]
        if code == _NULL:
            return np.full(len(words), None)
        return words.view(np.float64) if code == _FLOAT else words if code == _INT else words > 0

    def _build(self) -> Made:
        codes, words = np.zeros(self._rows, np.uint8), np.zeros(self._rows, np.int64)
        text, ends = bytearray(), [np.zeros(1, np.int64)]
        count = 0
        for chunk in self._stage.upstream.candidates():
            for first, stop in pairwise(offsets.every(_AT_ONCE, len(chunk)).tolist()):
                for _, part, found in bisected(self._pick, chunk[first:stop]):
                    if isinstance(found, DataError):
                        if found.transient:
                            raise found
                        continue
                    rows = self._firsts[part.source] + part.row
                    codes[rows], words[rows], texts = _encoded(found, count)
                    ends.append(len(text) + np.cumsum(list(map(len, texts)), dtype=np.int64))
                    text += b"".join(texts)
                    count += len(texts)
        return [codes, words, np.frombuffer(text, np.uint8), np.concatenate(ends)], {}


def _encoded(values: Array, first: int) -> tuple[Array, Ints, list[bytes]]:
    """Return codes and words, and the distinct texts, which are numbered from `first`."""
    codes = np.array([_code(each) for each in values], np.uint8)
    words = np.zeros(len(values), np.int64)
    whole, real, texts = (codes == _BOOL) | (codes == _INT), codes == _FLOAT, values[codes == _TEXT]
    words[whole], words[real] = values[whole], values[real].astype(np.float64).view(np.int64)
    numbers = {each: at for at, each in enumerate(dict.fromkeys(texts), first)}
    words[codes == _TEXT] = [numbers[each] for each in texts]
    return codes, words, [each.encode("utf-8", "surrogatepass") for each in numbers]


def _code(value: object) -> int:
    large = isinstance(value, str) and len(value) > _MOST_CHARACTERS
    if large or (isinstance(value, int) and abs(value) >= 2**63):
        return _NOT_KEPT
    return _CODES.get(type(value), _NOT_KEPT)
