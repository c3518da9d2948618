"""What the sources of tables and text share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pydantic

from feedline.contract import Chunk, IndexedSource
from feedline.contract.file_source import FileSource
from feedline.data.fields import Field
from feedline.data.offsets import Array
from feedline.errors import DataError
from feedline.formats.compressed import SUFFIXES
from feedline.formats.tables.rows import MOST_FIELDS, Doubt, Rows
from feedline.storage import cache
from feedline.storage.files import File, Forbidden
from feedline.storage.index.file import Index, Unit
from feedline.storage.index.writer import IndexWriter
from feedline.util.keys import digest

_LOOKED_AT = 16
"""How many files are looked at again, of those whose index is too old to hold its doubts."""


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


class TextConfig(IndexedSource.Config):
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
                f"{unit}: memory ran out after {out.rows:,} rows. A record may be much too large."
            )
            raise DataError(message) from None

    def _write(self, unit: Unit, out: IndexWriter) -> None:
        names: dict[str, None] = {}
        doubts: dict[str, Doubt] = {}
        for rows in self.parse(unit):
            for doubt in rows.doubts:
                doubts.setdefault(doubt.code, doubt)
            for after, where, cause in rows.bad:
                out.bad(where, cause, after=after)
            if rows.count or rows.columns:
                out.add(rows.count, rows.columns, block=rows.block)
            if len(names) < 1000:
                names.update(dict.fromkeys(name for name in rows.names if name not in rows.columns))
        out.meta["left_out"] = list(names)[:MOST_FIELDS]
        out.meta["doubts"] = list(doubts.values())

    def open(self) -> None:
        super().open()
        if self.streamed:
            return
        if self.rows and not set(self._in_files(self.config.fields)) <= set(self.store.columns):
            # A field is missing. Its error lists the others, which were not indexed.
            self.fields = dict.fromkeys(self.all_names(), Field())
        for at, doubt in self.doubts():
            self.tell(self.store.units[at], doubt)

    def tell(self, unit: Unit, doubt: Doubt) -> None:
        self.warn(doubt.code, f"in {unit}: {doubt.message}", doubt.help, "path")

    def doubts(self) -> Iterator[tuple[int, Doubt]]:
        """Yield each with the number of its file."""
        units, indexes = self.store.units, self.store.indexes
        for at, index in enumerate(indexes):
            yield from ((at, Doubt(*each)) for each in index.meta.get("doubts", ()))
        old = (at for at, index in enumerate(indexes) if "doubts" not in index.meta)
        if looked := list(islice(filter(lambda at: self.may_hide(indexes[at]), old), _LOOKED_AT)):
            found = ((at, doubt) for at in looked for doubt in self.look(units[at], indexes[at]))
            yield from self.noted(looked, found)

    def may_hide(self, index: Index) -> bool:
        """Whether the file of an index that holds no doubts is worth a `look`."""
        return False

    def look(self, unit: Unit, index: Index) -> Iterable[Doubt]:
        """Find a file's doubts from its first rows."""
        return [doubt for rows in islice(self.parse(unit), 3) for doubt in rows.doubts]

    def noted(self, about: Any, lazy: Iterator[tuple[int, Doubt]]) -> list[tuple[int, Doubt]]:
        """Find doubts once for these indexes, and keep them in the cache."""
        key = digest([about, *(index.key for index in self.store.indexes)])
        if (found := cache.recall("doubts", key)) is None:
            cache.note("doubts", key, found := [[at, list(doubt)] for at, doubt in lazy])
        return [(at, Doubt(*doubt)) for at, doubt in found]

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


class ColumnarSource(TableSource):
    """Parquet and Arrow, of which release 0.1.0 misread a few types."""

    def may_hide(self, index: Index) -> bool:
        columns = (each for part in index.parts[:1] for each in part["columns"].values())
        return any("arrow" in each or any(each["field"][2]) for each in columns)

    def look(self, unit: Unit, index: Index) -> Iterable[Doubt]:
        if name := self.misread(unit.files[0]):
            message = f'an earlier Feedline indexed wrong values of "{name}"'
            path = cache.entry("indexes", index.key).relative_to(cache.cache_folder())
            help = (
                f"delete {path} from the cache folder, or all indexes if other files have such "
                "values too"
            )
            yield Doubt("stale-index", message, help)

    def misread(self, file: File) -> str | None:
        raise NotImplementedError
