"""The folder that an export writes to, on a disk or in an object store.

A file appears under its name whole or not at all. Names are relative, with forward slashes.
"""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from feedline.errors import DataError, FeedlineError
from feedline.spec.source import mask
from feedline.storage.paths import UNFINISHED
from feedline.util.threads import in_parallel

FOLDER = -1
"""The size that a listing gives a folder."""


def open_folder(to: str) -> Folder:
    path = to.removeprefix("file://")
    if "://" in path:
        return _Remote(path.rstrip("/"))
    return Folder(str(Path(path).expanduser().resolve()))


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return mask(self.path)

    def list(self, inner: str = "") -> dict[str, int]:
        """Return the size of each entry of the folder, or of one inside it."""
        try:
            entries = list(os.scandir(Path(self.path, inner)))
        except FileNotFoundError:
            return {}
        return {
            each.name: FOLDER
            if each.is_dir(follow_symlinks=False)
            else each.stat(follow_symlinks=False).st_size
            for each in entries
        }

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return Path(self.path, name).read_bytes()
        return None

    def write(self, name: str, data: bytes) -> None:
        with self.scratch() as scratch:
            (scratch / "file").write_bytes(data)
            self.publish(scratch / "file", name)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Give an empty local folder, in which to make files for `publish`."""
        path = Path(self.path, UNFINISHED, f"scratch-{os.urandom(8).hex()}")
        path.mkdir()
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def publish(self, made: Path, name: str) -> None:
        with made.open("r+b") as stream:
            os.fsync(stream.fileno())
        target = Path(self.path, name)
        target.parent.mkdir(exist_ok=True)
        made.replace(target)

    def remove(self, name: str) -> None:
        """Remove a file, and the folder inside this one that it leaves empty."""
        (path := Path(self.path, name)).unlink(missing_ok=True)
        if "/" in name:
            with suppress(OSError):
                path.parent.rmdir()

    def remove_folder(self, name: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(Path(self.path, name))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other exports out. The system lets go if this process is killed."""
        from filelock import FileLock, Timeout

        Path(self.path, UNFINISHED).mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(Path(self.path, UNFINISHED, "lock"), timeout=0, mode=0o666).acquire()
        except Timeout:
            raise DataError(f"another export is writing to {self}. Wait for it to end.") from None
        with lock:
            yield

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn the system's errors into ours."""
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            help = " Make room and run the command again: it goes on from the files done." * full
            cause = error.strerror or mask(str(error))
            where = f" ({error.filename})" if error.filename not in (None, self.path) else ""
            raise DataError(f"cannot write to {self}: {cause}{where}.{help}") from None


class _Remote(Folder):
    """Takes its credentials from the environment, so that no task or manifest holds any."""

    def list(self, inner: str = "") -> dict[str, int]:
        with self._system() as (system, root), suppress(FileNotFoundError):
            path = f"{root}/{inner}".rstrip("/")
            return {
                each["name"].rpartition("/")[2]: FOLDER
                if each["type"] == "directory"
                else each["size"]
                for each in system.ls(path, detail=True)
                if each["name"].rstrip("/") != path
            }
        return {}

    def read(self, name: str) -> bytes | None:
        with self._system() as (system, root), suppress(FileNotFoundError):
            return bytes(system.cat_file(f"{root}/{name}"))
        return None

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="feedline-export-") as path:
            yield Path(path)

    def publish(self, made: Path, name: str) -> None:
        with self._system() as (system, root):
            system.put_file(str(made), f"{root}/{name}")

    def remove(self, name: str) -> None:
        with self._system() as (system, root), suppress(FileNotFoundError):
            system.rm_file(f"{root}/{name}")

    def remove_folder(self, name: str) -> None:
        in_parallel([partial(self.remove, f"{name}/{each}") for each in self.list(name)])

    @contextmanager
    def claimed(self) -> Iterator[None]:
        yield

    @contextmanager
    def _system(self) -> Iterator[tuple[Any, str]]:
        from fsspec.core import url_to_fs

        try:
            yield url_to_fs(self.path, use_listings_cache=False)
        except FeedlineError:
            raise
        except ImportError as error:
            help = 'pip install "feedline[s3]"' if self.path.startswith("s3") else str(error)
            raise DataError(f"cannot write to {self} without its library: {help}") from None
        except Exception as error:
            cause = mask(f"{type(error).__name__}: {error}")
            raise DataError(f"cannot write to {self}: {cause}") from None
