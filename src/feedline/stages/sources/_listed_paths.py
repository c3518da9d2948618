"""For sources that read lists of files: what `path` names, and where a list's paths start."""

from __future__ import annotations

import glob
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pydantic

from feedline.contract import IndexedSource
from feedline.data.columns import to_list
from feedline.errors import DataError
from feedline.stages.sources._tables import TextConfig
from feedline.storage.files import File, refuse_dead_matches
from feedline.storage.paths import Finder, expand_braces, is_glob, natural
from feedline.storage.urls import Url, public

_PROBED = 16
"""How many of a list's paths are looked for, to find where they start."""


class ListSource(IndexedSource):
    """A source whose index holds paths. The files that they name are read when they are needed."""

    class Config(TextConfig):
        base: str | None = pydantic.Field(
            None,
            description="The folder where a list's relative paths start. By default it is found by "
            "looking for the first few.",
        )

    incidental = IndexedSource.incidental | {"base"}

    def index_options(self) -> Any:
        return self.config.encoding

    def matches(self, pattern: str, folder: Path) -> list[tuple[str, File | None]]:
        """Return the files and folders that a pattern names, without looking into the folders."""
        finder = self.finder

        def at(paths: list[str]) -> dict[str, File | None]:
            finder.expect(paths)
            return {
                Url.parse(path).public.rstrip("/"): file
                for path in paths
                if (file := finder.file(path)) or finder.system(path).is_folder(path)
            }

        whole = finder.absolute(pattern, folder)
        # A name of its own may hold braces or brackets.
        if not (found := {} if "://" in whole else at([whole])):
            for each in expand_braces(pattern):
                paths = [finder.absolute(each, folder)]
                if is_glob(each):
                    escaped = finder.absolute(each, glob.escape(str(folder)))
                    paths = finder.system(whole).glob(escaped)
                refuse_dead_matches(paths, there := at(paths))
                # Where nothing matches, `find` says why.
                found |= there or {f.path: f for f in finder.find(each, folder, self.wants)}
        return [(path, found[path]) for path in sorted(found, key=natural)]

    def some_values(self, at: int, name: str) -> list[Any]:
        """Return a few values of a column, from all over one unit."""
        low, high = self.store.unit_bounds[at : at + 2]
        rows = np.unique(np.linspace(low, high, _PROBED, endpoint=False, dtype=np.int64))
        return to_list(self.store.columns[name].read(rows[rows < high]))


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or "://" in path


@dataclass(frozen=True)
class Anchor:
    """Where the relative paths of a list start."""

    finder: Finder
    folder: str
    prefix: str = ""
    """What the paths start with that `folder` takes the place of."""
    found: bool = True

    def path(self, listed: str) -> str:
        if _is_absolute(listed):
            return listed
        return f"{self.folder}/{listed.removeprefix('./').removeprefix(self.prefix)}"

    def file(self, listed: str) -> File | None:
        """Data never chooses a server: the only URLs that are opened lie in `folder`."""
        path = self.path(listed.removeprefix("file://"))
        if "://" in path and not path.startswith(f"{self.folder}/"):
            raise DataError(
                f"{public(path)} is a URL that only the data names, so it is not opened. To allow "
                "it, set `base` to a folder that contains it."
            )
        return self.finder.file(path)


def find_anchor(source: IndexedSource, listing: File, paths: Iterable[str]) -> Anchor:
    """Return `base`, or else the first place that has any of some of a list's paths."""
    finder = source.finder
    if base := getattr(source.config, "base", None):
        base = finder.absolute(base, source.context.folder(("stages", source.name, "base")))
        if (url := Url.parse(base)).login:
            # The file system keeps the login, for the files that are then named without it.
            finder.file(base)
        return Anchor(finder, url.public.rstrip("/"))
    own = listing.folder
    relative = [path.removeprefix("./") for path in paths if not _is_absolute(path)][:_PROBED]
    if not relative or "://" in own:
        return Anchor(finder, own)
    root = source.context.folder(("stages", source.name))
    places = [Anchor(finder, str(folder)) for folder in (own, root, *Path(own).parents[:4])]
    # The list and its files may have been moved together, out of the tree that its paths describe.
    for folder in PurePosixPath(relative[0]).parents[:32][-2::-1]:
        if all(path.startswith(f"{folder}/") for path in relative):
            places.append(Anchor(finder, own, f"{folder}/"))
    found = (anchor for anchor in places if any(map(anchor.file, relative)))
    return next(found, Anchor(finder, own, found=False))
