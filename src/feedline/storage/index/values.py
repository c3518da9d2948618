"""How computed values are kept in an index. Nothing is pickled, so reading runs no code."""

from __future__ import annotations

import datetime
import json
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from feedline.data.columns import CODES, Column, Spans, unpacked
from feedline.data.fields import Field, holds_ids
from feedline.data.values import as_array, is_tensor, numeric
from feedline.storage.index.writer import Encoded

CODEC = "values-1"

_dump = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_NARROW = ("uint16", "int16", "int32")
_DATED: dict[str, Any] = {
    f"{kind.__name__}-iso": kind for kind in (datetime.date, datetime.time, datetime.datetime)
}


def encode(name: str, column: Column) -> Spans | Encoded:
    """Return a column as an index takes it. Raise `TypeError` for a value it cannot hold."""
    if isinstance(column := unpacked(column), Spans):
        return column
    if (spans := numeric(column)) is not None:
        listed = any(isinstance(value, list) for value in column)
        if spans.field.shape and not (listed or holds_ids(name)):
            lengths = spans.lengths
            if (lengths == lengths[0]).all():
                shape = (int(lengths[0]), *spans.field.shape[1:])
                spans = replace(spans, field=replace(spans.field, shape=shape))
        return spans
    for kind, field in ((str, Field("text")), (bytes, Field("bytes"))):
        if all(type(value) is kind for value in column):
            return Encoded(field, column)
    return Encoded(Field("object"), [packed(value) for value in column], CODEC)


def decode(codec: str, data: bytes, unit: Any) -> Any:
    size = data.index(b"\0")
    decoder = _decoder(memoryview(data)[size + 1 :]) if size + 1 < len(data) else _WITHOUT_BLOBS
    return decoder.decode(data[:size].decode())


def narrowed(column: Spans) -> Spans:
    """Store int64 sequences in the narrowest type that holds them; widening is free at fetch."""
    if column.field.dtype != "int64" or not column.field.shape:
        return column
    values = column.flat()
    low, high = (int(values.min()), int(values.max())) if values.size else (0, 0)
    for dtype in _NARROW:
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return Spans.of(
                values.astype(dtype), column.lengths, replace(column.field, dtype=dtype)
            )
    return column


def packed(value: Any) -> bytes:
    """Return JSON, a zero byte, then the bytes of any arrays. Every JSON object is a tag."""
    blobs = bytearray()
    try:
        return _dump(_tagged(value, blobs)).encode() + b"\0" + blobs
    except RecursionError:
        raise TypeError("lists or dicts that are nested too deeply") from None


def _tagged(value: Any, blobs: bytearray, within: tuple[int, ...] = ()) -> Any:
    if isinstance(value, np.generic):
        if isinstance(value, np.datetime64 | np.timedelta64):
            return {"time": [int(value.astype(np.int64)), value.dtype.name]}
        value = value.item()
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple, dict)):
        if id(value) in within:
            raise TypeError(f"a {type(value).__name__} that leads back to itself")
        within = (*within, id(value))
        if isinstance(value, dict):
            pairs = [[_tagged(key, blobs), _tagged(it, blobs, within)] for key, it in value.items()]
            return {"dict": pairs}
        items = [_tagged(each, blobs, within) for each in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, bytes):
        blobs += value
        return {"bytes": [len(blobs) - len(value), len(blobs)]}
    if type(value) is Decimal:
        return {"decimal": [str(value)]}
    if type(value) is datetime.timedelta:
        return {"timedelta": [value.days, value.seconds, value.microseconds]}
    if type(value) in _DATED.values():
        zone = getattr(getattr(value, "tzinfo", None), "key", None)
        return {type(value).__name__ + "-iso": [value.isoformat(), zone]}
    if is_tensor(value):
        return {"tensor": [_tagged(as_array(value), blobs), "bfloat16" in str(value.dtype)]}
    if isinstance(value, np.ndarray):
        if value.dtype.name not in CODES:
            raise TypeError(f"an array of type {value.dtype}, and not of plain numbers")
        return {"array": [_tagged(value.tobytes(), blobs), value.dtype.str, value.shape]}
    raise TypeError(f"a value of type {type(value).__name__}")


def _revived(blobs: memoryview, pairs: list[tuple[str, Any]]) -> Any:
    ((tag, parts),) = pairs
    if tag == "dict":
        return dict(parts)
    if tag == "bytes":
        return bytes(blobs[parts[0] : parts[1]])
    if tag == "time":
        return np.int64(parts[0]).astype(parts[1])
    if tag == "decimal":
        return Decimal(parts[0])
    if tag == "timedelta":
        return datetime.timedelta(*parts)
    if tag in _DATED:
        found = _DATED[tag].fromisoformat(parts[0])
        return found.astimezone(ZoneInfo(parts[1])) if parts[1] and found.tzinfo else found
    if tag == "array":
        return np.frombuffer(parts[0], parts[1]).reshape(parts[2]).copy()
    if tag == "tensor":
        import torch

        tensor = torch.from_numpy(parts[0])
        return tensor.bfloat16() if parts[1] else tensor
    return tuple(parts)


def _decoder(blobs: memoryview) -> json.JSONDecoder:
    return json.JSONDecoder(object_pairs_hook=partial(_revived, blobs))


_WITHOUT_BLOBS = _decoder(memoryview(b""))
