from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import pydantic

from feedline.contract import Chunk, Count, InputConfig, Layout, Stream, Target, register
from feedline.contract.bad_samples import where
from feedline.contract.hooks import Demands
from feedline.contract.masks import DropsPadding
from feedline.contract.neighbours import later, makes_labels
from feedline.contract.options import imported
from feedline.contract.upstream import Lookups
from feedline.data.columns import Spans, Table
from feedline.data.fields import ANY, Fields, find, holds_ids, prefix_of
from feedline.data.offsets import Array
from feedline.data.per_token import IGNORE, bears_on_loss, flags, ids_by_field
from feedline.data.values import numeric, without_nulls
from feedline.errors import DataError
from feedline.stages.transforms._masking import Masking

Dtype = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
]

# Keys that a batch may gain, and that options may therefore name though no input has them.
_MADE = ("source_id", "is_filler", "position_ids", "segment_ids")
_FLAT = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


@register("collate")
class Collate(Lookups, DropsPadding, Demands):
    """Choose what a batch holds and how it is padded. It may come before or after batching.

    Fields that are not kept are never read or computed.
    """

    class Config(InputConfig):
        keep: list[str] | None = pydantic.Field(
            None, min_length=1, description="The fields to deliver. Default: all."
        )
        pad: int | float | dict[str, int | float] | None = pydantic.Field(
            None,
            description="The value to pad with: a number for all fields but labels, masks and "
            "positions, or a map by field, whose fields then count as variable in length.",
        )
        side: Literal["right", "left"] | None = pydantic.Field(
            None, description="Where the padding goes. Default: right."
        )
        dtypes: dict[str, Dtype] = pydantic.Field(
            {},
            description="The type to deliver each named field in. Stored numbers with nulls "
            "become a tensor too, and a sample with a null is then bad.",
        )
        labels: Literal["copy", "shift"] | None = pydantic.Field(
            None,
            description="Make labels from input_ids, unless there are some. copy is for models "
            "that shift them themselves; shift lines each token up with the next.",
        )
        mask: str | None = pydantic.Field(
            None,
            min_length=1,
            description="A per-token field, such as completion_mask. Labels are -100 where it is "
            "0, also if pack or keep leaves it out.",
        )
        source_ids: bool = pydantic.Field(
            False,
            description="Add source_id, an index into loader.sources, for each row or packed "
            "token.",
        )
        vocab_size: Count | None = pydantic.Field(
            None, description="Treat a sample with a token id of this or more as bad."
        )
        fn: Target | None = pydantic.Field(
            None, description="module:function, given a list of samples, which returns the batch."
        )

        @pydantic.model_validator(mode="after")
        def _check_function(self) -> Self:
            if self.fn and (self.pad is not None or self.side):
                raise ValueError("fn makes the batch itself, so pad and side would do nothing")
            return self

    kind = "transform"
    planned = False
    examples = ({"keep": ["input_ids"], "labels": "shift"}, {"pad": 1, "side": "left"})

    _function: _Function | None = None

    def describe(self) -> Stream:
        stream, config = self.inputs[0].stream, self.config
        fields = stream.fields
        if config.keep is not None:
            made = [name for name in config.keep if name not in fields and self._is_made(name)]
            fields = {
                name: self.need(name, "keep", at)
                for at, name in enumerate(config.keep)
                if name not in made
            }
            if made and ANY in stream.fields:
                fields[ANY] = stream.fields[ANY]
        if not fields:
            raise self.fault("bad-value", "keeps none of its input's fields", "", "keep")
        self._check_named(fields)
        self._filled = {
            name: replace(filled, clash=fields[name].clash, computed_by=fields[name].computed_by)
            for name in config.dtypes
            if name in fields and (filled := fields[name].filled)
        }
        fields = {**fields, **self._filled} if self._filled else fields
        self._check_later()
        self._dropped = any(
            prefix_of(name, "attention_mask") is not None and not find(fields, name)
            for name in stream.fields
        )
        self._masking = Masking(self, fields) if config.mask else None
        self._made = self._masking.made if self._masking else {}
        return replace(stream, fields={**fields, **self._made} if self._made else fields)

    def drops_padding(self) -> bool:
        return self._dropped

    def demand(self, names: set[str]) -> set[str]:
        if self.config.keep is not None and ANY in names:
            names = set(self.stream.fields)
        return set(map(self._origin, names))

    def sizes(self, chunk: Chunk, name: str) -> Array:
        return self.upstream.sizes(chunk, self._origin(name))

    def open(self) -> None:
        self._check_left_out()
        if self.config.fn is not None:
            self._function = _Function(imported(self, self.config.fn, "fn"), str(self))

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        keep = self.config.keep
        if names is None and keep is not None and ANY not in self.stream.fields:
            names = list(self.stream.fields)
        if self._masking and (names is None or any(n.endswith("labels") for n in names)):
            table = self._masking.read(chunk, names)
        else:
            table = self.upstream.read(chunk, names)
        if names is None and keep is not None:
            if lacking := self.stream.fields.keys() - {ANY, *table}:
                raise DataError(f'{self}: the sample has no field "{min(lacking)}"')
            table = {name: table[name] for name in (*keep, *self._made) if name in table}
        for name in self._filled.keys() & table.keys():
            table = {**table, name: without_nulls(table[name], self._filled[name], name)}
        if self.config.vocab_size is not None:
            self._check_ids(table)
        if self.config.labels == "shift" and chunk.packs is None:
            self._check_shifted(chunk, table)
        return table

    def layout(self, layout: Layout) -> Layout:
        config = self.config
        pads = config.pad if isinstance(config.pad, dict) else {ANY: config.pad}
        pads = {name: value for name, value in pads.items() if value is not None}
        return replace(
            layout,
            variable=tuple(dict.fromkeys([*layout.variable, *(n for n in pads if n != ANY)])),
            pad_values={**layout.pad_values, **pads},
            pad_left=layout.pad_left if config.side is None else config.side == "left",
            dtypes={**layout.dtypes, **config.dtypes},
            labels=config.labels or layout.labels,
            source_ids=config.source_ids or layout.source_ids,
            function=self._function or layout.function,
        )

    def _origin(self, name: str) -> str:
        """Name the input's field that this one is made of."""
        return name.removesuffix("labels") + "input_ids" if name in self._made else name

    def _check_left_out(self) -> None:
        """Warn if labels will be made for all tokens, though the data says which to train on."""
        known, keep = self.inputs[0].stream.fields, self.config.keep
        if keep is None or self.config.mask or not makes_labels(self):
            return
        for name, ids in ids_by_field(tuple(known)).items():
            labels = ids.replace("input_ids", "labels")
            stored = labels in keep and labels in known
            lost = name not in keep and ids in keep and len(known[name].shape) == 1
            if lost and bears_on_loss(name) and not stored:
                message = f'leaves out "{name}", so labels are made for every token'
                way = f'add "{name}" to keep' if name == labels else f"set mask: {name}"
                help = f"{way}; or, if this is meant, leave it out with `fields` on the source"
                self.warn("dropped-mask", message, help, "keep")

    def _check_later(self) -> None:
        chosen = self.config.model_dump(exclude_defaults=True).keys() - {"input"}
        after = next((each for each in later(self) if each.type_name == "map"), None)
        if after and not (chosen and chosen <= {"keep", "vocab_size", "mask"}):
            message = (
                f'makes batches only after the map "{after.name}", which is therefore given '
                "samples with no padding, and none of the labels or masks that are made"
            )
            help = f'move "{after.name}" before it; change finished batches in the training loop'
            self.warn("map-after-collate", message, help)

    def _is_made(self, name: str) -> bool:
        fields = self.inputs[0].stream.fields
        if name in _MADE + _FLAT or prefix_of(name, "attention_mask") is not None:
            return True
        if prefix_of(name, "labels") is not None:
            return bool(self.config.labels)
        return name.endswith("_length") and bool({name[:-7], ANY} & fields.keys())

    def _check_named(self, fields: Fields) -> None:
        config = self.config
        for option in ("pad", "dtypes"):
            names = getattr(config, option)
            for name in names if isinstance(names, dict) else ():
                if name in fields or not self._is_made(name):
                    found = self.need(name, option, name)
                    if config.keep is not None and name not in config.keep:
                        message = f'sets {option} for "{name}", which it does not keep'
                        raise self.fault("bad-field", message, "add it to keep", option, name)
                    asked = found.filled and name in config.dtypes
                    if found.kind not in ("array", "unknown") and not asked:
                        message = f'cannot set {option} for "{name}", which is {found}'
                        help = "only numbers become tensors"
                        raise self.fault("bad-field", message, help, option, name)
        has_ids = ANY in fields or any(prefix_of(n, "input_ids") is not None for n in fields)
        for option in ("labels", "vocab_size"):
            if getattr(config, option) and not has_ids:
                help = "put a tokenize or rename stage before it, and keep input_ids"
                raise self.fault("unknown-field", f"needs input_ids for {option}", help, option)

    def _check_shifted(self, chunk: Chunk, table: Table) -> None:
        for name, column in table.items():
            if (prefix := prefix_of(name, "labels")) is None:
                continue
            labels, ids = flags(column), flags(table.get(f"{prefix}input_ids"))
            if labels is None or ids is None:
                continue
            # Null labels are empty here, and are made later.
            if len(odd := ((labels.lengths != ids.lengths) & (labels.lengths > 0)).nonzero()[0]):
                sample = where(self, chunk.lowered("samples"), int(odd[0]))
                message = f'shifts "{name}", which is not as long as its ids in {sample}'
                help = "store a label for each token, with -100 where nothing is learnt"
                self.warn("unaligned-labels", message, help, "labels")

    def _check_ids(self, table: Table) -> None:
        size = self.config.vocab_size
        for name, column in table.items():
            if not holds_ids(name):
                continue
            spans = column if isinstance(column, Spans) else numeric(column)
            ids = None if spans is None else spans.flat()
            if ids is None or not ids.size or (int(ids.min()) >= 0 and int(ids.max()) < size):
                continue
            odd = ids[(ids < 0) | (ids >= size)].astype("int64")
            odd = odd if prefix_of(name, "labels") is None else odd[odd != IGNORE]
            if len(odd):
                raise DataError(
                    f'{self}: "{name}" holds the id {odd[0]}, which is outside vocab_size {size}. '
                    "Check the tokenizer, and the type that the data is read as."
                )


@dataclass(frozen=True)
class _Function:
    """Equal for the same function, so that inputs which each name it can share batches."""

    call: Callable[[list[dict[str, Any]]], Any]
    stage: str = field(compare=False)

    def __call__(self, samples: list[dict[str, Any]]) -> Any:
        try:
            return self.call(samples)
        except Exception as error:
            raise DataError(f"{self.stage} raised {type(error).__name__}: {error}") from error
