"""Keep the cost of garbage low, in Python's collector and in the C allocator."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@contextmanager
def uncollected() -> Iterator[None]:
    """Make very many objects without the collector looking them over again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@cache
def reuse_freed_pages(size: int) -> None:
    """Free one large block, whose pages are never touched.

    glibc keeps free memory up to twice the largest block, of at most 32 MiB, that was freed so far.
    Else it would hand each segment's or batch's memory back, and the next would fault it in again.
    """
    bytes(size)
