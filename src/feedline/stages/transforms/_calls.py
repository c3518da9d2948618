"""One call of a user's function. It imports little, since each worker process loads it."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data import samples
from feedline.data.values import as_array
from feedline.errors import DataError
from feedline.util import imports
from feedline.util.keys import random_key

Values = dict[str, Any]


@dataclass
class Call:
    """Calls the function and checks the result. Sent to a process, it imports the function."""

    target: str
    args: Values
    batched: bool
    writes: list[str] | None
    random: bool
    function: Callable[..., Any] | None
    folder: Path
    seed_globals: bool = False

    def __call__(self, task: tuple[Values, int]) -> Values:
        if self.function is None:
            self.function = imports.load(self.target, [self.folder])
        given, seed = task
        count = len(next(iter(given.values()), ())) if self.batched else 1
        fixed = {n: _copy(v) for n, v in given.items() if self.writes and n not in self.writes}
        rng = {"rng": samples.generator(seed)} if self.random else {}
        if self.seed_globals:
            _seed_globals(seed)
        returned = self.function(given, **self.args, **rng)
        samples.check(returned)
        result = dict(returned)
        if self.batched:
            result = {name: _listed(name, value, count) for name, value in result.items()}
        for name, value in fixed.items():
            if not _same(value, result.pop(name, given.get(name, value))):
                raise DataError(f'{self.target} changed "{name}", which is not listed in writes')
        return result


def _seed_globals(seed: int) -> None:
    # Always, since the function may be the first to import it.
    import torch

    # With one seed, NumPy's generator and Python's would give the same numbers.
    random.seed(random_key(seed, "random"))
    np.random.seed(divmod(random_key(seed, "numpy"), 2**32))
    torch.default_generator.manual_seed(random_key(seed, "torch"))


def _listed(name: str, values: Any, count: int) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not np.iterable(values):
        raise DataError(f'a batched function must return lists, but "{name}" is not one')
    if len(found := list(values)) != count:
        raise DataError(f'"{name}" has {len(found)} values for {count} samples')
    return found


def _copy(value: Any) -> Any:
    """Copy whatever `_same` can see a change in."""
    if isinstance(value, list | tuple):
        return [_copy(each) for each in value]
    if isinstance(value, dict):
        return {key: _copy(each) for key, each in value.items()}
    return copy.deepcopy(value) if hasattr(value, "shape") else value


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if hasattr(one, "shape") or hasattr(other, "shape"):
        if type(one) is not type(other):
            one, other = as_array(one), as_array(other)
        if one.shape != other.shape:
            return False
    # NaN differs from itself.
    equal = (one == other) | ((one != one) & (other != other))
    return bool(equal if isinstance(equal, bool) else equal.all())
