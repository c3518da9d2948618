"""What sources share whose files hold whole columns under names."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from feedline.contract import IndexedSource
from feedline.data.fields import Field
from feedline.errors import DataError, suggest
from feedline.formats.arrays.tensors import write_parts
from feedline.storage.index.file import Unit
from feedline.storage.index.reconcile import field_of
from feedline.storage.index.store import Store
from feedline.storage.index.writer import IndexWriter

UNNAMED = "data"


class NamedColumns(IndexedSource):
    """Only the columns in `fields` are indexed, so the others may be of any length or type."""

    def index_options(self) -> Any:
        return [super().index_options(), sorted(self.config.fields or ())]

    def write(self, unit: Unit, out: IndexWriter, found: Mapping[str, Any]) -> None:
        """Write the wanted ones of a unit's columns, as `read_arrays` gives them."""
        wanted = {name: found[name] for name in self.config.fields or found if name in found}
        out.meta.update(names=list(found), kept=list(wanted))
        if not found:
            raise DataError(f"{unit} holds no arrays")
        for column in wanted.values():
            if isinstance(column, DataError):
                raise column
        sizes = {name: column.shape[0] for name, column in wanted.items() if column.shape}
        if len(set(sizes.values())) > 1:
            listed = [f"{name} has {size:,} rows" for name, size in sizes.items()]
            raise DataError(
                f"the arrays of {unit} must all have a row for each sample, but "
                f"{', '.join(listed[:20])}. Name those that belong together in `fields`."
            )
        for name, column in wanted.items():
            column.check(name)
        fills = {
            name: partial(each.column, file=unit.files.index(each.extent.file))
            for name, each in wanted.items()
        }
        rows = next(iter(sizes.values()), min(len(wanted), 1))
        write_parts(out, rows, sum(each.copied_bytes for each in wanted.values()), fills)

    def open(self) -> None:
        super().open()
        pairs = list(zip(self.store.units, self.store.indexes, strict=True))
        for name in self.store.columns:
            for unit, index in pairs:
                if name not in index.meta["kept"]:
                    raise DataError(
                        f'{unit} has no "{name}", which other files have; '
                        f"{suggest(name, index.meta['names'], 'It holds')}. Name the fields that "
                        "all files share in `fields`, or narrow `path`."
                    )
            check_types(self.store, name)
        if self.config.fields:
            names = {name: Field() for _, index in pairs for name in index.meta["names"]}
            self.fields = {**names, **{n: each.field for n, each in self.store.columns.items()}}


def check_types(store: Store, name: str) -> None:
    """Refuse arrays that no one tensor can hold, which would otherwise come as lists."""
    if store.columns[name].field.kind != "object":
        return
    found: dict[Field, Unit] = {}
    for unit, index in zip(store.units, store.indexes, strict=True):
        if index.parts[0]["rows"]:
            found.setdefault(field_of(index.parts[0]["columns"][name]), unit)
    if len(found) > 1 and all(field.kind == "array" for field in found):
        told = ", but ".join(f"{field} in {unit}" for field, unit in list(found.items())[:4])
        raise DataError(
            f'"{name}" is {told}. Save them the same way, or read them as separate sources.'
        )
