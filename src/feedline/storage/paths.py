"""Turn a source's `path` into files: folders, globs, brace ranges and URLs."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from feedline.errors import DataError, suggest
from feedline.spec.source import mask
from feedline.storage.files import File, FileSystem

MOST_PATHS = 2_000_000

_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")


def natural(text: str) -> tuple[list[str | int], str]:
    """A sort key under which shard-2 comes before shard-10."""
    parts = re.split(r"([0-9]{1,100})", text)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], text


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
            raise DataError(f"{mask(pattern)} stands for over {MOST_PATHS:,} paths")
        if listed:
            choices = listed.split(",")
        else:
            padded = any(len(end) > 1 and end[0] == "0" for end in (low, high))
            width, step = padded * max(len(low), len(high)), 1 if int(low) <= int(high) else -1
            choices = [str(n).zfill(width) for n in range(int(low), int(high) + step, step)]
        pending += [text[: match.start()] + each + text[match.end() :] for each in choices[::-1]]
    return list(dict.fromkeys(done))


class Finder:
    """Finds the files of one source, on whichever file system each path names."""

    def __init__(self, options: Mapping[str, Any], cache_limit: int | None) -> None:
        self._options = options
        self._cache_limit = cache_limit
        self._systems: dict[str, FileSystem] = {"": FileSystem()}

    def system(self, path: str) -> FileSystem:
        scheme = match[0] if (match := _URL.match(path)) else ""
        if scheme not in self._systems:
            from feedline.storage.remote import connect

            self._systems[scheme] = connect(path, self._options, self._cache_limit)
        return self._systems[scheme]

    def absolute(self, path: str, folder: str | Path) -> str:
        """Return a path that was written relative to a folder, which may be a URL."""
        path = path.removeprefix("file://")
        if _URL.match(path):
            return path
        if _URL.match(str(folder)):
            return f"{folder}/{path}"
        return str(Path(folder, os.path.expanduser(path)))  # noqa: PTH111 (Path's can raise)

    def file(self, path: str) -> File | None:
        return self.system(path).file(path)

    def find(
        self, pattern: str, folder: Path, wanted: Callable[[File], bool], implied: str = ""
    ) -> list[File]:
        """Return the files that a pattern names, in natural order.

        Of a folder, only the `wanted` files count. `implied` is a suffix that may be left out.
        """
        whole = self.absolute(pattern, folder)
        system = self.system(whole)
        # A file's own name may hold braces or brackets.
        literal = not _URL.match(whole) and self._at(system, whole, wanted, implied)
        if literal:
            return sorted(literal, key=lambda file: natural(file.path))
        found: dict[str, File] = {}
        for each in expand_braces(pattern):
            path = self.absolute(each, folder)
            # In a web address, ? starts the query.
            if re.search(r"[*\[]" if path.startswith("http") else r"[*?\[]", each):
                matches = system.glob(self.absolute(each, glob.escape(str(folder))))
                files = [file for at in matches for file in self._at(system, at, wanted, "")]
                if implied:
                    more = system.glob(self.absolute(each + implied, glob.escape(str(folder))))
                    files += [file for at in more if (file := system.file(at))]
                files = [file for file in files if wanted(file)] or files
            else:
                files = self._at(system, path, wanted, implied)
            if not files:
                raise DataError(_missing(system, path, implied))
            found.update((file.path, file) for file in files)
        return [found[path] for path in sorted(found, key=natural)]

    @staticmethod
    def _at(
        system: FileSystem, path: str, wanted: Callable[[File], bool], implied: str
    ) -> list[File]:
        if file := system.file(path) or (system.file(path + implied) if implied else None):
            return [file]
        return (
            [file for file in system.walk(path) if wanted(file)] if system.is_folder(path) else []
        )


def _missing(system: FileSystem, path: str, implied: str) -> str:
    if system.is_folder(path):
        names = [file.name for file in system.walk(path)[:5]]
        held = f"It holds {', '.join(names)}" if names else "It is empty"
        return f"the folder {mask(path)} has no files of this format. {held}."
    message = f"no file matches {mask(path)}" + (f" or {mask(path)}{implied}" if implied else "")
    if _URL.match(path):
        return message
    parent, _, name = path.rpartition("/")
    if not system.is_folder(parent):
        return f"{message}. Relative paths start at `root`, by default the spec's folder."
    near = [Path(each).name for each in system.glob(f"{glob.escape(parent)}/*")[:1000]]
    return f"{message}; {suggest(name, near, 'The folder holds')}"
