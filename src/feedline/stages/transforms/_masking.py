"""The `mask` option of `collate`.

Its labels are made as they are read, so a sample whose mask does not fit is a bad sample like any
other, and they pass through any later stage as stored labels do.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from feedline.contract import Chunk, Stage
from feedline.contract.masks import (
    DropsPadding,
    check_mask,
    fields_within_reach,
    lost_mask,
    made_labels,
)
from feedline.contract.neighbours import makes_labels
from feedline.contract.order import feeding
from feedline.data.chunk import LENGTH, WHOLE
from feedline.data.columns import Spans, Table
from feedline.data.fields import ANY, Fields, prefix_of
from feedline.data.per_token import flags, hidden, ids_by_field, labels_field
from feedline.data.values import sequences
from feedline.errors import DataError, suggest


class Masking:
    def __init__(self, stage: Stage, kept: Fields) -> None:
        self._stage, self._input = stage, stage.inputs[0]
        self._makes = makes_labels(stage)
        self._droppers = [each for each in feeding(self._input) if isinstance(each, DropsPadding)]
        mask = self._mask = str(stage.config.mask)
        reach = {name for fields in fields_within_reach(self._input) for name in fields}
        sides = {prefix_of(name, mask) for name in reach} - {None}
        self._declared = bool(sides)
        if not (self._declared or ANY in reach):
            message = f'needs the field "{mask}", which "{self._input.name}" does not have'
            raise stage.fault("unknown-field", message, suggest(mask, reach, "Fields"), "mask")
        ids = {
            p: each
            for name, each in kept.items()
            if (p := prefix_of(name, "input_ids")) is not None
        }
        if not (ANY in kept or any(self._makes or f"{prefix}labels" in kept for prefix in ids)):
            help = "set labels: copy or shift, and keep input_ids"
            raise stage.fault("unknown-field", f'has no labels to hide by "{mask}"', help, "mask")
        self.made = {
            f"{prefix}labels": replace(labels_field(field), computed_by=stage.name)
            for prefix, field in ids.items()
            if self._makes and f"{prefix}labels" not in kept
        }
        """The fields that the stage adds."""
        # A mask with no prefix serves every side, and unknown fields may hold the missing one.
        if "" not in sides and ANY not in reach:
            for side in sorted(ids.keys() - {"", *sides}):
                if f"{side}labels" in self.made:
                    message = f'finds no "{side}{mask}", so it hides none of "{side}labels"'
                    help = "give that side's mask this name"
                    stage.warn("unmasked-labels", message, help, "mask")

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        known, wanted = self._input.stream.fields, None
        if names is not None and ANY not in known:
            ends = ("input_ids", "attention_mask", self._mask)
            more = [name for name in known if name.endswith(ends) and not known[name].clash]
            wanted = [name for name in known if name in names or name in more]
        table = self._stage.upstream.read(chunk, wanted)
        prefixes = [p for name in table if (p := prefix_of(name, "input_ids")) is not None]
        masked = {
            f"{prefix}labels": labels
            for prefix in prefixes
            if (names is None or f"{prefix}labels" in names)
            if (labels := self._labels(table, chunk, prefix)) is not None
        }
        if names is None and not masked:
            message = f'{self._stage} has no labels to hide by "{self._mask}"'
            raise DataError(f"{message}. Set labels: copy or shift.")
        table = table | masked
        if lacking := [name for name in names or () if name not in table]:
            raise DataError(f'{self._stage}: the sample has no field "{lacking[0]}"')
        return table if names is None else {name: table[name] for name in names}

    def _labels(self, table: Table, chunk: Chunk, prefix: str) -> Spans | None:
        mask, keep = self._mask, self._stage.config.keep
        ids, origin = f"{prefix}input_ids", f"{prefix}labels"
        if origin in table and (keep is None or origin in keep):
            labels = sequences(table[origin], origin)
        elif self._makes:
            origin, labels = ids, made_labels(self._input, chunk, table, prefix, self._droppers)
        else:
            return None
        lost = partial(lost_mask, self._input, chunk, ids, labels.lengths, chunk.extras.get("bad"))
        # chosen_labels go by chosen_MASK, or else by MASK unless that belongs to other ids.
        shared = ids_by_field((*table, mask)).get(mask, ids) == ids
        names = [prefix + mask, mask] if shared else [prefix + mask]
        if not (name := next((each for each in names if each in table), None)):
            return hidden(labels, lost(names, strict=True, needed=shared and not self._declared))
        found = flags(table[name])
        if found and chunk.packs is None and self._input.stream.level == "batches":
            # bucketize cuts only the fields whose names say that they are masks.
            caps = chunk.refs[:, LENGTH]
            found = found.crop(0, np.where(caps == WHOLE, found.lengths, caps))
        check_mask(name, found, origin, labels.lengths)
        return hidden(labels, found)
