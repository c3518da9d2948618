"""Give a column a type that was settled beforehand, where no value changes by it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.data import offsets
from feedline.data.columns import CARRIERS, Column, Spans
from feedline.data.fields import Field
from feedline.data.offsets import Array, Mask


@dataclass(frozen=True)
class Converted:
    column: Column
    """It has a row for each that was given. Those that failed hold a filler."""
    failed: dict[int, Any]
    """The values that would change, by row."""
    foreign: bool = False
    """Whether any of them is of another kind altogether, such as text among numbers."""


def converted(column: Column, field: Field) -> Converted:
    if field.filled:
        return _among_nulls(column, field.filled)
    if field.kind == "array":
        return _numbers(column, field) if isinstance(column, Spans) else _values(column, field)
    values = as_python(column)
    kind = str if field.kind == "text" else bytes
    failed = {at: each for at, each in enumerate(values) if not isinstance(each, kind | None)}
    return Converted(values, failed, bool(failed))


def as_python(column: Column) -> list[Any]:
    """Beside nested values or nulls, numbers are plain Python too."""
    return column.as_plain().tolist() if isinstance(column, Spans) else column


def _among_nulls(column: Column, field: Field) -> Converted:
    found = converted(column, field)
    assert isinstance(found.column, Spans)
    if not found.failed:
        return replace(found, column=found.column.as_plain())
    good = iter(as_python(found.column.take(np.delete(np.arange(len(column)), list(found.failed)))))
    values = [found.failed[at] if at in found.failed else next(good) for at in range(len(column))]
    failed = {at: value for at, value in found.failed.items() if not _has_null(value)}
    return Converted(values, failed, found.foreign)


def _numbers(column: Spans, field: Field) -> Converted:
    have, lengths = column.field, column.lengths
    alike = len(have.shape) == len(field.shape) and have.shape[1:] == field.shape[1:]
    if not alike or (have.dtype == "bool") != (field.dtype == "bool"):
        return _values(as_python(column), field)
    values, changed = _cast(column.flat(), field.dtype)
    wrong = np.zeros(len(lengths), bool)
    wrong[np.searchsorted(offsets.from_sizes(lengths), changed.nonzero()[0], "right") - 1] = True
    if field.shape and not field.is_ragged:
        wrong |= lengths != field.shape[0]
    rows = np.flatnonzero(wrong)
    failed = dict(zip(rows.tolist(), as_python(column.take(rows)), strict=True))
    return Converted(Spans.of(values, lengths, field), failed)


def _values(column: list[Any], field: Field) -> Converted:
    inner = tuple(size or 0 for size in field.shape[1:])
    arrays, failed, foreign = [], {}, False
    filler = np.empty((0, *inner), CARRIERS[field.dtype])
    if not field.shape and (whole := _all_of_a_kind(column, field)):
        return whole
    for at, value in enumerate(column):
        array = _array(value)
        if array is not None and field.shape and array.shape == (0,):
            array = filler
        if array is None or array.ndim != len(field.shape):
            foreign |= not _has_null(value)
            array = None
        elif array.size and (array.dtype == bool) != (field.dtype == "bool"):
            foreign, array = True, None
        elif any(size not in (None, n) for size, n in zip(field.shape, array.shape, strict=True)):
            array = None
        elif array.dtype != filler.dtype:
            array, changed = _cast(array, field.dtype)
            array = None if changed.any() else array
        if array is None:
            failed[at] = value
        arrays.append(filler if array is None else np.atleast_1d(array))
    lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
    return Converted(Spans.of(np.concatenate([filler, *arrays]), lengths, field), failed, foreign)


def _all_of_a_kind(column: list[Any], field: Field) -> Converted | None:
    """Convert numbers of one Python type at once, where only nulls lie among them."""
    kinds = set(map(type, column)) - {type(None)}
    if kinds not in ({int}, {float}) or field.dtype == "bool":
        return None
    if (array := _array([0 if each is None else each for each in column])) is None:
        return None
    found = _numbers(Spans.of(array), field)
    nulls = {at: None for at, each in enumerate(column) if each is None}
    return replace(found, failed=found.failed | nulls)


def _has_null(value: Any) -> bool:
    return value is None or (isinstance(value, list) and any(map(_has_null, value)))


def _array(value: Any) -> Array | None:
    """Return numbers as an array that holds them exactly, or None."""
    if not isinstance(value, int | float | list | np.ndarray):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.dtype.kind not in "biuf":
        return None
    large = isinstance(value, list) and array.dtype.kind == "f" and (np.abs(array) >= 2**53).any()
    return None if large and array.tolist() != value else array


def _cast(values: Array, dtype: str) -> tuple[Array, Mask]:
    """Return numbers in another type, and which of them have changed."""
    with np.errstate(invalid="ignore", over="ignore"):
        result = values.astype(dtype)
        changed = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
    if values.dtype.kind == result.dtype.kind == "f":
        changed &= ~np.isnan(values)
    elif "f" in (values.dtype.kind, result.dtype.kind):
        # Processors differ on a float just past an integer type's end, and may round it back.
        whole, real = (result, values) if values.dtype.kind == "f" else (values, result)
        changed |= real.astype(np.float64) >= float(np.iinfo(whole.dtype).max + 1)
    return result, np.asarray(changed)
