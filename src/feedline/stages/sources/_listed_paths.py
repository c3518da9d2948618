"""For sources that read lists of files: what `path` names, and where a list's paths start."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pydantic

from feedline.stages.sources._files import FileSource
from feedline.stages.sources._tables import TextConfig
from feedline.storage.files import File
from feedline.storage.paths import expand_braces, natural

PROBED = 16
"""How many of a list's paths are looked for, to find where they start."""


class ListConfig(TextConfig):
    base: str | None = pydantic.Field(
        None,
        description="The folder where a list's relative paths start. By default it is found by "
        "looking for the first few.",
    )


def matches(source: FileSource, pattern: str, folder: Path) -> list[tuple[str, File | None]]:
    """Return the files and folders that a pattern names, without looking into the folders."""
    finder = source.finder

    def at(paths: Iterable[str]) -> dict[str, File | None]:
        found = {path.rstrip("/"): finder.file(path) for path in paths}
        return {p: file for p, file in found.items() if file or finder.system(p).is_folder(p)}

    whole = finder.absolute(pattern, folder)
    # A name of its own may hold braces or brackets.
    if not (found := {} if "://" in whole else at([whole])):
        for each in expand_braces(pattern):
            paths = [finder.absolute(each, folder)]
            if re.search(r"[*\[]" if paths[0].startswith("http") else r"[*?\[]", each):
                paths = finder.system(whole).glob(finder.absolute(each, glob.escape(str(folder))))
            # Where nothing matches, `find` says why.
            found |= at(paths) or {f.path: f for f in finder.find(each, folder, source.wants)}
    return [(path, found[path]) for path in sorted(found, key=natural)]


def is_absolute(path: str) -> bool:
    return path.startswith("/") or "://" in path


@dataclass(frozen=True)
class Anchor:
    folder: str
    prefix: str = ""
    """What the list's paths start with that `folder` takes the place of."""
    found: bool = True

    def __call__(self, path: str) -> str:
        if is_absolute(path):
            return path
        return f"{self.folder}/{path.removeprefix('./').removeprefix(self.prefix)}"


def find_anchor(source: FileSource, listing: File, paths: Iterable[str]) -> Anchor:
    """Return the first place that has any of some of a list's paths. No web address is opened."""
    if base := getattr(source.config, "base", None):
        folder = source.context.folder(("stages", source.name, "base"))
        return Anchor(source.finder.absolute(base, folder).rstrip("/"))
    own = listing.path.rpartition("/")[0]
    relative = [path.removeprefix("./") for path in paths if not is_absolute(path)][:PROBED]
    if not relative or "://" in own:
        return Anchor(own)
    for anchor in _places(own, source.context.folder(("stages", source.name)), relative[0]):
        if any(source.finder.file(anchor(path)) for path in relative):
            return anchor
    return Anchor(own, found=False)


def _places(own: str, root: Path, first: str) -> Iterator[Anchor]:
    yield from (Anchor(str(folder)) for folder in (own, root, *Path(own).parents[:4]))
    # The list and its files were moved together, out of the tree that its paths describe.
    for folder in PurePosixPath(first).parents[:32][-2::-1]:
        yield Anchor(own, f"{folder}/")
