"""Sort Arrow columns into those that kernels can read and those that stay in Arrow's format."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.fields import Field
from feedline.data.offsets import Array, Ints
from feedline.errors import DataError

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())


def plain(values: Any) -> Any:
    """Return one array, without chunks, dictionary encoding or an extension type."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        kind, values = values.type, values.storage
        if isinstance(kind, pa.FixedShapeTensorType):
            values = _shaped(values, kind)
    if not pa.types.is_dictionary(values.type):
        return values
    # Polars writes its categories as views, of which Arrow cannot take rows.
    wide = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    kind = values.type.value_type
    return values.dictionary.cast(wide.get(kind, kind)).take(values.indices)


def is_permuted(kind: Any) -> bool:
    order = kind.permutation if isinstance(kind, pa.FixedShapeTensorType) else None
    return bool(order) and order != sorted(order or ())


def _shaped(stored: Any, kind: Any) -> Any:
    """Turn flat tensors into nested lists, with their axes in the order that is meant."""
    size, shape = stored.type.list_size, kind.shape
    values = stored.values.slice(stored.offset * size, len(stored) * size)
    if is_permuted(kind):
        axes = [0, *(axis + 1 for axis in kind.permutation)]
        places = np.arange(len(values)).reshape(len(stored), *shape).transpose(axes)
        values, shape = values.take(places.ravel()), places.shape[1:]
    for length in reversed(shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, length)
    nulls = stored.is_null() if stored.null_count else None
    return pa.FixedSizeListArray.from_arrays(values, shape[0], mask=nulls) if shape else values


def is_bytes(kind: Any) -> bool:
    return kind in _TEXT or kind in _BINARY or bool(pa.types.is_fixed_size_binary(kind))


def is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def blank(values: Any) -> str | None:
    """Tell a column that says nothing of its type: all "nulls", or all empty "lists"."""
    if pa.types.is_null(values.type):
        return "nulls"
    untyped = _is_list(values.type) and pa.types.is_null(values.type.value_type)
    return "lists" if untyped and not values.null_count and not len(values.flatten()) else None


def integer_facts(values: Any) -> dict[str, bool]:
    """Say of integers, or lists of them, whether float64 holds them all, should floats follow."""
    while _is_list(values.type) or pa.types.is_fixed_size_list(values.type):
        values = values.flatten()
    if not pa.types.is_integer(values.type):
        return {}
    return {
        "fits_float": all(abs(end or 0) <= 2**53 for end in pc.min_max(values).as_py().values())
    }


def flatten(values: Any) -> tuple[Field, Array, Ints | None] | None:
    """Return the field, the values end to end, and each row's count; None for nested values."""
    types = pa.types
    if is_bytes(values.type):
        field = Field("text" if values.type in _TEXT else "bytes")
        return field, *_bytes(values.cast(pa.large_binary()))
    shape: list[int | None] = []
    counts = None
    while not values.null_count:
        kind = values.type
        if types.is_fixed_size_list(kind):
            shape.append(kind.list_size)
        elif not shape and _is_list(kind):
            shape.append(None)
            counts = pc.list_value_length(values).to_numpy().astype(np.int64)
        elif is_number(kind) or types.is_boolean(kind):
            data = values.to_numpy(zero_copy_only=False)
            return Field("array", data.dtype.name, tuple(shape)), data, counts
        else:
            break
        values = values.flatten()
    return None


def _bytes(values: Any) -> tuple[Array, Ints]:
    if not len(values):
        return np.empty(0, np.uint8), np.empty(0, np.int64)
    _, bounds, data = values.buffers()
    ends = np.frombuffer(bounds, np.int64, len(values) + 1, 8 * values.offset)
    counts, nulls = np.diff(ends), values.is_null().to_numpy(zero_copy_only=False)
    if counts[nulls].any():
        # A null may take up room, and the values must lie end to end.
        return _bytes(pa.array(values.to_pylist(), values.type))
    counts[nulls] = -1
    return np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]], counts


def serialize(values: Any) -> Array:
    batch, sink = pa.record_batch([values], ["values"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return np.frombuffer(sink.getvalue(), np.uint8)


def deserialize(blob: Array) -> Any:
    return pa.ipc.open_stream(pa.py_buffer(blob)).read_next_batch().column(0)


def to_python(values: Any, rows: Ints, name: str) -> list[Any]:
    """Return the values of these rows as Python objects."""
    try:
        if len(rows) > 8:
            try:
                return list(values.take(rows).to_pylist())
            except (ValueError, OverflowError, NotImplementedError):
                pass  # Some types cannot be taken, and some values need the care below.
        return [_value(values[row]) for row in rows.tolist()]
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise DataError(
            f'field "{name}" holds a {values.type} that Python cannot: {error}'
        ) from None


def _value(scalar: Any) -> Any:
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        # Python's times stop at microseconds, and at the year 9999.
        kind, types = scalar.type, pa.types
        if types.is_timestamp(kind):
            return np.datetime64(scalar.value, kind.unit)
        if types.is_date(kind):
            return np.datetime64(scalar.value, "D" if types.is_date32(kind) else "ms")
        if types.is_duration(kind) or types.is_time64(kind):
            return np.timedelta64(scalar.value, kind.unit)
        if types.is_map(kind):
            return [(_value(pair[0]), _value(pair[1])) for pair in scalar.values]
        if isinstance(scalar, pa.ListScalar):
            return list(map(_value, scalar.values))
        if types.is_struct(kind) and len({each.name for each in kind}) == kind.num_fields:
            return {name: _value(each) for name, each in scalar.items()}
        raise
