"""Columns that a file holds as Python values. They answer as a `Tensor` does."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.data.columns import Spans
from feedline.data.fields import Field
from feedline.data.offsets import Array
from feedline.data.values import numeric
from feedline.errors import DataError
from feedline.formats.arrays.pickles import Bytes
from feedline.formats.arrays.tensors import Extent
from feedline.storage.index.writer import Constant, Encoded, InFile


@dataclass
class Listed:
    """A value for each sample."""

    extent: Extent
    values: list[Any]
    copied_bytes = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.values),)

    @staticmethod
    def is_text(value: Bytes) -> bool:
        try:
            return value.old and "\0" not in str(value.data, "utf-8")
        except UnicodeDecodeError:
            return False

    def check(self, name: str) -> None:
        """Settle the type, or raise if the values have none."""
        self._typed = self._type(name)

    def column(self, low: int, high: int, file: int = 0) -> Any:
        typed = self._typed
        if isinstance(typed, InFile):
            starts, counts = np.asarray(typed.starts), np.asarray(typed.counts)
            return InFile(typed.field, starts[low:high], counts[low:high], file=file)
        if isinstance(typed, Encoded):
            return replace(typed, values=typed.values[low:high])
        return typed.take(np.arange(low, high))

    def _type(self, name: str) -> InFile | Encoded | Spans:
        values, kinds = self.values, {type(each) for each in self.values} - {type(None)}
        if kinds == {Bytes}:
            field = Field("text" if all(map(self.is_text, values)) else "bytes")
            if self.extent.start is None or any(each.start is None for each in values):
                return Encoded(field, [bytes(each.data) for each in values])
            starts = np.array([each.start for each in values]) + self.extent.start
            return InFile(field, starts, np.array([len(each.data) for each in values]))
        if kinds in ({str}, {bytes}):
            return Encoded(Field("text" if str in kinds else "bytes"), values)
        if (spans := _numbers(values)) is not None:
            return spans
        return Encoded(Field("object"), [_json(self.extent, name, each) for each in values], "json")


@dataclass
class Repeated:
    """A single value beside the samples, such as the name of a batch. Each sample gets it."""

    extent: Extent
    value: Any
    shape = ()
    copied_bytes = 8

    def check(self, name: str) -> None:
        value = self.value
        self._typed: Any = _numbers([value])
        if isinstance(value, str | bytes):
            self._typed = Constant(value)
        elif self._typed is None:
            self._typed = Constant(_json(self.extent, name, value), "json")

    def column(self, low: int, high: int, file: int = 0) -> Any:
        if isinstance(self._typed, Constant):
            return self._typed
        return np.repeat(self._typed.flat(), high - low)


def _numbers(values: list[Any]) -> Spans | None:
    """Return numbers, or lists and arrays of them, as one column; None if that would change any."""
    if (array := _flat(values)) is not None:
        return Spans.of(array)
    arrays = [_grid(each) if isinstance(each, list) and each else each for each in values]
    spans = numeric(arrays)
    if spans is not None and spans.field.shape and len(set(spans.lengths.tolist())) == 1:
        shape = (int(spans.lengths[0]), *spans.field.shape[1:])
        return replace(spans, field=replace(spans.field, shape=shape))
    return spans


def _flat(values: list[Any]) -> Array | None:
    """The quick way, for plain numbers of one type."""
    if (kinds := set(map(type, values))) not in ({int}, {float}, {bool}):
        return None
    array = np.array(values)
    return array if array.dtype.kind in "biu" or float in kinds else None


def _grid(values: list[Any]) -> Array | None:
    if (array := _flat(values)) is not None:
        return array
    spans = _numbers(values)
    if spans is None or spans.field.is_ragged:
        return None
    return spans.flat().reshape(len(values), *(size or 0 for size in spans.field.shape))


def _json(extent: Extent, name: str, value: Any) -> str:
    try:
        return json.dumps(value, default=lambda each: each.tolist())
    except (AttributeError, TypeError, ValueError):
        raise DataError(
            f'"{name}" in {extent.file} holds bytes among other values, or another type that is '
            "not read. Leave it out with `fields`."
        ) from None
