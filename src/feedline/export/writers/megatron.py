"""`OUTPUT-00000.bin` and `.idx`, with a document for each row."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from feedline.contract import Stage, register
from feedline.contract.order import feeding
from feedline.contract.writer import Part, Unfit, Writer
from feedline.data.columns import Table
from feedline.data.fields import INTEGERS
from feedline.data.offsets import Array, Ints
from feedline.formats.tokens.megatron import PairWriter

_NARROW, _WIDE = 2**16, 2**31


@register("megatron")
class Megatron(Writer):
    rows_per_file = 1_000_000
    names = r".*\.(bin|idx)"
    keeps = ("input_ids",)
    advice = "A tokenize stage makes input_ids from text."

    def check(self, parts: Mapping[str, Iterable[Part]]) -> None:
        self.need("input_ids")

    def encode(self, table: Table, numbers: Ints) -> tuple[Array, Ints]:
        column = self.numbers(table, "input_ids")
        if len(column.field.shape) != 1 or column.field.dtype not in INTEGERS:
            raise Unfit(f"input_ids must be a sequence of integers, but is {column.field}")
        tokens = column.flat()
        if tokens.dtype != np.uint16:
            low, high = int(tokens.min(initial=0)), int(tokens.max(initial=0))
            if low < 0 or high >= _WIDE:
                raise Unfit(
                    f"the token id {low if low < 0 else high} is out of range: a Megatron file "
                    f"holds ids from 0 to {_WIDE - 1}"
                )
            tokens = tokens.astype(np.uint16 if high < _NARROW else np.int32, copy=False)
        return tokens, column.lengths

    def write(
        self, part: Part, pieces: Iterator[tuple[Array, Ints]], folder: Path
    ) -> dict[str, Any]:
        data, index = (folder / f"{part.name}{end}" for end in (".bin", ".idx"))
        dtype, count = "int32" if _large_vocabulary(self.outputs[part.output]) else "uint16", 0
        with data.open("w+b") as tokens_out, index.open("wb") as index_out:
            writer = PairWriter(tokens_out, index_out, dtype)
            for tokens, lengths in pieces:
                if dtype == "uint16" and tokens.dtype == np.int32:
                    writer.widen(dtype := "int32")
                writer.add(tokens, lengths)
                count += len(tokens)
            writer.finish()
        return {"tokens": count, "dtype": dtype}


def _large_vocabulary(stage: Stage) -> bool:
    """Whether a tokenizer could give a wide id. All files then agree, which merging needs."""
    return any(getattr(each, "vocabulary", 0) > _NARROW for each in feeding(stage))
