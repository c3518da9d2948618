"""Work out how the items of an output become batches, whichever way they came."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from feedline.batching import pictures
from feedline.contract.stage import Stage
from feedline.data.fields import ANY, Fields, find
from feedline.data.stream import Layout


@dataclass(frozen=True)
class Branch:
    """Sources whose items are delivered alike. Only whole batches or unbatched items can differ."""

    sources: tuple[int, ...]
    layout: Layout
    fields: Fields


def branches(output: Stage, check: bool = True) -> list[Branch]:
    found = _branches(output)
    for branch in found if check else ():
        for field in branch.fields.values():
            if field.clash:
                help = (
                    "leave the field out, with `fields` on the sources or `keep` on a collate "
                    "stage; or mix whole batches, which may differ"
                )
                raise output.fault("field-clash", f"cannot deliver its items: {field.clash}", help)
    return found


def _branches(stage: Stage) -> list[Branch]:
    found = [branch for each in stage.inputs for branch in _branches(each)]
    whole = bool(found) and stage.upstream.level == "batches"
    if not found:
        found = [Branch(tuple(stage.source_ids), Layout(), {})]
    elif stage.stream.level != stage.upstream.level:
        found = [Branch(tuple(stage.source_ids), _merged(stage, found), {})]
    elif not whole and all(branch.layout == found[0].layout for branch in found):
        found = [Branch(tuple(stage.source_ids), found[0].layout, {})]

    def known(branch: Branch) -> Fields:
        if not whole or len(found) == 1:
            return stage.stream.fields
        if stage.stream.fields is stage.inputs[0].stream.fields or len(stage.inputs) > 1:
            return branch.fields
        # A transform of mixed batches: what it left alone is as each branch had it.
        before = stage.inputs[0].stream.fields
        return {
            name: branch.fields[name] if before.get(name) == field else field
            for name, field in stage.stream.fields.items()
            if name == ANY or before.get(name) != field or name in branch.fields
            if name != ANY or ANY in branch.fields or ANY not in before
        }

    return [Branch(each.sources, pictures.after(stage, each.layout), known(each)) for each in found]


def _merged(stage: Stage, found: list[Branch]) -> Layout:
    """Return the one layout of rows that share batches."""
    merged: dict[str, Any] = {}
    for name in (each.name for each in fields(Layout)):
        values = [getattr(branch.layout, name) for branch in found]
        if isinstance(values[0], tuple):
            merged[name] = tuple(dict.fromkeys(each for value in values for each in value))
        elif name == "padded":
            merged[name] = any(values)
        elif name == "labels" and all(
            branch.layout.labels == "copy"
            or (not branch.layout.labels and find(branch.fields, name))
            for branch in found
        ):
            merged[name] = next(filter(None, values), None)
        elif any(value != values[0] for value in values):
            what = {"width": "length", "last_width": "their schedules' last length"}.get(name, name)
            if name == "last_width":
                values = [value or found[0].layout.width for value in values]
            other = next(value for value in values if value != values[0])
            message = f"joins rows that differ in {what}: {values[0]} and {other}"
            help = "give them the same options, or batch each kind before mixing"
            raise stage.fault("layout-clash", message, help)
    return replace(found[0].layout, **merged)
