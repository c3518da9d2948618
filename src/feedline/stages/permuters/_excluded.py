"""A file that lists samples to leave out: by a field's values, or as FILE:ROW."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from feedline.contract import Chunk, Stage
from feedline.contract.places import Places, among
from feedline.data.offsets import Array, Mask
from feedline.data.values import as_named
from feedline.errors import DataError, SpecError, suggest
from feedline.util.keys import digest
from feedline.util.text import decoded
from feedline.util.words import printable

MOST_BYTES = 1 << 30


class Listed:
    """An empty list."""

    digest = ""

    def holds(self, chunk: Chunk) -> Mask:
        return np.zeros(len(chunk), bool)


def read_list(stage: Stage) -> Listed:
    path = Path(stage.path_of("exclude"))
    try:
        if path.stat().st_size > MOST_BYTES:
            raise ValueError("it is over 1 GiB, which is the limit")
        text = decoded(path.read_bytes())
    except (OSError, ValueError) as error:
        message = f"cannot read its list {path}: {getattr(error, 'strerror', None) or error}"
        help = "name a local text file. It may be empty"
        raise stage.fault("bad-list", message, help, "exclude") from None
    numbered = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
    lines = {number: line for number, line in numbered if line.strip()}
    found = (_Values if stage.config.field else _Rows)(stage, lines)
    found.digest = digest(sorted({line.strip() for line in lines.values()}))
    return found


def _bad_line(stage: Stage, number: int, line: str, wanted: str, help: str) -> SpecError:
    message = f'finds "{printable(line[:80])}" on line {number} of its list, which is not {wanted}'
    return stage.fault("bad-list", message, help, "exclude")


def _number(line: str) -> int | float | None:
    for kind in int, float:
        with suppress(ValueError):
            return kind(line)
    return {"true": True, "false": False}.get(line.strip().lower())


class _Values(Listed):
    def __init__(self, stage: Stage, lines: dict[int, str]) -> None:
        self._stage, self._name = stage, stage.config.field
        field = stage.need(self._name, "field")
        numeric, numbers = (field.filled or field).is_number, []
        for at, line in lines.items() if field.kind not in ("text", "bytes") else ():
            if (number := _number(line)) is not None:
                numbers.append(number)
            elif numeric:
                help = f'"{self._name}" is {field.filled or field}: write one value on each line'
                raise _bad_line(stage, at, line, "a number", help)
        texts = set() if numeric else {*lines.values(), *map(str.strip, lines.values())}
        self._all = {*numbers, *(map(str.encode, texts) if field.kind == "bytes" else texts)}
        self._numbers = numbers
        self._sorted: dict[np.dtype, Array] = {}

    def holds(self, chunk: Chunk) -> Mask:
        keys = as_named(self._stage.upstream.values(chunk, self._name))
        if keys.dtype == object:
            for kind in set(map(type, keys)):
                if not issubclass(kind, str | bytes | int | float | None):
                    raise DataError(
                        f'{self._stage}: "{self._name}" holds a {kind.__name__}, which no line of '
                        "a list can name. Exclude by a field of text or numbers, or by FILE:ROW."
                    )
            return np.fromiter(map(self._all.__contains__, keys), bool, len(keys))
        if (listed := self._sorted.get(keys.dtype)) is None:
            listed = self._sorted[keys.dtype] = np.unique(fitting(self._numbers, keys.dtype))
        return among(keys, listed)


def fitting(numbers: Sequence[float], dtype: np.dtype) -> Array:
    """Return the numbers that keys of this type may equal, since a common type would round them."""
    if dtype.kind == "f":
        return np.array(numbers, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([int(n) for n in numbers if low <= n <= high and n == int(n)], dtype)


class _Rows(Listed):
    def __init__(self, stage: Stage, lines: dict[int, str]) -> None:
        numbers: dict[str, list[int]] = defaultdict(list)
        for at, line in lines.items():
            file, _, row = line.strip().rpartition(":")
            if not (file and row.strip().isdecimal() and len(row) < 19):
                help = (
                    "write each sample as feedline peek shows it; for a field's values, set field"
                )
                raise _bad_line(stage, at, line, "FILE:ROW", help)
            numbers[file.strip()].append(int(row))
        self._stage, self._places = stage, cache(Places)
        places = [self._places(stage.context.sources[at]) for at in stage.source_ids]
        wanted: list[dict[int, Array]] = [{} for _ in places]
        for name, rows in numbers.items():
            found = [(at, file) for at, each in enumerate(places) for file in each.files(name)]
            self._check(name, {str(places[at].units[file]) for at, file in found})
            for at, which in found:
                if (last := places[at].last(which)) is not None and max(rows) > last:
                    message = f'lists row {max(rows)} of "{name}", whose last row is {last}'
                    stage.warn("unlisted-row", printable(message), "rows count from 0", "exclude")
                wanted[at][which] = np.union1d(wanted[at].get(which, rows), rows)
        self._tests = {
            each.source.id: each.test(own) for each, own in zip(places, wanted, strict=True) if own
        }

    def holds(self, chunk: Chunk) -> Mask:
        found, sources = np.zeros(len(chunk), bool), chunk.source
        for source in self._tests.keys() & set(np.unique(sources).tolist()):
            found[sources == source] = self._tests[source](chunk.row[sources == source])
        return found

    def _check(self, name: str, found: set[str]) -> None:
        stage = self._stage
        if len(found) > 1:
            message = f'lists rows of "{name}", which may be {" or ".join(sorted(found)[:2])}'
            raise stage.fault("bad-list", printable(message), "write more of the path", "exclude")
        # Several filters may share a list, so the file may be any source's.
        known = found or (stage.name, "unlisted-file") in stage.context.warnings
        if not known and not any(self._places(each).files(name) for each in stage.context.sources):
            own = (self._places(stage.context.sources[at]) for at in stage.source_ids)
            help = suggest(name, (str(unit) for each in own for unit in each.units[:1000]), "Files")
            message = f'lists rows of "{name}", which is no file of any source'
            stage.warn("unlisted-file", printable(message), printable(help), "exclude")
