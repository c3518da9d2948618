"""Delimited text in blocks.

The content is the text below the header, as for lines, and a border is the end of a record. A
bookmark is an offset in the text and a row's number.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from feedline.data.fields import Field
from feedline.errors import DataError
from feedline.formats import lines
from feedline.formats.streamed.cuts import Cut, Request, digest_of
from feedline.formats.streamed.lines import TOO_LONG, Lines, open_text
from feedline.formats.tables import csv, csv_types, jsonl
from feedline.formats.tables.csv_layout import SAMPLE_BYTES, find_layout
from feedline.formats.tables.rows import Rows
from feedline.storage.index.writer import Parsed


def cuts(request: Request, options: csv.Options) -> Iterator[Cut]:
    file = request.file
    source = Lines.of(file, open_text(file, options.encoding))
    if (head := source.peek(SAMPLE_BYTES)) is None:
        raise DataError(f"{file}, line 1: {lines.TOO_LONG}")
    layout = find_layout(file, head, options.separator, options.header, options.quotes)
    if layout is None:
        return
    syntax, header = layout
    table = csv.Table(file, syntax, header, options)
    splitter = csv.Splitter(syntax, header, head[header.start : header.end].rstrip(b"\r\n"))
    del head
    offset, first = request.bookmark or (source.offset + header.end, 0)
    source.skip_to(offset)
    while (data := source.take(request.size)) != b"":
        parts: list[Rows] = []
        content = []
        while True:
            content.append(data or b"")
            found = splitter.feed(data or b"", last=not data)
            parts += [_typed(table.rows(*each), request, options) for each in found]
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


def _typed(rows: Rows, request: Request, options: csv.Options) -> Rows:
    """Read cells as the first block's were read, whatever their neighbours here suggest."""
    found = dict(rows.columns)
    for name, field in (request.types or {}).items():
        if name in found and name not in options.types:
            found[name] = _column(found[name], field, options.decimal)
    return replace(rows, columns=found)


def _column(column: Any, field: Field, decimal: str) -> Any:
    if isinstance(column, Parsed):
        return column.text if field.kind == "text" else column.numbers
    if field.kind == "text":
        return column
    return jsonl.column(csv_types.one_by_one(column, decimal))
