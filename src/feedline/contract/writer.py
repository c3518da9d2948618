"""What a format of `feedline export` provides, and what it is given."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from feedline.contract.stage import Stage
from feedline.data import samples
from feedline.data.chunk import Chunk
from feedline.data.columns import Column, Spans, Table
from feedline.data.fields import ANY, Field, find
from feedline.data.offsets import Ints
from feedline.data.values import numeric
from feedline.errors import DataError, suggest


class Unfit(DataError):
    """A valid sample that the format cannot hold. `on_error: skip` does not excuse it."""


@dataclass(frozen=True)
class Settings:
    """All that decides the bytes of an export, apart from the spec and its data."""

    format: str
    outputs: tuple[str, ...]
    rows_per_file: int | None
    """None where each file of a stream makes one part."""
    image_size: int | None = None


@dataclass(frozen=True)
class Part:
    """The rows that a `Writer` puts into one file of an export."""

    output: str
    number: int
    group: str
    first: int
    """How many rows of its group come before it."""
    rows: Chunk
    file: tuple[int, int] | None = None
    """For a stream, the source and file that it is made from. `rows` is then empty."""

    @property
    def name(self) -> str:
        """A name that no other part has, such as `train-00003`."""
        return f"{stem(self.output)}-{self.number:05d}"


@dataclass
class Receipt:
    """What was written for a part."""

    output: str
    number: int
    rows: int = 0
    files: list[dict[str, Any]] = field(default_factory=list)
    """Each file's name, size and checksum."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What the format has to tell in the manifest, such as a count of tokens."""
    skipped: list[str] = field(default_factory=list)
    """Why each row that is missing from the files was left out."""
    carried: Any = None
    """The fact named "carried", which is only for `finish`. The manifest does not keep it."""


class Writer:
    """Turns the rows of a part into files. The bytes must depend on nothing but the rows.

    Parts are written in any order, in any process, each by a new object. `check` and `finish` run
    in the command's own process, on one object.
    """

    type_name = ""
    rows_per_file: ClassVar[int] = 100_000
    """The default of `--rows-per-file`."""
    keeps: ClassVar[tuple[str, ...] | None] = None
    """The only fields that the format has room for."""
    names: ClassVar[str] = r".*-\d{5,}(\..*)?"
    """A regular expression for the names of the files."""
    advice: ClassVar[str] = "Give a field that name with a rename stage."
    most_rows: ClassVar[int] = 8192
    """The most rows to encode at once."""
    carries: ClassVar[bool] = False
    """Whether `finish` needs what the receipts carry."""

    def __init__(self, settings: Settings, outputs: Mapping[str, Stage]) -> None:
        self.settings, self.outputs = settings, outputs

    def check(self, parts: Mapping[str, Iterable[Part]]) -> None:
        """Raise if the outputs do not fit the format. Nothing has been written yet."""

    def groups(self, output: Stage, rows: Chunk) -> Iterator[tuple[str, Chunk]]:
        """Split rows by the series of files that they go to."""
        yield "", rows

    def encode(self, table: Table, numbers: Ints) -> Any:
        """Make a piece of some rows, whose places in their series are `numbers`, on any thread."""
        return samples.of(table, len(numbers))

    def write(self, part: Part, pieces: Iterator[Any], folder: Path) -> dict[str, Any] | None:
        """Write all pieces into an empty folder. Return any JSON-safe facts about them."""
        raise NotImplementedError

    def finish(self, receipts: Sequence[Receipt], prefix: str) -> dict[str, bytes]:
        """Return the files that describe all the parts. `prefix` is the folder, as it was typed."""
        return {}

    def need(self, name: str, output: Stage | None = None) -> Field:
        """Return a field that an output must have; by default, every output."""
        for each in [output] if output else self.outputs.values():
            fields = each.stream.fields
            if (found := find(fields, name)) is None:
                message = f'has no field "{name}", which the {self.type_name} format needs'
                help = f"{suggest(name, fields.keys() - {ANY}, 'Fields')}. {self.advice}"
                raise each.fault("unknown-field", message, help)
        return found or Field()

    def column(self, table: Table, name: str) -> Column:
        if name not in table:
            needs = f"which the {self.type_name} format needs"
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
