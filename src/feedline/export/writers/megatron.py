"""`OUTPUT-00000.bin` and `.idx`, with a document for each row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from feedline.builder import Graph
from feedline.data.columns import Table
from feedline.data.fields import INTEGERS
from feedline.data.offsets import Array, Ints
from feedline.export.parts import Part, Receipt
from feedline.export.writers._base import Format, Unfit, numbered
from feedline.formats.tokens.megatron import PairWriter

_NARROW, _WIDE = 2**16, 2**31


class Writer(Format):
    names = r".*\.(bin|idx)"
    keeps = ("input_ids",)
    advice = "A tokenize stage makes input_ids from text."

    def check(self, graphs: Sequence[Graph]) -> None:
        for graph in graphs:
            self.need(graph, "input_ids")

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
        self,
        graph: Graph,
        part: Part,
        pieces: Iterator[tuple[Array, Ints]],
        folder: Path,
        receipt: Receipt,
    ) -> None:
        data, index = (folder / f"{numbered(part)}{end}" for end in (".bin", ".idx"))
        dtype, count = "int32" if _large_vocabulary(graph) else "uint16", 0
        with data.open("w+b") as tokens_out, index.open("wb") as index_out:
            writer = PairWriter(tokens_out, index_out, dtype)
            for tokens, lengths in pieces:
                if dtype == "uint16" and tokens.dtype == np.int32:
                    writer.widen(dtype := "int32")
                writer.add(tokens, lengths)
                count += len(tokens)
            writer.finish()
        receipt.facts = {"tokens": count, "dtype": dtype}


def _large_vocabulary(graph: Graph) -> bool:
    """Whether a tokenizer could give a wide id. All files then agree, which merging needs."""
    return any(getattr(stage, "vocabulary", 0) > _NARROW for stage in graph.stages)
