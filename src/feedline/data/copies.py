"""Keep samples apart from objects that users' code holds, and may change."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import compress, islice
from operator import is_not, length_hint
from typing import Any

import numpy as np

from feedline.data.values import as_array, is_tensor
from feedline.errors import FeedlineError

_NUMPY = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}
_SCALARS = frozenset[type]({str, bytes, int, float, bool, type(None), *_NUMPY})
_IMMUTABLE = (*_SCALARS, np.number, Decimal, date, time, timedelta)
_NESTING = frozenset({list, tuple, dict, OrderedDict, defaultdict})
_MUTABLE = _NESTING - {tuple} | {bytearray, set, deque}
# A tuple cannot be filled later, so tuples straight within tuples are copied by recursion.
_MOST_TUPLES = 100
# Samples may share a large array, such as a volume from which each takes a patch.
_MOST_BYTES = 4 << 20


class RefillError(FeedlineError):
    """Not a `DataError`: no one sample is to blame, so none may be skipped for it."""


def copied(value: Any, most: float = _MOST_BYTES) -> Any:
    """Copy Python's own containers, and the arrays and tensors of up to `most` bytes in them."""
    if (kind := type(value)) in _NESTING:
        # A flat sample is the most common, and spares the walk.
        if kind is dict and _SCALARS.issuperset(map(type, value.values())):
            return value.copy()
        return _deep(value, partial(_shallow, most))
    return value if kind in _SCALARS else _shallow(most, value)


def immutable(values: Iterable[Any]) -> bool:
    """Whether nobody can change any of these, so that they need no copy."""
    return all(issubclass(kind, _IMMUTABLE) for kind in set(map(type, values)))


def snapshot(value: Any) -> Any:
    """Copy all that `same` can see a change in, whatever its size. A subclass becomes plain."""
    return value if type(value) in _SCALARS else _deep(value, _plain)


def _deep(value: Any, shallow: Callable[[Any], Any]) -> Any:
    """Copy level by level and each container once, since a tree may point back to its root."""
    seen: dict[int, tuple[Any, Any]] = {}
    unfilled: list[Any] = []
    found = _twin(value, shallow, seen, unfilled)
    for twin in unfilled:
        for key, each in enumerate(twin) if type(twin) is list else twin.items():
            if type(each) not in _SCALARS:
                twin[key] = _twin(each, shallow, seen, unfilled)
    return found


def _twin(
    value: Any,
    shallow: Callable[[Any], Any],
    seen: dict[int, tuple[Any, Any]],
    unfilled: list[Any],
    tuples: int = 0,
) -> Any:
    if id(value) in seen:
        return seen[id(value)][0]
    # The common kinds spare a call.
    if (kind := type(value)) is dict or kind is list:
        twin = value.copy()
    else:
        twin = value if kind is tuple else shallow(value)
    if (kind := type(twin)) not in _NESTING:
        return twin
    if _SCALARS.issuperset(map(type, twin if kind is list or kind is tuple else twin.values())):
        return twin
    if kind is not tuple:
        unfilled.append(twin)
    elif tuples < _MOST_TUPLES:
        twin = tuple([_twin(each, shallow, seen, unfilled, tuples + 1) for each in twin])
    # The original is held too, so that nothing else takes its id.
    seen[id(value)] = twin, value
    return twin


def _shallow(most: float, value: Any) -> Any:
    if (kind := type(value)) in _MUTABLE:
        return value.copy()
    if kind is np.ndarray:
        return value.copy("K") if value.flags.writeable and value.nbytes <= most else value
    small = is_tensor(value) and value.numel() * value.element_size() <= most
    return value.clone() if small else value


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, (list, tuple)):
        return list(value) if isinstance(value, list) else tuple(value)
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
    pairs, seen = [(one, other)], set()
    for one, other in pairs:
        if one is other or (ids := (id(one), id(other))) in seen:
            continue
        seen.add(ids)
        if isinstance(one, dict) and isinstance(other, dict):
            if one.keys() != other.keys():
                return False
            pairs += [(one[key], other[key]) for key in one]
        elif isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
            if len(one) != len(other):
                return False
            pairs += compress(zip(one, other, strict=True), map(is_not, one, other))
        elif not _equal(one, other):
            return False
    return True


def _equal(one: Any, other: Any) -> bool:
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
    copy: bool = False,
) -> list[dict[str, Any]]:
    """Call `make` on each item, and refuse the results if later calls changed the first sample.

    That finds a buffer that is filled again, at the cost of one copy and not of one for each.
    `copy` takes one of each as well. A buffer is still refused, since threads would race for it.
    """
    # Not `map`, which would take a StopIteration in users' code for the end.
    items = iter(items)
    found = [make(each) for each in islice(items, 1)]
    if not (found and length_hint(items, 1)):
        return list(map(copied, found)) if copy else found
    first = {
        name: value[:1] if batched else value
        for name, value in found[0].items()
        if names is None or name in names
    }
    before = copied(first)
    if copy:
        found = [copied(found[0]), *[copied(make(each)) for each in items]]
    else:
        found += [make(each) for each in items]
    for name, value in first.items():
        with suppress(RuntimeError, TypeError, ValueError):  # It cannot be compared.
            if not same(before[name], value):
                raise RefillError(
                    f'{maker} changed the "{name}" of one sample while it made the next ones. '
                    "It fills the same array, list or dict again: return a copy."
                )
    return found
