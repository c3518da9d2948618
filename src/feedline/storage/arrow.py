"""Sort Arrow columns into those that kernels can read and those that stay in Arrow's format."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.columns import CODES
from feedline.core.fields import Field
from feedline.core.offsets import Array, Ints


def plain(values: Any) -> Any:
    """Return one array, without chunks, dictionary encoding or an extension type."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def flatten(values: Any) -> tuple[Field, Array, Ints | None] | None:
    """Return the field, the values end to end, and each row's count; None for nested values."""
    kind, types = values.type, pa.types
    is_text = types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)
    if is_text or any(
        test(kind)
        for test in (
            *(types.is_binary, types.is_large_binary),
            *(types.is_binary_view, types.is_fixed_size_binary),
        )
    ):
        return Field("text" if is_text else "bytes"), *_bytes(values.cast(pa.large_binary()))
    shape: list[int | None] = []
    counts = None
    while not values.null_count:
        kind = values.type
        if types.is_fixed_size_list(kind):
            shape.append(kind.list_size)
        elif not shape and (types.is_list(kind) or types.is_large_list(kind)):
            shape.append(None)
            counts = pc.list_value_length(values).to_numpy().astype(np.int64)
        elif types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
            data = values.to_numpy(zero_copy_only=False)
            assert data.dtype.name in CODES
            return Field("array", data.dtype.name, tuple(shape)), data, counts
        else:
            break
        values = values.flatten()
    return None


def _bytes(values: Any) -> tuple[Array, Ints]:
    filled = values.fill_null(b"") if values.null_count else values
    if not len(filled):
        return np.empty(0, np.uint8), np.empty(0, np.int64)
    _, bounds, data = filled.buffers()
    ends = np.frombuffer(bounds, np.int64, len(filled) + 1, 8 * filled.offset)
    counts = np.diff(ends)
    counts[values.is_null().to_numpy(zero_copy_only=False)] = -1
    return np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]], counts


def serialize(values: Any) -> Array:
    batch, sink = pa.record_batch([values], ["values"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return np.frombuffer(sink.getvalue(), np.uint8)


def deserialize(blob: Array) -> Any:
    return pa.ipc.open_stream(pa.py_buffer(blob)).read_next_batch().column(0)
