"""The thread that runs this process's asynchronous clients."""

from __future__ import annotations

import asyncio
import os
import selectors
import threading
from collections.abc import Awaitable, Callable, Generator
from typing import Any

from fsspec.asyn import sync

PIECE = 1 << 20

_loops: dict[int, asyncio.AbstractEventLoop] = {}


def event_loop() -> asyncio.AbstractEventLoop:
    """Return this process's event loop."""
    if os.getpid() not in _loops:
        # Not epoll, whose state is shared with forked children, who would spoil it as they exit.
        loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        if _loops.setdefault(os.getpid(), loop) is loop:
            threading.Thread(target=loop.run_forever, name="feedline-net", daemon=True).start()
    return _loops[os.getpid()]


def cancel_requests() -> None:
    if loop := _loops.get(os.getpid()):
        loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks(loop)])


def drained(
    loop: Any, read: Callable[[int], Awaitable[bytes]], first: bytes
) -> Generator[bytes, None, None]:
    yield first
    while piece := sync(loop, read, PIECE):
        yield piece
