"""What is known of a field before any value of it is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

ANY = "*"
"""Among a stream's fields, stands for all those whose names are not known yet."""

INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))


@dataclass(frozen=True)
class Field:
    """The type of a field: `Field(kind, dtype, shape)`.

    `kind` is "array", "text", "bytes", "object" or "unknown", and `dtype` is a NumPy type's name.
    Only an `array` becomes a tensor. Its shape is () for a number, and starts with None for a
    sequence of variable length. An `unknown` field is typed by its values, batch by batch.
    """

    kind: Literal["array", "text", "bytes", "object", "unknown"] = "unknown"
    dtype: str = ""
    shape: tuple[int | None, ...] = ()
    computed_by: str | None = None
    """The transform that must run to get a value; None where values are stored."""
    clash: str | None = None
    """Why the field cannot be used, after inputs that disagree about it were mixed."""
    filled: Field | None = None
    """For an `object` that is numbers with nulls among them, the type of the numbers."""
    plain: bool = False
    """For a column of such numbers: its rows are Python's own lists, as those beside a null are."""

    @property
    def is_number(self) -> bool:
        return self.kind == "array" and not self.shape

    @property
    def is_ragged(self) -> bool:
        return self.kind == "array" and self.shape[:1] == (None,)

    def __str__(self) -> str:
        if self.kind != "array":
            return self.kind
        axes = ", ".join("*" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{axes}]" if self.shape else self.dtype


Fields = Mapping[str, Field]
TOKENS = Field("array", "int64", (None,))


def find(fields: Fields, name: str) -> Field | None:
    """Return the field of that name, or what is known of unnamed fields, or None."""
    return fields.get(name) or fields.get(ANY)


def prefix_of(name: str, role: str) -> str | None:
    """Return "" for `labels`, "chosen_" for `chosen_labels`, and None for other names."""
    return name.removesuffix(role) if name == role or name.endswith(f"_{role}") else None


def holds_ids(name: str) -> bool:
    """Whether a field is delivered as int64, since models take token ids in no other type."""
    return prefix_of(name, "input_ids") is not None or prefix_of(name, "labels") is not None


def ragged(field: Field) -> Field:
    """Return the type of a sequence once its length may vary."""
    return field if field.is_ragged else replace(field, shape=(None, *field.shape[1:]))


def unify(one: Field, other: Field) -> Field | None:
    """Return a type that holds both without loss, where they differ at most in width or length."""
    if one == other:
        return one
    marked = Field(computed_by=one.computed_by or other.computed_by, clash=one.clash or other.clash)
    if "unknown" in (one.kind, other.kind):
        return marked
    if one.filled or other.filled:
        filled = unify(one.filled or one, other.filled or other)
        joins = filled is not None or one.kind == other.kind
        return replace(marked, kind="object", filled=filled) if joins else None
    if (one.kind, len(one.shape), one.shape[1:]) != (other.kind, len(other.shape), other.shape[1:]):
        return None
    dtype = one.dtype
    if dtype != other.dtype:
        pair = {dtype, other.dtype}
        if not (pair <= INTEGERS - {"uint64"} or pair <= {"float16", "float32", "float64"}):
            return None
        # Integers widen to int64 as they are gathered, but to any other type only by a copy.
        dtype = "int64" if pair <= INTEGERS else np.promote_types(dtype, other.dtype).name
    shape = one.shape if one.shape == other.shape else (None, *one.shape[1:])
    return replace(marked, kind=one.kind, dtype=dtype, shape=shape, plain=one.plain or other.plain)
