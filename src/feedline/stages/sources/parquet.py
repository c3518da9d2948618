from __future__ import annotations

from collections.abc import Iterable

from feedline.contract import register
from feedline.formats.tables.rows import Rows
from feedline.stages.sources._tables import TableSource, endings
from feedline.storage.index.file import Unit


@register("parquet")
class Parquet(TableSource):
    """Parquet files. Each column is a field, and each row group is a block for `shuffle`.

    The columns in `fields` (by default, all) are unpacked once into the cache, so a shuffled read
    costs no more than one in order.
    """

    suffixes = endings(".parquet", ".parq", ".pq")

    def parse(self, unit: Unit) -> Iterable[Rows]:
        from feedline.formats.tables import columnar

        return columnar.read_parquet(unit.files[0], self.config.fields)
