from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any

import pydantic

from feedline.contract import Stream, register
from feedline.contract.file_source import FileSource
from feedline.data.fields import ANY, Field, Fields
from feedline.formats.archives.tar import Archive
from feedline.formats.archives.webdataset import KEY, Sample, dot_hint, read_samples, table_of
from feedline.formats.streamed import webdataset as streamed
from feedline.formats.streamed.cuts import Cut, Request
from feedline.storage.index.file import Unit
from feedline.storage.index.writer import IndexWriter

_Name = Annotated[str, pydantic.Field(min_length=1)]


@register("webdataset")
class WebDataset(FileSource):
    """Tar shards in which the members that share a name up to its first dot are one sample.

    A sample has that name in `__key__`, and each member's bytes under its extension, in lower
    case. Plain tars are read in place. Compressed ones are unpacked once, into the cache.
    The index takes 16 bytes for each field of a sample, plus the keys and `columns`.
    """

    class Config(FileSource.Config):
        columns: dict[_Name, _Name] = pydantic.Field(
            {},
            description="Small values to keep in the index, where the plan can use them: a new "
            "field's name, and an extension or a path into a JSON member, as in "
            "{label: cls, seconds: json.duration}.",
        )

        @pydantic.field_validator("columns")
        @classmethod
        def _check_names(cls, columns: dict[str, str]) -> dict[str, str]:
            if taken := {KEY, ANY} & columns.keys():
                raise ValueError(f'a column cannot be named "{taken.pop()}"')
            return columns

    fields: Fields = {KEY: Field("text"), ANY: Field("bytes")}
    suffixes = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.lz4")

    def describe(self) -> Stream:
        if ANY in self.fields:
            self.fields = {**self.fields, **dict.fromkeys(self.config.columns, Field())}
        return super().describe()

    def hint(self, name: str) -> str:
        return dot_hint(name, self.fields)

    def index_options(self) -> Any:
        return list(self.config.columns.items())

    def scan(self, unit: Unit, out: IndexWriter) -> None:
        file, columns = unit.files[0], self.config.columns
        with file.open() as stream:
            archive = Archive(file, stream)
            found, damage = read_samples(archive, list(columns.values()), out.keep)
        unpacked = " once unpacked" * archive.compressed
        samples: list[Sample] = []
        for sample in found:
            if sample.fault:
                where = f"sample {sample.key} at byte {sample.offset:,}{unpacked}"
                out.bad(where, sample.fault, after=len(samples))
            else:
                samples.append(sample)
        if damage:
            lost = f"{damage}. Only {len(samples):,} of its samples can be read."
            out.bad(f"byte {damage.offset:,}{unpacked}", lost, after=len(samples))
        if samples:
            out.add(len(samples), table_of(samples, columns, None if unpacked else 0))

    def cuts(self, unit: Unit, request: Request) -> Iterator[Cut]:
        return streamed.cuts(request, self.config.columns)
