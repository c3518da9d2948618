"""The stretches of the host's memory in which a source's numeric values lie."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.data.columns import CARRIERS, CODE, CONSTANT, COUNT, DTYPES, Spans
from feedline.data.offsets import Ints

_SHIFTS = np.array([CARRIERS[name].itemsize.bit_length() - 1 for name in DTYPES] + [0, 0])
# A gap smaller than a page holds no unmapped address, so it can be copied along.
_GAP = 4096


@dataclass(frozen=True)
class Runs:
    """Sorted by type, then by address. Each has values of one type, and lies within one file."""

    codes: Ints
    starts: Ints
    counts: Ints
    shifts: Ints
    """The base-2 logarithm of the size of a value."""
    bytes: Ints
    files: Ints
    owners: list[Any]

    @classmethod
    def of(cls, columns: Iterable[tuple[Spans, Ints]]) -> Runs:
        found, owners = [np.empty((4, 0), np.int64)], []
        for column, files in columns:
            owners.append(column.owners)
            stored = (column.pieces[:, CODE] < CONSTANT) & (
                column.pieces[:, COUNT] * column.inner > 0
            )
            starts, counts, codes = column.pieces[stored].T
            ends = starts + (counts * column.inner << _SHIFTS[codes])
            lines = np.stack([codes, starts, ends, files[stored]])
            gaps = starts[1:] - lines[2, :-1]
            found.append(_joined(lines, (gaps >= 0) & (gaps < _GAP) & (np.diff(lines[3]) == 0)))
        lines = np.concatenate(found, axis=1)
        lines = lines[:, np.lexsort((lines[1], lines[0]))]
        for code in np.unique(lines[0]).tolist():
            lines[2, lines[0] == code] = np.maximum.accumulate(lines[2, lines[0] == code])
        # The columns of one matrix overlap, and are kept once.
        codes, starts, ends, files = _joined(lines, lines[1, 1:] < lines[2, :-1])
        shifts = _SHIFTS[codes]
        return cls(codes, starts, ends - starts >> shifts, shifts, ends - starts, files, owners)

    def find(self, spans: Spans) -> Ints | None:
        """Return a line of each piece's run and one of its place there; None if any is elsewhere.

        A piece that reads no memory has run -1, and its address for a place.
        """
        from feedline.kernels.memory import locate

        found = np.empty((2, len(spans.pieces)), np.int64)
        firsts = np.searchsorted(self.codes, np.arange(CONSTANT + 1))
        lines = firsts, self.starts, self.counts, self.shifts
        return found if locate(spans.pieces, spans.inner, *lines, found) else None


def _joined(lines: Ints, near: Any) -> Ints:
    """Join each run, a column of type, start, end and file, to the last where `near` allows."""
    if not lines.shape[1]:
        return lines
    codes, starts, ends, files = lines
    aligned = np.diff(starts) & (1 << _SHIFTS[codes[1:]]) - 1 == 0
    firsts = np.append(True, ~(near & aligned & (np.diff(codes) == 0))).nonzero()[0]
    return np.stack(
        [codes[firsts], starts[firsts], np.maximum.reduceat(ends, firsts), files[firsts]]
    )
