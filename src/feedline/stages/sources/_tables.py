"""What the sources of tables and text share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pydantic

from feedline.contract import Chunk, FileSource
from feedline.data.fields import Field
from feedline.data.offsets import Array
from feedline.errors import DataError
from feedline.formats.compressed import SUFFIXES
from feedline.formats.tables.rows import MOST_FIELDS, Rows
from feedline.storage.files import File, Forbidden
from feedline.storage.index.file import Unit
from feedline.storage.index.writer import IndexWriter


def endings(*plain: str) -> tuple[str, ...]:
    """Return these endings of file names, alone and followed by those of compression."""
    return tuple(one + other for one in plain for other in ("", *SUFFIXES))


@contextmanager
def listed(file: File, writer: str) -> Iterator[None]:
    """Blame a JSON file that lists a dataset's files for whatever is amiss in it."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as e:
        cause = f"it lacks the key {e}" if isinstance(e, KeyError) else e
        raise DataError(f"{file} is not as {writer} writes it: {cause}") from None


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

    index_version = 3

    def parse(self, unit: Unit) -> Iterable[Rows]:
        raise NotImplementedError

    def index_options(self) -> Any:
        return {**super().index_options(), "fields": sorted(set(self.config.fields or ()))}

    def scan(self, unit: Unit, out: IndexWriter) -> None:
        try:
            self._write(unit, out)
        except MemoryError:
            message = (
                f"{unit}: memory ran out after {out.rows:,} rows. A record may be far too large."
            )
            raise DataError(message) from None

    def _write(self, unit: Unit, out: IndexWriter) -> None:
        names: dict[str, None] = {}
        for rows in self.parse(unit):
            for after, where, cause in rows.bad:
                out.bad(where, cause, after=after)
            if rows.count or rows.columns:
                out.add(rows.count, rows.columns, block=rows.block)
            if len(names) < 1000:
                names.update(dict.fromkeys(name for name in rows.names if name not in rows.columns))
        out.meta["left_out"] = list(names)[:MOST_FIELDS]

    def open(self) -> None:
        super().open()
        if self.rows and not set(self.config.fields or ()) <= set(self.store.columns):
            # A field is missing. Its error lists the others, which were not indexed.
            self.fields = dict.fromkeys(self.all_names(), Field())

    def values(self, chunk: Chunk, name: str) -> Array:
        filled = self.fields.get(name, Field()).filled
        if filled and filled.shape and hasattr(self, "store"):
            return self.store.columns[name].keys(chunk.row)
        return super().values(chunk, name)

    def all_names(self) -> set[str]:
        """Return the names of the fields in the files, whether or not they are indexed."""
        indexes = self.store.indexes
        return {*self.store.columns, *(name for each in indexes for name in each.meta["left_out"])}

    def beside(self, listing: File, names: Sequence[str]) -> File:
        """Return the first of these files that is there, named by a list in the same folder."""
        refusal = None
        for name in names:
            if ".." in name.split("/"):
                raise DataError(f"{listing} lists {name}, which is outside its folder")
            try:
                if file := self.finder.file(f"{listing.folder}/{name}"):
                    return file
            except Forbidden as error:
                # A store that may not be listed refuses to say that a file is missing.
                refusal = error
        raise refusal or DataError(
            f"{listing} lists {' or '.join(names)}, which is missing. Copy the dataset again."
        )
