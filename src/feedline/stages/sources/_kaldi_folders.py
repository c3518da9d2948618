"""Which Kaldi lists belong together."""

from __future__ import annotations

import glob
import re

from feedline.errors import DataError
from feedline.formats.lists.kaldi_lists import LISTS, role_of
from feedline.storage.files import File, refuse_dead_link
from feedline.storage.index.file import Unit
from feedline.storage.paths import Finder

_RESERVED = ("key", "offset", "recording")


def in_folder(finder: Finder, folder: str) -> Unit:
    """Folders below are left alone: Kaldi keeps copies of the lists in them, split for its jobs."""
    names = list(LISTS)
    if not folder.startswith("http"):
        names = sorted(
            each.rpartition("/")[2]
            for each in finder.system(folder).glob(f"{glob.escape(folder)}/*")
        )
    sets: dict[str, list[tuple[str, File]]] = {}
    for name in names:
        if (found := role_of(name)) and (file := finder.file(f"{folder}/{name}")):
            sets.setdefault(found[0], []).append((found[1], file))
        elif found and not found[0]:
            refuse_dead_link(f"{folder}/{name}")
    if not sets:
        raise DataError(
            f"the folder {folder} has none of Kaldi's lists, such as wav.scp and text. It "
            f"holds {', '.join(names[:10]) or 'nothing'}. Name a data folder, or its list files."
        )
    if "" not in sets and len(sets) > 1:
        raise DataError(
            f"the folder {folder} has lists for {', '.join(sets)}. Name those to read, as "
            f"in {min(sets)}*."
        )
    return _unit(sets[min(sets)])


def of_files(files: list[File]) -> list[Unit]:
    """Where a role comes twice, lists belong together by folder and prefix."""
    known = [role_of(file.name) for file in files]
    roles = {each[1] for each in known if each}
    named = [each or ("", _own_role(file, roles)) for each, file in zip(known, files, strict=True)]
    several = len({role for _, role in named}) < len(named)
    sets: dict[object, list[tuple[str, File]]] = {}
    for (prefix, role), file in zip(named, files, strict=True):
        key = several and (file.folder, prefix)
        sets.setdefault(key, []).append((role, file))
    return [_unit(each) for each in sets.values()]


def _own_role(file: File, taken: set[str]) -> str:
    """Another list gives a field that is named after it: `utt2emotion` gives `emotion`."""
    name = file.name.lower().removesuffix(".gz")
    if name.endswith(".scp") and not taken & {"audio", "feats"}:
        return "audio"
    name = re.sub(r"^utt2|\.txt$", "", name)
    return f"{name}_list" if name in _RESERVED else name


def _unit(lists: list[tuple[str, File]]) -> Unit:
    files: dict[str, File] = {}
    for role, file in lists:
        if (other := files.setdefault(role, file)) is not file:
            raise DataError(f"{other} and {file} are both lists of {role}. Name the files to read.")
    roles = sorted(files)
    return Unit(
        [files[role] for role in roles], tag=roles, name=str(files[roles[0]]).rpartition("/")[0]
    )
