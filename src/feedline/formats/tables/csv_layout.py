"""Find a CSV file's separator and header from its first lines, or say why they are in doubt."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from feedline.errors import DataError
from feedline.formats.lines import MARK
from feedline.formats.tables import csv_doubts
from feedline.formats.tables.rows import MOST_FIELDS, Doubt
from feedline.storage.files import File

SAMPLE_BYTES = 1 << 20

_SEPARATORS = (",", "\t", ";", "|")


class Syntax:
    """The patterns of records. Arrow's parser forgives broken quotes, so these go first."""

    def __init__(self, separator: str, quotes: bool, spaced: bool) -> None:
        self.separator, self.quotes, self.spaced = separator, quotes, spaced
        sep = re.escape(separator.encode())
        self._gap = gap = sep + b" *+" * spaced
        quoted, bare = rb'"[^"]*+(?:""[^"]*+)*+', rb"[^%b\r\n]*+" % sep
        self._cell = cell = rb'(?:%b"|(?!")%b)' % (quoted, bare) if quotes else bare
        # Spreadsheets save an empty row as separators alone.
        self._blank = rb'(?:[ \t%b]|"")*+\r?\n' % sep if quotes else rb"[ \t%b]*+\r?\n" % sep
        self.blanks = re.compile(rb"(?:%b)++" % self._blank)
        self.record = re.compile(rb"%b(?:%b%b)*+\r?\n" % (cell, gap, cell))
        self.unclosed = re.compile(rb"(?:%b%b)*+%b\Z" % (cell, gap, quoted) if quotes else b"(?!)")
        self._cells = re.compile(rb"(%b)(?:%b|\r?\n)" % (cell, gap))
        self._ended = re.compile(rb"(%b(?:\r?\n|%b))(?:(?<!\n) *+)?" % (cell, sep))

    def tight(self, records: bytes) -> bytes:
        """Return sound records without the spaces that follow their separators."""
        return b"".join(self._ended.findall(records)) if self.spaced else records

    def run(self, width: int, header: bytes) -> re.Pattern[bytes]:
        """Return the pattern of as many sound records as follow each other."""
        # Files that were joined end to end repeat their header.
        again = rb"|(?:%b)?%b\r?\n" % (MARK, re.escape(header)) if header and width > 1 else b""
        parts = self._blank + again, self._cell, self._gap, self._cell, width - 1
        return re.compile(rb"(?:(?!%b)%b(?:%b%b){%d}+\r?\n)++" % parts)

    def width(self, record: bytes) -> int:
        return sum(1 for _ in self._cells.finditer(record))

    def cells(self, record: bytes) -> list[bytes]:
        """Return a record's values, or enough of them to show that it has too many."""
        found = (match[1] for match in self._cells.finditer(record))
        return [
            cell[1:-1].replace(b'""', b'"') if self.quotes and cell[:1] == b'"' else cell
            for cell in itertools.islice(found, MOST_FIELDS + 1)
        ]

    def records(self, data: bytes, at: int, line: int) -> Iterator[Record]:
        """Yield the records that are not blank. One with broken quotes has no cells."""
        while at < len(data):
            blank = self.blanks.match(data, at)
            match = blank or self.record.match(data, at)
            end = match.end() if match else data.index(b"\n", at) + 1
            after = line + data.count(b"\n", at, end)
            if not blank:
                cells = self.cells(match[0]) if match else []
                names = [cell.decode(errors="surrogateescape").strip() for cell in cells]
                yield Record(names, line, after, at, end)
            at, line = end, after


@dataclass(frozen=True)
class Record:
    cells: list[str]
    line: int
    next_line: int
    start: int
    end: int
    doubts: tuple[Doubt, ...] = ()


@dataclass(frozen=True)
class _Reading:
    syntax: Syntax
    header: Record
    titles: list[Record]
    rows: list[Record]
    fit: float
    """The share of the first rows that are as wide as the header."""


def find_layout(
    file: File, data: bytes, separator: str | None, header: int | list[str] | None, quotes: bool
) -> tuple[Syntax, Record] | None:
    """Return the syntax and the header of a file that starts with `data`; None if it is blank."""
    at, line = 0, 1
    if stated := re.match(rb'"?sep=([\t -~])"?\r?\n', data):
        separator, at, line = separator or stated[1].decode(), stated.end(), 2
    while isinstance(header, int) and line < header:
        at, line = data.find(b"\n", at) + 1, line + 1
        if not 0 < at < len(data):
            raise DataError(f"{file} has no header on line {header}")
    if ".tsv" in file.name.lower() and b"\t" in data:
        separator = separator or "\t"
    readings = []
    for each in [separator] if separator else _SEPARATORS:
        syntax = Syntax(each, quotes, spaced=each != " ")
        records = _sample(syntax, data, at, line)
        if isinstance(header, list):
            records.insert(0, Record(header, 0, line, at, at))
        if not records:
            return None
        readings.append(_reading(syntax, records, search=header is None))
    chosen = _best(file, readings)
    if not chosen.header.cells:
        raise DataError(
            f"{file}, line {chosen.header.line}: the header has a quote that is not closed where "
            "its value ends. If quotes are ordinary characters in this file, set quotes: false."
        )
    # If the header has a space after each separator, such spaces are no part of the values.
    found, separator = chosen.header, chosen.syntax.separator
    gaps = data.count(f"{separator} ".encode(), found.start, found.end)
    spaced = chosen.syntax.spaced and gaps >= max(len(found.cells) - 1, 1)
    if header is None:
        _check_header(file, chosen, spaced)
        doubts = [csv_doubts.of_title(found.line)] if chosen.titles else []
        doubts += csv_doubts.of_header(found.cells, [row.cells for row in chosen.rows], found.line)
        found = replace(found, doubts=tuple(doubts))
    return Syntax(separator, quotes, spaced), found


def _sample(syntax: Syntax, data: bytes, at: int, line: int) -> list[Record]:
    end = data.find(b"\n", at + SAMPLE_BYTES) + 1 or len(data)
    return list(itertools.islice(syntax.records(data[:end], at, line), 100))


def _reading(syntax: Syntax, records: list[Record], search: bool) -> _Reading:
    """Take for the header the first record that is no title, if the rows below bear that out."""
    widths = [len(record.cells) for record in records]
    usual, _ = Counter(reversed(widths)).most_common(1)[0]
    at = 0
    if search and usual > 1:
        apart = [one.next_line < other.line for one, other in itertools.pairwise(records)]
        while at < min(len(records) - 1, 20) and _is_title(records[at], usual, any(apart[at:20])):
            at += 1
    below = widths[at + 1 :]
    fit = below.count(widths[at]) / len(below) if below else float(not at)
    if at and (fit < 0.8 or not any(records[at].cells[1:])):
        return _reading(syntax, records, search=False)
    return _Reading(syntax, records[at], records[:at], records[at + 1 :], fit)


def _is_title(record: Record, width: int, set_apart: bool) -> bool:
    cells = record.cells
    if not any(cells[1:]):
        return True
    if len(cells) == width:
        # A spreadsheet pads the notes above a table to its width.
        return set_apart and not any(cells[2:]) and width > 3
    return set_apart or cells[0].startswith("#")


def _best(file: File, readings: list[_Reading]) -> _Reading:
    def rank(reading: _Reading) -> tuple[float, int]:
        return reading.fit, -len(reading.titles)

    split = [each for each in readings if len(each.header.cells) > 1]
    best = max(split, key=rank, default=readings[0])
    rivals = [each.syntax.separator for each in split if rank(each) == rank(best)]
    if len(rivals) > 1 and best.fit:
        choices = " and ".join(map(repr, rivals))
        raise DataError(f"{file} can be split at both {choices}. Choose with the option separator.")
    return best


def _has_second_header(reading: _Reading) -> bool:
    """Whether the header has gaps, as names of groups do, and the numbers start a row late."""
    if len(reading.rows) < 2 or all(reading.header.cells[1:]) or not all(reading.rows[0].cells):
        return False
    first, second = (any(map(csv_doubts.NUMBER.fullmatch, row.cells)) for row in reading.rows[:2])
    return second and not first


def _check_header(file: File, reading: _Reading, spaced: bool) -> None:
    header, separator = reading.header, reading.syntax.separator
    if all(csv_doubts.NUMBER.fullmatch(cell) for cell in header.cells if cell):
        raise DataError(
            f"{file}, line {header.line}: the header holds only numbers. If the file has none, "
            "name the columns, as in header: [x, y]. If they are names, set "
            f"header: {header.line}."
        )
    if _has_second_header(reading):
        raise DataError(
            f"{file}: lines {header.line} and {reading.rows[0].line} both look like a header. Say "
            "which names the columns, with the option header."
        )
    if len(reading.titles) != 1 or reading.titles[0].next_line < header.line:
        return
    # A name above rows of prose is as likely the header of a single column.
    (title,) = reading.titles
    word = title.cells[0] if len(title.cells) == 1 else ""
    if word and (spaced or (word.isidentifier() and word.islower())):
        other = "\\t" if separator == "," else ","
        raise DataError(
            f'{file}: "{word}" on line {title.line} may be a title, or the header of one column. '
            f"For a title, set header: {header.line}. For one column, set header: {title.line}"
            f' and separator: "{other}".'
        )
