"""What each format of an export provides."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from feedline.builder import Graph
from feedline.data.chunk import Chunk
from feedline.data.columns import Column, Spans, Table
from feedline.data.fields import ANY, Field, find
from feedline.data.offsets import Ints
from feedline.data.values import numeric
from feedline.errors import DataError, suggest
from feedline.export.parts import Part, Receipt
from feedline.export.settings import Settings


class Unfit(DataError):
    """A sound sample that the format cannot hold. `on_error: skip` does not excuse it."""


class Format:
    """Turns the rows of a part into files. The bytes depend on nothing but the rows."""

    names: ClassVar[str]
    """A regular expression for the names of the files."""
    keeps: ClassVar[tuple[str, ...] | None] = None
    """The only fields that the format has room for."""
    advice: ClassVar[str] = "Give a field that name with a rename stage."
    most_rows: ClassVar[int] = 8192
    """The most rows to encode at once."""
    carries: ClassVar[bool] = False
    """Whether `finish` needs what the receipts carry."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def check(self, graphs: Sequence[Graph]) -> None:
        """Raise if the outputs do not suit the format. Nothing has been written yet."""

    def groups(self, graph: Graph, rows: Chunk) -> Iterator[tuple[str, Chunk]]:
        """Split rows by the series of files that they go to."""
        yield "", rows

    def encode(self, table: Table, numbers: Ints) -> Any:
        """Prepare some rows, whose places in their series are `numbers`. Runs on many threads."""
        raise NotImplementedError

    def write(
        self, graph: Graph, part: Part, pieces: Iterator[Any], folder: Path, receipt: Receipt
    ) -> None:
        """Write what `encode` gave into an empty folder, under the files' final names."""
        raise NotImplementedError

    def finish(
        self, graphs: Sequence[Graph], receipts: Sequence[Receipt], prefix: str
    ) -> dict[str, bytes]:
        """Return the files that describe all the parts. `prefix` is the folder, as it was typed."""
        return {}

    def need(self, graph: Graph, name: str) -> Field:
        fields = graph.output.stream.fields
        if (found := find(fields, name)) is None:
            message = f'has no field "{name}", which the {self.settings.format} format needs'
            help = f"{suggest(name, fields.keys() - {ANY}, 'Fields')}. {self.advice}"
            raise graph.output.fault("unknown-field", message, help)
        return found

    def column(self, table: Table, name: str) -> Column:
        if name not in table:
            needs = f"which the {self.settings.format} format needs"
            raise Unfit(f'there is no field "{name}", {needs}. {self.advice}')
        return table[name]

    def numbers(self, table: Table, name: str) -> Spans:
        column = self.column(table, name)
        if (found := column if isinstance(column, Spans) else numeric(column)) is None:
            raise Unfit(f'field "{name}" must hold numbers. {self.advice}')
        return found


def stem(output: str) -> str:
    """Return an output's name as the start of a file's name, which stays inside the folder."""
    return re.sub(r"[^\w-]", lambda found: f"%{ord(found[0]):02X}", output)


def numbered(part: Part) -> str:
    return f"{stem(part.output)}-{part.number:05d}"
