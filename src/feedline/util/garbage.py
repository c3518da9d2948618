"""Keep the cost of garbage low, in Python's collector and in the C allocator."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_NEVER = 2**31 - 1
_usual = gc.get_threshold()[0]


@contextmanager
def uncollected() -> Iterator[None]:
    """Make very many objects without the collector looking them over again and again.

    Any thread may call this, so it leaves `gc.disable` to the user: a pause that ended after their
    call could not tell it from its own.
    """
    global _usual
    if pausing := (threshold := gc.get_threshold()[0]) != _NEVER:
        _usual = threshold
        gc.set_threshold(_NEVER)
    try:
        yield
    finally:
        if pausing:
            _resume()


def _resume() -> None:
    if gc.get_threshold()[0] == _NEVER:
        gc.set_threshold(_usual)


# The thread that would end the pause is not in the child.
os.register_at_fork(after_in_child=_resume)


@cache
def reuse_freed_pages(size: int) -> None:
    """Free one large block, whose pages are never touched.

    glibc keeps free memory up to twice the largest block, of at most 32 MiB, that was freed so far.
    Else it would hand each segment's or batch's memory back, and the next would fault it in again.
    """
    bytes(size)
