"""The cache folder, and how files get into it: whole or not at all, and built once."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from feedline.errors import DataError
from feedline.storage.files import File
from feedline.util.keys import digest

VERSION = 1
_UNWRITABLE = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM}


def cache_folder() -> Path:
    if chosen := os.environ.get("FEEDLINE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "feedline"


def folder_of(kind: str) -> Path:
    return cache_folder() / f"{kind}-v{VERSION}"


def entry(kind: str, key: str) -> Path:
    return folder_of(kind).joinpath(key[:2], key)


def on_disk(found: os.stat_result) -> int:
    """Return a file's bytes, apart from its holes."""
    return min(found.st_size, found.st_blocks * 512)


def _unwritable(path: Path, error: OSError) -> DataError:
    return DataError(
        f"the cache file {path} cannot be written: {error.strerror}. Free some space, or set "
        "FEEDLINE_CACHE to a folder that has room and that you may write to.",
        transient=True,
    )


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the right to build an entry. The system releases it if the process is killed."""
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{path}.lock", mode=0o666).acquire()
    except OSError as error:
        raise _unwritable(path, error) from None
    with lock:
        with suppress(OSError):
            for name in os.listdir(path.parent):  # noqa: PTH208 (Path's is slow)
                if name.endswith(".tmp") and name.startswith(f"{path.name}."):
                    path.with_name(name).unlink()
        yield


@contextmanager
def one_at_a_time(key: str) -> Iterator[None]:
    """Wait for this machine's other processes, unless the cache cannot be written."""
    with ExitStack() as stack:
        with suppress(DataError):
            stack.enter_context(locked(entry("locks", key)))
        yield


@contextmanager
def published(path: Path) -> Iterator[BinaryIO]:
    """Write a file under another name, and rename it once it is complete."""
    temporary = path.with_name(f"{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as stream:
            yield stream
        temporary.replace(path)
    except OSError as error:
        if error.errno in _UNWRITABLE or error.filename in (str(temporary), str(path.parent)):
            raise _unwritable(path, error) from None
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def recall(kind: str, key: str) -> Any:
    """Return a small JSON value that was noted, or None if it is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        value, check = json.loads(entry(kind, key).read_bytes())
        if digest(value) == check:
            return value
    return None


def note(kind: str, key: str, value: Any) -> None:
    """Keep a small JSON value, if the cache can be written. Losing it only costs time."""
    with suppress(DataError), published(entry(kind, key)) as stream:
        stream.write(json.dumps([value, digest(value)]).encode())


def known_digest(file: File) -> str | None:
    """Return the digest of a file's content, if it was taken since the file last changed."""
    found = recall("digests", _sighting(file))
    return found if isinstance(found, str) else None


def content_digest(file: File) -> str:
    if (found := known_digest(file)) is None:
        found = file.digest()
        file.check_untouched()
        note("digests", _sighting(file), found)
    return found


def check_unchanged(file: File) -> None:
    """Refuse a file whose content is no longer that of its digest. A new time alone is fine."""
    now = file.touched()
    if now and (known := known_digest(file)) and known != content_digest(now):
        raise file.changed()


def _sighting(file: File) -> str:
    return digest([file.path, file.size, file.stamp])
