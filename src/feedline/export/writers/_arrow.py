"""Turn columns into Arrow's, piece by piece, and give all pieces of a file one type."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data import offsets
from feedline.data.columns import Column, Spans
from feedline.data.values import numeric

Place = tuple[str | None, ...]
"""The way to a value: the name of a field or key, or None for the items of a list."""
Rule = Callable[[Place, Any], Any]

REFUSALS = (pa.ArrowException, TypeError, ValueError, OverflowError, RecursionError)
_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
# Arrow merges no map with a piece of empty lists, so a map stays a list of these until the end.
_ENTRY = ["(map key)", "(map value)"]


def converted(column: Column) -> Any:
    if not isinstance(column, Spans):
        shaped = all(getattr(value, "ndim", 0) for value in column)
        if (spans := numeric(column) if shaped else None) is None:
            return _inferred(list(map(_plain, column)))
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


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        return value
    if getattr(getattr(value, "dtype", None), "kind", "") not in ("m", "M"):
        return value.tolist()
    if value.ndim:
        return list(value)
    # A time that Python cannot hold would become a bare count.
    return value[()] if type(value.item()) is int else value.item()


def _inferred(values: list[Any]) -> Any:
    """Go down to single values: in a list, Arrow would force all into the type of the first."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds and all(issubclass(kind, dict) for kind in kinds):
        return _structs(values)
    if kinds and all(issubclass(kind, list | tuple | set) for kind in kinds):
        rows = [each or () for each in values]
        items, lengths = list(itertools.chain.from_iterable(rows)), list(map(len, rows))
        return _lists(_entries(items) or _inferred(items), np.array(lengths), _nulls(values))
    if any(issubclass(kind, _TIMES) for kind in kinds):
        return _times(list(map(_plain, values)))
    one_number = len(kinds) == 1 and all(issubclass(kind, np.number) for kind in kinds)
    if not one_number and any(hasattr(kind, "tolist") for kind in kinds):
        return converted(values)
    try:
        return pa.array(values)
    except OverflowError:
        if kinds != {int}:
            raise
        return pa.array(values, pa.uint64())


def _nulls(values: list[Any]) -> Any:
    return pa.array([each is None for each in values])


def _structs(values: list[Any]) -> Any:
    rows = [each or {} for each in values]
    names = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    if not all(isinstance(name, str | bytes) for name in names):
        raise TypeError("the keys of a dict must be text")
    if not names:
        return pa.array(values)
    fields = [_inferred([row.get(name) for row in rows]) for name in names]
    return pa.StructArray.from_arrays(fields, names, mask=_nulls(values))


def _entries(items: list[Any]) -> Any:
    """Return pairs that no list can hold, as those of most maps; else None."""
    if not all(type(each) is tuple and len(each) == 2 for each in items):
        return None
    keys, values = sides = [_inferred([each[side] for each in items]) for side in (0, 1)]
    numbers = all(pa.types.is_integer(it.type) or pa.types.is_floating(it.type) for it in sides)
    alike = numbers or values.type in (keys.type, pa.null())
    if alike or keys.null_count or pa.types.is_nested(keys.type):
        return None
    return pa.StructArray.from_arrays(sides, _ENTRY)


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


def _leaves(values: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    if isinstance(values, pa.ChunkedArray):
        for chunk in values.chunks:
            yield from _leaves(chunk, place)
    elif pa.types.is_struct(values.type):
        for field, each in zip(values.type, values.flatten(), strict=True):
            yield from _leaves(each, (*place, field.name))
    elif pa.types.is_nested(values.type):
        yield from _leaves(values.values, (*place, None))
    else:
        yield place, values


def _rebuilt(values: Any, place: Place, rule: Rule) -> Any:
    """Apply a rule to an array and all those inside it, the innermost first."""
    kind, nulls = values.type, values.is_null()
    if pa.types.is_struct(kind) and kind.num_fields:
        fields = [_rebuilt(values.field(it.name), (*place, it.name), rule) for it in kind]
        values = pa.StructArray.from_arrays(fields, kind.names, mask=nulls)
    elif pa.types.is_fixed_size_list(kind):
        items = _rebuilt(values.values, (*place, None), rule)
        values = pa.FixedSizeListArray.from_arrays(items, kind.list_size, mask=nulls)
    elif isinstance(values, pa.ListArray | pa.LargeListArray):
        items = _rebuilt(values.values, (*place, None), rule)
        values = type(values).from_arrays(values.offsets, items, mask=nulls)
    return rule(place, values)


def _applied(table: Any, places: set[Place], rule: Rule) -> Any:
    for at, name in enumerate(table.column_names):
        if any(place[0] == name for place in places):
            chunks = [_rebuilt(chunk, (name,), rule) for chunk in table[at].chunks]
            table = table.set_column(at, name, pa.chunked_array(chunks))
    return table


class Common:
    """The types that hold all the pieces of a file."""

    def __init__(self) -> None:
        self._schema = pa.schema([])
        self._unsigned: set[Place] = set()
        self._maps: set[Place] = set()
        self._decimal: dict[Place, bool] = {}

    def add(self, piece: Any) -> None:
        self._schema = pa.unify_schemas([self._schema, piece.schema], promote_options="permissive")
        for name in piece.column_names:
            for place, leaf in _leaves(piece[name], (name,)):
                if leaf.type == pa.uint64() and (pc.max(leaf).as_py() or 0) >= 2**63:
                    self._unsigned.add(place)
                if place[-1] == _ENTRY[0]:
                    self._maps.add(place[:-2])
                # Arrow would merge the two by rounding.
                decimal = pa.types.is_decimal(leaf.type)
                fractional = decimal or pa.types.is_floating(leaf.type)
                if fractional and self._decimal.setdefault(place, decimal) != decimal:
                    raise pa.ArrowTypeError(f'"{name}" holds both decimals and floats')

    def joined(self, pieces: list[Any]) -> Any:
        pieces = [self._schema.empty_table(), *pieces]
        pieces = [_applied(each, self._unsigned, self._as_unsigned) for each in pieces]
        table = pa.concat_tables(pieces, promote_options="permissive")
        return _applied(table, self._maps, self._as_map)

    def _as_unsigned(self, place: Place, values: Any) -> Any:
        """Arrow would merge uint64 with a piece of small numbers into int64."""
        whole = place in self._unsigned and pa.types.is_integer(values.type)
        return values.cast(pa.uint64()) if whole else values

    def _as_map(self, place: Place, values: Any) -> Any:
        if place not in self._maps:
            return values
        return pa.MapArray.from_arrays(
            values.offsets, *values.values.flatten(), mask=values.is_null()
        )
