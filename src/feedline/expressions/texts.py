"""The functions of text and of nested values."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from feedline.data.offsets import Array, Ints, Mask
from feedline.data.values import as_key
from feedline.errors import DataError
from feedline.expressions import kinds
from feedline.expressions.syntax import Path


def lengths(values: Array) -> Ints:
    return np.fromiter(map(len, values), np.int64, len(values))


def holds(holders: Array, items: Array) -> Mask:
    return np.fromiter(map(operator.contains, holders, items.tolist()), bool, len(holders))


def matches(values: Array, pattern: str) -> Mask:
    """Arrow searches with RE2, which takes linear time."""
    import pyarrow as pa
    import pyarrow.compute as pc

    found = pc.match_substring_regex(_utf8(values).view(pa.large_string()), pattern)
    return np.asarray(found.to_numpy(zero_copy_only=False))


def pattern_fault(pattern: str) -> str | None:
    try:
        matches(np.array([""], object), pattern)
    except ImportError:
        return None  # On the light install. It is checked again where data is opened.
    except ValueError as error:
        return str(error).removeprefix("Invalid regular expression: ")
    return None


def hashes(values: Array, salt: str | int) -> Array:
    from feedline.kernels.hashing import unit_hashes
    from feedline.storage.index.arrow import flatten

    flat = flatten(_utf8(values))
    assert flat is not None and flat[2] is not None
    prefix = np.frombuffer(f"{salt}\0".encode("utf-8", "surrogatepass"), np.uint8)
    return unit_hashes(prefix.copy(), flat[1].copy(), flat[2])


def _utf8(values: Array) -> Any:
    """Return text or bytes, or the decimal text of integers, as Arrow's bytes."""
    import pyarrow as pa

    if values.dtype != object:
        return pa.array(values).cast(pa.large_string()).view(pa.large_binary())
    try:
        return pa.array(values, pa.large_binary())
    except (UnicodeError, TypeError):
        # Half of a surrogate pair, which JSON may hold, or an integer past 64 bits.
        encoded = [str(each).encode("utf-8", "surrogatepass") for each in values]
        return pa.array(encoded, pa.large_binary())


def picked(values: Array, path: Path) -> Array:
    """Follow a path into each value of its field. What is not there is null."""
    found = np.empty(len(values), object)
    for at, value in enumerate(values):
        for step in path.steps:
            value = None if value is None else _inside(value, step, path.field)
        if path.length and value is not None:
            if not hasattr(value, "__len__"):
                raise DataError(f'"{path.field}" holds {_noun(value)}, which has no length')
            value = len(value)
        found[at] = as_key(value)
    return found


def _inside(value: Any, step: str | int, name: str) -> Any:
    if isinstance(value, Mapping):
        return value.get(step)
    indexed = hasattr(value, "__len__") and not isinstance(value, str | bytes | Set)
    if isinstance(step, int) and indexed:
        return value[step] if -len(value) <= step < len(value) else None
    # Arrow gives a map as a list of pairs.
    if isinstance(value, list) and all(isinstance(each, tuple) for each in value):
        return next((pair[-1] for pair in value if pair[:1] == (step,)), None)
    raise DataError(f'"{name}" holds {_noun(value)} where it should hold the key {step!r}')


def _noun(value: Any) -> str:
    return "a list" if isinstance(value, list) else kinds.NOUNS[kinds.of_type(type(value))]
