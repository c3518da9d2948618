from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING

from feedline.contract import register
from feedline.formats.streamed.cuts import Cut, Request, Section
from feedline.formats.tables.rows import Rows
from feedline.stages.sources import _lakes
from feedline.stages.sources._tables import ColumnarSource, endings
from feedline.storage.files import File
from feedline.storage.index.file import Unit

if TYPE_CHECKING:
    from feedline.formats.streamed.parquet import Footers


@register("parquet")
class Parquet(ColumnarSource):
    """Parquet files. Each column is a field, and each row group is a block for `shuffle`.

    The columns in `fields` (by default, all) are unpacked once into the cache, so a shuffled read
    costs no more than one in order.

    Page checksums are verified. Structs are dicts, maps are lists of pairs, and UUIDs are bytes.
    Dates, times and decimals are Python's, or `numpy.datetime64` where Python cannot hold them. A
    Hugging Face image or audio is a dict of `bytes` and `path`, a class label is its number, and a
    pandas `Period` is its ordinal. Folder names such as `lang=en` and a pandas `RangeIndex` do not
    become fields.
    """

    suffixes = endings(".parquet", ".parq", ".pq")
    typed_files = True

    def files(self) -> list[File]:
        files = []
        for pattern, folder in self.patterns():
            found = self.finder.find(pattern, folder, self.wants)
            named = len(found) == 1 and found[0].name == pattern.rpartition("/")[2]
            files += found if named else _lakes.current(self, found)
        return files

    def misread(self, file: File) -> str | None:
        from feedline.formats.tables import columnar

        return columnar.misread_parquet(file, self.config.fields)

    def parse(self, unit: Unit) -> Iterable[Rows]:
        from feedline.formats.tables import columnar

        return columnar.read_parquet(unit.files[0], self.config.fields)

    def sections(self, unit: Unit) -> list[Section]:
        """Return the row groups, with the file's bytes shared out by their compressed sizes."""
        with closing(self.passing(unit)) as file:
            return self._footers.sections(file)

    def cuts(self, unit: Unit, request: Request) -> Iterator[Cut]:
        return self._footers.cuts(request)

    @cached_property
    def _footers(self) -> Footers:
        from feedline.formats.streamed.parquet import Footers

        return Footers(self.config.fields)
