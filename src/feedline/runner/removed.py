"""Stand-ins for stages that have left the spec, to replay the windows that they helped to fill."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from feedline.builder import Graph
from feedline.contract import registry
from feedline.contract.hooks import Draws, Joins
from feedline.contract.source import Source
from feedline.contract.stage import InputConfig, Stage
from feedline.contract.transform import Transform
from feedline.contract.upstream import Lookups
from feedline.data.chunk import Chunk
from feedline.data.columns import Table
from feedline.data.fields import ANY, Field
from feedline.data.offsets import Array, Ints
from feedline.data.stream import Stream
from feedline.errors import StateError
from feedline.plan.step import Step
from feedline.stages.transforms.cache import Cache
from feedline.storage import cache
from feedline.storage.index.file import Unit, open_index
from feedline.storage.index.store import Store


def _needed(stage: Stage) -> StateError:
    return StateError(
        f"{stage} is no longer in the spec, but the state has open windows that cannot be found "
        "again without it. Keep it in the spec with weight 0, and remove it at a later resume."
    )


def no_files(name: str) -> StateError:
    return StateError(
        f'the state holds rows of stage "{name}", which matches no file now. Put its files back, '
        "or take that stage out of the spec, which drops those rows."
    )


class _RemovedSource(Source):
    """Plans from its saved size, and tells lengths from indexes that are still in the cache."""

    options: dict[str, Any]
    left_out = False

    def signature(self) -> dict[str, Any]:
        return self.options

    def describe(self) -> Stream:
        stored = (each for store in self._stores.values() for each in store.columns.values())
        self.fields = {ANY: Field(), **{column.name: column.field for column in stored}}
        return replace(super().describe(), level="rows" if self._packs else "samples")

    def plan(self, step: Step, count: int) -> Chunk | None:
        if self.left_out:
            raise no_files(self.name)
        if self.rows is None or self._packs:
            raise _needed(self)
        return super().plan(step, count)

    def blocks(self) -> Ints:
        if "source" not in self._stores:
            raise _needed(self)
        return self._stores["source"].blocks

    def files_of(self, rows: Ints) -> Ints:
        self.blocks()
        return self._stores["source"].unit_of(rows)

    def read_rows(self, rows: Ints, names: Collection[str] | None) -> Table:
        if names is None:
            # An index may hold only some fields, and a function must see the sample that it saw.
            raise _needed(self)
        try:
            return {name: self._column(name).read(rows) for name in names}
        except IndexError:
            raise _needed(self) from None

    def row_sizes(self, rows: Ints, name: str) -> Array:
        try:
            return self._column(name).sizes(rows)  # type: ignore[no-any-return]
        except IndexError:
            raise _needed(self) from None

    @property
    def _packs(self) -> bool:
        return self.type_name == "megatron" and "gpt" in self.options

    def _column(self, name: str) -> Any:
        for store in reversed(self._stores.values()):
            if name in store.columns:
                return store.columns[name]
        raise _needed(self)

    @cached_property
    def _stores(self) -> dict[str, Store]:
        stores = {}
        for role, keys in (cache.recall("sources", self.options["data"]["digest"]) or {}).items():
            # What a cache stage stored is that stage's to give: another spec may have made it.
            if role.startswith("cache"):
                continue
            indexes = [index for key in keys if (index := open_index(key))]
            if len(indexes) == len(keys):
                store = Store([Unit([], name=self.name)] * len(keys), indexes)
                if store.rows == self.rows:
                    stores[role] = store
        return stores


class _Opaque(Lookups, Stage):
    """Stands for a stage that would run code, which a state must never be able to choose."""

    options: dict[str, Any]

    def signature(self) -> dict[str, Any]:
        return self.options

    def plan(self, step: Step, count: int) -> Chunk | None:
        raise _needed(self)

    def sizes(self, chunk: Chunk, name: str) -> Array:
        raise _needed(self)

    def values(self, chunk: Chunk, name: str) -> Array:
        raise _needed(self)


def stand_in(
    name: str, kind: str, options: dict[str, Any], inputs: Sequence[Stage], graph: Graph
) -> Stage:
    stage: Stage
    context = graph.context
    if not inputs:
        known = {key: value for key, value in options.items() if key in Source.Config.model_fields}
        stage = source = _RemovedSource(name, Source.Config.model_validate(known), (), context)
        source.options, source.rows = options, options["data"]["rows"]
        source.left_out = name in graph.left_out
    elif issubclass(registry.lookup(kind) or Stage, Cache):
        stage = held = Cache(name, Cache.Config(input=inputs[0].name), inputs, context)
        held.stand_in(options)
    elif (
        (found := registry.lookup(kind)) is None
        or issubclass(found, Transform | Joins | Draws)
        or "fn" in options
    ):
        stage = opaque = _Opaque(name, InputConfig(input=inputs[0].name), inputs, context)
        opaque.options = options
    else:
        options = {key: each for key, each in options.items() if key != "steered"}
        wiring = {"input": inputs[0].name} if "input" in found.Config.model_fields else {}
        stage = found(name, found.Config.model_validate({**options, **wiring}), inputs, context)
    stage.type_name = kind
    stage.stream = stage.describe()
    return stage
