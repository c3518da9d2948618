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
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        # Its batch sizes must stay on the host.
        parts = ("data", "sorted_indices", "unsorted_indices")
        return value._replace(**mapped({key: getattr(value, key) for key in parts}, change))
    if isinstance(value, Mapping):
        changed = {key: mapped(each, change, (key,)) for key, each in value.items()}
        if not isinstance(value, MutableMapping):
            return changed
        same = copy.copy(value)
        same.update(changed)
        return same
    if isinstance(value, list | tuple | deque | UserList):
        if set(map(type, value)) <= _PLAIN:
            return value
        if make := getattr(value, "_make", None):
            pairs = zip(value, getattr(value, "_fields", ()), strict=True)
            return make(mapped(each, change, (*names, key)) for each, key in pairs)
        return type(value)([mapped(each, change, names) for each in value])
    if keys := _attributes(value):
        same = copy.copy(value)
        for key in keys:
            object.__setattr__(same, key, mapped(getattr(value, key), change, (key,)))
        return same
    return change(value, names)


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
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.Tensor)
