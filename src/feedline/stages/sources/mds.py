from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from feedline.contract import register
from feedline.errors import DataError
from feedline.formats.streamed import mds as streamed
from feedline.formats.streamed.cuts import Cut, Request
from feedline.formats.tables import mds
from feedline.formats.tables.rows import Rows
from feedline.stages.sources._tables import TableSource, listed
from feedline.storage.files import File
from feedline.storage.index.file import Unit
from feedline.storage.paths import natural


@register("mds")
class Mds(TableSource):
    """MosaicML Streaming datasets: a folder with an `index.json`, that file, or single shards.

    Each column is a field. Plain shards are read where they are, and compressed ones are unpacked
    once into the cache. Images come as encoded bytes, for `decode`. A `pkl` value is refused when
    it is read, since loading it could run code.
    """

    typed_files = True

    def wants(self, file: File) -> bool:
        return file.name.lower() == "index.json" or ".mds" in file.name.lower()

    def units(self) -> list[Unit]:
        units: list[Unit] = []
        for pattern, folder in self.patterns():
            found = self.finder.find(pattern, folder, self.wants)
            indexes = {f.folder: f for f in found if f.name.lower().endswith(".json")}
            shards: dict[str, Unit] = {}
            # An index that merges those in its subfolders comes before them, and sets the order.
            for top in sorted(indexes, key=natural):
                for unit in self._shards(indexes[top]):
                    shards.setdefault(unit.files[0].path, unit)
            covered = {*indexes, *(unit.files[0].folder for unit in shards.values())}
            paths = {file.path for file in found}
            for file in found:
                # A shard that was unpacked in place lies there twice.
                if file.folder not in covered and file.path.rpartition(".")[0] not in paths:
                    shards[file.path] = Unit([file])
            units += shards.values()
        return units

    def parse(self, unit: Unit) -> Iterable[Rows]:
        return mds.read(unit.files[0], unit.tag, self.config.fields)

    def cuts(self, unit: Unit, request: Request) -> Iterator[Cut]:
        return streamed.cuts(request, unit.tag)

    def decode(self, codec: str, data: bytes, unit: Unit) -> Any:
        return mds.decode(codec, data)

    def _shards(self, index: File) -> list[Unit]:
        units = []
        with listed(index, "MosaicML Streaming"):
            for shard in json.loads(self.listing(index))["shards"]:
                if shard["format"] != "mds":
                    raise DataError(
                        f"{index} lists shards of the format {shard['format']}, not mds. Read "
                        "them with type: jsonl or type: csv."
                    )
                names = [shard[key]["basename"] for key in ("raw_data", "zip_data") if shard[key]]
                units.append(Unit([self.beside(index, names)], tag=int(shard["samples"])))
        return units
