"""What the cache folder holds, and how to remove it while loaders run."""

from __future__ import annotations

import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from feedline.storage.cache import cache_folder, on_disk
from feedline.storage.remote.cache import RemoteCache

_NOTES = ("digests", "doubts", "listings", "locks", "sources", "tokenized", "tokenizers", "trees")
_FOLDERS = {"indexes-v1": "indexes", "remote-v1": "downloads"} | {
    f"{name}-v1": "notes" for name in _NOTES
}
_NAME = re.compile(r"[0-9a-f]{32}(?:\.\d+|(?P<working>(?:-all)?\.lock|\.[0-9a-f]{12}\.tmp))?")
_ABANDONED = 24 * 3600


class Entry(NamedTuple):
    used: float
    """When it was last read or written, to within a day."""
    path: str
    kind: str
    size: int
    working: bool
    """Whether it is a lock or half written, which a running process may still need."""


def entries() -> Iterator[Entry]:
    """Yield the files that have the place and the name that Feedline gives. Links are not its."""
    for name, kind in _FOLDERS.items():
        for folder in _inside(cache_folder() / name):
            if len(folder.name) != 2 or folder.is_symlink():
                continue
            for file in _inside(folder.path):
                if file.name.startswith(folder.name) and (match := _NAME.fullmatch(file.name)):
                    with suppress(FileNotFoundError):
                        found = file.stat(follow_symlinks=False)
                        if stat.S_ISREG(found.st_mode):
                            used = max(found.st_atime, found.st_mtime)
                            yield Entry(used, file.path, kind, on_disk(found), bool(match[1]))


def chosen(found: Sequence[Entry], age: float | None, size: int | None) -> list[Entry]:
    """Return what is older than `age`, then the least recently used until `size` is left."""
    now, picked = time.time(), []
    left = sum(each.size for each in found)
    everything = age is None and size is None
    for each in sorted(found):
        if each.working:
            goes = now - each.used > _ABANDONED
        else:
            old = age is not None and now - each.used > age
            goes = everything or old or (size is not None and left > size)
        if goes:
            picked.append(each)
            left -= each.size
    return picked


def remove(picked: Sequence[Entry]) -> tuple[list[Entry], list[OSError]]:
    """Return what was removed, and the failures. What a process is building is passed over.

    A loader has its indexes mapped, and fetches again what it misses, so it notices nothing.
    """
    downloads, removed, errors = RemoteCache(cache_folder(), None), [], []
    for each in picked:
        try:
            with ExitStack() as stack:
                if each.kind == "downloads":
                    downloads.remove(each.path)
                else:
                    lock = re.sub(r"(\.lock|\.[0-9a-f]{12}\.tmp)?$", ".lock", each.path, count=1)
                    with suppress(FileNotFoundError):
                        held = stack.enter_context(Path(lock).open("r+b"))
                        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    Path(each.path).unlink(missing_ok=True)
            removed.append(each)
        except BlockingIOError:
            continue
        except OSError as error:
            errors.append(error)
    return removed, errors


def _inside(folder: str | Path) -> list[os.DirEntry[str]]:
    with suppress(OSError):
        return list(os.scandir(folder))
    return []
