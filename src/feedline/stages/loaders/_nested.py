"""Reach the tensors inside whatever a collate function made, keeping its containers' types."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

Names = tuple[Any, ...]
_PLAIN = {str, bytes, int, float, bool, type(None)}


def mapped(value: Any, change: Callable[[Any, Names], Any], names: Names = ()) -> Any:
    """Return a copy with `change(leaf, names)` for each leaf.

    A leaf's names are its key or attribute, which the items of a list or tuple share, and then
    its field in a named tuple.
    """
    return _Walk(change).copy(value, names)


class _Walk:
    def __init__(self, change: Callable[[Any, Names], Any]) -> None:
        self._change = change
        self._twins: dict[int, tuple[Any, Any]] = {}
        self._circular = False

    def copy(self, value: Any, names: Names) -> Any:
        if type(value) in _PLAIN:
            return self._change(value, names)
        if id(value) in self._twins:
            self._circular = True
            return self._twins[id(value)][0]
        made = self._made(value, names)
        # Each place gets a copy of its own, unless there is no end to the places.
        if not self._circular:
            self._twins.pop(id(value), None)
        return made

    def _begin(self, value: Any, twin: Any) -> Any:
        """Note a copy before it is filled, since a tree's nodes may point back to it."""
        self._twins[id(value)] = twin, value
        return twin

    def _made(self, value: Any, names: Names) -> Any:
        if isinstance(value, torch.nn.utils.rnn.PackedSequence):
            # Its batch sizes must stay on the host.
            parts = ("data", "sorted_indices", "unsorted_indices")
            return value._replace(**{key: self.copy(getattr(value, key), (key,)) for key in parts})
        if isinstance(value, Mapping):
            twin = self._begin(value, copy.copy(value) if isinstance(value, MutableMapping) else {})
            twin.update({key: self.copy(each, (key,)) for key, each in value.items()})
            return twin
        if isinstance(value, list | tuple | deque | UserList):
            if set(map(type, value)) <= _PLAIN:
                return value
            if make := getattr(value, "_make", None):
                pairs = zip(value, getattr(value, "_fields", ()), strict=True)
                return make(self.copy(each, (*names, key)) for each, key in pairs)
            items = self._begin(value, []) if type(value) is list else []
            items += [self.copy(each, names) for each in value]
            return items if type(value) is list else type(value)(items)
        if keys := _attributes(value):
            twin = self._begin(value, copy.copy(value))
            for key in keys:
                object.__setattr__(twin, key, self.copy(getattr(value, key), (key,)))
            return twin
        return self._change(value, names)


def moves_itself(value: Any) -> bool:
    """Return whether this has a `to`, and is not an ordinary tensor."""
    if isinstance(value, torch.Tensor):
        return value.layout != torch.strided or value.is_nested
    return callable(getattr(value, "to", None)) and not isinstance(value, type | np.ndarray)


def _attributes(value: Any) -> list[str]:
    if isinstance(value, type | torch.Tensor):
        return []
    if dataclasses.is_dataclass(value):
        return [each.name for each in dataclasses.fields(value)]
    if moves_itself(value):
        return []
    # Not the others, which may lead anywhere, and back here.
    return [key for key, each in getattr(value, "__dict__", {}).items() if _holds_tensors(each)]


def _holds_tensors(value: Any) -> bool:
    found, seen = [value], set()
    for each in found:
        if isinstance(each, torch.Tensor):
            return True
        if isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            found += each.values() if isinstance(each, dict) else each
    return False
