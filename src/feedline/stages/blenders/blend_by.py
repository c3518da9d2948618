from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, Self, cast

import numpy as np
import pydantic

from feedline.contract import (
    Chunk,
    InputConfig,
    Lookups,
    Stage,
    State,
    Step,
    Stream,
    add_drops,
    register,
)
from feedline.contract.hooks import Draws
from feedline.contract.options import need_key
from feedline.contract.order import feeding
from feedline.data.offsets import Ints
from feedline.errors import suggest
from feedline.stages.blenders._values import ValueReader, Values
from feedline.stages.blenders.blend import Blend
from feedline.stages.mixers._weighted import WeightedMixer

_BLENDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in Blend.Config.model_fields.items()
    if name != "inputs"
}
_Options: Any = pydantic.create_model("_Options", __base__=InputConfig, **_BLENDS)


@register("blend_by")
class BlendBy(Draws, WeightedMixer):
    """`blend` over the values of a field, such as a language, as if each were an input.

    With no weights, all values are equal; or, with temperature, weighted by size. Each value's rows
    are listed once, in the cache, and are shuffled as the source's `shuffle` says.
    """

    class Config(_Options):
        key: str = pydantic.Field(description="The field whose values are mixed.")
        weights: dict[str, pydantic.NonNegativeFloat] = pydantic.Field(
            {}, description="The text of each value, with its weight."
        )
        others: Literal["error", "drop"] = pydantic.Field(
            "error", description="What to do about a value that the weights do not name."
        )

        @pydantic.model_validator(mode="after")
        def _check_as_blend(self) -> Self:
            try:
                _blend_options(self, [""])
            except pydantic.ValidationError as error:
                raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
            return self

    kind = "blender"
    accepts = ("samples",)
    editable = Blend.editable - {"inputs"} | {"others"}
    examples = tuple({**each, "key": "label"} for each in Blend.examples)

    _values: Values | None = None

    def describe(self) -> Stream:
        need_key(self, self.config.key, "key")
        if self.config.unit == "tokens":
            self.need(self.config.length_field, "length_field")
        for stage in feeding(self.inputs[0]):
            self._check(stage)
        return replace(self._blend.stream, fields=self.inputs[0].stream.fields)

    def asks(self) -> Collection[str]:
        return [self.config.key, *self._blend.asks()]

    def open(self) -> None:
        config, self._values = self.config, Values(self, self.config.key)
        found, blend = self._values.numbers, self._blend
        if not found:
            raise self.fault("empty-input", "has no samples", "check its path and filters", "input")
        for at, name in enumerate(blend.weighted()):
            if name not in found and blend.needs_items(at):
                message = f'has a weight for "{name}", but no sample has that "{config.key}"'
                help = suggest(name, found, "Values")
                raise self.fault("unknown-value", message, help, "weights", name)
        if self._unweighted and config.others == "error":
            names = ", ".join(f'"{name:.40}"' for name in self._unweighted[:10])
            message = f'has no weight for these values of "{config.key}": {names}'
            message += ", ..." * (len(self._unweighted) > 10)
            help = "give each a weight, or set others: drop"
            raise self.fault("unweighted-value", message, help, "weights")
        self._blend.open()

    def signature(self) -> dict[str, Any]:
        return super().signature() | {"rows_by_value": self._lists.digest}

    def weighted(self) -> list[str]:
        return self._blend.weighted()

    def passes(self, index: int) -> None:
        return None

    def needs_items(self, index: int) -> bool:
        return True

    def parts(self) -> Mapping[str, int]:
        return {name: len(self._lists.rows(name)) for name in self._lists.numbers}

    def parts_of(self, samples: Chunk) -> Ints:
        return self._lists.of(samples)

    def candidates(self) -> Iterator[Chunk]:
        return self._blend.candidates()

    def start(self, previous: State | None) -> State:
        at = np.zeros(len(self._lists.numbers), np.int64)
        drawn = previous["drawn"] if previous else 0
        return {**self._blend.start(previous), "at": at, "drawn": drawn, "begun": False}

    def plan(self, step: Step, count: int) -> Chunk | None:
        blend, values, inputs = self._blend, self._lists, step.inputs
        if not step.state["begun"] and step.lane == 0:
            lost = sum(len(values.rows(name)) for name in self._unweighted)
            unweighted = {(self.name, "unweighted"): (lost, self._lost_tokens())} if lost else {}
            step.dropped = add_drops(step.dropped, values.dropped, unweighted)
        step.inputs = _Readers(values, step, blend)
        chunk = blend.plan(step, count)
        # The planner moves the stage's real input on by these readers, and that stays unread.
        step.inputs, step.state["begun"] = inputs, True
        step.state["drawn"] += len(chunk or ())
        return chunk

    def edit(self, before: Self, state: State, rest: Chunk) -> Chunk:
        return self._blend.edit(before._blend, state, rest)

    @property
    def _lists(self) -> Values:
        assert self._values is not None
        return self._values

    @property
    def _unweighted(self) -> list[str]:
        named = set(self.weighted())
        return [name for name in self._lists.numbers if name not in named]

    def _lost_tokens(self) -> int:
        if "input_ids" not in self.stream.fields:
            return 0
        chunks = (chunk for name in self._unweighted for chunk in self._lists.chunks(name))
        return sum(int(self.upstream.tokens(chunk).sum()) for chunk in chunks)

    @property
    def _blend(self) -> Blend:
        # Kept with what it came from, since a variant with other options copies all attributes.
        config, values, made = self.config, self._values, vars(self).get("_made")
        if made is None or made[0] is not config or made[1] is not values:
            passes = config.max_passes if isinstance(config.max_passes, dict) else ()
            options = _blend_options(config, [*(values.numbers if values else ())] or ["", *passes])
            inputs = [_Value(name, self, values) for _, name in options.wires()]
            blend = _Mix(self.name, options, inputs, self.context)
            blend.type_name = self.type_name
            blend.stream, blend.upstream = blend.describe(), self.upstream
            made = self._made = config, values, blend
        made[2].steered = self.steered
        return cast(Blend, made[2])

    def _check(self, stage: Stage) -> None:
        """Refuse what gives a row twice, or an order that the lists of rows would lose."""
        whole = stage.type_name == "concat" and stage.config.on_exhausted == "continue"
        if not stage.inputs and (stage.stream.unsized or stage.stream.streamed):
            message = f'lists the rows of each value, but "{stage.name}" can only be read in order'
            help = "use an indexed source, or blend a stream for each value"
        elif stage.planned and getattr(stage, "random", False):
            message = f'lists the rows of each value once, but "{stage.name}" draws at random'
            help = "put the random transform after this stage"
        elif stage.kind in ("source", "transform") or stage.type_name == "filter" or whole:
            return
        else:
            message = f"draws rows by number, which would undo {stage}"
            help = "put that after this stage: only transforms, filter and concat may come before"
        raise self.fault("needs-rows", message, help, "input")


class _Value(Lookups, Stage):
    """One value's samples, as an input of the blend."""

    def __init__(self, name: str, owner: Stage, values: Values | None) -> None:
        super().__init__(name, None, (), owner.context)
        self.upstream, self._values = owner.upstream, values
        self.stream = replace(
            owner.inputs[0].stream, size=len(values.rows(name)) if values else None
        )

    def candidates(self) -> Iterator[Chunk]:
        return self._values.chunks(self.name) if self._values else iter(())


class _Mix(Blend):
    def _measure(self, at: int) -> float:
        value = cast(_Value, self.inputs[at])
        if not self.asks():
            return value.stream.size or 0
        return sum(float(self.amounts(value, chunk).sum()) for chunk in value.candidates())


class _Readers(dict[int, Any]):
    def __init__(self, values: Values, step: Step, blend: Blend) -> None:
        self._values, self._step, self._blend = values, step, blend

    def __missing__(self, at: int) -> ValueReader:
        name, passes = self._blend.inputs[at].name, self._blend.passes(at)
        self[at] = reader = ValueReader(self._values, self._step, name, passes)
        return reader


def _blend_options(config: Any, values: list[str]) -> Any:
    options = config.model_dump(include=set(_BLENDS), exclude_unset=True)
    weights = config.weights or (config.schedule and config.schedule[0].weights)
    return Blend.Config.model_validate(options | {"inputs": list(weights or values)})
