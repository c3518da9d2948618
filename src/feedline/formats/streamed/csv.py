"""Delimited text in blocks.

The content is the text below the header, as for lines, and a border is the end of a record. A
bookmark is an offset in the text and a row's number.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from feedline.data.fields import Field
from feedline.errors import DataError
from feedline.formats import lines
from feedline.formats.streamed.cuts import Cut, Request, digest_of
from feedline.formats.streamed.lines import TOO_LONG, Lines, open_text
from feedline.formats.tables import csv, csv_doubts, csv_types, jsonl
from feedline.formats.tables.csv_layout import SAMPLE_BYTES, find_layout
from feedline.formats.tables.rows import Doubt, Rows
from feedline.storage.index.writer import Parsed


def cuts(
    request: Request,
    options: csv.Options,
    names: Collection[str],
    empty: Collection[str],
    tell: Callable[[Doubt], None],
) -> Iterator[Cut]:
    """`names` are the columns of the stream's first block, and `empty` those with no value."""

    def typed(rows: Rows) -> Rows:
        for doubt in rows.doubts:
            tell(doubt)
        for name in empty:
            column = rows.columns.get(name)
            if isinstance(column, Parsed) and column.numbers.null_count < rows.count:
                tell(csv_doubts.of_late_numbers(name))
        found = dict(rows.columns)
        for name, field in (request.types or {}).items():
            if name in found and name not in options.types:
                found[name] = _column(found[name], field, options.decimal)
        return replace(rows, columns=found)

    file = request.file
    source = Lines.of(file, open_text(file, options.encoding))
    if (head := source.peek(SAMPLE_BYTES)) is None:
        raise DataError(f"{file}, line 1: {lines.TOO_LONG}")
    layout = find_layout(file, head, options.separator, options.header, options.quotes)
    if layout is None:
        return
    syntax, header = layout
    table = csv.Table(file, syntax, header, options)
    # A file that has no rows may have lost its only one to the header.
    for doubt in header.doubts:
        tell(doubt)
    if names and set(names).isdisjoint(table.names):
        tell(csv_doubts.OTHER_HEADER)
    splitter = csv.Splitter(syntax, header, head)
    del head
    offset, first = request.bookmark or (source.offset + header.end, 0)
    source.skip_to(offset)
    while (data := source.take(request.size)) != b"":
        parts: list[Rows] = []
        content = []
        while True:
            content.append(data or b"")
            parts += [typed(table.rows(*each)) for each in splitter.feed(data or None)]
            if not splitter.held:
                break
            # A quoted value is open, and no line before the next quote can end it.
            data = source.take(source.before(b'"', lines.MOST_RECORD) + 1)
        if data is None:
            parts.append(TOO_LONG)
        if count := sum(part.count + len(part.bad) for part in parts):
            after = [source.offset, first + count]
            yield Cut(parts, first, digest_of(content), after, source.reached)
            first += count


def _column(column: Any, field: Field, decimal: str) -> Any:
    """Read cells as the first block's were read, whatever their neighbours here suggest."""
    if isinstance(column, Parsed):
        return column.text if field.kind == "text" else column.numbers
    if field.kind == "text":
        return column
    return jsonl.column(csv_types.one_by_one(column, decimal))
