"""Read each file and folder once, while many choices of one tree are checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, TypeVarTuple

A = TypeVarTuple("A")
R = TypeVar("R")

_known: ContextVar[dict[Any, Any] | None] = ContextVar("known", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Take the files to be unchanging. Outside this, every call looks at them again."""
    token = _known.set(_known.get() or {})
    try:
        yield
    finally:
        _known.reset(token)


def remembered(function: Callable[[*A], R]) -> Callable[[*A], R]:
    @wraps(function)
    def wrapper(*args: *A) -> R:
        if (known := _known.get()) is None:
            return function(*args)
        if (key := (function, args)) not in known:
            known[key] = function(*args)
        result: R = known[key]
        return result

    return wrapper
