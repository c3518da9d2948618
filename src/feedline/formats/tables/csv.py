"""Delimited text as columns. Patterns find the sound records, and Arrow splits them."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feedline.errors import DataError
from feedline.formats import lines
from feedline.formats.tables import csv_doubts, csv_types, jsonl
from feedline.formats.tables.csv_layout import Record, Syntax, find_layout
from feedline.formats.tables.rows import MOST_FIELDS, Doubt, Rows
from feedline.storage.files import File
from feedline.storage.index import arrow
from feedline.util.words import plural

Runs = list[tuple[int, bytes]]
Faults = list[tuple[int, str]]
"""Each with the line where it starts."""

_PART = 16 << 20
_BARE_RETURN = "a value holds a carriage return, which needs quotes around it"
_BAD_QUOTES = (
    "a quoted value is not closed where it ends. If quotes are ordinary characters in this "
    "file, set quotes: false"
)


class Options(Protocol):
    encoding: str | None
    fields: Collection[str] | None
    separator: str | None
    header: int | list[str] | None
    quotes: bool
    decimal: str
    types: Mapping[str, str]


def read(file: File, options: Options) -> Iterator[Rows]:
    blocks = lines.blocks(lines.Text(file, options.encoding))
    if (first := next(blocks, None)) is None:
        return
    if first.data is None:
        raise DataError(f"{file}, line 1: {lines.TOO_LONG}")
    # A last line that has no newline comes as a block of its own.
    head = first.data
    if (second := next(blocks, None)) and second.data:
        head, second = head + second.data, None
    layout = find_layout(file, head, options.separator, options.header, options.quotes)
    if layout is None:
        return
    syntax, header = layout
    table = Table(file, syntax, header, options)
    yield table.rows([], [])
    splitter = Splitter(syntax, header, head)
    yield from itertools.starmap(table.rows, splitter.feed(head[header.end :]))
    for block in itertools.chain(filter(None, [second]), blocks):
        yield from itertools.starmap(table.rows, splitter.feed(block.data))
        if block.data is None:
            yield Rows(bad=[(0, f"line {splitter.line}", lines.TOO_LONG)])
            splitter.line += 1
    yield from itertools.starmap(table.rows, splitter.feed(None))


def line_of(file: File, options: Options, row: int) -> int:
    """Return the line on which a row starts, by reading up to there."""
    for rows in read(file, options):
        if row < rows.count:
            return rows.lines()[row]
        row -= rows.count
    raise file.changed()


class Splitter:
    """Sorts lines into runs of sound records and faults."""

    def __init__(self, syntax: Syntax, header: Record, head: bytes) -> None:
        self.syntax, self.width, self.line = syntax, len(header.cells), header.next_line
        self.run = syntax.run(self.width, head[header.start : header.end].rstrip(b"\r\n"))
        self.held = b""

    def feed(self, more: bytes | None) -> Iterator[tuple[Runs, Faults]]:
        """Take more lines. A record whose quote is still open waits for the next, or for None."""
        syntax, data, at, mark = self.syntax, self.held + (more or b""), 0, 0
        runs: Runs = []
        faults: Faults = []
        self.held, decodes = b"", lines.is_utf8(data)
        while at < len(data):
            if match := syntax.blanks.match(data, at):
                pass
            elif decodes and (match := self.run.match(data, at, at + _PART)):
                runs.append((self.line, match[0]))
            elif match := syntax.record.match(data, at):
                if cause := self._fault(match[0]):
                    faults.append((self.line, cause))
                else:
                    runs.append((self.line, match[0]))
            elif more is None or not syntax.unclosed.match(data, at):
                quoted = syntax.quotes and b'"' in data[at : data.index(b"\n", at)]
                faults.append((self.line, _BAD_QUOTES if quoted else _BARE_RETURN))
            elif len(data) - at > lines.MOST_RECORD:
                faults.append((self.line, f"{lines.TOO_LONG}, or {_BAD_QUOTES}"))
            else:
                self.held = data[at:]
                break
            end = match.end() if match else data.index(b"\n", at) + 1
            at, self.line = end, self.line + data.count(b"\n", at, end)
            if at - mark > _PART // 2 or len(runs) + len(faults) > 100_000:
                yield runs, faults
                runs, faults, mark = [], [], at
        if runs or faults:
            yield runs, faults

    def _fault(self, record: bytes) -> str | None:
        if not lines.is_utf8(record):
            return lines.NOT_UTF8
        if self.run.match(record):
            return None
        if (count := self.syntax.width(record)) == self.width:
            return "the header comes again, as in files that were joined"
        return (
            f"the row has {plural(count, 'value')}, but the header has {self.width}, "
            f"split at {self.syntax.separator!r}. If that is not the header or the separator, set "
            "the option header or separator"
        )


class Table:
    def __init__(self, file: File, syntax: Syntax, header: Record, options: Options) -> None:
        self.syntax, self.options, self.doubts = syntax, options, header.doubts
        where = f"{file}, line {header.line}"
        if len(header.cells) > MOST_FIELDS:
            raise DataError(f"{where}: over {MOST_FIELDS:,} columns, which is the limit")
        if not lines.is_utf8("".join(header.cells).encode(errors="surrogateescape")):
            raise DataError(f"{where}: {lines.NOT_UTF8}")
        self.names = [name or f"column_{at}" for at, name in enumerate(header.cells, 1)]
        self.unnamed = {at for at, name in enumerate(header.cells) if not name}
        fields = options.fields
        self.kept = [at for at, name in enumerate(self.names) if not fields or name in fields]
        for name, count in Counter(self.names[at] for at in self.kept).items():
            if count > 1:
                raise DataError(
                    f'{where}: {count} columns are named "{name}". Rename them, or leave them out '
                    "with the option fields. If the file has no header, name its columns, as in "
                    "header: [x, y]."
                )

    def rows(self, runs: Runs, faults: Faults) -> Rows:
        cells, count = self._cells(b"".join(run for _, run in runs))
        wrong: dict[int, str] = {}
        typed = {}
        for name, kind in self.options.types.items():
            if name in cells:
                typed[name], failed = csv_types.declared(cells[name], kind, self.options.decimal)
                for row in np.flatnonzero(failed).tolist():
                    value = cells[name][row].as_py()[:40]
                    wrong[row] = f'column "{name}" holds {value!r}, which is not of type {kind}'

        def starts(left_out: Collection[int] = wrong) -> list[int]:
            found = (number for first, run in runs for number in self._lines(run, first))
            return [number for row, number in enumerate(found) if row not in left_out]

        bad = []
        if faults or wrong:
            every, numbers = starts(()), starts()
            faults += [(every[row], cause) for row, cause in wrong.items()]
            bad = [(bisect.bisect(numbers, at), f"line {at}", why) for at, why in sorted(faults)]
        keep = np.ones(count, bool)
        keep[list(wrong)] = False
        columns = {}
        for name, column in cells.items():
            column = typed.get(name, column)
            if isinstance(column, list):
                columns[name] = jsonl.column(list(itertools.compress(column, keep)))
            else:
                column = column.filter(keep) if wrong else column
                decimal = self.options.decimal
                columns[name] = column if name in typed else csv_types.inferred(column, decimal)
        return Rows(count - len(wrong), columns, self.names, bad, False, self._doubts(runs), starts)

    def _doubts(self, runs: Runs) -> list[Doubt]:
        syntax, width = self.syntax, len(self.names)
        runs = runs if syntax.quotes and not syntax.spaced else []
        found = (csv_doubts.of_quotes(run, line, syntax.separator, width) for line, run in runs)
        return [*self.doubts, *itertools.islice(filter(None, found), 1)]

    def _lines(self, run: bytes, line: int) -> Iterator[int]:
        for record in self.syntax.record.findall(run):
            yield line
            line += record.count(b"\n")

    def _cells(self, data: bytes) -> tuple[dict[str, Any], int]:
        if not data:
            nothing = pa.array([], pa.string())
            return {self.names[at]: nothing for at in self.kept if at not in self.unnamed}, 0
        keys = [str(at) for at in self.kept or [0]]
        table = pyarrow.csv.read_csv(
            # The newline keeps Arrow from taking the first value's start for a byte order mark.
            pa.BufferReader(b"\n" + self.syntax.tight(data)),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(data) + 2,
                column_names=list(map(str, range(len(self.names)))),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.syntax.separator,
                quote_char=self.syntax.quotes and '"',
                newlines_in_values=True,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(keys, pa.string()),
                include_columns=keys,
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        found = {at: arrow.plain(table[str(at)]) for at in self.kept}
        # Spreadsheets often save empty columns beside a table.
        return {
            self.names[at]: cells
            for at, cells in found.items()
            if at not in self.unnamed or pc.max(pc.binary_length(cells)).as_py()
        }, len(table)
