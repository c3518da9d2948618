from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import pydantic

from feedline.contract import register
from feedline.data.fields import Field, Fields
from feedline.formats.tables import text
from feedline.formats.tables.rows import Rows
from feedline.stages.sources._tables import TableSource, TextConfig, endings
from feedline.storage.index.file import Unit


@register("text")
class Text(TableSource):
    """Text files, plain or compressed, as one sample for each line or for each file, in `text`.

    Blank lines are not samples. Lines of plain UTF-8 files are read where they are; all else is
    copied once into the cache.
    """

    class Config(TextConfig):
        sample_by: Literal["line", "file"] = pydantic.Field(
            "line", description="What makes one sample."
        )

    fields: Fields = {"text": Field("text")}
    suffixes = endings(".txt", ".text")

    def parse(self, unit: Unit) -> Iterable[Rows]:
        read = text.read_lines if self.config.sample_by == "line" else text.read_whole
        return read(unit.files[0], self.config.encoding)
