"""Give all the Arrow tables that make up a file one type."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from feedline.export.writers._arrow import ENTRY

Place = tuple[str | None, ...]
"""The way to a value: the name of a field or key, or None for the items of a list."""
Rule = Callable[[Place, Any], Any]


def _leaves(values: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(values, pa.Table):
        for name in values.column_names:
            for chunk in values[name].chunks:
                yield from _leaves(chunk, (name,))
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


def _cast(values: Any, kind: Any) -> Any:
    """Arrow's own cast of a struct cuts short the nulls inside the fields that keep their type."""
    if values.type == kind:
        return values
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), kind)
    nulls = values.is_null()
    if pa.types.is_struct(kind):
        found = {field.name: values.field(field.name) for field in values.type}
        return pa.StructArray.from_arrays(_fields(found, len(values), kind), kind.names, mask=nulls)
    if not isinstance(values, pa.ListArray | pa.LargeListArray):
        return values.cast(kind)
    if pa.types.is_map(kind):
        entries = _cast(
            values.values, pa.struct(zip(ENTRY, (kind.key_type, kind.item_type), strict=True))
        )
        return pa.MapArray.from_arrays(values.offsets, *entries.flatten(), mask=nulls)
    lists = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
    return lists.from_arrays(values.offsets, _cast(values.values, kind.value_type), mask=nulls)


def _fields(found: dict[str, Any], count: int, wanted: Any) -> list[Any]:
    return [_cast(found.get(each.name, pa.nulls(count)), each.type) for each in wanted]


class Common:
    """The types that hold all the pieces of a file."""

    def __init__(self) -> None:
        self._schema = pa.schema([])
        self._unsigned: set[Place] = set()
        self._maps: set[Place] = set()
        self._decimal: dict[Place, bool] = {}

    def add(self, piece: Any) -> None:
        self._maps |= {place[:-2] for place, _ in _leaves(piece) if place[-1] == ENTRY[0]}
        known = self._noted(self._schema.empty_table()) if self._maps else self._schema
        self._schema = pa.unify_schemas([known, self._noted(piece)], promote_options="permissive")

    def _noted(self, piece: Any) -> Any:
        """Take note of what Arrow's merging would lose, and return the schema to merge."""
        piece = _applied(piece, self._maps, self._as_entries)
        for place, leaf in _leaves(piece):
            if leaf.type == pa.uint64() and (pc.max(leaf).as_py() or 0) >= 2**63:
                self._unsigned.add(place)
            # Arrow would merge the two by rounding.
            decimal = pa.types.is_decimal(leaf.type)
            fractional = decimal or pa.types.is_floating(leaf.type)
            if fractional and self._decimal.setdefault(place, decimal) != decimal:
                raise pa.ArrowTypeError(f'"{place[0]}" holds both decimals and floats')
        return piece.schema

    def schema(self) -> Any:
        empty = _applied(self._schema.empty_table(), self._unsigned, self._as_unsigned)
        return _applied(empty, self._maps, self._as_map).schema

    def widened(self, piece: Any, schema: Any) -> Iterator[Any]:
        """Yield a piece as record batches of the whole file's `schema`."""
        for batch in _applied(piece, self._maps, self._as_entries).to_batches():
            found = dict(zip(batch.column_names, batch.columns, strict=True))
            yield pa.record_batch(_fields(found, len(batch), schema), schema=schema)

    def _as_entries(self, place: Place, values: Any) -> Any:
        """A piece of a map whose values are all null came out as lists of a key and a null."""
        if place[:-1] not in self._maps or not isinstance(values, pa.ListArray):
            return values
        if values.value_lengths().unique().to_pylist() in ([], [2]):
            keys, rest = (pc.list_element(values, side) for side in (0, 1))
            if not keys.null_count and rest.null_count == len(rest):
                return pa.StructArray.from_arrays([keys, pa.nulls(len(keys))], ENTRY)
        raise pa.ArrowTypeError(f'"{place[0]}" holds both maps and other lists')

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
