"""Files and file systems, as readers see them. Remote ones extend these."""

from __future__ import annotations

import glob
import hashlib
import os
import stat
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import BinaryIO

import numpy as np

from feedline.data import offsets
from feedline.data.deferred import Read
from feedline.data.offsets import Array, Ints
from feedline.errors import DataError
from feedline.storage.mapping import mapped


class Forbidden(DataError):
    """The server refused access, as some do to a file that is not there."""


@dataclass(frozen=True, slots=True)
class File:
    """A file as it was when it was listed."""

    path: str
    size: int
    stamp: str
    """Changes whenever the file does, as far as its file system tells."""

    def __str__(self) -> str:
        """The name to show in messages, which never holds credentials."""
        return self.path

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def encoded(self) -> bool:
        """Whether a server says that it sends the file compressed, whatever its name."""
        return False

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file for reading and seeking."""
        try:
            stream = Path(self.path).open("rb")  # noqa: SIM115 (errors in the body are not ours)
        except OSError as error:
            raise unreadable(self, error) from None
        with stream:
            if (size := os.fstat(stream.fileno()).st_size) != self.size:
                raise DataError(
                    f"{self} changed from {self.size:,} to {size:,} bytes while in use. "
                    "Start again once it is complete.",
                    transient=True,
                )
            yield stream

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """Return `size` bytes from `start`, or as many as there are."""
        left = max(self.size - start, 0)
        with self.open() as stream:
            stream.seek(min(start, self.size))
            return stream.read(left if size is None else min(size, left))

    def pieces(self, start: int, end: int) -> Generator[bytes, None, None]:
        """Yield a range, and keep no copy. A server that ignores ranges gives all that follows."""
        data = self.read(start, end - start)
        self.check_untouched()
        yield data

    def check_untouched(self) -> None:
        if self.touched():
            raise self.changed()

    def ranges(self, starts: Ints, sizes: Ints) -> Array:
        """Return these byte ranges, end to end. Used where the file is not mapped."""
        ends = offsets.from_sizes(sizes).tolist()
        out = np.empty(ends[-1], np.uint8)
        with self.open() as stream:
            for start, low, high in zip(starts.tolist(), ends, ends[1:], strict=False):
                stream.seek(start)
                out[low:high] = np.frombuffer(stream.read(high - low), np.uint8)
        return out

    def request(self, starts: Ints, sizes: Ints) -> Read:
        """As `ranges`, but leave what takes waiting as tasks, to be run beside other files'."""
        return self.ranges(starts, sizes), ()

    def touched(self) -> File | None:
        """Return the file as it is now, if it may have been written to since it was listed."""
        now = FileSystem().file(self.path)
        return None if now == self else now

    def changed(self) -> DataError:
        message = f"{self} changed while in use. Start again once it is complete."
        return DataError(message, transient=True)

    def held(self) -> AbstractContextManager[None]:
        """Within this, reading the file twice fetches it once, and other processes wait for it."""
        return nullcontext()

    def mapped(self) -> Array | None:
        """Return all the bytes without reading them, or None where that cannot be done."""
        with self.open() as stream:
            return mapped(stream.fileno())

    def digest(self) -> str:
        with self.open() as stream:
            found = hashlib.sha256()
            while data := stream.read(1 << 20):
                found.update(data)
        return found.hexdigest()[:32]


def unreadable(file: object, error: OSError) -> DataError:
    return DataError(f"{file} cannot be read: {error.strerror}", transient=True)


def refuse_dead_link(path: str) -> None:
    """Passing over one would lose its data without a word, as when a disk is not mounted."""
    if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114 (Path's can raise)
        raise DataError(f"{path} is a link to nothing. Fix or remove it.")


def refuse_dead_matches(matches: Iterable[File | str], taken: Collection[str]) -> None:
    """Of a glob's matches, refuse broken links that are named like folders or the files taken."""
    left = (each for each in matches if isinstance(each, str) and each not in taken)
    links = list(filter(os.path.islink, left))
    suffixes = {PurePath(path).suffix for path in taken} if links else ()
    for path in links:
        if not suffixes or PurePath(path).suffix in (*suffixes, ""):
            refuse_dead_link(path)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


class FileSystem:
    """The local disk. Paths are absolute, with forward slashes."""

    def file(self, path: str) -> File | None:
        """Return the file at a path, or None if there is none."""
        try:
            found = os.stat(path)  # noqa: PTH116 (called for every file, and Path is slow)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            raise unreadable(path, error) from None
        if not stat.S_ISREG(found.st_mode):
            return None
        return File(path, found.st_size, str(found.st_mtime_ns))

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)  # noqa: PTH112 (Path's raises on a name that is too long)

    def walk(self, folder: str) -> list[File]:
        """List the files under a folder, at any depth, apart from hidden ones."""
        return list(self._walk(folder, ()))

    def glob(self, pattern: str) -> list[str]:
        """List the files and folders that match a pattern."""
        return glob.glob(pattern, recursive=True)  # noqa: PTH207 (Path's needs a relative one)

    def matches(self, pattern: str) -> Sequence[File | str]:
        """As `glob`, but give the file itself where the listing tells all about it."""
        return self.glob(pattern)

    def expect(self, paths: Sequence[str]) -> None:
        """Hear of paths that will be asked for, to look them up together where each is slow."""

    def close(self) -> None:
        """Let go of connections. It may be used again afterwards."""

    def _walk(self, folder: str, above: tuple[Path, ...]) -> Iterator[File]:
        if (real := Path(folder).resolve()) in above:
            return
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            raise DataError(
                f"{folder} cannot be listed: {error.strerror}", transient=True
            ) from None
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if file := self.file(entry.path):
                yield file
            elif entry.is_dir():
                yield from self._walk(entry.path, (*above, real))
            else:
                refuse_dead_link(entry.path)
