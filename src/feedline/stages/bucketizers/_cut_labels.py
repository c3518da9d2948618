"""Warn where cutting a sample short leaves it nothing to train on."""

from __future__ import annotations

from collections.abc import Mapping

from feedline.contract import Chunk, Stage
from feedline.contract.bad_samples import where
from feedline.data import offsets
from feedline.data.columns import Column, Spans
from feedline.data.fields import prefix_of
from feedline.data.offsets import Ints
from feedline.data.per_token import IGNORE, flags


def check_cut(stage: Stage, samples: Chunk, table: Mapping[str, Column], caps: Ints) -> None:
    """Look at the whole samples in `table`, of which the first `caps` tokens are kept."""
    if (stage.name, "no-labels") in stage.context.warnings:
        return
    for name, column in table.items():
        labels = None if prefix_of(name, "labels") is None else flags(column)
        if labels is None or labels.inner != 1 or not (cut := labels.lengths > caps).any():
            continue
        long = labels.take(rows := cut.nonzero()[0])
        if len(lost := rows[(_count(long.crop(0, caps[rows])) == 0) & (_count(long) > 0)]):
            message = f'cuts off all of "{name}" in {where(stage, samples, int(lost[0]))}'
            help = "allow longer samples, or set too_long: drop. With no labels, the loss is NaN"
            stage.warn("no-labels", message, help)


def _count(labels: Spans) -> Ints:
    return offsets.sums(labels.flat().ravel() != IGNORE, offsets.from_sizes(labels.lengths))
