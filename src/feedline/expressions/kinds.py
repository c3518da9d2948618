"""What kind of value each form gives. The same rules check a spec and, later, each sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from functools import reduce
from itertools import pairwise

import numpy as np

from feedline.data.fields import Field
from feedline.expressions.syntax import Mistake, Node, Path

NOUNS = {
    "null": "null",
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "text": "text",
    "bytes": "bytes",
    "nested": "a list or mapping",
    "other": "a value of another type",
}
"""Beside these, "any" is a kind that only the data can tell."""
NUMBERS = ("bool", "int", "float")
STRINGS = ("text", "bytes")
SIZED = (*STRINGS, "nested")

_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "bool": (bool, np.bool_),
    "int": (int, np.integer),
    "float": (float, np.floating),
    "text": (str,),
    "bytes": (bytes,),
    "nested": (Sized,),
}
_TAKES = {
    "hash": ("int", *STRINGS),
    "len": SIZED,
    "matches": ("text",),
    "min": (*NUMBERS, *STRINGS),
    "max": (*NUMBERS, *STRINGS),
    "+": (*NUMBERS, *STRINGS),
}
_GIVES = {"hash": "float", "len": "int", "matches": "bool", "/": "float"}


def of_type(kind: type) -> str:
    return next((name for name, types in _TYPES.items() if issubclass(kind, types)), "other")


def of_dtype(dtype: str) -> str:
    return "bool" if dtype == "bool" else "float" if "float" in dtype else "int"


def of_path(node: Node, field: Field) -> str:
    """Return the kind of a field's node, as far as the field's type tells."""
    path: Path = node.value
    field = field.filled or field
    if field.kind in ("object", "unknown"):
        return "int" if path.length else "any"
    kind, axes = of_dtype(field.dtype) if field.dtype else field.kind, len(field.shape)
    if len(path.steps) > axes or any(isinstance(step, str) for step in path.steps):
        raise Mistake(node.span, f'looks inside "{path.field}", which is {field}')
    kind = "nested" if len(path.steps) < axes else kind
    if path.length and kind not in SIZED:
        raise Mistake(node.span, f"is the length of {NOUNS[kind]}, which has none")
    return "int" if path.length else kind


def checked(node: Node, paths: Mapping[Path, str]) -> str:
    """Return the kind of a whole tree, or raise its first `Mistake`."""
    if node.op == "field":
        return paths[node.value]
    return result(node, [checked(each, paths) for each in node.args])


def result(node: Node, kinds: Sequence[str]) -> str:
    """Return a node's kind from those of its arguments."""
    op = node.op
    if op == "literal":
        return of_type(type(node.value))
    if op in ("truth", "not", "is None"):
        return "bool"
    if op in ("if", "and", "or"):
        first = int(op == "if")
        _need(node.args[first:], kinds[first:], (*NUMBERS, *STRINGS), op)
        return _common(node, kinds[first:], "chooses between")
    if op == "in":
        _need(node.args, kinds[:1], (*NUMBERS, *STRINGS), op)
        _need(node.args[1:], kinds[1:], SIZED, op)
        if kinds[1] in STRINGS:
            _common(node, kinds, "compares")
        return "bool"
    if op in ("compare", "among"):
        _need(node.args, kinds, (*NUMBERS, *STRINGS), "a comparison")
        for group in pairwise(kinds) if op == "compare" else [kinds]:
            _common(node, group, "compares")
        return "bool"
    _need(node.args, kinds, _TAKES.get(op, NUMBERS), op)
    kind = _common(node, kinds, "combines")
    if op in _GIVES or (op == "round" and node.value is None):
        return _GIVES.get(op, "int")
    if "null" in kinds:
        return "null"
    power = node.args[-1]
    if op == "**" and not (power.op == "literal" and power.value >= 0):
        return "float"
    return "int" if kind == "bool" and op not in ("min", "max") else kind


def _need(nodes: Sequence[Node], kinds: Sequence[str], allowed: Sequence[str], op: str) -> None:
    for node, kind in zip(nodes, kinds, strict=False):
        if kind not in ("any", "null", *allowed):
            help = "pick from it, as in size[0] or meta.lang" if kind == "nested" else ""
            raise Mistake(node.span, f"is {NOUNS[kind]}, which {op} does not take", help)


def _common(node: Node, kinds: Sequence[str], verb: str) -> str:
    def both(one: str, other: str) -> str:
        if one in NUMBERS and other in NUMBERS:
            return max(one, other, key=NUMBERS.index)
        if one != other:
            help = "write text in quotes, and numbers without"
            raise Mistake(node.span, f"{verb} {NOUNS[one]} and {NOUNS[other]}", help)
        return one

    known = reduce(both, [kind for kind in kinds if kind not in ("any", "null")] or ["null"])
    return "any" if "any" in kinds else known
