"""From a file's name and a row's number there, as users see them, back to a source's rows."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from feedline.contract.file_source import FileSource
from feedline.contract.indexed import IndexedSource
from feedline.contract.rounds import BY_BYTE, FILE_SHIFT
from feedline.contract.source import Source
from feedline.data.offsets import Array, Ints, Mask
from feedline.storage.index.file import Unit


def among(values: Array, ascending: Array) -> Mask:
    """As `np.isin`, without sorting a long list again for each question."""
    if not len(ascending):
        return np.zeros(len(values), bool)
    return np.asarray(ascending.take(np.searchsorted(ascending, values), mode="clip") == values)


class Places:
    """The inverse of a source's `where`. A source with no files has one of its own name."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.bounds: list[int] = []
        """The offsets of the files among the rows, where those are known."""
        if isinstance(source, FileSource) and source.streamed:
            self.units = list(source.listed)
        elif isinstance(source, IndexedSource):
            self.units, self.bounds = list(source.store.units), source.store.unit_bounds.tolist()
        elif source.rows is None:
            self.units = [Unit([], name=source.name)]
        else:
            self.units, self.bounds = [], [0]
            while self.bounds[-1] < source.rows:
                self._add_file(source.rows)

    def files(self, name: str) -> list[int]:
        """Return the files that a path names: in full, from the working folder, or by its end."""
        for typed in name, name + getattr(self.source, "implied_suffix", ""):
            near = self._by_last_part.get(typed.rpartition("/")[2], ())
            whole, end = {typed, str(Path(typed).absolute())}, "/" + typed.removeprefix("./")
            found = [at for at, each in near if each in whole]
            if found := found or [at for at, each in near if each.endswith(end)]:
                return list(dict.fromkeys(found))
        return []

    def last(self, file: int) -> int | None:
        """Return the number of a file's last row, if it is known."""
        first, stop = self.bounds[file : file + 2] or (0, 0)
        return self.source.where(stop - 1)[1] if stop > first else None

    def rows(self, file: int, numbers: Ints) -> Ints:
        """Of a file with `bounds`, return the rows with these numbers, where there are any."""
        rows, where = range(*self.bounds[file : file + 2]), self.source.where
        if not rows or self.last(file) == len(rows) - 1:
            return rows.start + numbers[numbers < len(rows)]
        # Bad rows have numbers in the file, but no place among the source's rows.
        places = ((bisect_left(rows, n, key=lambda row: where(row)[1]), n) for n in numbers)
        found = [rows[at] for at, n in places if at < len(rows) and where(rows[at])[1] == n]
        return np.array(found, np.int64)

    def test(self, wanted: Mapping[int, Ints]) -> Callable[[Ints], Mask]:
        """Return a test of whether rows are among these numbers of these files."""
        source, none = self.source, np.empty(0, np.int64)
        if self.bounds:
            found = [self.rows(file, numbers) for file, numbers in wanted.items()]
        else:
            found = [file << FILE_SHIFT | own[own < BY_BYTE] for file, own in wanted.items()]
        numbered = np.unique(np.concatenate([none, *found]))
        if not (isinstance(source, FileSource) and source.streamed):
            return lambda rows: among(rows, numbered)

        @cache
        def by_byte(file: int) -> Ints:
            starts = source.line_places(self.units[file], np.unique(wanted[file]))
            return file << FILE_SHIFT | BY_BYTE | starts

        def test(rows: Ints) -> Mask:
            found = among(rows, numbered)
            for file in np.unique(rows[rows & BY_BYTE > 0] >> FILE_SHIFT).tolist():
                found |= file in wanted and among(rows, by_byte(file))
            return found

        return test

    def _add_file(self, rows: int) -> None:
        first, where = self.bounds[-1], self.source.where
        self.units.append(Unit([], name=(name := where(first)[0])))
        self.bounds.append(bisect_left(range(rows), True, first, key=lambda n: where(n)[0] != name))

    @cached_property
    def _by_last_part(self) -> dict[str, list[tuple[int, str]]]:
        found = defaultdict(list)
        for at, unit in enumerate(self.units):
            for name in {str(unit), *map(str, unit.files)}:
                found[name.rpartition("/")[2]].append((at, name))
        return found
