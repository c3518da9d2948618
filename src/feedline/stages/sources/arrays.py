from __future__ import annotations

import re
from typing import Any

import pydantic

from feedline.contract import register
from feedline.errors import DataError
from feedline.formats.arrays.array_files import read_arrays
from feedline.stages.sources._named import UNNAMED, NamedColumns
from feedline.storage.files import File
from feedline.storage.index.file import Unit
from feedline.storage.index.writer import IndexWriter

_SHARD = re.compile(r"(.*?)(?:(?:^|[-_. ])(\d{1,18})(?:-of-\d+|-\d+)?)?", re.DOTALL)


@register("arrays")
class Arrays(NamedColumns):
    """Arrays in `.npy`, `.npz`, safetensors or torch files. The first axis is the sample.

    Each array is a field. A `.npy` file's field has the file's name, without any shard number.
    Several files follow each other, and need the same names and row shapes.

    Uncompressed, little-endian, row-major values are read in place. Others are copied into the
    cache once, and need twice their size there while they are unpacked.
    """

    class Config(NamedColumns.Config):
        name: str | None = pydantic.Field(
            None,
            min_length=1,
            description="Read all .npy files as shards of one field of this name, whatever they "
            "are called.",
        )

    suffixes = (".npy", ".npz", ".safetensors", ".pt", ".pth")

    def units(self) -> list[Unit]:
        files = self.files()
        lone = [file for file in files if file.name.lower().endswith(".npy")]
        if self.config.name or not lone:
            return [Unit([file], tag=[self.config.name or UNNAMED]) for file in files]
        if len(lone) < len(files):
            other = next(file for file in files if not file.name.lower().endswith(".npy"))
            raise DataError(
                f"path matches both {lone[0]} and {other}. Narrow it to one kind of file, as in "
                "*.npy, or set `name` to what the other files call the array."
            )
        shards: dict[str, list[File]] = {}
        for file in lone:
            shards.setdefault(_parts(file)[0], []).append(file)
        if self.config.fields and shards.keys() >= set(self.config.fields):
            shards = {name: each for name, each in shards.items() if name in self.config.fields}
        if len({tuple(_parts(file)[1] for file in each) for each in shards.values()}) > 1:
            listed = "; ".join(
                ", ".join(f.name for f in each[:4]) for each in list(shards.values())[:4]
            )
            raise DataError(
                f".npy files of different names are fields of the same samples, and so need the "
                f"same shard numbers, but there are {listed}. Pick some with `fields`, or set "
                "`name` to read them all as shards of one field."
            )
        return [Unit(each, tag=list(shards)) for each in zip(*shards.values(), strict=True)]

    def scan(self, unit: Unit, out: IndexWriter) -> None:
        found: dict[str, Any] = {}
        for file, default in zip(unit.files, unit.tag, strict=True):
            for name, column in read_arrays(file).items():
                if (name or default) in found:
                    raise DataError(f'{file} and a file beside it both hold "{name or default}"')
                found[name or default] = column
        self.write(unit, out, found)


def _parts(file: File) -> tuple[str, int | None]:
    """Return the field that a .npy file holds, and its shard number."""
    match = _SHARD.fullmatch(file.name[:-4])
    assert match is not None
    return match[1] or UNNAMED, int(match[2]) if match[2] else None
