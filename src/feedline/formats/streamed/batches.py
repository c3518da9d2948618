"""Cut Arrow's record batches into blocks, by their values and not by how those are stored.

A row's content is 1, plus for each chosen field the length of text or bytes, the width of an
integer or a float, 8 for any other plain value, the sum over what is nested, and 0 for a null.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data import offsets
from feedline.data.offsets import Ints
from feedline.formats.streamed.cuts import digest_of
from feedline.formats.tables.rows import Rows
from feedline.storage.index import arrow


def blocks(
    batches: Iterable[tuple[Any, Any]], size: int, names: Sequence[str]
) -> Iterator[tuple[Rows, str, Any, int]]:
    """Take labelled batches. Yield rows, their digest, and the label and row where they end."""
    held: list[Any] = []
    room = size
    for label, batch in batches:
        ends = offsets.from_sizes(sum(map(_sizes, batch.columns), np.ones(len(batch), np.int64)))
        at = 0
        while at < len(batch):
            end = min(int(np.searchsorted(ends, ends[at] + room)), len(batch))
            held.append(batch.slice(at, end - at))
            room, at = room - int(ends[end] - ends[at]), end
            last = label, at
            if room <= 0:
                yield *_joined(held, names), *last
                held, room = [], size
    if held:
        yield *_joined(held, names), *last


def _joined(batches: list[Any], names: Sequence[str]) -> tuple[Rows, str]:
    columns = {
        name: arrow.plain(pa.chunked_array([arrow.plain(each[name]) for each in batches]))
        for name in batches[0].schema.names
    }
    digest = digest_of(piece for name in sorted(columns) for piece in _content(columns[name]))
    return Rows(sum(map(len, batches)), columns, names), digest


def _nulls(values: Any) -> Any:
    return values.is_null().to_numpy(zero_copy_only=False)


def _lengths(values: Any) -> Ints:
    return np.asarray(values.fill_null(0).to_numpy(), np.int64)


def _listed(values: Any) -> tuple[Ints, Any] | None:
    """Return the lengths and the elements of lists or maps."""
    kind = values.type
    if pa.types.is_map(kind):
        # Not a cast, which gets the length of what is always null wrong.
        entries, own = values.values, values.buffers()[:2]
        values = pa.Array.from_buffers(
            pa.list_(entries.type), len(values), own, offset=values.offset, children=[entries]
        )
    elif not pa.types.is_nested(kind) or pa.types.is_struct(kind) or pa.types.is_union(kind):
        return None
    return _lengths(pc.list_value_length(values)), values.flatten()


def _simple(values: Any) -> Any:
    values = arrow.plain(values)
    return pc.run_end_decode(values) if pa.types.is_run_end_encoded(values.type) else values


def _sizes(values: Any) -> Ints:
    if pa.types.is_dictionary(values.type) and len(values.dictionary):
        # Without unpacking, since a few long values may stand for a great many rows.
        return np.where(
            _nulls(values.indices), 0, _sizes(values.dictionary)[_lengths(values.indices)]
        )
    values = _simple(values)
    if arrow.is_bytes(values.type):
        return _lengths(pc.binary_length(values.cast(pa.large_binary())))
    if pa.types.is_struct(values.type):
        return sum(map(_sizes, values.flatten()), np.zeros(len(values), np.int64))
    if listed := _listed(values):
        lengths, inner = listed
        if arrow.is_number(inner.type) and not inner.null_count:
            return lengths * int(inner.type.bit_width // 8)
        return np.diff(offsets.from_sizes(_sizes(inner))[offsets.from_sizes(lengths)])
    size = values.type.bit_width // 8 if arrow.is_number(values.type) else 8
    return np.where(_nulls(values), 0, size) if values.null_count else np.full(len(values), size)


def _content(values: Any) -> Iterator[Any]:
    """Yield a column as bytes. Of values such as dates, only which are null counts."""
    values = _simple(values)
    yield np.packbits(_nulls(values)) if values.null_count else b"%d" % len(values)
    if pa.types.is_struct(values.type):
        for each in values.flatten():
            yield from _content(each)
    elif listed := _listed(values):
        yield listed[0]
        yield from _content(listed[1])
    elif arrow.is_bytes(values.type) and (flat := arrow.flatten(values)):
        yield from flat[1:]
    elif arrow.is_number(values.type) or pa.types.is_boolean(values.type):
        yield (values.drop_null() if values.null_count else values).to_numpy(zero_copy_only=False)
