"""One call of a user's function. It imports little, since each worker process loads it."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feedline.data import samples
from feedline.data.copies import collected, same, snapshot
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

    def __call__(self, tasks: Iterable[tuple[Values, int]], copy: bool) -> list[Values]:
        return collected(self._once, tasks, self.target, batched=self.batched, copy=copy)

    def _once(self, task: tuple[Values, int]) -> Values:
        if self.function is None:
            self.function = imports.load(self.target, [self.folder])
        given, seed = task
        count = len(next(iter(given.values()), ())) if self.batched else 1
        writes = self.writes
        fixed = {n: snapshot(v) for n, v in given.items() if n not in writes} if writes else {}
        rng = {"rng": samples.generator(seed)} if self.random else {}
        if self.seed_globals:
            _seed_globals(seed)
        result = samples.checked(self.function(given, **self.args, **rng))
        if self.batched:
            result = {name: _listed(name, value, count) for name, value in result.items()}
        for name, value in fixed.items():
            if not same(value, result.pop(name, given.get(name, value))):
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
