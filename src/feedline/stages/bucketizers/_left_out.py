"""Warn of what `pack` leaves out, where training would go wrong without it."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from feedline.contract import Chunk, Stage
from feedline.contract.bad_samples import where
from feedline.contract.masks import sample_masks
from feedline.contract.neighbours import later, makes_labels
from feedline.contract.order import feeding
from feedline.data import offsets
from feedline.data.chunk import LENGTH, START
from feedline.data.columns import Spans, Table
from feedline.data.fields import ANY, prefix_of
from feedline.data.per_token import IGNORE, bears_on_loss, flags, ids_by_field
from feedline.errors import DataError

_MEDIA = re.compile(r"(.*_)?(images?|audios?|videos?)|pixel_values.*|input_(features|values)")
# Reading every mask would slow a run by a third, so after the first documents few are read.
_FIRST, _THEN_ONE_READ_IN = 1 << 15, 64


class LeftOut:
    """The fields of a `pack` stage's input that are not among those `packed`."""

    def __init__(self, stage: Stage, packed: Collection[str]) -> None:
        self._stage, self._packed = stage, packed
        self._ids = stage.config.length_field
        prefix = prefix_of(self._ids, "input_ids") or ""
        self._padding, self._labels = f"{prefix}attention_mask", f"{prefix}labels"
        self._makes_labels = makes_labels(stage)
        used = {each.config.mask for each in later(stage) if each.type_name == "collate"} - {None}
        self._used = used | {prefix + name for name in used}
        self._fields = fields = stage.inputs[0].stream.fields
        self._declared = self._masks(fields)
        self._documents = self._reads = 0
        self.padded = self._padding in self._declared
        """Whether padding may be among the packed tokens."""
        decoded = {
            each.config.to or str(each.config.field)
            for each in feeding(stage)
            if each.type_name == "decode" and each.config.kind not in ("text", "json", "npy")
        }
        for name, field in fields.items():
            named = _MEDIA.fullmatch(name) and not field.is_number and field.kind != "text"
            if name not in packed and (name in decoded or len(field.shape) > 2 or named):
                self._warn_of_media(name)

    def look(self, documents: Chunk, table: Table) -> None:
        """Check some documents, given what was read of them."""
        if not self._declared and ANY not in self._fields:
            return
        names = self._masks({*self._fields, *table}) if ANY in self._fields else self._declared
        self._documents, self._reads = self._documents + len(documents), self._reads + 1
        due = self._documents - len(documents) < _FIRST or not self._reads % _THEN_ONE_READ_IN
        for name in names:
            if due or (name == self._padding and self._makes_labels and not self.padded):
                with suppress(DataError):
                    self._look_at(name, documents, table)
        for name in table.keys() - {*self._packed, *self._fields} if due else ():
            column = table[name]
            value = (
                np.empty((0,) * len(column.field.shape)) if isinstance(column, Spans) else column[0]
            )
            plain = isinstance(value, str | int | float) or getattr(value, "ndim", 1) == 0
            if getattr(value, "ndim", 0) > 2 or (_MEDIA.fullmatch(name) and not plain):
                self._warn_of_media(name)

    def _masks(self, names: Collection[str]) -> list[str]:
        return [
            name
            for name, ids in ids_by_field(tuple(sorted(names)), (self._ids,)).items()
            if ids == self._ids and name not in self._packed and name not in self._used
            if name == self._padding or bears_on_loss(name)
            if name != self._labels or self._makes_labels
        ]

    def _look_at(self, name: str, documents: Chunk, table: Table) -> None:
        stage, spans = self._stage, (documents.refs[:, START], documents.refs[:, LENGTH])
        if name in table:
            mask, ids = flags(table[name]), flags(table.get(self._ids))
            if mask is None or ids is None:
                return
            mask = mask.crop(0, mask.lengths * (mask.lengths == ids.lengths))
        else:
            mask = sample_masks(stage.inputs[0], documents, [name], self._ids)
        mask = mask.crop(*spans)
        off = mask.flat() == (IGNORE if name == self._labels else 0)
        labels = flags(table.get(self._labels)) if self._labels in self._packed else None
        if labels is not None and name != self._padding:
            off &= labels.crop(spans[0], mask.lengths).flat() != IGNORE
        if not off.any():
            return
        first = np.searchsorted(offsets.from_sizes(mask.lengths), off.argmax(), "right") - 1
        sample = where(stage, documents, int(first))
        if name == self._padding:
            self.padded = True
            message = f'packs padding as if it were text: "{name}" has zeros in {sample}'
            help = (
                "tokenize without padding, or cut it off with a map before this stage. To pack it "
                f'with its mask, add "{name}" to aligned'
            )
            stage.warn("packed-padding", message, help)
        else:
            message = f'leaves out "{name}", which keeps some tokens out of the loss in {sample}'
            help = f'add "{name}" to aligned, or leave it out before this stage if this is meant'
            if name != self._labels:
                help = f"set mask: {name} on a collate stage to hide those labels; or {help}"
            stage.warn("dropped-mask", message, help)

    def _warn_of_media(self, name: str) -> None:
        if name in self._stage.config.carry:
            return
        message = f'leaves out "{name}", since a packed row holds only per-token fields'
        help = (
            f"set carry: [{name}], with method: best_fit. If this is meant, leave the field out "
            "before this stage, with `fields` on the source or `keep` on a collate stage"
        )
        self._stage.warn("dropped-media", message, help)
