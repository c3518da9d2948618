from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Annotated, Literal

import numpy as np
import pydantic

from feedline.contract import Count, register
from feedline.contract.blocks import Block
from feedline.errors import suggest
from feedline.formats.streamed.cuts import Cut, Request
from feedline.formats.tables.rows import Doubt, Rows
from feedline.stages.sources._tables import TableSource, TextConfig, endings
from feedline.storage.index.file import Index, Unit
from feedline.storage.index.store import Store


@register("csv")
class Csv(TableSource):
    """Delimited text, plain or compressed. Each column is a field.

    A column is numeric only if no value would change, so `08123` stays text. The files are parsed
    once, and the fields are kept in the cache.

    A first line of `sep=;` sets the separator. Titles and `#` comments above the header are
    skipped, and so are rows of only separators. A column without a name is called `column_N`, from
    1, or is left out if it is empty. If the header has a space after each separator, values lose
    that space.
    """

    class Config(TextConfig, TableSource.Config):
        separator: str | None = pydantic.Field(
            None,
            description="The character between values. By default a comma, tab, semicolon or bar, "
            "whichever fits.",
        )
        header: Count | Annotated[list[str], pydantic.Field(min_length=1)] | None = pydantic.Field(
            None,
            description="The line that names the columns, from 1; or the names, for files without "
            "a header. By default the first line that is not a title.",
        )
        types: dict[str, Literal["text", "int", "float", "bool", "json"]] = pydantic.Field(
            {}, description="The types of some columns. A value that does not fit is a bad row."
        )
        quotes: bool = pydantic.Field(
            True, description="false: double quotes are ordinary characters, as in many TSV files."
        )
        decimal: Literal[".", ","] = pydantic.Field(".", description="The decimal mark.")

        @pydantic.field_validator("separator")
        @classmethod
        def _check_separator(cls, value: str | None) -> str | None:
            value = "\t" if value == r"\t" else value
            if value is not None and not (len(value.encode()) == 1 and value not in '"\r\n\0'):
                raise ValueError('must be one ASCII character, such as ";" or "\\t"')
            return value

    suffixes = endings(".csv", ".tsv")
    type_advice = "Fix the value, or name the column's type with the option types"

    _empty: Collection[str] = ()

    def parse(self, unit: Unit) -> Iterable[Rows]:
        from feedline.formats.tables import csv

        return csv.read(unit.files[0], self.config)

    def cuts(self, unit: Unit, request: Request) -> Iterator[Cut]:
        from feedline.formats.streamed import csv

        since = " (counting from where the stream resumed)" if request.bookmark else ""

        def tell(doubt: Doubt) -> None:
            counted = since if doubt.code == "doubtful-quotes" else ""
            self.tell(unit, doubt._replace(message=doubt.message + counted))

        return csv.cuts(request, self.config, self.first_names, self._empty, tell)

    def open(self) -> None:
        super().open()
        if not self.streamed:
            self._check_types(self.all_names())

    def first_block(self, units: Sequence[Unit]) -> Block | None:
        if block := super().first_block(units):
            self._check_types(block.names)
            rows = np.arange(block.store.rows)
            self._empty = [
                name
                for name, column in block.store.columns.items()
                if column.field.kind == "text" and not column.sizes(rows).any()
            ]
            for at, doubt in self._of_columns(block.store):
                self.tell(block.store.units[at], doubt)
        return block

    def doubts(self) -> Iterator[tuple[int, Doubt]]:
        yield from super().doubts()
        yield from self.noted("columns", self._of_columns(self.store))

    def _of_columns(self, store: Store) -> Iterator[tuple[int, Doubt]]:
        from feedline.stages.sources import _csv_columns

        yield from _csv_columns.doubts(store, self.config)

    def may_hide(self, index: Index) -> bool:
        return True

    def tell(self, unit: Unit, doubt: Doubt) -> None:
        config = self.config
        settled = {
            "doubtful-quotes": "quotes" in config.model_fields_set,
            # Whoever names fields has seen the header.
            "doubtful-header": config.header or config.fields,
        }
        if not settled.get(doubt.code):
            super().tell(unit, doubt)

    def _check_types(self, names: Collection[str]) -> None:
        for name in self.config.types:
            if names and name not in names:
                message, help = f'has no column "{name}"', suggest(name, names, "Columns")
                raise self.fault("unknown-field", message, help, "types", name)
