"""What the sources of tables and text share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import pydantic

from feedline.core.fields import Field
from feedline.formats.compressed import SUFFIXES
from feedline.formats.table import Rows
from feedline.stages.sources._files import FileSource
from feedline.storage.index import Unit
from feedline.storage.writer import Writer


def endings(*plain: str) -> tuple[str, ...]:
    """Return these endings of file names, alone and followed by those of compression."""
    return tuple(one + other for one in plain for other in ("", *SUFFIXES))


class TextConfig(FileSource.Config):
    encoding: str | None = pydantic.Field(
        None,
        description="The encoding of files that have no byte order mark, such as cp1252. "
        "UTF-8, UTF-16 and UTF-32 need no mention.",
    )

    @pydantic.field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("not a known text encoding; try utf-8, cp1252 or gb18030") from None
        return name or None


class TableSource(FileSource):
    """A source whose index holds only the fields that are asked for. Write `parse`."""

    def parse(self, unit: Unit) -> Iterable[Rows]:
        raise NotImplementedError

    def index_options(self) -> Any:
        return {**super().index_options(), "fields": sorted(set(self.config.fields or ()))}

    def scan(self, unit: Unit, out: Writer) -> None:
        names: dict[str, None] = {}
        for rows in self.parse(unit):
            for after, where, cause in rows.bad:
                out.bad(where, cause, after=after)
            if rows.count or rows.columns:
                out.add(rows.count, rows.columns, block=rows.block)
            if self.config.fields and len(names) < 1000:
                names.update(dict.fromkeys(itertools.islice(rows.names, 1000)))
        out.meta["fields"] = list(names)

    def open(self) -> None:
        super().open()
        if self.rows and not set(self.config.fields or ()) <= set(self.store.columns):
            # A field is missing. Its error lists the others, which were not indexed.
            names = [name for index in self.store.indexes for name in index.meta["fields"]]
            self.fields = dict.fromkeys([*names, *self.store.columns], Field())
