"""Sources that read files through an index in the cache."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import IO, Any, ClassVar

import pydantic

from feedline.contract import sample_files
from feedline.contract.bad_samples import check_allowed
from feedline.contract.downloads import tell_of_large, tell_of_unpinned
from feedline.contract.hooks import Job, Prepares
from feedline.contract.partitions import NULL, Partitions
from feedline.contract.source import Source
from feedline.data.chunk import Chunk
from feedline.data.columns import Table
from feedline.data.directory import Located
from feedline.data.fields import ANY, Field, Fields
from feedline.data.offsets import Array, Ints
from feedline.data.stream import Stream
from feedline.errors import DataError
from feedline.formats.compressed import SUFFIXES
from feedline.storage import cache
from feedline.storage.files import File
from feedline.storage.index import values
from feedline.storage.index.bundle import Bundle
from feedline.storage.index.file import Index, Unit, build_index, open_index
from feedline.storage.index.store import Store, decode_json
from feedline.storage.index.writer import IndexWriter
from feedline.storage.paths import Finder
from feedline.util.code import plugin_digest
from feedline.util.garbage import uncollected
from feedline.util.keys import digest
from feedline.util.words import plural, printable

log = logging.getLogger("feedline")

_PARTITIONS = (
    "Make a text field of each folder such as lang=en, in `path` or below it. Escapes such as %2F "
    f"are undone, and {NULL} is null."
)


class IndexedSource(Prepares, Source):
    """A source of files. Write `samples`; or `scan`, to point at values where they lie.

    A file is read once. Its rows are kept in the cache, keyed by its content, the reader's options
    and a plugin's code.
    """

    class Config(Source.Config):
        path: str | list[str] = pydantic.Field(
            min_length=1,
            description="A file, folder, glob, brace range or URL, in natural order; or a list "
            "of them, in the order written.",
        )
        storage_options: dict[str, Any] = pydantic.Field(
            {}, repr=False, description="Passed to fsspec for URLs. Never shown or saved."
        )
        partitions: bool = pydantic.Field(False, description=_PARTITIONS)

    incidental = frozenset({"fields", "path", "storage_options"})
    suffixes: ClassVar[tuple[str, ...]] = ()
    """The extensions, in lower case, of the files to take from a folder. Empty takes all."""
    implied_suffix: ClassVar[str] = ""
    """An extension that `path` may leave out."""
    index_version: ClassVar[int] = 1
    """Raise it when `scan` writes something else, and cached indexes are built again."""

    store: Store
    _partitions: Partitions | None = None

    # What a reader provides.

    def samples(self, stream: IO[bytes]) -> Iterable[Mapping[str, Any] | DataError]:
        """Yield a dict for each row of one file, or a `DataError` in place of a bad row."""
        raise NotImplementedError("a FileSource needs a method samples(self, stream)")

    def scan(self, unit: Unit, out: IndexWriter) -> None:
        """Write a unit's rows to `out`. Raise `DataError` if the file as a whole is unusable."""
        for rows in sample_files.read(unit.files[0], self.samples, self._declared, self.suffixes):
            for after, where, cause in rows.bad:
                out.bad(where, cause, after=after)
            out.add(rows.count, rows.columns)
        # States and exports then follow what the code gives, and not how it is written.
        out.meta["samples_crc"] = out.crc

    def units(self) -> list[Unit]:
        return [Unit([file]) for file in self.files()]

    def wants(self, file: File) -> bool:
        name = file.name.lower()
        own = self.suffixes if isinstance(self.suffixes, str) else tuple(self.suffixes)
        if type(self).samples is not IndexedSource.samples and name.endswith(SUFFIXES):
            name = name if name.endswith(own) else name.rpartition(".")[0]
        return not own or name.endswith(own)

    def index_options(self) -> Any:
        """Return the options that `scan` depends on: by default, all the reader's own."""
        shared = set(IndexedSource.Config.model_fields) - self._own_options()
        return self.config.model_dump(mode="json", exclude=shared, exclude_defaults=True)

    def decode(self, codec: str, data: bytes, unit: Unit) -> Any:
        """Return the value of a column that has a codec. By default, parse JSON."""
        return (values.decode if codec == values.CODEC else decode_json)(codec, data, unit)

    # For a reader to use.

    @cached_property
    def finder(self) -> Finder:
        limit = self.context.runner.cache_limit
        most = None if limit is None else int(limit)
        return Finder(self.config.storage_options, most, heads=self.context.heads)

    def patterns(self) -> list[tuple[str, Any]]:
        """Return each entry of `path`, with the folder where it starts."""
        key, path = ("stages", self.name, "path"), self.config.path
        if isinstance(path, str):
            return [(path, self.context.folder(key))]
        self.finder.expect(path)
        return [(each, self.context.folder((*key, at))) for at, each in enumerate(path)]

    def files(self) -> list[File]:
        return [
            file
            for pattern, folder in self.patterns()
            for file in self.finder.find(pattern, folder, self.wants, self.implied_suffix)
        ]

    # The stage contract.

    def jobs(self) -> Sequence[Job]:
        self._declared = vars(self).get("_declared", self.fields)
        self._take_units(self.units())
        self._bundle = Bundle(self._reader, self._units)
        self._identities, self._indexes = self._bundle.recall() or self._cached()
        missing = [at for at, index in enumerate(self._indexes) if not index]
        tell_of_large(self, [self._units[at] for at in missing])
        return [partial(self._index, at) for at in missing]

    def open(self) -> None:
        indexes = [index or self._index(at) for at, index in enumerate(self._indexes)]
        indexes = self._bundle.gather(self._identities, indexes, self._whole)
        self._indexes = [*indexes]
        self.bad_rows = sum(index.bad_count for index in indexes)
        self._check_bad_rows(indexes)
        with uncollected():
            self.store = Store(self._units, indexes, self.decode)
        self.rows = self.store.rows
        found = {name: column.field for name, column in self.store.columns.items()}
        self.fields = found or self.fields
        remember(self, "source", self.store)

    def close(self) -> None:
        if "finder" in vars(self):
            self.finder.close()
        super().close()

    def describe(self) -> Stream:
        if "finder" in vars(self):
            tell_of_unpinned(self, self.finder)
        return super().describe()

    def signature(self) -> dict[str, Any]:
        found = super().signature()
        if self._partitions:
            found["data"]["partitions"] = self._partitions.digest
        return found

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        if not self._partitions:
            return self._read_files(chunk, names)
        names = self.stream.fields if names is None else names
        stored = self._in_files(names)
        table = self._read_files(chunk, stored) if stored else {}
        return {n: table[n] if n in stored else self.values(chunk, n).tolist() for n in names}

    def sizes(self, chunk: Chunk, name: str) -> Array:
        if self._partitions and name in self._partitions.lengths:
            return self._partitions.lengths[name][self.files_of(chunk.row)]
        return self._sizes_in_files(chunk, name)

    def values(self, chunk: Chunk, name: str) -> Array:
        if self._partitions and name in self._partitions.values:
            return self._partitions.values[name][self.files_of(chunk.row)]
        return super().values(chunk, name)

    def identity(self) -> str:
        metas = [index.meta for index in self._indexes if index]
        return digest(self._identities + [m["samples_crc"] for m in metas if "samples_crc" in m])

    def read_rows(self, rows: Ints, names: Collection[str] | None) -> Table:
        return self.store.read(rows, self.store.columns if names is None else names)

    def row_sizes(self, rows: Ints, name: str) -> Array:
        return self.store.columns[name].sizes(rows)

    def located(self, name: str) -> Mapping[int, Located] | None:
        if type(self).read_rows is not IndexedSource.read_rows or name not in self.store.columns:
            return None
        found = self.store.columns[name].located()
        return None if found is None else {self.id: found}

    def blocks(self) -> Ints:
        return self.store.blocks

    def files_of(self, rows: Ints) -> Ints:
        return self.store.unit_of(rows)

    def where(self, row: int) -> tuple[str, int]:
        return self.store.where(row)

    def _read_files(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        return super().read(chunk, names)

    def _sizes_in_files(self, chunk: Chunk, name: str) -> Array:
        return super().sizes(chunk, name)

    def _own_options(self) -> set[str]:
        """A plugin may have had an option of this name before all sources did."""
        field = self.Config.model_fields.get("partitions")
        return set() if field and field.description == _PARTITIONS else {"partitions"}

    @property
    def _partitioned(self) -> bool:
        return not self._own_options() and bool(self.config.partitions)

    def _take_units(self, units: list[Unit]) -> None:
        self._units = units
        if self._partitioned and units:
            self._partitions = Partitions(units, {str(folder) for _, folder in self.patterns()})

    def _in_files(self, names: Iterable[str] | None) -> list[str]:
        """Return those of some fields that no folder gives."""
        keys = self._partitions.values if self._partitions else {}
        return [name for name in names or () if name not in keys]

    def _offered(self) -> Fields:
        if not self._partitions:
            unseen = Field() if ANY in self.fields else Field("text")
            return {**self.fields, ANY: unseen} if self._partitioned else self.fields
        for key in self._partitions.values:
            if key in self.fields and key in (self.config.fields or [key]):
                message = f'gets the field "{key}" both from its files and from their folders'
                help = f'leave partitions out, or name the fields to read without "{key}"'
                raise self.fault("field-clash", message, help, "partitions")
        return {**self.fields, **dict.fromkeys(self._partitions.values, Field("text"))}

    @cached_property
    def _reader(self) -> list[Any]:
        code = filter(None, [plugin_digest(type(self))])
        return [self.type_name, self.index_version, self.index_options(), *code]

    def _key(self, identity: str) -> str:
        return digest([*self._reader, identity])

    def _cached(self) -> tuple[list[str | None], list[Index | None]]:
        identities = [unit.identity(cache.known_digest) for unit in self._units]
        keys = (known and self._key(known) for known in identities)
        indexes = (open_index(key) if key else None for key in keys)
        return identities, [index and self._bundle.light(index) for index in indexes]

    def _index(self, at: int) -> Index:
        index = self._indexes[at] = self._bundle.light(self._whole(at))
        return index

    def _whole(self, at: int) -> Index:
        unit = self._units[at]
        with unit.held():
            identity = self._identities[at] = unit.identity(cache.content_digest)
            assert identity is not None
            return build_index(self._key(identity), partial(self._scan, unit))

    def _scan(self, unit: Unit, out: IndexWriter) -> None:
        self.scan(unit, out)
        # Or the index of the new content would be kept for good under the old content's digest.
        for file in unit.files:
            cache.check_unchanged(file)

    def _check_bad_rows(self, indexes: Sequence[Index]) -> None:
        runner = self.context.runner
        found = [
            f"{unit}, {where}: {cause}"
            for unit, index in zip(self._units, indexes, strict=True)
            for _, where, cause in index.bad[:10]
        ]
        if not found:
            return
        count = plural(self.bad_rows, "bad row")
        help = " Fix the data, or leave such rows out with runner.on_error: skip."
        message = f"{found[0]}\n  The source has {count}.{help * (runner.on_error == 'raise')}"
        check_allowed(DataError(message), self.bad_rows, runner)
        for message in found[:100]:
            log.warning("%s: dropped %s", self, printable(message))


def remember(source: Source, role: str, store: Store) -> None:
    """Note which indexes describe a source's rows, for a resume after it has left the spec."""
    key, indexes = source.identity(), [index.key for index in store.indexes]
    known = cache.recall("sources", key) or {}
    if known.get(role) != indexes:
        cache.note("sources", key, {**known, role: indexes})
