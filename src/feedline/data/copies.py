"""Keep samples apart from objects that users' code holds, and may change."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import islice
from operator import length_hint
from typing import Any

import numpy as np

from feedline.data.values import as_array, is_tensor
from feedline.errors import FeedlineError

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_NESTING = frozenset({list, tuple, dict, OrderedDict, defaultdict})
# Samples may share a large array, such as a volume from which each takes a patch.
_MOST_BYTES = 4 << 20


def copied(value: Any, most: float = _MOST_BYTES) -> Any:
    """Copy Python's own containers, and the arrays and tensors of up to `most` bytes in them."""
    return value if type(value) in _SCALARS else _copied(value, most, {}, 16)


def _copied(value: Any, most: float, seen: dict[int, Any], depth: int) -> Any:
    if (kind := type(value)) in _SCALARS or not depth:
        return value
    if kind is np.ndarray:
        return value.copy("K") if value.flags.writeable and value.nbytes <= most else value
    if kind not in _NESTING:
        if is_tensor(value) and value.numel() * value.element_size() <= most:
            return value.clone()
        return value.copy() if kind in (bytearray, set, deque) else value
    listed = kind is list or kind is tuple
    if _SCALARS.issuperset(map(type, value if listed else value.values())):
        return value[:] if listed else value.copy()
    if kind is tuple:
        return tuple(_copied(each, most, seen, depth - 1) for each in value)
    # A tree's nodes may point back to their parents.
    if id(value) not in seen:
        twin = seen[id(value)] = value.copy()
        for key, each in enumerate(value) if listed else value.items():
            twin[key] = _copied(each, most, seen, depth - 1)
    return seen[id(value)]


def snapshot(value: Any) -> Any:
    """Copy all that `same` can see a change in, whatever its size. A subclass becomes plain."""
    if isinstance(value, list | tuple):
        flat = _SCALARS.issuperset(map(type, value))
        return (list if isinstance(value, list) else tuple)(value if flat else map(snapshot, value))
    if isinstance(value, dict):
        return {key: snapshot(each) for key, each in value.items()}
    # Not deepcopy, which takes all the memory that a tensor is a view of.
    if is_tensor(value):
        return value.clone() if "strided" in str(value.layout) and not value.is_nested else value
    if hasattr(value, "shape") and hasattr(value, "copy"):
        twin = value.copy()
        # What cannot be compared, such as a sparse matrix, is the same only as itself.
        with suppress(TypeError, ValueError):
            if (type(twin) is np.ndarray and not twin.dtype.hasobject) or same(twin, value):
                return twin
    return value


def same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if hasattr(one, "shape") or hasattr(other, "shape"):
        if type(one) is not type(other):
            one, other = as_array(one), as_array(other)
        if one.shape != other.shape:
            return False
    # NaN differs from itself.
    equal = (one == other) | ((one != one) & (other != other))
    return bool(equal if isinstance(equal, bool) else equal.all())


def collected(
    make: Callable[[Any], dict[str, Any]],
    items: Iterable[Any],
    maker: str,
    names: Collection[str] | None = None,
    batched: bool = False,
) -> list[dict[str, Any]]:
    """Call `make` on each item, and refuse the results if later calls changed the first sample.

    That finds a buffer that is filled again, at the cost of one copy and not of one for each.
    """
    # Not `map`, which would take a StopIteration in users' code for the end.
    items = iter(items)
    found = [make(each) for each in islice(items, 1)]
    if not (found and length_hint(items, 1)):
        return found
    first = {
        name: value[:1] if batched else value
        for name, value in found[0].items()
        if names is None or name in names
    }
    before = copied(first)
    found += [make(each) for each in items]
    for name, value in first.items():
        with suppress(RuntimeError, TypeError, ValueError):  # It cannot be compared.
            if not same(before[name], value):
                # Not a DataError: no one sample is to blame, so none may be skipped for it.
                raise FeedlineError(
                    f'{maker} changed the "{name}" of one sample while it made the next ones. '
                    "It fills the same array, list or dict again: return a copy."
                )
    return found
