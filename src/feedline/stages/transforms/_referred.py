"""Find what a media field holds: bytes, or a file that it names by path."""

from __future__ import annotations

import io
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

from feedline.contract import IndexedSource, Source, Stage
from feedline.errors import DataError
from feedline.formats.tables import blobs
from feedline.storage.files import File
from feedline.storage.passing import Cursor
from feedline.storage.paths import Finder
from feedline.storage.urls import public

T = TypeVar("T")


class Referrer:
    """Follows the paths in a stage's input, from its option `base`."""

    def __init__(self, stage: Stage) -> None:
        context, base = stage.context, stage.config.base
        folder = context.folder(("stages", stage.name, "base"))
        self._base = base and Finder.absolute(base, folder)
        self._root = context.folder(("stages", stage.name))

    def use(
        self, value: Any, origin: tuple[Source, int], subject: str, use: Callable[[Any], T],
        paths: bool = True,
    ) -> T:  # fmt: skip
        """Call `use` with a value's content or its file. An error starts with `subject`."""
        try:
            wrapped = isinstance(value, dict) and value.keys() & {"bytes", "path"}
            if wrapped and (value.get("bytes") or value.get("array") is None):
                value, paths = value.get("bytes") or value.get("path"), True
            if isinstance(value, bytearray | memoryview):
                value = bytes(value)
            if value is None:
                raise DataError("it is null, and not bytes or a path")
            if isinstance(value, str) and paths:
                value = _referred(value, *origin, self._base, self._root)
                subject += f" ({value})"
            return use(value)
        except DataError as error:
            raise error.reworded(f"{subject}: {error}") from error.__cause__


def is_null(value: Any) -> bool:
    if isinstance(value, dict) and value.keys() & {"bytes", "path", "array"}:
        return all(value.get(key) is None for key in ("bytes", "path", "array"))
    return value is None


def content(value: Any) -> Any:
    """Return a file's bytes, unpacked if they are gzipped. Any other value stays as it is."""
    if isinstance(value, File):
        if value.size > blobs.MOST_BYTES:
            raise DataError(f"it is larger than {blobs.MOST_BYTES >> 20} MiB, the limit")
        value = value.read()
    return blobs.unpacked(value) if isinstance(value, bytes) else value


def is_encoded(value: Any) -> bool:
    return isinstance(value, bytes | str | File)


def encoded(value: Any) -> Any:
    """As `content`, where nothing but a file or text will do."""
    if not is_encoded(value):
        raise DataError(f"it is of type {type(value).__name__}, and not bytes or a path")
    return content(value)


def streamed(value: Any, step: int | None = None) -> IO[bytes]:
    """Open a value. A local file is read as needed; a remote one too, given a `step` in bytes."""
    if isinstance(value, File) and not value.name.lower().endswith(".gz"):
        if type(value) is File:
            try:
                return io.FileIO(value.path)
            except OSError as error:
                raise DataError(f"it cannot be read: {error.strerror}", transient=True) from None
        if step and value.size > 4 * step:
            return io.BufferedReader(_Ranges(value.read, value.size), step)
    return io.BytesIO(encoded(value))


class _Ranges(Cursor):
    """A remote file. A decoder would take a server's failure for damage, so `close` raises it."""

    _failure: DataError | None = None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max((0, self._at, self._size)[whence] + offset, 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        try:
            return b"" if self._failure else super().read(size)
        except DataError as error:
            self._failure = error
            return b""

    def close(self) -> None:
        super().close()
        failure, self._failure = self._failure, None
        if failure:
            raise failure


def _referred(path: str, source: Source, row: int, base: str | None, root: Path) -> File:
    """Look in `base`, or else beside the row's own file and then in `root`.

    Data never chooses a server: the only URLs that are opened lie in folders that the spec names.
    """
    if path.rstrip().endswith("|"):
        raise DataError("it is a shell command, and data never runs as code. Convert it first.")
    finder, folders = Finder({}, None), [str(root)]
    if isinstance(source, IndexedSource):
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
    if not path.startswith("/"):
        looked += f" in {' or '.join(dict.fromkeys(map(public, folders)))}; see the option base"
    # By this cause, a cache knows to look again at its next load.
    raise DataError(looked) from FileNotFoundError()
