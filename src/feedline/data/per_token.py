"""Which fields go with the token ids, step for step, and the labels that their zeros hide."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from feedline.data.columns import Column, Spans, bits
from feedline.data.fields import INTEGERS, Field
from feedline.data.values import numeric

IGNORE = -100

_IDS = re.compile(r"(.*_|)input_ids(_.*|)")
_PER_TOKEN = re.compile(r".*_masks?|(.*_)?(token_type_ids|position_ids)")
_NOT_FOR_LOSS = re.compile(r".*(_ids|special_tokens_mask|attention_mask)(_.*)?")


@lru_cache(256)
def ids_by_field(names: tuple[str, ...], measured: tuple[str, ...] = ()) -> Mapping[str, str]:
    """Map labels, masks and the like to their ids, by name: `chosen_labels` to `chosen_input_ids`.

    Such a field is per-token in the samples where it is as long as those ids. Where there are no
    `input_ids`, a lone `measured` field stands for them.
    """
    ids = {name: found.groups() for name in names if (found := _IDS.fullmatch(name))}
    if len(measured) == 1 and "input_ids" not in ids:
        ids.setdefault(measured[0], ("", ""))
    found_ids = {}
    # The longest prefix comes last, and wins.
    for own, (prefix, suffix) in sorted(ids.items(), key=lambda each: len("".join(each[1]))):
        for name in names:
            if name in ids or not (name.startswith(prefix) and name.endswith(suffix)):
                continue
            stem = name.removesuffix(suffix)
            if "decoder_" in name and "decoder_" not in own:
                continue
            if stem == f"{prefix}labels" or _PER_TOKEN.fullmatch(stem):
                found_ids[name] = own
    # In a model with an encoder and a decoder, plain labels are the decoder's.
    if "labels" in names and "decoder_input_ids" in ids:
        found_ids["labels"] = "decoder_input_ids"
    return found_ids


def bears_on_loss(name: str) -> bool:
    """Whether a per-token field may say what to train on, as labels and most masks do."""
    return not _NOT_FOR_LOSS.fullmatch(name)


def flags(column: Column | None) -> Spans | None:
    """Return a mask as a column, in which a null is an empty row; None if it is no sequence."""
    if isinstance(column, list):
        column = numeric([() if each is None else each for each in column])
    if column is None or len(column.field.shape) != 1:
        return None
    return column.as_plain(False) if column.field.plain else column


def hidden(labels: Spans, mask: Spans | None) -> Spans:
    """Return the labels with -100 where the mask is 0, in the rows where it is as long."""
    if mask is None:
        return labels
    lengths = labels.lengths
    same = lengths == mask.lengths
    values = (mask if same.all() else mask.crop(0, lengths * same)).flat()
    if np.count_nonzero(values) == len(values):
        return labels
    zeros = values == 0
    if not same.all():
        zeros, inside = np.repeat(same, lengths), zeros
        zeros[zeros.copy()] = inside
    labels = labels.cast("int64") if labels.field.dtype in INTEGERS else labels
    values = labels.flat()
    values[zeros] = bits(IGNORE, "bfloat16") if labels.field.dtype == "bfloat16" else IGNORE
    return Spans.of(values, lengths, labels.field)


def labels_field(ids: Field) -> Field:
    """Return the type of labels that are made of these ids."""
    return replace(ids, dtype="int64") if ids.dtype in INTEGERS else ids
