"""Delimited text as columns. Patterns find the sound records, and Arrow splits them."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feedline.errors import DataError
from feedline.formats import csv_types, jsonl, lines
from feedline.formats.csv_layout import Record, Syntax, find_layout
from feedline.formats.table import MOST_FIELDS, Rows
from feedline.storage import arrow
from feedline.storage.files import File

_BAD_QUOTES = (
    "a quoted value is not closed where it ends. If quotes are ordinary characters in this "
    "file, set quotes: false"
)


@dataclass(frozen=True)
class Options:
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
    table = _Table(file, syntax, header, options)
    held, line = head[header.end :], header.next_line
    for block in itertools.chain([lines.Block(b"", 0, 0)], filter(None, [second]), blocks, [None]):
        data = held + (block.data or b"") if block else held
        rows, used = table.rows(data, line, last=block is None or block.data is None)
        yield rows
        held, line = data[used:], line + data.count(b"\n", 0, used)
        if block and block.data is None:
            yield Rows(bad=[(0, f"line {line}", lines.TOO_LONG)])
            line += 1


class _Table:
    def __init__(self, file: File, syntax: Syntax, header: Record, options: Options) -> None:
        self.syntax, self.options = syntax, options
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
        self.run = syntax.run(len(self.names))

    def rows(self, data: bytes, line: int, last: bool) -> tuple[Rows, int]:
        """Return the rows in `data`, and how much of it is used: a quote may be open at its end."""
        runs, faults, used = self._split(data, line, last)
        cells, count = self._cells(b"".join(run for _, run in runs))
        wrong: dict[int, str] = {}
        typed = {}
        for name, kind in self.options.types.items():
            if name in cells:
                typed[name], failed = csv_types.declared(cells[name], kind, self.options.decimal)
                for row in np.flatnonzero(failed).tolist():
                    value = cells[name][row].as_py()[:40]
                    wrong[row] = f'column "{name}" holds {value!r}, which is not of type {kind}'
        bad = []
        if faults or wrong:
            numbers = [number for first, run in runs for number in self._lines(run, first)]
            faults += [(numbers[row], cause) for row, cause in wrong.items()]
            numbers = [number for row, number in enumerate(numbers) if row not in wrong]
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
        return Rows(count - len(wrong), columns, self.names, bad), used

    def _split(
        self, data: bytes, line: int, last: bool
    ) -> tuple[list[tuple[int, bytes]], list[tuple[int, str]], int]:
        """Return the runs of sound records and the faults, each with its line."""
        syntax = self.syntax
        runs, faults, at = [], [], 0
        decodes = lines.is_utf8(data)
        while at < len(data):
            match = syntax.blanks.match(data, at)
            if not match and decodes and (match := self.run.match(data, at)):
                runs.append((line, match[0]))
            elif not match and (match := syntax.record.match(data, at)):
                if not lines.is_utf8(match[0]):
                    faults.append((line, lines.NOT_UTF8))
                elif self.run.match(match[0]):
                    runs.append((line, match[0]))
                else:
                    faults.append((line, self._uneven(len(syntax.cells(match[0])))))
            elif not match:
                unclosed = syntax.unclosed.match(data, at)
                if unclosed and len(data) - at <= lines.MOST_RECORD and not last:
                    break
                long = f"{lines.TOO_LONG}, or " if unclosed and not last else ""
                faults.append((line, long + self._broken(data, at)))
            end = match.end() if match else data.index(b"\n", at) + 1
            at, line = end, line + data.count(b"\n", at, end)
        return runs, faults, at

    def _lines(self, run: bytes, line: int) -> Iterator[int]:
        for record in self.syntax.record.findall(run):
            yield line
            line += record.count(b"\n")

    def _uneven(self, count: int) -> str:
        width = len(self.names)
        return (
            f"the row has {count} value{'s' * (count > 1)}, but the header has {width}, split at "
            f"{self.syntax.separator!r}. If that is not the header or the separator, set the "
            "option header or separator"
        )

    def _broken(self, data: bytes, at: int) -> str:
        text = data[at : data.index(b"\n", at)]
        if self.syntax.quotes and b'"' in text:
            return _BAD_QUOTES
        return "a value holds a carriage return, which needs quotes around it"

    def _cells(self, data: bytes) -> tuple[dict[str, Any], int]:
        if not data:
            nothing = pa.array([], pa.string())
            return {self.names[at]: nothing for at in self.kept if at not in self.unnamed}, 0
        keys = [str(at) for at in self.kept or [0]]
        table = pyarrow.csv.read_csv(
            # The newline keeps Arrow from taking the first value's start for a byte order mark.
            pa.BufferReader(b"\n" + data),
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
