"""JSON objects, one to a line or in one array, as columns."""

from __future__ import annotations

import codecs
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from feedline.data.fields import Field
from feedline.errors import DataError
from feedline.formats import compressed, lines
from feedline.formats.tables.blobs import MOST_DEPTH, too_deep
from feedline.formats.tables.rows import MOST_FIELDS, Rows
from feedline.storage.files import File
from feedline.storage.index import arrow
from feedline.storage.index.writer import Encoded
from feedline.util import sample_json

_TOO_DEEP = f"values are nested over {MOST_DEPTH} deep, which is the limit"
_MOST_CELLS = 20_000_000
_FILLED = re.compile(rb"\S[^\n]*")
# An array, or objects that are indented over several lines.
_SPREAD = re.compile(rb"\s*(?:\[\s*(?:\{|\]\s*\Z)|\{[ \t\r]*\n\s*\")")
_SPACE = re.compile(r"[ \t\r\n]*")
_TYPES = {str: pa.large_string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_NOT_NUMBERS = dict, list, str
_NOUNS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


def read(file: File, encoding: str | None, fields: Collection[str] | None) -> Iterator[Rows]:
    text = lines.Text(file, encoding)
    if is_spread(text.head):
        for parsed in Scanner(file, text).runs(compressed.CHUNK + 1):
            yield as_rows(file, parsed, fields)
        return
    for block in lines.blocks(text):
        if block.data is None:
            yield Rows(bad=[(0, f"line {block.line}", lines.TOO_LONG)])
        elif not block.data.isspace():
            yield parse_lines(file, block.data, fields, block.line)


def parse_lines(file: File, data: bytes, fields: Collection[str] | None, line: int = 1) -> Rows:
    return _flat(data, fields) or as_rows(file, _lines(data, line), fields)


def is_spread(head: bytes) -> bool:
    if not _SPREAD.match(head):
        return False
    # An array on each line, such as a chat's turns, must not pass for that many rows.
    first = [match[0] for match in itertools.islice(_FILLED.finditer(head), 2)]
    return len(first) < 2 or not isinstance(_parse(first[0]), list)


def _flat(data: bytes, fields: Collection[str] | None) -> Rows | None:
    """Parse a block with Arrow, or return None where that might not be exact.

    It is here for speed alone: as measured, Python's parser takes two to three times the CPU time
    on token ids and documents, and seven times on short rows. It also holds the GIL.

    Left to infer types, Arrow turns text into dates, rounds large integers and fills nested
    objects with nulls. So it is held to the flat types of the first rows.
    """
    first = [_parse(match[0]) for match in itertools.islice(_FILLED.finditer(data), 16)]
    if not first or not all(isinstance(row, dict) for row in first):
        return None
    names = list(dict.fromkeys(itertools.chain.from_iterable(first)))
    kinds = {name: _type([row.get(name) for row in first]) for name in fields or names}
    if None in kinds.values() or not 0 < len(kinds) <= 256 or not set(kinds) <= set(names):
        return None
    starts, ends = lines.bounds(data)
    starts, ends, array = starts[ends > starts], ends[ends > starts], np.frombuffer(data, np.uint8)
    if len(starts) * len(kinds) > _MOST_CELLS or not lines.is_utf8(data):
        return None
    # Arrow does not mind how objects lie on lines. With these ends, none can span two.
    if (array[starts] != ord("{")).any() or (array[ends - 1] != ord("}")).any():
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(
                pa.schema(kinds), unexpected_field_behavior="ignore" if fields else "error"
            ),
        )
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    columns = {name: arrow.plain(table[name]) for name in kinds}
    if len(table) != len(starts) or any(map(_may_be_rounded, columns.values())):
        return None
    return Rows(len(table), columns, names)


def _may_be_rounded(values: Any) -> bool:
    values = values.flatten() if pa.types.is_list(values.type) else values
    if not pa.types.is_floating(values.type):
        return False
    return bool((np.abs(values.to_numpy(zero_copy_only=False)) >= 2**53).any())


def _type(values: list[Any]) -> Any:
    """Return the Arrow type of text, numbers or lists of numbers; None for any other mix."""
    kinds = set(map(type, values)) - {type(None)}
    if listed := kinds == {list}:
        kinds = set(map(type, itertools.chain.from_iterable(filter(None, values))))
    if kinds == {int, float}:
        kinds = {float}
    if len(kinds) > 1 or (listed and str in kinds):
        return None
    kind = _TYPES.get(kinds.pop()) if kinds else pa.null()
    return pa.list_(kind) if listed and kind is not None else kind


def _lines(data: bytes, first: int) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(data.split(b"\n"), first):
        if (line := line.removeprefix(lines.MARK)) and not line.isspace():
            yield number, _parse(line)


def _parse(line: bytes) -> Any:
    """Return a line's value, or the `DataError` that says why it has none."""
    try:
        value = sample_json.parse(line)
    except (ValueError, RecursionError) as error:
        return DataError(_cause(error))
    if line.count(b"[") + line.count(b"{") > MOST_DEPTH and too_deep(value):
        return DataError(_TOO_DEEP)
    return value


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    if isinstance(error, UnicodeError):
        return lines.NOT_UTF8
    return _TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits"


def as_rows(file: File, parsed: Iterable[tuple[int, Any]], fields: Collection[str] | None) -> Rows:
    rows: list[dict[str, Any]] = []
    bad = []
    for line, value in parsed:
        if isinstance(value, dict):
            # Written at once, since a block's lists and dicts would set off Python's collector.
            for name, each in value.items():
                kind = type(each)
                if kind is dict or (kind is list and each and type(each[0]) in _NOT_NUMBERS):
                    value[name] = None if fields and name not in fields else sample_json.dump(each)
            rows.append(value)
            continue
        if not isinstance(value, DataError):
            value = f"a row must be a JSON object, not {_NOUNS.get(type(value), 'a number')}"
        bad.append((len(rows), f"line {line}", str(value)))
    names = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    kept = [name for name in names if not fields or name in fields]
    if len(kept) > MOST_FIELDS or len(kept) * len(rows) > _MOST_CELLS:
        raise DataError(
            f"{file} has {len(kept):,} different keys in {len(rows):,} rows, which is too many "
            "for a table. Name those that you need with the option fields."
        )
    columns = {name: column([row.get(name) for row in rows]) for name in kept}
    return Rows(len(rows), columns, names, bad)


def column(values: list[Any]) -> Any:
    """Take parsed values, or as bytes the JSON of those that no Arrow column would hold."""
    if (kind := _type(values)) is not None:
        try:
            return pa.array(values, kind)
        except UnicodeError:
            return Encoded(Field("text"), values)
        except (OverflowError, pa.ArrowInvalid):
            pass  # An integer that the type cannot hold exactly.
    dumped = [v if v is None or type(v) is bytes else sample_json.dump(v) for v in values]
    return Encoded(Field("object"), dumped, "json")


class Scanner:
    """Takes JSON values that ignore lines from a window that slides over a file.

    No later row can be found after a fault in the syntax.
    """

    def __init__(self, file: File, text: lines.Text) -> None:
        self.file, self.chunks = file, codecs.iterdecode(text, "utf-8")
        self.window, self.at, self.line, self.taken = "", 0, 1, 0
        self.decoder = json.JSONDecoder()

    def runs(self, size: int, skip: int = 0) -> Iterator[list[tuple[int, Any]]]:
        """Yield the values after the first `skip`, in runs of at least `size` characters."""
        run, start = [], 0
        for number, each in enumerate(self._values()):
            if number < skip:
                start = self.taken
                continue
            run.append(each)
            if self.taken - start >= size:
                yield run
                run, start = [], self.taken
        if run:
            yield run

    def _values(self) -> Iterator[tuple[int, Any]]:
        if self._next() != "[":
            while self._next():
                yield self.line, self._value()
            return
        self.at += 1
        while (sign := self._next()) != "]":
            if not sign:
                raise self._fault("the file ends inside its array, so it was cut short")
            yield self.line, self._value()
            if (sign := self._next()) == ",":
                self.at += 1
            elif sign not in ("]", ""):
                raise self._fault("not valid JSON: expected , or ] after a row")
        self.at += 1
        if self._next():
            raise self._fault("not valid JSON: more follows the array of rows")

    def _next(self) -> str:
        """Skip white space, and return the character there, or "" at the end."""
        while True:
            self._move(_SPACE.match(self.window, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.window) or not self._more():
                return self.window[self.at : self.at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.window, self.at)
                break
            except json.JSONDecodeError as error:
                cut = error.pos > len(self.window) - 16 or error.msg.startswith("Unterminated")
                if cut and len(self.window) - self.at > lines.MOST_RECORD:
                    raise self._fault(lines.TOO_LONG) from None
                if not (cut and self._more()):
                    self._move(error.pos)
                    raise self._fault(f"not valid JSON: {error.msg.removesuffix(' at')}") from None
            except (ValueError, RecursionError) as error:
                raise self._fault(_cause(error)) from None
        brackets = sum(self.window.count(sign, self.at, end) for sign in "[{")
        self._move(end)
        return DataError(_TOO_DEEP) if brackets > MOST_DEPTH and too_deep(value) else value

    def _move(self, to: int) -> None:
        self.line += self.window.count("\n", self.at, to)
        self.at, self.taken = to, self.taken + to - self.at

    def _more(self) -> bool:
        try:
            if more := next(self.chunks, ""):
                self.window, self.at = self.window[self.at :] + more, 0
        except UnicodeDecodeError as error:
            self._move(len(self.window))
            self.line += error.object.count(b"\n", 0, error.start)
            raise self._fault(lines.NOT_UTF8) from None
        return bool(more)

    def _fault(self, cause: str) -> DataError:
        return DataError(f"{self.file}, line {self.line}: {cause}")
