"""Arrays that are worked out once, and that all ranks then map from the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.data.offsets import Array
from feedline.storage.index.file import build_index
from feedline.storage.index.writer import IndexWriter

Made = tuple[list[Array], dict[str, Any]]
"""Flat arrays, and JSON-safe facts about them."""


def stored(key: str | None, make: Callable[[], Made]) -> Made:
    """Return what `make` gives, from the cache. With no key, it is made now and kept in memory."""
    if key is None:
        return make()

    def write(out: IndexWriter) -> None:
        arrays, out.meta["facts"] = make()
        out.meta["arrays"] = [
            [each.dtype.str, len(each), out.keep([each.view(np.uint8).data])] for each in arrays
        ]

    index = build_index(key, write)
    return [np.frombuffer(index.data, *each) for each in index.meta["arrays"]], index.meta["facts"]
