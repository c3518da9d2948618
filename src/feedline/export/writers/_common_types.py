"""Give all the Arrow tables that make up a file one type."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from feedline.export.writers._arrow import ENTRY

Place = tuple[str | None, ...]
"""The way to a value: the name of a field or key, or None for the items of a list."""


def _leaves(values: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if pa.types.is_struct(values.type):
        for field, each in zip(values.type, values.flatten(), strict=True):
            yield from _leaves(each, (*place, field.name))
    elif pa.types.is_nested(values.type):
        yield from _leaves(values.values, (*place, None))
    else:
        yield place, values


def _retyped(kind: Any, rule: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """Apply a rule to a type and all those inside it, the innermost first."""
    if pa.types.is_struct(kind):
        kind = pa.struct({it.name: _retyped(it.type, rule, (*place, it.name)) for it in kind})
    elif pa.types.is_nested(kind):
        item = _retyped(kind.value_type, rule, (*place, None))
        large = pa.types.is_large_list(kind)
        kind = pa.large_list(item) if large else pa.list_(item, getattr(kind, "list_size", -1))
    return rule(place, kind)


def _cast(values: Any, kind: Any, place: Place = ()) -> Any:
    """Arrow's own cast of a struct cuts short the nulls inside the fields that keep their type."""
    if values.type == kind:
        return values
    if pa.types.is_null(values.type):
        return pa.nulls(len(values), kind)
    nulls, listed = values.is_null(), isinstance(values, pa.ListArray | pa.LargeListArray)
    if pa.types.is_struct(kind):
        if listed:
            found = _bare_keys(values, place)
        else:
            found = {name: values.field(name) for name in values.type.names}
        absent = pa.nulls(len(values))
        fields = [_cast(found.get(it.name, absent), it.type, (*place, it.name)) for it in kind]
        return pa.StructArray.from_arrays(fields, kind.names, mask=nulls)
    if not listed:
        return values.cast(kind)
    if pa.types.is_map(kind):
        entries = _cast(values.values, _entry(kind.key_type, kind.item_type), (*place, None))
        return pa.MapArray.from_arrays(values.offsets, *entries.flatten(), mask=nulls)
    lists = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
    items = _cast(values.values, kind.value_type, (*place, None))
    return lists.from_arrays(values.offsets, items, mask=nulls)


def _empty(schema: Any) -> Any:
    return pa.nulls(0, pa.struct(schema))


def _entry(*sides: Any) -> Any:
    return pa.struct(zip(ENTRY, sides, strict=True))


def _bare_keys(pairs: Any, place: Place) -> dict[str, Any]:
    """A piece of a map whose values are all null came out as lists of a key and a null."""
    if pairs.value_lengths().unique().to_pylist() in ([], [2]):
        keys, rest = (pc.list_element(pairs, side) for side in (0, 1))
        if not keys.null_count and rest.null_count == len(rest):
            return {ENTRY[0]: keys}
    raise pa.ArrowTypeError(f'"{place[0]}" holds both maps and other lists')


def widened(piece: Any, schema: Any) -> Iterator[Any]:
    """Yield a piece as record batches of the whole file's `schema`."""
    for batch in piece.to_batches():
        yield pa.RecordBatch.from_struct_array(_cast(batch.to_struct_array(), pa.struct(schema)))


class Common:
    """The types that hold all the pieces of a file."""

    def __init__(self) -> None:
        self._schema = pa.schema([])
        self._unsigned: set[Place] = set()
        self._maps: set[Place] = set()
        self._decimal: dict[Place, bool] = {}

    def add(self, piece: Any) -> None:
        structs = [batch.to_struct_array() for batch in piece.to_batches()]
        for rows in structs or [_empty(piece.schema)]:
            maps = {place[:-2] for place, _ in _leaves(rows) if place[-1] == ENTRY[0]}
            if maps - self._maps:
                self._maps |= maps
                self._schema = self._noted(_empty(self._schema))
            both = [self._schema, self._noted(rows)]
            self._schema = pa.unify_schemas(both, promote_options="permissive")

    def schema(self) -> Any:
        return pa.schema(_retyped(pa.struct(self._schema), self._as_written))

    def _noted(self, rows: Any) -> Any:
        """Take note of what Arrow's merging would lose, and return the schema to merge."""
        if self._maps:
            rows = _cast(rows, _retyped(rows.type, self._as_entry))
        for place, leaf in _leaves(rows):
            if leaf.type == pa.uint64() and (pc.max(leaf).as_py() or 0) >= 2**63:
                self._unsigned.add(place)
            # Arrow would merge the two by rounding.
            decimal = pa.types.is_decimal(leaf.type)
            fractional = decimal or pa.types.is_floating(leaf.type)
            if fractional and self._decimal.setdefault(place, decimal) != decimal:
                raise pa.ArrowTypeError(f'"{place[0]}" holds both decimals and floats')
        return pa.schema(rows.type)

    def _as_entry(self, place: Place, kind: Any) -> Any:
        bare = place[:-1] in self._maps and pa.types.is_list(kind)
        return _entry(kind.value_type, pa.null()) if bare else kind

    def _as_written(self, place: Place, kind: Any) -> Any:
        if place in self._maps:
            return pa.map_(*(side.type for side in kind.value_type))
        # Arrow merges uint64 with a piece of small numbers into int64.
        return pa.uint64() if place in self._unsigned and pa.types.is_integer(kind) else kind
