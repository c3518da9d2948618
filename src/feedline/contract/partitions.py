"""Folders such as `lang=en`, as Hive and Spark write them, read as text fields of their files."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from urllib.parse import unquote

import numpy as np

from feedline.data.offsets import Array
from feedline.errors import DataError
from feedline.storage.index.file import Unit
from feedline.storage.urls import Url
from feedline.util.keys import digest

NULL = "__HIVE_DEFAULT_PARTITION__"

_FOLDER = re.compile(r"([^=*]+)=(.*)", re.DOTALL)


class Partitions:
    """Folders down to one of the `roots` do not count: they are where the project happens to be."""

    def __init__(self, units: Sequence[Unit], roots: Collection[str]) -> None:
        folders = [unit.files[0].folder if unit.files else unit.name for unit in units]
        named = {folder: _named(folder, roots) for folder in dict.fromkeys(folders)}
        keys = named[folders[0]].keys()
        for folder, own in named.items():
            if own.keys() != keys:
                raise DataError(
                    f"with partitions, all files need the same keys, but {folders[0]} has "
                    f"{_listed(keys)} and {folder} has {_listed(own)}. Narrow path, or read them "
                    "as separate sources."
                )
        if not keys:
            raise DataError(
                f"partitions is true, but {units[0]} is in no folder with a name such as lang=en. "
                "Check path, or leave partitions out."
            )
        self.values: dict[str, Array] = {
            key: np.array([named[folder][key] for folder in folders], object) for key in keys
        }
        """By key, each unit's text, or None."""
        self.lengths = {
            key: np.array([len(text or "") for text in texts]) for key, texts in self.values.items()
        }
        self.digest = digest({key: texts.tolist() for key, texts in self.values.items()})

    def of(self, unit: int) -> dict[str, str | None]:
        return {key: texts[unit] for key, texts in self.values.items()}


def _named(folder: str, roots: Collection[str]) -> dict[str, str | None]:
    inside = (len(root) for root in roots if f"{folder}/".startswith(f"{root}/"))
    path = folder[max(inside, default=0) :]
    found: dict[str, str | None] = {}
    # A web address escapes the folder's name once more.
    for name in map(_unescaped if Url.parse(folder).is_web else str, path.split("/")):
        if match := _FOLDER.fullmatch(name):
            if (key := _unescaped(match[1])) in found:
                raise DataError(f'{folder} names the partition "{key}" twice. Rename one folder.')
            found[key] = None if match[2] == NULL else _unescaped(match[2])
    return found


def _unescaped(text: str) -> str:
    return unquote(text, errors="backslashreplace")


def _listed(keys: Collection[str]) -> str:
    return ", ".join(f'"{key}"' for key in keys) or "none"
