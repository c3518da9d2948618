from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.contract import register
from feedline.contract.blocks import Block
from feedline.data.columns import to_list
from feedline.data.offsets import Ints
from feedline.formats import lines
from feedline.formats.streamed.cuts import Cut, Request
from feedline.formats.tables.rows import Doubt, Rows
from feedline.stages.sources._tables import TableSource, TextConfig, endings
from feedline.storage.files import File
from feedline.storage.index.file import Unit
from feedline.storage.index.store import Store
from feedline.storage.passing import Passing

# What Hugging Face's tools leave beside the data.
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


@register("jsonl")
class Jsonl(TableSource):
    """JSON objects, one to a line or in one array, plain or compressed. Each key is a field.

    Numbers and lists of numbers become tensors. Nested values come back as they were written, and
    a missing key is None. The files are parsed once, and the fields are kept in the cache.
    """

    class Config(TextConfig, TableSource.Config):
        pass

    suffixes = endings(".jsonl", ".ndjson", ".json", ".jsonlines")

    def wants(self, file: File) -> bool:
        return super().wants(file) and file.name not in _NOT_DATA

    def first_block(self, units: Sequence[Unit]) -> Block | None:
        if block := super().first_block(units):
            for _, doubt in self._of_frame(block.store):
                self.tell(block.unit, doubt)
        return block

    def doubts(self) -> Iterator[tuple[int, Doubt]]:
        return self._of_frame(self.store)

    def _of_frame(self, store: Store) -> Iterator[tuple[int, Doubt]]:
        if store.unit_bounds[1:2].tolist() == [1] and not self.config.fields:
            row = store.read(np.array([0]), store.indexes[0].parts[0]["columns"])
            if _is_frame({name: to_list(column)[0] for name, column in row.items()}):
                message = "one object holds a whole table, as pandas writes it, and is one sample"
                help = 'write it with to_json(orient="records", lines=True)'
                yield 0, Doubt("table-in-one-row", message, help)

    def parse(self, unit: Unit) -> Iterable[Rows]:
        from feedline.formats.tables import jsonl

        return jsonl.read(unit.files[0], self.config.encoding, self.config.fields)

    def cuts(self, unit: Unit, request: Request) -> Iterator[Cut]:
        from feedline.formats.streamed import jsonl

        return jsonl.cuts(request, self.config.encoding, self.line_starts)

    def is_by_line(self, file: Passing) -> bool:
        from feedline.formats.streamed import jsonl

        return jsonl.by_line(file, self.config.encoding)

    def line_starts(self, data: bytes) -> Ints:
        return lines.filled(data, marks=True)[0]


def _is_frame(row: dict[str, Any]) -> bool:
    """Whether an object is a DataFrame: by columns (the default), index, split or table."""
    if row.keys() - {"index"} in ({"columns", "data"}, {"schema", "data"}):
        return True
    if not row or not all(isinstance(each, dict) and each for each in row.values()):
        return False
    inner, *others = (list(each) for each in row.values())
    numbered = all(map(str.isdigit, inner)) or all(map(str.isdigit, row))
    return numbered and all(each == inner for each in others)
