"""Turn the Python values that transforms and datasets give into numeric columns."""

from __future__ import annotations

import math
import reprlib
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import repeat, takewhile
from operator import attrgetter, is_not
from typing import Any

import numpy as np

from feedline.data.columns import ADDRESS, CARRIERS, CODE, CODES, COUNT, Column, Spans, unpacked
from feedline.data.fields import Field, ragged
from feedline.data.offsets import Array
from feedline.errors import DataError

EXACT = 2**53
"""A float64 holds all integers up to this."""
_KEYS = frozenset({str, bytes, int, float, bool, Decimal, type(None)})
_NUMBERS = (int, float, np.number, np.bool_)
_CARRIED = {each for dtype in CARRIERS.values() for each in (dtype, dtype.newbyteorder())}
_SMALL = 1 << 13


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> Array:
    """As `np.asarray`, which takes no tensor that has a gradient, a device or bfloat16."""
    if is_tensor(value):
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy(force=True)
    return np.asarray(value)


def as_builtin(value: Any) -> Any:
    """As `tolist`, for any value."""
    if not hasattr(value, "tolist"):
        return value
    if getattr(getattr(value, "dtype", None), "kind", "") not in ("m", "M"):
        return value.tolist()
    if value.ndim:
        return list(value)
    # A time that Python cannot hold would become a bare count.
    return value[()] if type(value.item()) is int else value.item()


def _array(value: Any) -> Array | None:
    """Return a number, a flat list of numbers, an array or a tensor as an array; else None."""
    if listed := isinstance(value, list | tuple):
        if not value:
            return np.empty(0, np.int64)
        if not isinstance(value[0], _NUMBERS):
            return None
    elif not (isinstance(value, (np.ndarray, *_NUMBERS)) or is_tensor(value)):
        return None
    try:
        array = as_array(value)
    except (ValueError, TypeError, RuntimeError):  # Uneven lists, or a sparse or nested tensor.
        return None
    # Integers that no one type holds, such as 64-bit hashes, would be rounded to floats.
    large = listed and array.dtype.kind == "f" and np.fmax.reduce(np.abs(array)) >= EXACT
    if large and any(isinstance(n, int | np.integer) and int(n) != float(n) for n in value):
        return None
    return array if array.dtype in _CARRIED else None


def _arrays(values: Sequence[Any]) -> list[Any]:
    """Return an array for each value, or none at all."""
    arrays = list(takewhile(partial(is_not, None), map(_array, values)))
    return arrays if len(arrays) == len(values) else []


def numeric(values: Sequence[Any]) -> Spans | None:
    """Return numbers, or arrays that differ at most in length, as a column; else None."""
    kind = _only(map(type, values)) or object
    if issubclass(kind, _NUMBERS):
        numbers = np.array(values)
        # Python's integers may be too far apart for any one integer type.
        rounded = kind is int and numbers.dtype.kind == "f"
        return Spans.of(numbers) if numbers.dtype in _CARRIED and not rounded else None
    column = _of_small_tensors(values, kind) or _of_arrays(
        values if kind is np.ndarray else _arrays(values)
    )
    if column and is_tensor(values[0]) and "bfloat16" in str(_dtype(values)):
        return column.cast("bfloat16")
    return column


def alike(values: list[Any]) -> Column | None:
    """Return `numeric(values) or values`, if any part of them would get the same type by that."""
    kind = _only(map(type, values))
    if kind in (str, bytes, dict, type(None)):
        return values
    if kind is list and all(values):
        kind, values = np.ndarray, _arrays(values)
    typed = kind and (issubclass(kind, np.ndarray | np.generic) or is_tensor(values[0]))
    if not (_dtype(values) if typed else kind in (int, float, bool)):
        return None
    column = numeric(values)
    return None if column and kind is int and column.field.dtype != "int64" else column


def _only(values: Iterable[Any]) -> Any:
    found = set(values)
    return found.pop() if len(found) == 1 else None


def _dtype(values: Sequence[Any]) -> Any:
    """Return the type that all of them have, or None."""
    return _only(map(getattr, values, repeat("dtype"), repeat(None)))


def _of_small_tensors(values: Sequence[Any], kind: type) -> Spans | None:
    """Let torch join them, since it takes several times as long to make an array of each."""
    torch = sys.modules.get("torch")
    if not (torch and kind is torch.Tensor and _dtype(values)):
        return None
    with suppress(RuntimeError, TypeError):  # They are sparse or nested, or on several devices.
        shapes = set(map(attrgetter("shape"), values))
        small = max(map(math.prod, shapes)) * values[0].element_size() < _SMALL
        if small and _only((len(shape), shape[1:]) for shape in shapes):
            lengths = np.array([each.shape[0] for each in values]) if values[0].ndim else None
            array = as_array(torch.stack(values) if lengths is None else torch.cat(values))
            return Spans.of(array, lengths) if array.dtype in _CARRIED else None
    return None


def _of_arrays(arrays: Sequence[Array]) -> Spans | None:
    forms = set(map(attrgetter("dtype", "shape"), arrays))
    if not _only((len(shape), shape[1:]) for _, shape in forms):
        return None
    if not _CARRIED.issuperset(dtype for dtype, _ in forms):
        return None
    # An empty list says nothing of its type.
    dtypes = {dtype for dtype, shape in forms if all(shape)} or {arrays[0].dtype}
    dtype = np.result_type(*dtypes)
    whole = (a for a in arrays if a.dtype.kind in "iu" and a.size)
    if dtype.kind == "f" and len(dtypes) > 1 and any(np.abs(a).max() > EXACT for a in whole):
        return None
    if arrays[0].ndim == 0:
        return Spans.of(np.array(arrays, dtype))
    lengths, inner = np.fromiter(map(len, arrays), np.int64, len(arrays)), arrays[0].shape[1:]
    if int(lengths.sum()) * math.prod(inner) * dtype.itemsize < _SMALL * len(arrays):
        return Spans.of(np.concatenate(arrays, dtype=dtype, casting="unsafe"), lengths)
    # Large values stay where they are, until the one copy into the batch.
    arrays = [np.ascontiguousarray(array, dtype.newbyteorder("=")) for array in arrays]
    pieces = np.empty((len(arrays), 3), np.int64)
    pieces[:, ADDRESS] = [array.ctypes.data for array in arrays]
    pieces[:, COUNT], pieces[:, CODE] = lengths, CODES[dtype.name]
    return Spans(Field("array", dtype.name, (None, *inner)), pieces, owners=tuple(arrays))


def sequences(column: Column, name: str) -> Spans:
    """Return a column that is about to be cut or packed, which takes sequences of numbers."""
    spans = column if isinstance(column, Spans) else numeric(column)
    if spans is None or not spans.field.shape:
        raise DataError(
            f'field "{name}" must hold a sequence of numbers in every sample to be cut or packed'
        )
    return spans.as_plain(False) if spans.field.plain else spans


def without_nulls(column: Column, field: Field, name: str) -> Spans:
    """Return numbers from among nulls as an array of the type `field`."""
    spans: Column | None = column
    if not isinstance(column, Spans):
        if any(value is None for value in column):
            least = 0 if field.shape else "-1e99"
            raise DataError(
                f'field "{name}" is null, which no tensor can hold. Leave such samples out first, '
                f"with a stage such as {{type: filter, field: {name}, min: {least}}}."
            )
        with suppress(ValueError):
            spans = numeric([np.asarray(value) for value in column])
    if not isinstance(spans, Spans) or len(spans.field.shape) != len(field.shape):
        raise DataError(f'field "{name}" holds a null or another value that is not {field}')
    return replace(spans.cast(field.dtype), field=field)


def as_declared(values: list[Any], field: Field, name: str) -> Spans:
    """Return the values of a field as the array that it was declared to be."""
    spans = numeric(values)
    if spans is None or len(spans.field.shape) != len(field.shape):
        with suppress(ValueError, TypeError):  # Lists within lists, of which some may be empty.
            arrays = [as_array(each) for each in values]
            spans = numeric([a if a.size else a.reshape(0, *field.shape[1:]) for a in arrays])
    if spans is not None and spans.field.shape == (ragged(field).shape if field.shape else ()):
        with suppress(DataError):
            if field.is_number or field.is_ragged or (spans.lengths == field.shape[0]).all():
                return replace(spans.cast(field.dtype), field=field)
    raise DataError(f'"{name}" is declared as {field}, but is {reprlib.repr(values[0])}')


def sizes_of(column: Column, name: str) -> Array:
    """Return each value's length, or the value itself where it is a number."""
    if isinstance(column, Spans):
        if column.field.shape:
            return column.lengths
        column = column.cast("float64" if "float" in column.field.dtype else "int64")
        sizes = column.flat()
    elif {str, bytes, list}.issuperset(map(type, column)):
        return np.fromiter(map(len, column), np.int64, len(column))
    else:
        try:
            sizes = np.array([_size(value) for value in column] or np.empty(0, np.int64))
            sizes = sizes.astype(float) if sizes.dtype == object else sizes
        except (TypeError, OverflowError):
            raise DataError(
                f'field "{name}" must be a sequence or a number, to serve as a length'
            ) from None
    if not (np.isfinite(sizes) & (sizes >= 0)).all():
        raise DataError(f'field "{name}" is negative or not finite, so it is not a length')
    return sizes


def _size(value: Any) -> Any:
    return value if isinstance(value := as_key(value), _NUMBERS) else len(value)


def as_key(value: Any) -> Any:
    """Return a scalar of NumPy or torch, or a decimal, as the Python value that a spec can name."""
    if type(value) is Decimal:
        # Spark keeps large ids as decimals, with or without decimal places.
        number = float(value)
        large = EXACT <= abs(number) < math.inf and value == int(value)
        return int(value) if large or value.as_tuple().exponent == 0 else number
    return _item(value)


def _item(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def keys_of(column: Column) -> Array:
    """Return one value for each row, to compare or group by."""
    if isinstance(column := unpacked(column), Spans):
        if not column.field.shape:
            # Or bfloat16 would be compared by its bits.
            return (column.cast("float32") if column.field.dtype == "bfloat16" else column).flat()
        column = column.tolist()
    found = column if _KEYS.issuperset(map(type, column)) else map(_item, column)
    return np.fromiter(found, object, len(column))


def as_named(keys: Array) -> Array:
    """Return keys as a spec names them, which has no decimals."""
    decimals = keys.dtype == object and Decimal in set(map(type, keys))
    return np.fromiter(map(as_key, keys), object, len(keys)) if decimals else keys


def joined_keys(parts: Sequence[Array]) -> Array:
    """Lay keys end to end, as Python's own where one type for all would round integers."""
    keys = np.concatenate(parts)
    whole = (each for each in parts if each.dtype.kind in "iu")
    if keys.dtype.kind == "f" and any(((a > EXACT) | (a < -EXACT)).any() for a in whole):
        return np.concatenate(parts, dtype=object)
    return keys
