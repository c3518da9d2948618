"""Parquet in blocks. Only the footer and the chosen columns are read.

A bookmark is the number of a row in the file.
"""

from __future__ import annotations

import io
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import Any

from feedline.data import offsets
from feedline.formats import compressed
from feedline.formats.streamed import batches
from feedline.formats.streamed.cuts import Cut, Request, Section
from feedline.formats.streamed.unpacking import whole
from feedline.formats.tables import columnar
from feedline.storage.files import File
from feedline.storage.passing import MOST_AHEAD, Cursor, Passing
from feedline.util.threads import in_parallel, new_lock

Pieces = list[tuple[int, bytes]]
"""Bytes of the file, each with its offset."""

_MOST_FOOTERS, _MOST_WITH_DATA, _SMALL_FOOTER = 512, 32, 1 << 16
# Wide enough to step over the statistics that pyarrow up to 17 writes after each column.
_WIDEST_GAP, _MOST_REQUESTS, _MOST_FETCHED = 1 << 12, 16, 32 << 20
_BATCH, _SMALL_GROUP = 1 << 20, 8 << 20


class Footer:
    """A file's row groups. `read` returns so many bytes of it from an offset."""

    def __init__(
        self, file: Passing, read: Callable[[int, int], bytes], size: int, tail: bytes,
        fields: Collection[str] | None,
    ) -> None:  # fmt: skip
        self.read, self.size = read, size
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail.endswith(b"PAR1") and len(tail) < length <= size:
            tail = read(size - length, length - len(tail)) + tail
        self.length = length
        self.plan = columnar.ParquetPlan(file, io.BytesIO(tail), fields)
        self.ahead: dict[int, Pieces] = {}
        """What was fetched for row groups that are yet to be read."""

    @cached_property
    def sections(self) -> list[Section]:
        groups = self.plan.groups
        stored = [
            max(sum(group.column(at).total_compressed_size for at in range(group.num_columns)), 1)
            for group in groups
        ]
        ends = offsets.from_sizes(stored).tolist()
        rows = offsets.from_sizes([group.num_rows for group in groups]).tolist()
        bounds = [end * self.size // max(ends[-1], 1) for end in ends]
        found = [Section(n, bounds[n], bounds[n + 1], rows[n], False) for n in range(len(groups))]
        return found or [Section(0, 0, self.size, 0, False)]

    def batches(self, number: int, skip: int, size: int) -> Iterator[tuple[int, Any]]:
        """Yield a group's rows from `skip` on, each batch with the number there of its first."""
        stream, at = self._stream(self._fetched(number, size)), 0
        found = self.plan.batches(stream, number, max(size, _BATCH), MOST_AHEAD // 2)
        del stream
        if self.plan.sizes[number] <= _SMALL_GROUP:
            # Its values take less memory than its reader does, with pages and buffers.
            found = _handed_out(deque(found))
        for batch in found:
            if at + len(batch) > skip:
                yield max(at, skip), batch.slice(max(skip - at, 0))
            at += len(batch)

    def _stream(self, pieces: Pieces) -> Cursor:
        def read(start: int, size: int) -> bytes:
            for first, data in pieces:
                if first <= start <= first + len(data) - size:
                    return data[start - first : start - first + size]
            return self.read(start, size)

        return Cursor(read, self.size)

    def _fetched(self, number: int, size: int) -> Pieces:
        """Fetch a group's short columns at once. Those of small groups after it come along."""
        if (found := self.ahead.pop(number, None)) is not None:
            return found
        wanted = {number: self._ranges(number)}
        runs = _merged(wanted[number])
        for later in range(number + 1, len(self.plan.groups)):
            more = _merged([*runs, *(ranges := self._ranges(later))])
            total = sum(end - start for start, end in more)
            if total > min(size, MOST_AHEAD) or len(more) > _MOST_REQUESTS or not ranges:
                break
            wanted[later], runs = ranges, more
        pieces: Pieces = []

        def fetch(start: int, end: int) -> None:
            pieces.append((start, self.read(start, end - start)))

        in_parallel([partial(fetch, *run) for run in runs])
        # A few readers may be in one file at once. What those that have gone left must not pile up.
        if len(self.ahead) > 1024:
            self.ahead.clear()
        self.ahead.update(dict.fromkeys(list(wanted)[1:], pieces))
        return pieces

    def _ranges(self, number: int) -> list[tuple[int, int]]:
        ranges, room = [], _MOST_FETCHED
        for column in map(self.plan.groups[number].column, self.plan.leaves):
            start = min(
                filter(None, [column.data_page_offset, column.dictionary_page_offset]), default=0
            )
            if 0 < (size := column.total_compressed_size) <= min(MOST_AHEAD, room) and start > 0:
                ranges.append((start, start + size))
                room -= size
        return ranges


def _handed_out(items: deque[Any]) -> Iterator[Any]:
    while items:
        yield items.popleft()


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if runs and start - runs[-1][1] <= _WIDEST_GAP:
            first, last = runs.pop()
            start, end = first, max(last, end)
        runs.append((start, end))
    return runs


class Footers:
    """Reads a source's files, and keeps the footers of those that are in use."""

    def __init__(self, fields: Collection[str] | None) -> None:
        self._fields = fields
        self._kept: OrderedDict[File, Footer | None] = OrderedDict()
        self._lock = new_lock()

    def sections(self, file: Passing) -> list[Section]:
        with columnar.blamed(file, "Parquet"):
            footer = self._footer(file)
            return list(footer.sections) if footer else [Section(0, 0, file.size, 0, False)]

    def cuts(self, request: Request) -> Iterator[Cut]:
        file, section = request.file, request.section
        with columnar.blamed(file, "Parquet"):
            if not (footer := self._footer(file)):
                yield from self._packed(request)
            elif footer.plan.groups:
                if section.index + 1 == len(footer.plan.groups) and footer.length > _SMALL_FOOTER:
                    with self._lock:
                        self._kept.pop(file.listed, None)
                yield from _cuts(request, footer, section, last=True)

    def _packed(self, request: Request) -> Iterator[Cut]:
        """Read a file that was compressed as a whole. Its footer comes last, so all is unpacked."""
        data, size = whole(request.file), request.file.size
        footer = Footer(
            request.file, lambda at, count: data[at : at + count], len(data), data, self._fields
        )
        for group in footer.sections[: len(footer.plan.groups)]:
            start, stop = (each * size // len(data) for each in (group.start, group.stop))
            section = Section(group.index, start, stop, group.first_row, False)
            yield from _cuts(request, footer, section, last=stop == size)

    def _footer(self, file: Passing) -> Footer | None:
        """Return None for a file that is compressed as a whole."""
        with self._lock:
            if file.listed in self._kept:
                self._kept.move_to_end(file.listed)
                return self._kept[file.listed]
        read, count = file.window.exactly, min(max(file.size // 64, 1 << 12), 1 << 16, file.size)
        tail = read(file.size - count, count)
        packed = not tail.endswith(b"PAR1") and compressed.codec_of(read(0, 16))
        footer = None if packed else Footer(file, read, file.size, tail, self._fields)
        with self._lock:
            self._kept[file.listed] = footer
            if len(self._kept) > _MOST_FOOTERS:
                self._kept.popitem(last=False)
            for idle in filter(None, list(self._kept.values())[:-_MOST_WITH_DATA]):
                idle.ahead.clear()
        return footer


def _cuts(request: Request, footer: Footer, section: Section, last: bool) -> Iterator[Cut]:
    rows, base = footer.plan.groups[section.index].num_rows, section.first_row
    done = max((request.bookmark or 0) - base, 0)
    if done >= rows:
        return
    found = footer.batches(section.index, done, request.size)
    for part, digest, _, _ in batches.blocks(found, request.size, footer.plan.names):
        first, done = base + done, done + part.count
        reached = section.start + (section.stop - section.start) * done // rows
        yield Cut([part], first, digest, None if last and done == rows else base + done, reached)
