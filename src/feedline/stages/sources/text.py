from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal

import pydantic

from feedline.contract import register
from feedline.data.fields import Field, Fields
from feedline.data.offsets import Ints
from feedline.formats import lines
from feedline.formats.streamed import lines as streamed
from feedline.formats.streamed.cuts import Cut, Request, digest_of
from feedline.formats.tables import text
from feedline.formats.tables.rows import Rows
from feedline.stages.sources._tables import TableSource, TextConfig, endings
from feedline.storage.index.file import Unit
from feedline.storage.passing import Passing


@register("text")
class Text(TableSource):
    """Text files, plain or compressed, as one sample for each line or for each file, in `text`.

    Blank lines are not samples. Lines of plain UTF-8 files are read where they are; all else is
    copied once into the cache.
    """

    class Config(TextConfig, TableSource.Config):
        sample_by: Literal["line", "file"] = pydantic.Field(
            "line", description="What makes one sample."
        )

    fields: Fields = {"text": Field("text")}
    suffixes = endings(".txt", ".text")

    def parse(self, unit: Unit) -> Iterable[Rows]:
        read = text.read_lines if self.config.sample_by == "line" else text.read_whole
        return read(unit.files[0], self.config.encoding)

    def cuts(self, unit: Unit, request: Request) -> Iterator[Cut]:
        file, encoding = request.file, self.config.encoding
        if self.config.sample_by == "file":
            (rows,) = text.read_whole(file, encoding)
            values = [each.encode() for column in rows.columns.values() for each in column.values]
            yield Cut([rows], 0, digest_of(values), None, file.size)
        else:
            opened = None if request.section.by_line else streamed.open_text(file, encoding)
            parse = partial(text.parse_lines, line=1, origin=0)
            yield from streamed.cuts(request, opened, parse, self.line_starts)

    def is_by_line(self, file: Passing) -> bool:
        by_line = self.config.sample_by == "line"
        return by_line and streamed.in_place(file, self.config.encoding) is not None

    def line_starts(self, data: bytes) -> Ints:
        return lines.filled(data)[0]
