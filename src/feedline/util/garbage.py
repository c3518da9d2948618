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
def reuse_freed_pages() -> None:
    """Free one large block, whose pages are never touched.

    glibc keeps free memory up to twice the largest block that was freed so far. Below this, it
    would hand a segment's arrays back to the system, and the next would fault them in again.
    """
    bytes(16 << 20)
