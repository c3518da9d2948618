"""Turn a source's `path` into files: folders, globs, brace ranges and URLs."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline.errors import DataError, suggest
from feedline.storage.files import File, FileSystem, refuse_dead_link, refuse_dead_matches
from feedline.storage.leftovers import without_leftovers
from feedline.storage.urls import SCHEME, Url, is_commit, public, with_suffix
from feedline.util.garbage import uncollected

MOST_PATHS = 2_000_000
UNFINISHED = ".feedline-unfinished"
"""The folder that an export keeps beside its files until it has written them all."""

Wanted = Callable[[File], bool]

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_NUMBERS = re.compile(r"([0-9]{1,100})")
_EXPORTED = re.compile(r".*(-\d{5,}\.(bin|idx|tar|parquet)|_batch_\d+|_\d+-\d+\.pt)")
# So that a wrong range of a million URLs fails before all of them are asked for.
_LOOKED_UP_TOGETHER = 256


def natural(text: str) -> tuple[list[str | int], str]:
    """A sort key under which shard-2 comes before shard-10."""
    parts: list[Any] = _NUMBERS.split(text)
    parts[1::2] = map(int, parts[1::2])
    return parts, text


def expand_braces(pattern: str) -> list[str]:
    done, pending = [], [pattern]
    while pending:
        text = pending.pop()
        if not (match := _BRACES.search(text)):
            done.append(text)
            continue
        low, high, listed = match.groups()
        count = listed.count(",") if listed else abs(int(high) - int(low))
        if len(done) + len(pending) + count >= MOST_PATHS:
            raise DataError(f"{public(pattern)} expands to over {MOST_PATHS:,} paths")
        if listed:
            choices = listed.split(",")
        else:
            padded = any(len(end) > 1 and end[0] == "0" for end in (low, high))
            width, step = padded * max(len(low), len(high)), 1 if int(low) <= int(high) else -1
            choices = [str(n).zfill(width) for n in range(int(low), int(high) + step, step)]
        pending += [text[: match.start()] + each + text[match.end() :] for each in choices[::-1]]
    return list(dict.fromkeys(done))


class NoMatch(DataError):
    """A path or a pattern matches no file."""


class Finder:
    """Finds the files of one source, on whichever file system each path names.

    `commits` has the commit at which each repository of the Hub is read, by its path up to the
    revision, as written. Given to another finder, it makes that one list the same files. Finders
    that share `heads` agree on where each branch stands.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        cache_limit: int | None,
        commits: Mapping[str, str] | None = None,
        heads: dict[str, str] | None = None,
    ) -> None:
        self.commits = dict(commits or {})
        self._heads = {} if heads is None else heads
        self._options = options
        self._cache_limit = cache_limit
        self._systems: dict[str, FileSystem] = {"": FileSystem()}

    def system(self, path: str) -> FileSystem:
        scheme = match[0] if (match := SCHEME.match(path)) else ""
        # The Hub's buckets have no commits, so they are left to fsspec.
        if scheme and path.startswith("hf://buckets/"):
            scheme = "hf://buckets/"
        if scheme not in self._systems:
            self._systems.setdefault(scheme, self._connect(scheme, path))
        return self._systems[scheme]

    def close(self) -> None:
        for system in list(self._systems.values()):
            system.close()

    def unpinned(self) -> dict[str, str]:
        """Return how to write each repository whose revision may move, so that it cannot."""
        return {
            written: f"{written.partition('@')[0]}@{commit}"
            for written, commit in self.commits.items()
            if not is_commit(written.partition("@")[2])
        }

    def _connect(self, scheme: str, path: str) -> FileSystem:
        from feedline.storage.remote.filesystem import RemoteSystem
        from feedline.storage.remote.hub import HubSystem
        from feedline.storage.remote.retries import Link

        if scheme.lower() == "hf://":
            return HubSystem(self._options, self._cache_limit, self.commits, self._heads)
        link = Link(self._options)
        link.client(Url.parse(path))
        return RemoteSystem(link, self._cache_limit)

    @staticmethod
    def absolute(path: str, folder: str | Path) -> str:
        """Return a path that was written relative to a folder, which may be a URL."""
        path = path.removeprefix("file://")
        if SCHEME.match(path):
            return path
        if SCHEME.match(str(folder)):
            return f"{folder}/{path}"
        return str(Path(folder, os.path.expanduser(path)))  # noqa: PTH111 (Path's can raise)

    def file(self, path: str) -> File | None:
        return self.system(path).file(path)

    def expect(self, paths: Sequence[str]) -> None:
        """Look up together the URLs that are about to be asked for one by one."""
        urls = [
            path
            for path in paths
            if SCHEME.match(path.removeprefix("file://"))
            and not (is_glob(path) or _BRACES.search(path))
        ]
        for system in {self.system(url) for url in urls}:
            system.expect([url for url in urls if self.system(url) is system])

    @uncollected()
    def find(self, pattern: str, folder: Path, wanted: Wanted, implied: str = "") -> list[File]:
        """Return the files that a pattern names, in natural order.

        Of a folder, only the `wanted` files count. `implied` is a suffix that may be left out.
        """
        whole = self.absolute(pattern, folder)
        system = self.system(whole)
        # A file's own name may hold braces or brackets.
        literal = not SCHEME.match(whole) and self._at(system, whole, wanted, implied)
        if literal:
            return _finished(system, without_leftovers(literal, whole))
        found: dict[File, None] = {}
        names = expand_braces(pattern)
        for number, each in enumerate(names):
            if number % _LOOKED_UP_TOGETHER == 0:
                soon = names[number : number + _LOOKED_UP_TOGETHER]
                self.expect(soon + [with_suffix(name, implied) for name in soon if implied])
            path = self.absolute(each, folder)
            system = self.system(path)
            if is_glob(each):
                files = self._matching(system, each, folder, wanted, implied)
            else:
                files = self._at(system, path, wanted, implied)
            if not files:
                raise NoMatch(_missing(system, path, implied))
            found.update(dict.fromkeys(files))
        return _finished(system, without_leftovers(list(found), whole))

    def _matching(
        self, system: FileSystem, pattern: str, folder: Path, wanted: Wanted, implied: str
    ) -> list[File]:
        files, top = list[File](), glob.escape(str(folder))
        matches, longer = system.matches(self.absolute(pattern, top)), list[File | str]()
        for at in matches:
            files += self._at(system, at, wanted, "") if isinstance(at, str) else [at]
        if implied and not pattern.endswith("*"):
            longer += system.matches(self.absolute(with_suffix(pattern, implied), top))
            files += filter(None, (system.file(at) if isinstance(at, str) else at for at in longer))
        files = [file for file in files if wanted(file)] or files
        refuse_dead_matches([*matches, *longer], {file.path for file in files})
        return files

    @staticmethod
    def _at(system: FileSystem, path: str, wanted: Wanted, implied: str) -> list[File]:
        try:
            file = system.file(path)
        except DataError:
            # A server that may not be listed refuses a prefix, rather than say that it is no file.
            if not (implied and (file := system.file(with_suffix(path, implied)))):
                raise
        if file := file or (system.file(with_suffix(path, implied)) if implied else None):
            return [file]
        return (
            [file for file in system.walk(path) if wanted(file)] if system.is_folder(path) else []
        )


def _finished(system: FileSystem, files: list[File]) -> list[File]:
    """Sort the files. Refuse those of an export that was cut short, which would pass for whole."""
    files = sorted(files, key=lambda file: natural(file.path))
    firsts = {file.folder: file.name for file in reversed(files)}
    folders = [at for at, name in firsts.items() if _EXPORTED.fullmatch(name)]
    # Tensor shards of several outputs lie one folder down.
    folders += [at.rpartition("/")[0] for at in folders if firsts[at].endswith(".pt")]
    for folder in folders if files and not files[0].path.startswith("http") else ():
        journal = None
        # A store that may not be listed refuses to say that a file is missing.
        with suppress(DataError):
            journal = system.file(f"{folder}/{UNFINISHED}/journal.json")
        if journal:
            raise DataError(
                f"{public(folder)} holds an export that has not finished. Wait for it, or run that "
                "`feedline export` command again."
            )
    return files


def is_glob(path: str) -> bool:
    return Url.parse(path).is_glob


def _missing(system: FileSystem, path: str, implied: str) -> str:
    if system.is_folder(path):
        names = [file.name for file in system.walk(path)[:5]]
        held = f"It holds {', '.join(names)}" if names else "It is empty"
        return f"the folder {public(path)} has no files of this format. {held}."
    message = f"no file matches {public(path)}" + (
        f" or {public(path)}{implied}" if implied else ""
    )
    if SCHEME.match(path):
        return message
    for each in path, path + implied:
        refuse_dead_link(each)
    parent, _, name = path.rpartition("/")
    if not system.is_folder(parent):
        return f"{message}. Relative paths start at `root`, by default the spec's folder."
    near = [Path(each).name for each in system.glob(f"{glob.escape(parent)}/*")[:1000]]
    return f"{message}; {suggest(name, near, 'The folder holds')}"
