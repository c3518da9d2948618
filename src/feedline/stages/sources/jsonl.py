from __future__ import annotations

from collections.abc import Iterable

from feedline.contract import register
from feedline.formats.tables.rows import Rows
from feedline.stages.sources._tables import TableSource, TextConfig, endings
from feedline.storage.files import File
from feedline.storage.index.file import Unit

# What Hugging Face's tools leave beside the data.
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


@register("jsonl")
class Jsonl(TableSource):
    """JSON objects, one to a line or in one array, plain or compressed. Each key is a field.

    Numbers and lists of numbers become tensors. Nested values come back as they were written, and
    a missing key is None. The files are parsed once, and the fields are kept in the cache.
    """

    class Config(TextConfig):
        pass

    suffixes = endings(".jsonl", ".ndjson", ".json", ".jsonlines")

    def wants(self, file: File) -> bool:
        return super().wants(file) and file.name not in _NOT_DATA

    def parse(self, unit: Unit) -> Iterable[Rows]:
        from feedline.formats.tables import jsonl

        return jsonl.read(unit.files[0], self.config.encoding, self.config.fields)
