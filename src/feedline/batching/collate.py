"""From the columns that were read to batches: stacking, padding and masks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from feedline.batching.alignment import with_alignment
from feedline.batching.branches import Branch
from feedline.batching.delivery import Block, Delivery, Slab, bytes_in
from feedline.batching.filler import sound_rows
from feedline.batching.pictures import is_picture, stacked
from feedline.batching.shapes import row_bounds, shapes
from feedline.batching.token_fields import (
    LostMask,
    check_packed,
    flat_boundaries,
    with_token_fields,
)
from feedline.contract.masks import DropsPadding, lost_mask
from feedline.contract.order import feeding
from feedline.contract.stage import Stage
from feedline.contract.stalls import watched
from feedline.data import columns, offsets
from feedline.data.chunk import LENGTH, Chunk
from feedline.data.columns import CARRIERS, CODES, Column, Spans, Table, bits, take, to_list
from feedline.data.copies import copied
from feedline.data.fields import ANY, INTEGERS, TOKENS, Field, find, holds_ids, prefix_of
from feedline.data.offsets import Ints, Mask
from feedline.data.per_token import IGNORE, ids_by_field
from feedline.data.stream import Layout
from feedline.data.values import alike, numeric, sizes_of
from feedline.data.widths import widths_of
from feedline.errors import DataError
from feedline.util.threads import new_lock

# Beside input_ids, these are taken to match it, and so need no length of their own.
_COMPANIONS = ("labels", "loss_mask", "attention_mask", "token_type_ids", "position_ids")
_PLAIN = Layout()
_PROBED = 32


class Batcher:
    def __init__(self, output: Stage, branch: Branch, delivery: Delivery) -> None:
        self._output, self._branch, self._delivery = output, branch, delivery
        self._varies: dict[str, bool] = {}
        self._probes: list[Table] | None = None
        self._lock = new_lock()
        stages = list(feeding(output))
        self._collating = next((each for each in stages if each.type_name == "collate"), output)
        self._droppers = [each for each in stages if isinstance(each, DropsPadding)]
        self._packed: set[str] = set()
        """The fields that pack gave, if a transform follows it."""
        for stage in stages:
            if stage.kind == "transform" and stage.type_name not in ("collate", "rename"):
                packs = (each for each in feeding(stage) if each.stream.level == "rows")
                self._packed.update(*(p.stream.fields for p in packs if p.kind == "bucketizer"))

    def batches(self, table: Table, chunk: Chunk) -> tuple[list[Any], int]:
        """Return a batch for each item, and about how many bytes they hold."""
        layout = self._branch.layout
        loose = [
            name
            for name, column in table.items()
            if name not in layout.carried
            if (isinstance(column, list) and self._field(name).kind in ("array", "unknown"))
            or (is_picture(name, layout) and self._field(name).is_ragged)
        ]
        for name in [] if len(chunk) == 1 or layout.function else loose[:]:
            if is_picture(name, layout) or (column := alike(to_list(table[name]))) is None:
                break
            table = {**table, name: column}
            loose.remove(name)
        if len(chunk) > 1 and (loose or layout.function):
            # Typed batch by batch, so that no batch depends on which were fetched beside it.
            found = []
            for at, ends in enumerate(pairwise(row_bounds(chunk).tolist())):
                own = {name: columns.take(each, np.arange(*ends)) for name, each in table.items()}
                found.append(self.batches(own, chunk[at : at + 1]))
            return [batch for (batch,), _ in found], sum(size for _, size in found)
        for name in loose:
            if self._holds_objects(name, table[name]):
                continue
            typed: Any = stacked if is_picture(name, layout) else numeric
            table = {**table, name: typed(table[name]) or table[name]}
        if self._packed and chunk.packs is not None and layout.lengths:
            check_packed(table, chunk, layout, self._packed)
        lost = partial(self._lost_mask, chunk)
        if layout.function:
            # It is given the samples as an output with no batching would give them.
            rows = chunk.lowered("rows")
            table = {n: c if isinstance(c, Spans) else [*map(copied, c)] for n, c in table.items()}
            block = _Collator(
                table, rows, replace(layout, single=None), self._is_variable, lost
            ).block()
            with watched(self._collating, chunk):
                made = layout.function(Delivery().send(block, len(rows)))
            return [self._delivery.move(made)], 0
        block = _Collator(table, chunk, layout, self._is_variable, lost).block()
        return self._delivery.send(block, len(chunk)), _size(block, table)

    def _lost_mask(self, chunk: Chunk, ids: str, lengths: Ints) -> Spans | None:
        if not any(each.drops_padding() for each in self._droppers):
            return None
        name = ids.removesuffix("input_ids") + "attention_mask"
        return lost_mask(self._output, chunk, ids, lengths, chunk.extras.get("filler"), [name])

    def _field(self, name: str) -> Field:
        return find(self._branch.fields, name) or Field()

    def _is_variable(self, name: str) -> bool:
        layout, known = self._branch.layout, self._field(name)
        if is_picture(name, layout):
            return False
        if known.is_ragged or name in (*layout.lengths, *layout.aligned, *layout.variable):
            return True
        if known.kind != "unknown" or holds_ids(name):
            return known.kind == "unknown"
        # Nothing declares it, and the keys must not vary: the first samples decide.
        with self._lock:
            if name not in self._varies:
                seen = self._first_values(name)
                listed = any(isinstance(each, list) and isinstance(each[0], list) for each in seen)
                lengths = set()
                for each in seen:
                    with suppress(DataError):  # Such as the None of a sample with no picture.
                        lengths.add(sizes_of(each, name)[0])
                self._varies[name] = listed or len(lengths) > 1
            return self._varies[name]

    def _holds_objects(self, name: str, column: Column) -> bool:
        """Empty lists would pass for numbers, so the first samples tell what they stand for."""
        if isinstance(column, Spans) or any(type(each) is not list or each for each in column):
            return False
        seen = self._first_values(name) if self._field(name).kind == "unknown" else ()
        lists = (each for each in seen if isinstance(each, list) and each[0] is not None)
        return any(numeric(each) is None for each in lists)

    def _first_values(self, name: str) -> list[Column]:
        with self._lock:
            if self._probes is None:
                rows = sound_rows(self._output, self._branch, mend=True)
                self._probes = list(islice(rows, _PROBED))
            return [table[name] for table in self._probes if name in table]


def _size(block: Block, table: Table) -> int:
    size = 0
    for name, value in block.items():
        if isinstance(value, Slab):
            size += (
                int(value.shapes.prod(axis=1).sum()) * CARRIERS[value.spans.field.dtype].itemsize
            )
        elif not isinstance(column := table.get(name, []), Spans):
            some = column[:16]
            sizes = (bytes_in(each, 0) for each in some)
            # Twice over, for smaller blocks: glibc hands a thread's heap beyond 64 MB back to the
            # system as soon as it is free, and each block would fault it in again.
            size += 2 * (sum(sizes) // max(len(some), 1) + 64) * len(column)
    return size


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
    """Lays out a chunk's items as a block. No value is copied here."""

    def __init__(
        self,
        table: Table,
        chunk: Chunk,
        layout: Layout,
        varies: Callable[[str], bool],
        lost: LostMask,
    ) -> None:
        self.table = with_token_fields(table, chunk, layout, lost)
        self.read, self.chunk = table, chunk
        self.layout, self.varies, self.lost = layout, varies, lost
        self.ids = ids_by_field(tuple(self.table), layout.lengths)
        self.batched = chunk.batches is not None
        self.bounds = row_bounds(chunk)
        self.rows = offsets.sizes(self.bounds)
        self.out: dict[str, Slab | list[Any]] = {}
        self.widths = widths_of(chunk)
        if layout.align > 1:
            self.table, self.chunk = with_alignment(self.table, chunk, layout, self._typed_pad)

    def block(self) -> Block:
        for name, column in self.table.items():
            if name in self.layout.carried and isinstance(column, list):
                column = [_with_tensors(each) if type(each) is list else each for each in column]
            if name in self.layout.dtypes and isinstance(column, list):
                column = [self._typed_alone(name, each) for each in column]
            if name == self.layout.single:
                self.out[name] = to_list(take(column, self.bounds[:-1]))
            elif isinstance(column, Spans):
                self._numbers(name, self._typed(name, column))
            elif self.batched:
                ends, column = self.bounds.tolist(), _with_tensors(column)
                self.out[name] = [column[a:b] for a, b in pairwise(ends)]
            else:
                self.out[name] = _with_tensors(column)
        if self.layout.boundaries == "flat":
            spans, counts, longest = flat_boundaries(self.chunk, self.bounds, self.layout)
            for side in "qk":
                self.out[f"cu_seq_lens_{side}"] = Slab(spans, counts[:, None])
            self.out.update(max_length_q=longest, max_length_k=longest)
        if (filler := self.chunk.extras.get("filler")) is not None:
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

    def _typed_alone(self, name: str, value: Any) -> Any:
        """Give an array its type where it is delivered in a list, as beside a None."""
        if type(value) is list and name in self.layout.carried:
            return [self._typed_alone(name, each) for each in value]
        if not getattr(value, "ndim", 0) or (spans := numeric([value])) is None:
            return value
        import torch

        spans = self._typed(name, spans)
        return torch.from_numpy(spans.flat()).view(getattr(torch, spans.field.dtype))

    def _numbers(self, name: str, column: Spans) -> None:
        shape = column.field.shape
        if not shape:
            self.out[name] = Slab(column, self.rows[:, None]) if self.batched else column.tolist()
            return
        lengths, packed = column.lengths, self.chunk.packs is not None
        if self.layout.boundaries == "flat":
            self.out[name] = Slab(
                column, self._axes(*shapes(self.layout, lengths, self.bounds), shape)
            )
            return
        padded, per_token = self._padded(name), self._per_token(name, lengths)
        like_tokens = padded and self._measured(name)
        layout = self.layout if like_tokens else _PLAIN
        widths = shapes(layout, lengths, self.bounds, self.widths)[1]
        if per_token is not None and not like_tokens:
            # Batch by batch, so that none depends on which were fetched beside it.
            alike = np.logical_and.reduceat(per_token, self.bounds[:-1])
            full = shapes(self.layout, lengths, self.bounds, self.widths)[1]
            widths = np.where(alike, full, widths)
        uneven = not padded and widths @ self.rows != lengths.sum()
        if (
            uneven
            and per_token is None
            and not (packed and self.varies(name) and not self._measured(name))
        ):
            raise DataError(
                f'field "{name}" had one length in the first samples, but here has several. To '
                f"have it padded, add a collate stage with pad: {{{name}: 0}}."
            )
        axes = self._axes(self.rows, widths, shape)
        if not (padded or uneven):
            self.out[name] = Slab(column, axes)
            return
        pads = np.repeat(widths, self.rows) - lengths
        self.out[name] = self._slab(
            name, column, axes, pads, per_token if name in self.ids else None
        )
        if not padded or self.layout.boundaries:
            return
        if (prefix := prefix_of(name, "input_ids")) is not None:
            if (mask := f"{prefix}attention_mask") not in self.table:
                ones = None if packed else self.lost(name, lengths)
                ones = self._typed(mask, ones or Spans.made(TOKENS, 1, lengths))
                self.out[mask] = Slab(
                    ones, axes[:, : 1 + self.batched], pads, 0, self.layout.pad_left
                )
        elif not self._aligned(name) and f"{name}_length" not in self.table:
            self._numbers(f"{name}_length", self._typed(f"{name}_length", Spans.of(lengths)))

    def _padded(self, name: str) -> bool:
        if self.chunk.packs is not None:
            return self.layout.padded
        source = name if name in self.read else name.removesuffix("labels") + "input_ids"
        return self.batched and self.varies(source)

    def _per_token(self, name: str, lengths: Ints) -> Mask | None:
        """Mark the rows in which a field is as long as the padded tokens that it may go with."""
        packs = self.chunk.packs
        own = self.ids.get(name) if packs is None else next(iter(self.layout.lengths), None)
        ids = self.table.get(own or "")
        if own == name or not (own and self._padded(own)):
            return None
        if isinstance(ids, Spans) and ids.field.shape:
            flat = packs is not None or len(self.table[name].field.shape) == 1  # type: ignore[union-attr]
            return lengths == ids.lengths if flat else None
        return None if packs is None else lengths == offsets.sums(self.chunk.refs[:, LENGTH], packs)

    def _slab(
        self, name: str, column: Spans, axes: Ints, pads: Ints, per_token: Mask | None
    ) -> Slab:
        left = self.layout.pad_left
        pad = self._pad(name, column, per_token is not None and bool(per_token.all()))
        if per_token is None or pad == (own := self._pad(name, column, True)):
            return Slab(column, axes, pads, pad, left)
        fills = np.where(per_token, bits(own, column.field.dtype), bits(pad, column.field.dtype))
        fill = Spans.made(column.field, fills, pads)
        return Slab(fill.followed_by(column) if left else column.followed_by(fill), axes)

    def _typed_pad(self, name: str, column: Spans) -> tuple[Spans, float]:
        column = self._typed(name, column)
        return column, self._pad(name, column, name in self.ids)

    def _pad(self, name: str, column: Spans, per_token: bool) -> float:
        chosen, dtype = self.layout.pad_values, column.field.dtype
        if name in chosen:
            pad = chosen[name]
        elif prefix_of(name, "labels") is not None or (
            per_token and name == self.ids[name].replace("input_ids", "labels")
        ):
            pad = IGNORE
        elif per_token:
            pad = 0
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

    def _axes(self, rows: Ints, widths: Ints, shape: tuple[int | None, ...]) -> Ints:
        axes = np.empty((len(widths), len(shape) + 1), np.int64)
        axes[:, 0], axes[:, 1], axes[:, 2:] = rows, widths, [size or 0 for size in shape[1:]]
        return axes if self.batched or self.layout.boundaries == "flat" else axes[:, 1:]
