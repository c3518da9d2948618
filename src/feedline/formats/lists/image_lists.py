"""Which images there are, and their classes: from a tree of folders, or from a list file."""

from __future__ import annotations

import csv
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from feedline.errors import DataError
from feedline.formats.lists.list_files import Bad, read_entries
from feedline.storage import cache
from feedline.storage.files import File, FileSystem, is_hidden, refuse_dead_link
from feedline.storage.urls import public
from feedline.util.keys import digest

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".jp2", ".tga"),
)

_SUFFIX = "(?i:" + "|".join(map(re.escape, SUFFIXES)) + ")"
_SPACED = re.compile(rf'"?(.+{_SUFFIX})"? ++(?![-\d.]+\s)"?([^\t"]+)"?')
_SEPARATOR = re.compile(rf'{_SUFFIX}"? *([,;\t|])|^[^,;\t|]*([,;\t|]).*{_SUFFIX}"?$')
_LABEL_COLUMNS = ("label", "labels", "class", "target", "category")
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
                if is_hidden(name := entry.name):
                    continue
                if entry.is_dir():
                    below.append(name)
                elif name.lower().endswith(SUFFIXES):
                    yield folder + name
                elif "." not in name:  # It may stand for the folder of a class.
                    refuse_dead_link(entry.path)
    except OSError as error:
        raise DataError(f"{root}/{folder} cannot be listed: {error.strerror}") from None
    for name in below:
        yield from _walk(root, f"{folder}{name}/", times, (*above, real))


def read_list(file: File, encoding: str | None, bad: Bad) -> Iterator[tuple[str, str]]:
    """Yield each line's path and label. Lines before the first path are a title or a header."""
    found, numbers = read_entries(file, encoding, bad)
    head = [line[:_MOST_LINE] for line in found[: _MOST_HEADER_LINES + 1].to_pylist()]
    first = next((at for at, line in enumerate(head) if re.search(rf"{_SUFFIX}\b", line)), None)
    if first is None:
        raise DataError(f"{file} names no images. A line must be a path and a label: cat/1.jpg 0")
    parse = _parser(file, head[first - 1] if first else "", head[first])
    for low in range(first, len(found), 1 << 16):
        for at, line in enumerate(found[low : low + (1 << 16)].to_pylist(), low):
            if entry := len(line) <= _MOST_LINE and parse(line):
                yield entry[0].replace("\\", "/"), entry[1]
            elif line.strip(",;"):
                cause = "a line must have an image's path and its label, as the first does"
                bad(int(numbers[at]), f"{cause}, but is {public(line[:200])!r}")


def _parser(file: File, header: str, first: str) -> Callable[[str], tuple[str, ...] | None]:
    """Return what finds the path and label in lines that are laid out as the first is."""
    if (match := _SEPARATOR.search(first)) is None:
        return lambda line: (found := _SPACED.fullmatch(line)) and found.groups()
    split = partial(_cells, match[1] or match[2])
    cells, names = split(first), [name.lower() for name in split(header)]
    paths = [at for at, cell in enumerate(cells) if cell.lower().endswith(SUFFIXES)]
    labels = [at for at, cell in enumerate(cells) if cell and at not in paths]
    if len(labels) > 1:
        labels = [at for at, name in enumerate(names) if name in _LABEL_COLUMNS and at in labels]
    if len(paths) != 1 or len(labels) != 1:
        raise DataError(
            f"{file} must have one column of image paths and one of labels. Where there are more, "
            'a header must call one of them "label". Other tables are read by type: csv.'
        )
    width = max(len(cells), len(names))

    def parse(line: str) -> tuple[str, ...] | None:
        cells = split(line)
        if not max(*paths, *labels) < len(cells) <= width:
            return None
        path, label = cells[paths[0]], cells[labels[0]]
        return (path, label) if label and path.lower().endswith(SUFFIXES) else None

    return parse


def _cells(separator: str, line: str) -> list[str]:
    line = line.rstrip(f"{separator} ")
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]
