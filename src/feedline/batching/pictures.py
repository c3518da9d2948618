"""Decoded pictures are stacked where their shapes agree, and else stay a list."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from feedline.contract.stage import Stage
from feedline.data.columns import Column, to_list
from feedline.data.fields import find
from feedline.data.stream import Layout
from feedline.data.values import numeric


def after(stage: Stage, layout: Layout) -> Layout:
    """Return a stage's layout. What it computes anew is a picture only if it says so."""
    fields = {name: find(stage.stream.fields, name) for name in layout.pictures}
    kept = tuple(n for n, field in fields.items() if field and field.computed_by != stage.name)
    return stage.layout(replace(layout, pictures=kept))


def is_picture(name: str, layout: Layout) -> bool:
    """A picture that the spec measures or pads is a sequence like any other."""
    return name in layout.pictures and name not in (*layout.lengths, *layout.variable)


def stacked(column: Column) -> Column:
    values: list[Any] = to_list(column)
    shapes = {getattr(value, "shape", None) for value in values}
    return (len(shapes) == 1 and None not in shapes and numeric(values)) or values
