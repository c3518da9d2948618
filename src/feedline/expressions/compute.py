"""Compute a tree on columns.

Rows are grouped by the kinds of their values first, so no result depends on the rows beside it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from feedline.data.offsets import Array, Ints, Mask
from feedline.expressions import kinds, texts
from feedline.expressions.syntax import Mistake, Node, Path

_SIGNS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt,
    ">=": operator.ge, "+": operator.add, "-": operator.sub, "*": operator.mul,
    "/": operator.truediv, "//": operator.floordiv, "%": operator.mod, "**": operator.pow,
    "min": np.minimum, "max": np.maximum,
}  # fmt: skip
DTYPES: dict[str, Any] = {"null": bool, "bool": bool, "int": np.int64, "float": np.float64}
_BLANKS = {"text": "", "bytes": b""}
_NUMBERED = {kind: at for at, kind in enumerate(kinds.NOUNS)}


class Values(NamedTuple):
    kind: str
    data: Array
    """Integers past 64 bits are Python's own. A null holds something of the same kind."""
    there: Mask | None = None
    """Which rows are not null; None if all."""

    def objects(self) -> Array:
        """Return Python's own values, with None for null."""
        found = self.data.astype(object)
        if self.there is not None:
            found[~self.there] = None
        return found


def computed(
    tree: Node, columns: Mapping[Path, Array], narrow: Mapping[Path, str], count: int
) -> Iterator[tuple[Ints | slice, Values]]:
    """Yield groups of rows with their results. `narrow` names the types of small floats."""
    for rows, given in _groups(columns, count):
        size = count if isinstance(rows, slice) else len(rows)
        with np.errstate(all="ignore"):
            found = _Group(given, narrow, size).of(tree, np.ones(size, bool))
        yield rows, found


def _groups(
    columns: Mapping[Path, Array], count: int
) -> Iterator[tuple[Ints | slice, dict[Path, Values]]]:
    groups = None
    for column in columns.values():
        if column.dtype == object and len(found := set(map(type, column))) > 1:
            numbers = {each: _NUMBERED[kinds.of_type(each)] for each in found}
            own = np.fromiter(map(numbers.__getitem__, map(type, column)), np.int64, count)
            joined = own if groups is None else groups * len(_NUMBERED) + own
            groups = np.unique(joined, return_inverse=True)[1]
    parts: list[Ints | slice] = [slice(None)] * (count > 0)
    if groups is not None:
        parts = [np.flatnonzero(groups == each) for each in range(groups.max() + 1)]
    for rows in parts:
        yield rows, {path: _alike(column[rows]) for path, column in columns.items()}


def _alike(data: Array) -> Values:
    """Wrap values that are all of one kind."""
    kind = kinds.of_type(type(data[0]))
    if kind == "null":
        return _nulls(kind, len(data))
    if data.dtype in (object, np.uint64) and kind == "int" and abs(data).max() >= 2**63:
        return Values(kind, data.astype(object))
    return Values(kind, data.astype(DTYPES.get(kind, object), copy=False))


def _nulls(kind: str, count: int) -> Values:
    blank = np.full(count, _BLANKS.get(kind, 0), DTYPES.get(kind, object))
    return Values(kind, blank, np.zeros(count, bool))


def _all(*masks: Mask | None) -> Mask | None:
    given = [each for each in masks if each is not None]
    return reduce(operator.and_, given) if given else None


def _as(kind: str, values: Values) -> Values:
    if values.kind == "null":
        return _nulls(kind, len(values.data))
    if values.kind == kind:
        return values
    return Values(kind, values.data.astype(DTYPES[kind]), values.there)


def _truth(values: Values) -> Mask:
    data = texts.lengths(values.data) if values.kind == "nested" else values.data
    found: Mask = data.astype(bool, copy=False)
    return found if values.there is None else found & values.there


def _chosen(test: Mask, kind: str, one: Values, other: Values) -> Values:
    one, other = _as(kind, one), _as(kind, other)
    if one.there is None and other.there is None:
        return Values(kind, np.where(test, one.data, other.data))
    there = np.where(test, *(True if each.there is None else each.there for each in (one, other)))
    return Values(kind, np.where(test, one.data, other.data), there)


class _Group:
    """Computes rows in which each field holds one kind of value."""

    def __init__(self, given: Mapping[Path, Values], narrow: Mapping[Path, str], count: int):
        self._given, self._narrow, self._count = given, narrow, count

    def of(self, node: Node, live: Mask) -> Values:
        """Only the `live` rows count: the others were settled by an `and`, `or` or `if`."""
        op = node.op
        if op == "field":
            return self._given[node.value]
        if op == "literal":
            one = _alike(np.array([node.value], object))
            spread = np.broadcast_to(one.data, self._count)
            return _nulls("null", self._count) if node.value is None else one._replace(data=spread)
        if op in ("if", "and", "or"):
            return self._choice(node, live)
        if op == "among":
            return self._among(node, self.of(node.args[0], live))
        args = [self.of(each, live) for each in node.args]
        kind, first = kinds.result(node, [each.kind for each in args]), args[0]
        if op in ("truth", "not"):
            return Values(kind, _truth(first) if op == "truth" else ~_truth(first))
        if op == "is None":
            return Values(kind, np.zeros_like(live) if first.there is None else ~first.there)
        there = _all(*(each.there for each in args))
        live = live if there is None else live & there
        if op in ("compare", "in", "matches"):
            holds = self._test(node, args, live) if live.any() else live
            return Values(kind, holds if there is None else holds & there)
        if not live.any():
            return _nulls(kind, self._count)
        data, defined = self._arithmetic(node, kind, args, live)
        return Values(kind, data, _all(there, defined))

    def _choice(self, node: Node, live: Mask) -> Values:
        if node.op == "if":
            test = self.of(node.args[0], live).data
            one, other = self.of(node.args[1], live & test), self.of(node.args[2], live & ~test)
            return _chosen(test, kinds.result(node, ["bool", one.kind, other.kind]), one, other)
        found = self.of(node.args[0], live)
        for at, arg in enumerate(node.args[1:]):
            goes_on = _truth(found) if node.op == "and" else ~_truth(found)
            later = self.of(arg, live & goes_on)
            if found.kind == later.kind == "bool" and found.there is later.there is None:
                join = operator.and_ if node.op == "and" else operator.or_
                found = Values("bool", join(found.data, later.data))
            else:
                pair = node._replace(args=node.args[at : at + 2])
                kind = kinds.result(pair, [found.kind, later.kind])
                found = _chosen(goes_on, kind, later, found)
        return found

    def _among(self, node: Node, values: Values) -> Values:
        listed = [each.value for each in node.args[1:]]
        kinds.result(node, [values.kind, *(kinds.of_type(type(each)) for each in listed)])
        if values.kind == "null":
            found = values.data
        elif values.kind == "float":
            found = np.isin(values.data, self._as_stored(node.args[0], np.array(listed, float)))
        elif values.data.dtype == object:
            found = np.fromiter(map(set(listed).__contains__, values.data), bool, self._count)
        else:
            fitting = [int(each) for each in listed if abs(each) < 2**63 and each == int(each)]
            found = np.isin(values.data, np.array(fitting, np.int64))
        found = found if node.value == "in" else ~found
        return Values("bool", found if values.there is None else found & values.there)

    def _as_stored(self, node: Node, literals: Array) -> Array:
        """Round as a field was rounded, so that a float32 that was written as 0.7 equals 0.7."""
        dtype = self._narrow.get(node.value) if node.op == "field" else None
        return literals.astype(dtype).astype(float) if dtype else literals

    def _test(self, node: Node, args: list[Values], live: Mask) -> Mask:
        if node.op == "compare":
            tests = []
            pairs = pairwise(zip(node.args, (each.data for each in args), strict=True))
            for sign, ((left, one), (right, other)) in zip(node.value, pairs, strict=True):
                one = self._as_stored(right, one[:1]) if left.op == "literal" else one
                other = self._as_stored(left, other[:1]) if right.op == "literal" else other
                tests.append(_SIGNS[sign](one, other))
            return np.broadcast_to(reduce(operator.and_, tests), self._count)
        found, data = np.zeros(self._count, bool), [each.data[live] for each in args]
        if node.op == "matches":
            found[live] = texts.matches(data[0], node.value)
        else:
            found[live] = texts.holds(data[1], data[0]) == (node.value == "in")
        return found

    def _arithmetic(
        self, node: Node, kind: str, args: list[Values], live: Mask
    ) -> tuple[Array, Mask | None]:
        """Return the values, and which of them are defined."""
        op, first = node.op, args[0].data
        if op in ("len", "hash"):
            found = np.zeros(self._count, DTYPES[kind])
            some = first[live]
            found[live] = texts.lengths(some) if op == "len" else texts.hashes(some, node.value)
            return found, None
        if op == "round" and args[0].kind == "float":
            rounded = np.round(first, node.value or 0)
            if kind == "float":
                return np.where(np.isfinite(rounded), rounded, first), None
            _check_fits(node, rounded, live & (finite := np.isfinite(rounded)))
            return rounded.astype(np.int64), finite
        data, defined = [_as(kind, each).data for each in args], None
        if op == "round":
            # NumPy would go through floats, which lack the last digits of large numbers.
            step = 10 ** -min(node.value or 0, 0)
            whole, rest = data[0] // step, data[0] % step
            whole = whole + (2 * rest + whole % 2 > step)
            _check_fits(node, whole.astype(float) * step, live)
            return np.where(live, whole * step, 0).astype(np.int64), None
        if op in ("/", "//", "%") and not data[1].all():
            defined = data[1] != 0
            data[1], live = np.where(defined, data[1], 1), live & defined

        def apply(*operands: Array) -> Array:
            return abs(operands[0]) if op == "abs" else reduce(_SIGNS[op], operands)

        if op == "**" and kind == "float":
            # Unlike np.power, this gives the same last bit on processors with and without AVX-512.
            return np.float_power(*data), None
        if kind != "int":
            return apply(*data), defined
        if op not in ("%", "min", "max") or any(each.dtype == object for each in data):
            _check_fits(node, apply(*(each.astype(float) for each in data)), live)
        if any(each.dtype == object for each in data):
            data = [np.where(live, each, 1) for each in data]
        return apply(*data).astype(np.int64, copy=False), defined


def _check_fits(node: Node, estimate: Array, live: Mask) -> None:
    if ((abs(estimate) >= 2.0**63) & live).any():
        raise Mistake(node.span, "is too large for a whole number", "multiply by 1.0 first")
