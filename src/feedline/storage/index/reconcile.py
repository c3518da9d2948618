"""One type for a column whose parts were typed apart, so that no value changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from feedline.data.fields import INTEGERS, TOKENS, Field, ragged, unify

Entry = dict[str, Any]
"""How an index describes one column of one part."""


def field_of(entry: Entry) -> Field:
    kind, dtype, shape = entry["field"]
    return Field(kind, dtype, tuple(shape))


def fields_of(entries: Sequence[Entry]) -> set[Field]:
    """A source may have a hundred thousand parts, nearly all of one type."""
    written = (entry["field"] for entry in entries)
    return {
        Field(*each) for each in {(kind, dtype, tuple(shape)) for kind, dtype, shape in written}
    }


def reconcile(entries: Sequence[Entry | None]) -> tuple[Field, list[Entry | None]]:
    """Return the column's type, and the entries to read it by. None stands for nulls."""
    if _must_stay_text(list(filter(None, entries))):
        text = {"field": ["text", "", []]}
        entries = [{**text, "arrow": e["text"]} if e and "text" in e else e for e in entries]
    settled = [None if not each or each.get("blank") == "nulls" else each for each in entries]
    present = list(filter(None, settled))
    typed = [each for each in present if "blank" not in each]
    field = _common(typed) if typed else TOKENS
    if len(typed) < len(present):
        # Empty lists take the type of the lists around them.
        listed = field.kind == "array" and field.shape and not any(e.get("codec") for e in typed)
        field = ragged(field) if listed else Field("object")
        if listed:
            like = {"field": [field.kind, field.dtype, field.shape]}
            settled = [{**e, **like} if e and "blank" in e else e for e in settled]
    holes = len(present) < len(settled) or any(each.get("nulls") for each in present)
    return Field("object") if holes and field.kind == "array" else field, settled


def _must_stay_text(entries: list[Entry]) -> bool:
    """Whether numbers that were read from text cannot all be given as numbers of one kind."""
    if not all("text" in each for each in entries):
        return True
    exact = {each.get("fits_float") for each in entries if "blank" not in each}
    return not exact or {None, False} <= exact


def _common(entries: list[Entry]) -> Field:
    """Return the type that holds them all. What has no common type stays as it is."""
    kinds = fields_of(entries)
    whole = {kind for kind in kinds if kind.dtype in INTEGERS}
    dtypes = {kind.dtype for kind in whole}
    if any(kind.dtype.startswith("float") for kind in kinds):
        if all(each.get("fits_float") for each in entries if each["field"][1] in INTEGERS):
            kinds = kinds - whole | {replace(kind, dtype="float64") for kind in whole}
    elif len(dtypes) > 1 and "uint64" not in dtypes:
        kinds = kinds - whole | {replace(kind, dtype="int64") for kind in whole}
    return reduce(lambda one, other: unify(one, other) or Field("object"), sorted(kinds, key=str))
