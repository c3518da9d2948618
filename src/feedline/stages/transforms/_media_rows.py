"""What `decode` is given for a row, and which sample each part of that came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from feedline.contract import Chunk, Source
from feedline.data.columns import Table, to_list
from feedline.errors import DataError
from feedline.stages.transforms._referred import is_null

Origin = tuple[Source, int]


@dataclass(slots=True)
class Row:
    name: str
    value: Any
    origin: Origin
    carried: list[Origin | None] | None = None
    """In a packed row: each document's own origin, or None for one that is filler."""
    filler: bool = False

    def __str__(self) -> str:
        return f'"{self.name}" in {self.origin[0].at(self.origin[1])}'

    def parts(self) -> list[Row]:
        """Split a value that is a list."""
        if self.carried is None or len(self.carried) != len(self.value):
            return [replace(self, value=value, carried=None) for value in self.value]
        pairs = zip(self.value, self.carried, strict=True)
        return [Row(self.name, value, own or self.origin, filler=not own) for value, own in pairs]


def rows_of(table: Table, chunk: Chunk, names: list[str], sources: Sequence[Source]) -> list[Row]:
    """Return each row's first value that is not null."""
    if not (given := {name: to_list(table[name]) for name in names if name in table}):
        raise DataError(f'the sample has no field "{names[0]}"')
    rows, found = chunk.lowered("rows"), []
    places = (rows.firsts(each).tolist() for each in (rows.source, rows.row))
    for at, (source, row) in enumerate(zip(*places, strict=True)):
        for name, values in given.items():
            if not is_null(values[at]):
                found.append(Row(name, values[at], (sources[source], row)))
                break
        else:
            found.append(Row('" or "'.join(given), None, (sources[source], row)))
    if rows.packs is not None:
        pairs = zip(rows.source.tolist(), rows.row.tolist(), strict=True)
        origins: list[Origin | None] = [(sources[source], row) for source, row in pairs]
        for at in rows.extras["bad"].nonzero()[0].tolist() if "bad" in rows.extras else ():
            origins[at] = None
        for each, start, stop in zip(found, rows.packs, rows.packs[1:], strict=False):
            each.carried = origins[start:stop]
    return found


def is_several(value: Any, kind: str) -> bool:
    """Whether a list holds several values, and is not the lines or channels of one picture."""
    if not isinstance(value, list | tuple):
        return False
    first = value[0] if value else None
    inner = first[0] if isinstance(first, list) and first else first
    planes = getattr(first, "ndim", 3) < (2 if kind == "mask" else 3)
    return not (planes or isinstance(inner, int | float))
