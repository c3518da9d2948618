from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

from feedline.contract import register
from feedline.errors import DataError
from feedline.formats.streamed.cuts import Cut, Request
from feedline.formats.tables.rows import Rows
from feedline.stages.sources._tables import ColumnarSource, endings, listed
from feedline.storage.files import File
from feedline.storage.index.file import Unit

_STATE, _SPLITS = "state.json", "dataset_dict.json"


@register("arrow")
class Arrow(ColumnarSource):
    """Arrow IPC files and streams, Feather files, and Hugging Face `save_to_disk` folders.

    Each column is a field. Text, bytes and sequences of numbers are read from the files where they
    are not compressed; other columns are copied once into the cache.
    """

    suffixes = endings(".arrow", ".arrows", ".feather", ".ipc")
    typed_files = True

    def wants(self, file: File) -> bool:
        return super().wants(file) or file.name in (_STATE, _SPLITS)

    def files(self) -> list[File]:
        files = []
        for pattern, folder in self.patterns():
            found = self.finder.find(pattern, folder, self.wants)
            saved = {file.folder for file in found if file.name == _STATE}
            for file in found:
                if file.name == _SPLITS:
                    _check_splits(file, self.listing(file))
                elif file.name == _STATE:
                    files += self._saved(file)
                elif file.folder not in saved:
                    files.append(file)
        return files

    def misread(self, file: File) -> str | None:
        from feedline.formats.tables import columnar

        return columnar.permuted(next(columnar.read_arrow(file, self.config.fields)))

    def parse(self, unit: Unit) -> Iterable[Rows]:
        from feedline.formats.tables import columnar

        return columnar.read_arrow(unit.files[0], self.config.fields)

    def cuts(self, unit: Unit, request: Request) -> Iterator[Cut]:
        from feedline.formats.streamed import arrow

        return arrow.cuts(request)

    def _saved(self, state: File) -> list[File]:
        """Return a saved dataset's files. Others beside them are what `map` has cached."""
        with listed(state, "save_to_disk"):
            names = [each["filename"] for each in json.loads(self.listing(state))["_data_files"]]
            return [self.beside(state, [name]) for name in names]


def _check_splits(file: File, data: bytes) -> None:
    with listed(file, "save_to_disk"):
        splits = json.loads(data)["splits"]
        if len(splits) > 1:
            folder = str(file).rpartition("/")[0]
            raise DataError(
                f"{folder} holds the splits {', '.join(splits)}. Name the one to read, as in "
                f"path: {folder}/{splits[0]}"
            )
