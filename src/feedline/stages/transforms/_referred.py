"""Find the files that samples name by path."""

from __future__ import annotations

from pathlib import Path

from feedline.contract import FileSource, Source
from feedline.errors import DataError
from feedline.storage.files import File
from feedline.storage.paths import Finder
from feedline.storage.urls import public


def referred(path: str, source: Source, row: int, base: str | None, root: Path) -> File:
    """Look in `base`, or else beside the row's own file and then in `root`.

    Data never chooses a server: the only URLs that are opened lie in folders that the spec names.
    """
    if path.rstrip().endswith("|"):
        raise DataError("it is a shell command, and data never runs as code. Convert it first.")
    finder, folders = Finder({}, None), [str(root)]
    if isinstance(source, FileSource):
        finder = source.finder
        if "://" in (own := source.where(row)[0]) or own.startswith("/"):
            folders.insert(0, own.rpartition("/")[0])
    trusted = [*folders, *filter(None, [base, getattr(source.config, "base", None)])]
    folders = [base.rstrip("/")] if base else folders
    path = path.removeprefix("file://")
    if "://" in path and not any(path.startswith(f"{at.rstrip('/')}/") for at in trusted):
        raise DataError("it is a URL, and those in data are never opened. Download it first.")
    if "\0" in path or len(path) > 4096:
        raise DataError(f"it is text, but not a path: {public(path)[:40]!r}")
    places = [path] if path.startswith("/") else [finder.absolute(path, at) for at in folders]
    for place in places:
        if file := finder.file(place):
            return file
    looked = f"{public(path)[:300]} does not exist"
    if path.startswith("/"):
        raise DataError(looked)
    shown = " or ".join(dict.fromkeys(map(public, folders)))
    raise DataError(f"{looked} in {shown}; see the option base")
