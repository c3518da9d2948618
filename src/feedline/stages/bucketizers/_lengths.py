"""What stages that measure and cut sequences share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.contract import Chunk, Stage
from feedline.contract.bad_samples import where
from feedline.data.columns import Column, Spans, Table
from feedline.data.fields import Fields, find, prefix_of
from feedline.data.offsets import Ints
from feedline.data.per_token import ids_by_field
from feedline.data.values import sequences, sizes_of
from feedline.errors import DataError

UNTYPED = ("unknown", "object")
"""The kinds of field whose values may be sequences, though their type does not say so."""
ALIGNED = (
    "Fields that match the length field step for step, and are cut as it is. "
    "Default: labels and loss_mask, where present."
)


def aligned_fields(stage: Stage, length_field: str) -> list[str]:
    """Return the fields that are cut along with `length_field`. By default, some may be absent."""
    if stage.config.aligned is not None:
        return [name for name in stage.config.aligned if name != length_field]
    prefix, fields = prefix_of(length_field, "input_ids") or "", stage.inputs[0].stream.fields
    names = [f"{prefix}labels", f"{prefix}loss_mask"]
    # One number for each sample, such as a class, is not aligned to anything.
    return [
        name
        for name in names
        if name != length_field and not (name in fields and fields[name].is_number)
    ]


def measured(fields: Fields, names: Sequence[str]) -> Fields:
    """A column with nulls holds objects. Its samples that have a length go by their values."""
    return {
        name: replace(field, kind="unknown") if name in names and field.kind == "object" else field
        for name, field in fields.items()
    }


def check_aligned(stage: Stage) -> None:
    for at, name in enumerate(stage.config.aligned or ()):
        field = stage.need(name, "aligned", at)
        if field.kind not in UNTYPED and not field.shape:
            message = f'cannot cut "{name}", which is {field} and not a sequence'
            raise stage.fault("bad-field", message, "take it out of aligned", "aligned", at)


def matching(stage: Stage, table: Table, first: str, others: Sequence[str]) -> dict[str, Spans]:
    """Return the named sequences of a table, having checked that their lengths agree."""
    found = {name: sequences(table[name], name) for name in (first, *others) if name in table}
    for name in others:
        if name in found and first in found:
            one, other = found[first].lengths, found[name].lengths
            if len(odd := (one != other).nonzero()[0]):
                raise DataError(
                    f'{stage} needs "{name}" to be as long as "{first}", but they have '
                    f"{other[odd[0]]} and {one[odd[0]]} values. "
                    "If they need not match, set aligned: []."
                )
    return found


def per_token_cut(
    stage: Stage, chunk: Chunk, table: Table, caps: Ints, others: Collection[str]
) -> Table:
    """Cut the fields that go with the measured ones, in the samples where they are as long."""
    asked, cut = tuple(stage.asks()), dict[str, Column]()
    for name, ids in ids_by_field((*stage.stream.fields, *table, *asked), asked).items():
        # With `aligned`, the user has said whether labels match.
        chosen = stage.config.aligned is not None and name.endswith("labels")
        if name not in table or name in others or ids not in asked or chosen:
            continue
        field = find(stage.stream.fields, ids)
        if field and field.is_number:
            continue
        column = table[name]
        lengths = sizes_of(table[ids], ids) if ids in table else stage.upstream.sizes(chunk, ids)
        if not isinstance(column, Spans):
            rows = zip(column, lengths.tolist(), caps.tolist(), strict=True)
            cut[name] = [each[:cap] if _is_flat(each, size) else each for each, size, cap in rows]
        elif len(column.field.shape) == 1:
            cut[name] = column.crop(0, np.where(column.lengths == lengths, caps, 2**61))
    return cut


def _is_flat(value: Any, size: int) -> bool:
    flat = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    return flat and len(value) == size


def too_long_error(stage: Stage, chunk: Chunk, at: int, cost: float, limit: str) -> DataError:
    place = where(stage, chunk, at)
    choices = "drop, truncate or split" if stage.type_name == "pack" else "drop or truncate"
    return DataError(
        f"{stage} cannot fit a sample of length {np.format_float_positional(cost, trim='-')} into "
        f"its {limit}: {place}. Make room for it, or set too_long to {choices}.",
        where=place,
        stage=stage.name,
    )
