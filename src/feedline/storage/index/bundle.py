"""The indexes of a source with thousands of files, kept together in one more index.

So loading opens one file in place of two for each unit, and all ranks share its memory. Tiny data
files are copied in too, since a process cannot map as many files as it likes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline.storage import cache
from feedline.storage.files import File
from feedline.storage.index.file import SMALL, Index, Unit, build_index, open_index
from feedline.storage.index.writer import IndexWriter
from feedline.util.garbage import uncollected
from feedline.util.keys import digest

VERSION = 1
MANY = 2048
MOST_APART = 20_000
"""Large indexes are mapped one by one up to this number, to spare the disk a second copy."""
_MOST_COPIED = 2 << 30


class Bundle:
    """For fewer than `MANY` units, it does nothing."""

    def __init__(self, reader: Any, units: Sequence[Unit]) -> None:
        self._units, self._listing = units, ""
        if len(units) >= MANY:
            files = [f"{f.path}\0{f.size}\0{f.stamp}" for unit in units for f in unit.files]
            self._listing = digest([VERSION, reader, files, [unit.tag for unit in units]])

    @uncollected()
    def recall(self) -> tuple[list[str | None], list[Index | None]] | None:
        """Return the units' identities and indexes, if no file has changed since `gather`."""
        key = self._listing and cache.recall("digests", self._listing)
        if not (key and (bundle := open_index(key))):
            return None
        indexes = _opened(bundle)
        return (bundle.meta["identities"], indexes) if all(indexes) else None

    def light(self, index: Index) -> Index:
        """Return what to hold of an index until `gather`."""
        return replace(index, data=_LET_GO) if self._listing else index

    def gather(
        self,
        identities: Sequence[str | None],
        indexes: Sequence[Index],
        whole: Callable[[int], Index],
    ) -> list[Index]:
        """Return whole indexes for those that `light` gave. `whole` opens or builds a unit's."""
        if not any(index.data is _LET_GO for index in indexes):
            return list(indexes)
        key = digest(["bundle", VERSION, [index.key for index in indexes]])
        # With a cache that is read-only or full, each index is opened by itself.
        with suppress(DataError):
            found = _opened(build_index(key, partial(self._write, identities, whole)))
            if all(found):
                cache.note("digests", self._listing, key)
                return list(filter(None, found))
        return list(map(whole, range(len(indexes))))

    def _write(
        self, identities: Sequence[str | None], whole: Callable[[int], Index], out: IndexWriter
    ) -> None:
        lines: list[Any] = []
        apart, room = 0, _MOST_COPIED
        for place, unit in enumerate(self._units):
            index = whole(place)
            if len(index.data) > SMALL and (apart := apart + 1) <= MOST_APART:
                lines.append([index.key])
                continue
            start = out.keep([index.data.data])
            copies, end = {}, start + len(index.data)
            entries = (entry for part in index.parts for entry in part["columns"].values())
            for number in sorted({entry["file"] for entry in entries if "file" in entry}):
                file = unit.files[number]
                # Of other files, a change would not show in the key.
                known = unit.digested is None or file in unit.digested
                if known and type(file) is File and file.size <= min(SMALL, room):
                    at = out.keep([file.read()])
                    cache.check_unchanged(file)
                    copies[number], end, room = at - start, at + file.size, room - file.size
            for part in index.parts:
                for entry in part["columns"].values():
                    if entry.get("file") in copies:
                        entry["copy"] = copies[entry["file"]]
            described = index.parts, index.bad, index.bad_count, index.meta
            lines.append([index.key, start, end, *described])
        out.meta.update(identities=identities, indexes=lines)


_LET_GO = np.empty(0, np.uint8)


def _opened(bundle: Index) -> list[Index | None]:
    data = bundle.data
    return [
        Index(line[0], data[line[1] : line[2]], *line[3:]) if len(line) > 1 else open_index(line[0])
        for line in bundle.meta["indexes"]
    ]
