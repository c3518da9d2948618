from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self

import pydantic

from feedline.contract import Chunk, InputConfig, Layout, Lookups, Stream, register
from feedline.contract.hooks import Demands
from feedline.data.columns import Table
from feedline.data.fields import ANY
from feedline.data.offsets import Array, Ints
from feedline.errors import DataError


@register("rename")
class Rename(Lookups, Demands):
    """Give fields other names. It costs nothing, and the plan can use the new names."""

    class Config(InputConfig):
        fields: dict[str, str] = pydantic.Field(
            min_length=1, description="Each old name, with its new name."
        )

        @pydantic.model_validator(mode="after")
        def _check_names(self) -> Self:
            names = list(self.fields.values())
            if twice := [name for name in names if names.count(name) > 1]:
                raise ValueError(f'two fields would both be called "{twice[0]}"')
            return self

    kind = "transform"
    planned = False
    examples = ({"fields": {"label": "target"}},)

    def describe(self) -> Stream:
        stream, renames = self.inputs[0].stream, self.config.fields
        for old, new in renames.items():
            if old not in stream.fields:
                self.need(old, "fields", old)
            if new in stream.fields and new not in renames:
                help = f'rename "{new}" too, or leave it out with `fields` on the source'
                message = f'would overwrite the field "{new}"'
                raise self.fault("field-clash", message, help, "fields", old)
        unseen = {old: stream.fields[ANY] for old in renames if old not in stream.fields}
        return replace(stream, fields=self._renamed({**stream.fields, **unseen}))

    def demand(self, names: set[str]) -> set[str]:
        # Which field stands behind a name decides the order, so a saved state must know it.
        self.planned = bool(names & {*self.config.fields.values()})
        return set(map(self._old, names))

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        table = self.upstream.read(chunk, None if names is None else list(map(self._old, names)))
        for old, new in self.config.fields.items():
            if names is None and old not in table and ANY in self.inputs[0].stream.fields:
                raise DataError(f'{self}: the sample has no field "{old}"')
            if old in table and new in table and new not in self.config.fields:
                raise DataError(f'{self} would overwrite the field "{new}"')
        return self._renamed(table)

    def sizes(self, chunk: Chunk, name: str) -> Array:
        return self.upstream.sizes(chunk, self._old(name))

    def values(self, chunk: Chunk, name: str) -> Array:
        return self.upstream.values(chunk, self._old(name))

    def tokens(self, chunk: Chunk) -> Ints:
        field = self.stream.fields.get("input_ids")
        renamed = self._old("input_ids") != "input_ids" and self.stream.level == "samples"
        if renamed and field and field.shape and not (field.computed_by or field.clash):
            return self.sizes(chunk, "input_ids")
        return self.upstream.tokens(chunk)

    def layout(self, layout: Layout) -> Layout:
        return replace(
            layout,
            lengths=tuple(map(self._new, layout.lengths)),
            aligned=tuple(map(self._new, layout.aligned)),
            variable=tuple(map(self._new, layout.variable)),
            pictures=tuple(map(self._new, layout.pictures)),
            carried=tuple(map(self._new, layout.carried)),
            single=layout.single and self._new(layout.single),
            pad_values=self._renamed(layout.pad_values),
            dtypes=self._renamed(layout.dtypes),
        )

    def _new(self, name: str) -> str:
        return str(self.config.fields.get(name, name))

    def _old(self, name: str) -> str:
        return next((old for old, new in self.config.fields.items() if new == name), name)

    def _renamed(self, by_name: Any) -> dict[str, Any]:
        return {self._new(name): value for name, value in by_name.items()}
