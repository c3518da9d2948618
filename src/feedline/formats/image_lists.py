"""Which images there are, and their classes: from a tree of folders, or from a list file."""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

from feedline.core.keys import digest
from feedline.errors import DataError
from feedline.formats.lists import Bad, read_lines
from feedline.storage import cache
from feedline.storage.files import File, FileSystem

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".jp2", ".tga"),
)

_SUFFIX = "(?i:" + "|".join(map(re.escape, SUFFIXES)) + ")"
_ENTRY = re.compile(
    rf'(?:"((?:[^"]|"")+{_SUFFIX})"|([^"].*{_SUFFIX}))(?: *+([,;\t|])\s*+| ++)'
    r'(?:"((?:[^"]|"")+)"|([^\s",;|].*))'
)
_MOST_LINE = 8192
_MOST_HEADER_LINES = 10
# A folder's time may be this coarse, so one that changed so lately could change again unseen.
_SETTLED_NS = 2 * 10**9


@dataclass(frozen=True)
class Tree:
    paths: list[str]
    """Of the images, from the root."""
    folders: list[str]
    """Those directly in the root, with or without images."""

    def digest(self) -> str:
        found = hashlib.sha256("\0".join(sorted(self.paths)).encode(errors="surrogatepass"))
        return digest([found.hexdigest(), sorted(self.folders)])


def known_tree(root: str) -> str | None:
    """Return the digest of a local tree, if none of its folders has changed since it was listed."""
    if noted := cache.recall("trees", digest(root)):
        known, times = noted
        if all(_time(f"{root}/{folder}") == then for folder, then in times.items()):
            return str(known)
    return None


def list_tree(system: FileSystem, root: str) -> Tree:
    if "://" in root:
        files = [file.path.removeprefix(f"{root}/") for file in system.walk(root)]
        folders = {path.partition("/")[0] for path in files if "/" in path}
        return Tree([path for path in files if path.lower().endswith(SUFFIXES)], list(folders))
    times: dict[str, int | None] = {}
    start = time.time_ns()
    paths = list(_walk(root, "", times, ()))
    tree = Tree(paths, [folder[:-1] for folder in times if folder.count("/") == 1])
    if all(then is not None and then < start - _SETTLED_NS for then in times.values()):
        cache.note("trees", digest(root), [tree.digest(), times])
    return tree


def _time(folder: str) -> int | None:
    try:
        found = os.stat(folder)  # noqa: PTH116 (Path is slow)
    except OSError:
        return None
    # Copying tools put the modification time back, but cannot do so with the other.
    return max(found.st_mtime_ns, found.st_ctime_ns)


def _walk(
    root: str, folder: str, times: dict[str, int | None], above: tuple[str, ...]
) -> Iterator[str]:
    """Unlike a file system's own walk, this asks nothing about each file, which is slow."""
    if (real := os.path.realpath(f"{root}/{folder}")) in above:
        return
    times[folder], below = _time(real), []
    try:
        with os.scandir(real) as entries:
            for entry in entries:
                if (name := entry.name).startswith(".") or name == "__MACOSX":
                    continue
                if entry.is_dir():
                    below.append(name)
                elif name.lower().endswith(SUFFIXES):
                    yield folder + name
    except OSError as error:
        raise DataError(f"{root}/{folder} cannot be listed: {error.strerror}") from None
    for name in below:
        yield from _walk(root, f"{folder}{name}/", times, (*above, real))


def read_list(file: File, encoding: str | None, bad: Bad) -> Iterator[tuple[str, str]]:
    """Yield each line's path and label. Lines before the first path are a title or a header."""
    found, numbers = read_lines(file, encoding, bad)
    started = False
    for low in range(0, len(found), 1 << 16):
        for at, line in enumerate(found[low : low + (1 << 16)].to_pylist(), low):
            named = started or re.search(rf"{_SUFFIX}\b", line)
            if (not named and at < _MOST_HEADER_LINES) or not line.strip(",; \t"):
                continue
            started = True
            try:
                yield _entry(line.rstrip(",;"))
            except ValueError as error:
                bad(int(numbers[at]), f"{error}, in {line[:200]!r}")
    if len(found) and not started:
        raise DataError(f"{file} names no images. A line must be a path and a label: cat/1.jpg 0")


def _entry(line: str) -> tuple[str, str]:
    if len(line) > _MOST_LINE or (match := _ENTRY.fullmatch(line)) is None:
        raise ValueError("a line must be the path of an image, then its label")
    quoted_path, path, separator, quoted, label = match.groups()
    if label and (separator in label if separator else re.match(r"[-\d.]+\s|.*\t", label)):
        raise ValueError("there is more than a path and a label (type: csv reads more columns)")
    path = path or quoted_path.replace('""', '"')
    return path.replace("\\", "/"), label or quoted.replace('""', '"').strip()
