from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pydantic

from feedline.contract import Chunk, InputConfig, Lookups, Stream, register
from feedline.contract.expression import Expression
from feedline.contract.hooks import Demands
from feedline.data.columns import Column, Spans, Table
from feedline.data.directory import Located
from feedline.data.fields import ANY, Field
from feedline.data.offsets import Array
from feedline.data.values import sizes_of
from feedline.expressions.compute import DTYPES


@register("derive")
class Derive(Lookups, Demands):
    """Add fields that are computed from others. The plan can use them, and no transform must run.

    Each expression sees the fields of the input. A number that may be null is given as a list,
    not a tensor; end its expression with `or 0` to get one.
    """

    class Config(InputConfig):
        fields: dict[str, str] = pydantic.Field(
            min_length=1, description="Each new name, with its expression in quotes."
        )

    kind = "transform"
    accepts = ("samples",)
    planned = False
    examples = ({"fields": {"long": "len(input_ids) > 4", "name": "text + '!'"}},)

    _made: dict[str, Expression] = {}

    def describe(self) -> Stream:
        stream = self.inputs[0].stream
        self._made = {
            name: Expression(self, text, "fields", name).like(self._made.get(name))
            for name, text in self.config.fields.items()
        }
        made = {name: _field(each) for name, each in self._made.items()}
        return replace(stream, fields={**stream.fields, **made})

    def demand(self, names: set[str]) -> set[str]:
        self._asked = set(self._made) if ANY in names else names & set(self._made)
        # The expressions then decide the order, so a saved state must know them.
        self.planned = bool(self._asked)
        return (names - self._asked).union(*(self._made[name].fields for name in self._asked))

    def open(self) -> None:
        for name, each in self._made.items():
            each.open(index=name in self._asked)

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        made = {name: each for name, each in self._made.items() if names is None or name in names}
        wanted = [name for name in names or () if name not in made]
        wanted += [name for each in made.values() for name in each.fields]
        table = self.upstream.read(chunk, None if names is None else list(dict.fromkeys(wanted)))
        table |= {
            name: self._column(name, each.values(chunk, table)) for name, each in made.items()
        }
        return table if names is None else {name: table[name] for name in names}

    def values(self, chunk: Chunk, name: str) -> Array:
        made = self._made.get(name)
        return made.values(chunk) if made else self.upstream.values(chunk, name)

    def sizes(self, chunk: Chunk, name: str) -> Array:
        if name not in self._made:
            return self.upstream.sizes(chunk, name)
        return sizes_of(self._column(name, self.values(chunk, name)), name)

    def located(self, name: str) -> Mapping[int, Located] | None:
        return None if name in self._made else self.upstream.located(name)

    def _column(self, name: str, values: Array) -> Column:
        field = self.stream.fields[name]
        if values.dtype == object:
            return list(values.tolist())
        return Spans.of(values).as_plain(field.kind != "array")


def _field(made: Expression) -> Field:
    by = next((each.computed_by for each in made.fields.values() if each.computed_by), None)
    if made.kind in ("text", "bytes"):
        return Field("text" if made.kind == "text" else "bytes", computed_by=by)
    if made.kind not in ("bool", "int", "float"):
        return Field("unknown", computed_by=by)
    number = Field("array", np.dtype(DTYPES[made.kind]).name, computed_by=by)
    return number if made.always_there else Field("object", filled=number, computed_by=by)
