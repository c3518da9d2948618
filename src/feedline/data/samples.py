"""Between columns and the samples that users' code takes and returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from feedline.data.columns import Column, Spans, Table
from feedline.data.copies import copied, immutable
from feedline.data.fields import INTEGERS, holds_ids
from feedline.errors import DataError


def generator(seed: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(seed))


def values(name: str, column: Column) -> list[Any]:
    """Return a value for each row, of the type that a batch would hold."""
    if not isinstance(column, Spans):
        # A function may change in place what a dataset or another sample holds too.
        return list(column if immutable(column) else map(copied, column))
    dtype = column.field.dtype
    if not column.field.shape and dtype in ("float16", "float32"):
        # A Python float would come back as float64.
        return list(column.flat())
    if dtype in ("uint16", "uint32") or (dtype in INTEGERS - {"uint64"} and holds_ids(name)):
        column = column.cast("int64")
    return column.tolist()


def of(table: Table, rows: int) -> list[dict[str, Any]]:
    if not table:
        return [{} for _ in range(rows)]
    lists = [values(name, column) for name, column in table.items()]
    return list(map(dict, map(zip, repeat(tuple(table)), zip(*lists, strict=True))))


def table(samples: Sequence[dict[str, Any]]) -> Table:
    names = (samples[0] if samples else {}).keys()
    for sample in samples:
        if sample.keys() != names:
            raise DataError(f'"{min(sample.keys() ^ names)}" was returned for only some samples')
    return {name: [sample[name] for sample in samples] for name in names}


def checked(result: Any) -> dict[str, Any]:
    """Return what users' code gave as a new dict, since it may fill its own again."""
    # Asking an abstract class takes longer than many a user's function does.
    if type(result) is not dict and not isinstance(result, Mapping):
        got = "None" if result is None else f"a {type(result).__name__}"
        hint = " A filter stage leaves samples out." if result is None else ""
        raise DataError(f"it must return a dict of fields, but returned {got}.{hint}")
    for name in result:
        if not isinstance(name, str):
            raise DataError(f"the names of fields must be text, but one is {name!r}")
    return dict(result)
