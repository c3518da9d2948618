"""Find the items that spoil a question about many."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from feedline.data.chunk import Chunk
from feedline.errors import DataError

Answer = TypeVar("Answer")


def bisected(
    ask: Callable[[Chunk], Answer], chunk: Chunk, first: int = 0
) -> Iterator[tuple[int, Chunk, Answer | DataError]]:
    """Yield runs of items with their place and their answer, and each bad item with its error."""
    found: Answer | DataError
    try:
        found = ask(chunk)
    except DataError as error:
        found = error
    if isinstance(found, DataError) and len(chunk) > 1:
        half = len(chunk) // 2
        yield from bisected(ask, chunk[:half], first)
        yield from bisected(ask, chunk[half:], first + half)
    else:
        yield first, chunk, found
