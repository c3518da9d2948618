"""Turn columns into Arrow's, with no value changed."""

from __future__ import annotations

import datetime
import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data import offsets
from feedline.data.columns import Column, Spans
from feedline.data.values import as_builtin, numeric
from feedline.storage.index.arrow import is_number

REFUSALS = (pa.ArrowException, TypeError, ValueError, OverflowError, RecursionError)
_NUMBERS = (int, float, np.number, pa.Scalar)
_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
# Arrow merges no map with a piece of empty lists, so a map stays a list of these until the end.
ENTRY = ["(map key)", "(map value)"]
# Arrow reads no schema that is deeper.
_MOST_LEVELS = 128
# Most values end above this level, and so need no walk to find their depth.
_CHECKED_LEVEL = 3
_NESTING = (dict, list, tuple, np.ndarray)


def converted(column: Column, level: int = 0) -> Any:
    if not isinstance(column, Spans):
        shaped = all(getattr(value, "ndim", 0) for value in column)
        if (spans := numeric(column) if shaped else None) is None:
            return _inferred(list(map(as_builtin, column)), level)
        column = spans
    if column.field.dtype == "bfloat16":
        column = column.cast("float32")
    values, shape = pa.array(column.flat().reshape(-1)), column.field.shape
    for size in reversed(shape[column.field.is_ragged :]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return _lists(values, column.lengths) if column.field.is_ragged else values


def _lists(items: Any, lengths: Any, nulls: Any = None) -> Any:
    bounds = offsets.from_sizes(lengths)
    if bounds[-1] >= 2**31:
        return pa.LargeListArray.from_arrays(bounds, items, mask=nulls)
    return pa.ListArray.from_arrays(bounds.astype(np.int32), items, mask=nulls)


def _inferred(values: list[Any], level: int) -> Any:
    """Go down to single values: in a list, Arrow would force all into the type of the first."""
    kinds = set(map(type, values)) - {type(None)}
    if level == _CHECKED_LEVEL or (level < _CHECKED_LEVEL and len(kinds) > 1):
        _check_depth(values, level)
    if kinds and all(issubclass(kind, dict) for kind in kinds):
        return _structs(values, level + 1)
    if kinds and all(issubclass(kind, list | tuple | set) for kind in kinds):
        rows = [each or () for each in values]
        items, lengths = list(itertools.chain.from_iterable(rows)), list(map(len, rows))
        inner = _entries(items, level + 1) or _inferred(items, level + 1)
        return _lists(inner, lengths, _nulls(values))
    if any(issubclass(kind, _TIMES) for kind in kinds):
        return _times(list(map(as_builtin, values)))
    one_number = len(kinds) == 1 and all(issubclass(kind, np.number) for kind in kinds)
    if not one_number and any(hasattr(kind, "tolist") for kind in kinds):
        return converted(values, level)
    try:
        found = pa.array(values)
    except OverflowError:
        if kinds != {int}:
            raise
        return pa.array(values, pa.uint64())
    # After a number, Arrow takes whatever can be made one, such as True or a UUID.
    odd = [kind.__name__ for kind in kinds if kind is bool or not issubclass(kind, _NUMBERS)]
    if odd and is_number(found.type):
        raise TypeError(f"it holds a {min(odd)} among numbers")
    return found


def _check_depth(values: list[Any], level: int) -> None:
    """A value that leads back to itself would fill the memory, or crash Arrow."""
    for _ in range(level, _MOST_LEVELS + 1):
        if not any(issubclass(kind, _NESTING) for kind in set(map(type, values))):
            return
        holders = {id(each): each for each in values if isinstance(each, _NESTING)}
        values = []
        for each in holders.values():
            if not isinstance(each, np.ndarray):
                values += each.values() if isinstance(each, dict) else each
            elif each.dtype.hasobject:
                values += each.flat
    raise ValueError(f"it leads back to itself, or has over {_MOST_LEVELS} levels")


def _nulls(values: list[Any]) -> Any:
    return pa.array([each is None for each in values])


def _structs(values: list[Any], level: int) -> Any:
    rows = [each or {} for each in values]
    names = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    if not all(isinstance(name, str | bytes) for name in names):
        raise TypeError("the keys of a dict must be text")
    if not names:
        return pa.array(values)
    fields = [_inferred([row.get(name) for row in rows], level) for name in names]
    return pa.StructArray.from_arrays(fields, names, mask=_nulls(values))


def _entries(items: list[Any], level: int) -> Any:
    """Return pairs that no list can hold, as those of most maps; else None."""
    if not all(type(each) is tuple and len(each) == 2 for each in items):
        return None
    keys, values = sides = [_inferred([each[side] for each in items], level) for side in (0, 1)]
    alike = all(is_number(it.type) for it in sides) or values.type in (keys.type, pa.null())
    if alike or keys.null_count or pa.types.is_nested(keys.type):
        return None
    return pa.StructArray.from_arrays(sides, ENTRY)


def _times(values: list[Any]) -> Any:
    """In one array, Arrow would force every time into the unit of the first, or drop its zone."""

    def kind(value: Any) -> tuple[type, bool]:
        return type(value), getattr(value, "tzinfo", None) is None

    kinds = set(map(kind, values)) - {kind(None)}
    if (datetime.time, False) in kinds:
        raise TypeError("a time of day has no zone there")
    if len(kinds) < 2:
        return pa.array(values)
    runs = [pa.table({"value": list(run)}) for _, run in itertools.groupby(values, kind)]
    return pa.concat_tables(runs, promote_options="permissive")["value"].combine_chunks()
