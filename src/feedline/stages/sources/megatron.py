from __future__ import annotations

from feedline.contract import FileSource, register
from feedline.data.fields import TOKENS, Field, Fields
from feedline.errors import DataError
from feedline.formats.tokens.megatron import read_index
from feedline.storage.files import File
from feedline.storage.index.file import Unit
from feedline.storage.index.writer import IndexWriter, InFile


@register("megatron")
class Megatron(FileSource):
    """Megatron or fairseq `.bin`/`.idx` pairs, named by their prefix or by either file.

    Each sequence is one sample, in `input_ids`. Indexing and planning read only the `.idx`.
    """

    fields: Fields = {"input_ids": TOKENS}
    suffixes = (".idx", ".bin")
    implied_suffix = ".idx"

    def units(self) -> list[Unit]:
        units = []
        for pattern, folder in self.patterns():
            pairs: dict[str, dict[str, File]] = {}
            for file in self.finder.find(pattern, folder, self.wants, self.implied_suffix):
                if not self.wants(file):
                    raise DataError(f"{file} is neither a .bin nor an .idx file")
                pairs.setdefault(file.path[:-4], {})[file.path[-4:].lower()] = file
            lone = [stem for stem, found in pairs.items() if len(found) == 1]
            self.finder.expect([stem + end for stem in lone for end in (".bin", ".idx")])
            for found in pairs.values():
                data, idx = (found.get(end) or self._beside(found, end) for end in (".bin", ".idx"))
                units.append(Unit([data, idx], digested=[idx]))
        return units

    def scan(self, unit: Unit, out: IndexWriter) -> None:
        found = read_index(unit.files[1], unit.files[0])
        column = InFile(Field("array", found.dtype, (None,)), found.starts, found.lengths)
        out.add(len(found.starts), {"input_ids": column})

    def _beside(self, found: dict[str, File], suffix: str) -> File:
        (known,) = found.values()
        for end in (suffix, suffix.upper()):
            if file := self.finder.file(known.path[:-4] + end):
                return file
        hint = " Files with no index are read by type: tokens." if suffix == ".idx" else ""
        raise DataError(
            f"{str(known)[:-4]}{suffix} is missing, though {known.name} is there.{hint}"
        )
