"""Lay out rows as batches: stacking, padding and masks. No value is copied here."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.batching.delivery import Block, Slab
from feedline.batching.token_fields import IGNORE, flat_boundaries, with_token_fields
from feedline.data import offsets
from feedline.data.chunk import Chunk
from feedline.data.columns import CODES, Spans, Table, take, to_list
from feedline.data.fields import ANY, INTEGERS, TOKENS, holds_ids, prefix_of
from feedline.data.offsets import Ints, Mask
from feedline.data.stream import Layout
from feedline.errors import DataError

# Beside input_ids, these are taken to match it, and so need no length of their own.
_COMPANIONS = ("labels", "loss_mask", "attention_mask", "token_type_ids", "position_ids")


def collate(
    table: Table, chunk: Chunk, layout: Layout, varies: Callable[[str], bool], filler: Mask | None
) -> Block:
    """Return the block of a chunk's items. `varies` tells which fields are of variable length."""
    made = with_token_fields(table, chunk, layout, filler)
    return _Collator(made, table.keys(), chunk, layout, varies).block(filler)


def _with_tensors(values: list[Any]) -> list[Any]:
    """Arrays that cannot be stacked, such as images of several sizes, are tensors in a list."""
    if np.ndarray not in set(map(type, values)):
        return values
    import torch

    return [
        torch.from_numpy(np.array(each, each.dtype.name, order="C"))
        if type(each) is np.ndarray and each.dtype.name in CODES
        else each
        for each in values
    ]


class _Collator:
    def __init__(
        self, table: Table, read: Any, chunk: Chunk, layout: Layout, varies: Callable[[str], bool]
    ) -> None:
        self.table, self.read, self.chunk = table, read, chunk
        self.layout, self.varies = layout, varies
        self.batched = chunk.batches is not None
        self.bounds: Ints = np.arange(len(chunk) + 1) if chunk.batches is None else chunk.batches
        self.rows = offsets.sizes(self.bounds)
        self.out: dict[str, Slab | list[Any]] = {}

    def block(self, filler: Mask | None) -> Block:
        for name, column in self.table.items():
            if name == self.layout.single:
                self.out[name] = to_list(take(column, self.bounds[:-1]))
            elif isinstance(column, Spans):
                self._numbers(name, self._typed(name, column))
            elif self.batched:
                ends, column = self.bounds.tolist(), _with_tensors(column)
                self.out[name] = [column[a:b] for a, b in itertools.pairwise(ends)]
            else:
                self.out[name] = _with_tensors(column)
        if self.layout.boundaries == "flat":
            spans, counts, longest = flat_boundaries(self.chunk, self.bounds, self.layout)
            for side in "qk":
                self.out[f"cu_seq_lens_{side}"] = Slab(spans, counts[:, None])
            self.out.update(max_length_q=longest, max_length_k=longest)
        if filler is not None:
            self._numbers("is_filler", Spans.of(offsets.sums(filler, self.chunk.packs) > 0))
        return self.out

    def _typed(self, name: str, column: Spans) -> Spans:
        dtype = column.field.dtype
        # Torch can do next to nothing with the wider unsigned types.
        if dtype in ("uint16", "uint32") or (dtype in INTEGERS and holds_ids(name)):
            dtype = "int64"
        try:
            return column.cast(self.layout.dtypes.get(name, dtype))
        except DataError as error:
            raise DataError(f'field "{name}": {error}') from None

    def _numbers(self, name: str, column: Spans) -> None:
        shape = column.field.shape
        if not shape:
            self.out[name] = Slab(column, self.rows[:, None]) if self.batched else column.tolist()
            return
        lengths, packed = column.lengths, self.chunk.packs is not None
        if self.layout.boundaries == "flat":
            self.out[name] = Slab(
                column, self._shapes(offsets.sums(lengths, self.bounds), shape, 1)
            )
            return
        longest = (
            np.maximum.reduceat(lengths, self.bounds[:-1])
            if shape[0] is None or packed
            else np.full(len(self.rows), shape[0])
        )
        source = name if name in self.read else name.removesuffix("labels") + "input_ids"
        padded = self.layout.padded if packed else self.batched and self.varies(source)
        if padded and packed:
            longest = np.maximum(longest, self.layout.width or 0)
        elif padded and self.layout.multiple > 1 and self._measured(name):
            longest = -(-longest // self.layout.multiple) * self.layout.multiple
        pads = np.repeat(longest, self.rows) - lengths if padded else None
        if not padded and longest @ self.rows != lengths.sum():
            raise DataError(
                f'field "{name}" had one length in the first samples, but here has several. To '
                f"have it padded, add a collate stage with pad: {{{name}: 0}}."
            )
        shapes, left = self._shapes(longest, shape), self.layout.pad_left
        self.out[name] = Slab(column, shapes, pads, self._pad(name, column) if padded else 0, left)
        if not padded or self.layout.boundaries:
            return
        if (prefix := prefix_of(name, "input_ids")) is not None:
            if (mask := f"{prefix}attention_mask") not in self.table:
                ones = self._typed(mask, Spans.made(TOKENS, 1, lengths))
                self.out[mask] = Slab(ones, shapes[:, : 1 + self.batched], pads, 0, left)
        elif not self._aligned(name) and f"{name}_length" not in self.table:
            self._numbers(f"{name}_length", self._typed(f"{name}_length", Spans.of(lengths)))

    def _pad(self, name: str, column: Spans) -> float:
        chosen, dtype = self.layout.pad_values, column.field.dtype
        if name in chosen:
            pad = chosen[name]
        elif prefix_of(name, "labels") is not None:
            pad = IGNORE
        elif name not in self.read or any(prefix_of(name, r) is not None for r in _COMPANIONS):
            pad = -(name == "source_id")
        else:
            pad = chosen.get(ANY, 0)
        if pad and "float" not in dtype:
            low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if not low <= pad <= high or pad != int(pad):
                raise DataError(
                    f'field "{name}" is {dtype}, which cannot hold the pad value {pad}. Set pad '
                    "or dtypes for it on a collate stage."
                )
        return pad

    def _aligned(self, name: str) -> bool:
        if name in self.layout.aligned or name not in self.read:
            return True
        prefixes = (prefix_of(name, role) for role in _COMPANIONS)
        return any(each is not None and f"{each}input_ids" in self.table for each in prefixes)

    def _measured(self, name: str) -> bool:
        return name in self.layout.lengths or holds_ids(name) or self._aligned(name)

    def _shapes(self, widths: Ints, shape: tuple[int | None, ...], rows: int = 0) -> Ints:
        shapes = np.empty((len(widths), len(shape) + 1), np.int64)
        shapes[:, 0], shapes[:, 1] = rows or self.rows, widths
        shapes[:, 2:] = [size or 0 for size in shape[1:]]
        return shapes if self.batched or rows else shapes[:, 1:]
