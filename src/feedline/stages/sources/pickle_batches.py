from __future__ import annotations

import re

from feedline.contract import register
from feedline.errors import DataError
from feedline.formats.arrays.array_files import read_arrays
from feedline.formats.lists.list_files import read_entries
from feedline.stages.sources._listed_paths import find_anchor
from feedline.stages.sources._named import UNNAMED, NamedColumns
from feedline.storage.files import File
from feedline.storage.index.file import Unit
from feedline.storage.index.writer import IndexWriter
from feedline.storage.urls import public

_BATCH = re.compile(r"(.*batch(_?\d+)?|train|test|val(id)?|(?!(labels|meta)\.).*\.(pkl|pickle))")


@register("pickle_batches")
class PickleBatches(NamedColumns):
    """Pickled batches of samples, as CIFAR and PaddlePaddle have them. No code in them is run.

    Each key of the pickled dict is a field. A single value, such as `batch_label`, goes to every
    sample of its file. `path` may also be a `.list` file that names the batches.

    Each file is parsed once, in memory. Arrays and lists of bytes are then read in place, unless
    Python 3 wrote them with protocol 2 or lower. The rest is copied into the cache.
    """

    def wants(self, file: File) -> bool:
        return _BATCH.fullmatch(file.name.lower()) is not None

    def units(self) -> list[Unit]:
        files: list[File] = []
        for file in self.files():
            files += self._listed(file) if file.name.lower().endswith(".list") else [file]
        tests = [file.name for file in files if file.name.lower().startswith("test")]
        if 0 < len(tests) < len(files) and isinstance(self.config.path, str):
            help = 'narrow it, as in "data_batch_*"; or, to read both, give a list of paths'
            self.warn("mixed-splits", f"reads {tests[0]} with training batches", help, "path")
        return [Unit([file]) for file in files]

    def scan(self, unit: Unit, out: IndexWriter) -> None:
        found = read_arrays(unit.files[0], pickles=True)
        self.write(unit, out, {name or UNNAMED: column for name, column in found.items()})

    def _listed(self, listing: File) -> list[File]:
        def bad(line: int, cause: str) -> None:
            raise DataError(f"{listing}, line {line}: this is not a path in UTF-8")

        found, numbers = read_entries(listing, None, bad)
        if not (paths := found.to_pylist()):
            raise DataError(f"{listing} names no batch files")
        anchor, files = find_anchor(self, listing, paths), []
        beside = listing.folder
        for line, path in zip(numbers, paths, strict=True):
            file = anchor.file(path)
            if file is None and path.startswith("/"):
                # Paddle writes the batches beside the list, and their paths as they were then.
                file = self.finder.file(f"{beside}/{path.rpartition('/')[2]}")
            if file is None:
                raise DataError(f"{listing}, line {line}: {public(path)} is missing")
            files.append(file)
        return files
