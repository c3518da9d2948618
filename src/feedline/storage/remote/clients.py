"""One attempt at one request, and what all kinds of servers have in common."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import fsspec

from feedline.storage.remote.loop import PIECE
from feedline.storage.remote.volley import Target
from feedline.storage.urls import Url


@dataclass(frozen=True, slots=True)
class Info:
    size: int
    stamp: str = ""
    """What the server says of the version, after a word for the kind of evidence."""
    folder: bool = False
    encoded: bool = False

    def differs(self, size: int | None, stamp: str) -> bool:
        """Whether a reply shows that it is from another version of the file."""
        comparable = stamp.partition(" ")[0] == self.stamp.partition(" ")[0]
        return size not in (None, self.size) or (comparable and stamp != self.stamp)


FOLDER = Info(0, folder=True)


@dataclass(frozen=True)
class Reply:
    start: int | None
    """Where the bytes start; None if the range was ignored, and they are the whole file."""
    size: int | None
    """That of the whole file."""
    stamp: str
    pieces: Generator[bytes, None, None]
    close: Callable[[], object] = lambda: None


class Refused(Exception):
    def __init__(self, status: int, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status)
        self.status = status
        self.headers = {name.lower(): value for name, value in (headers or {}).items()}


class Client:
    """Any file system that fsspec knows."""

    ranges: bool | None = True
    """Whether the server honours ranges; None until it has shown that."""
    answered = False
    advice = "Check the credentials in storage_options; a public bucket takes anon: true."

    def __init__(self, url: Url, options: Mapping[str, Any], timeout: float) -> None:
        self.fs, _ = fsspec.core.url_to_fs(url.whole(), **options, skip_instance_cache=True)

    def info(self, url: Url) -> Info:
        return self._described(self.fs.info(url.public))

    def walk(self, url: Url) -> dict[str, Info | None]:
        """List the files under a folder, with what the listing says of them."""
        return self._listed(url, self.fs.find(url.public, detail=True))

    def glob(self, url: Url) -> dict[str, Info | None]:
        return self._listed(url, self.fs.glob(url.public, detail=True))

    def around(self, urls: Sequence[Url]) -> dict[str, Info]:
        """Return what a few requests tell of many files. The rest are looked up one by one."""
        return {}

    def get(self, url: Url, start: int, end: int) -> Reply:
        steps = range(start, end, 8 * PIECE)
        pieces = (self.fs.cat_file(url.public, at, min(at + steps.step, end)) for at in steps)
        return Reply(start, None, "", pieces)

    def target(self, url: Url) -> Target | None:
        """Return where a volley can ask for a file's ranges, if that is known."""
        return None

    def _listed(self, url: Url, found: Mapping[str, Any]) -> dict[str, Info | None]:
        # The file system gives names in a form of its own, so only their ends are taken.
        root = url.public[: url.fixed].rpartition("/")[0] if url.is_glob else url.public.rstrip("/")
        root = root if "://" in root else url.public.partition("/")[0] + "/"
        skipped = len(self.fs._strip_protocol(f"{root}/").strip("/"))
        return {
            f"{root}/{name.lstrip('/')[skipped:].lstrip('/')}": self._described(info)
            for name, info in found.items()
            if not name.endswith("/")
        }

    @staticmethod
    def _described(info: Mapping[str, Any]) -> Info:
        if info["type"] == "directory":
            return FOLDER
        names = "ETag", "etag", "blob_id", "generation", "LastModified", "mtime", "created"
        stamp = next((stamp_of(name, info[name]) for name in names if info.get(name)), "")
        return Info(int(info["size"]), stamp)


def span_of(header: str | None, length: int | None) -> tuple[int | None, int | None]:
    if header is None:
        return None, length
    if not (match := re.fullmatch(r"bytes[ =](\d+)-\d+/(?:(\d+)|\*)", header.strip())):
        raise ConnectionError("the reply does not say which range it holds")
    return int(match[1]), int(match[2]) if match[2] else None


def version_of(headers: Mapping[str, str]) -> str:
    return stamp_of("ETag", headers.get("etag")) or stamp_of("Time", headers.get("last-modified"))


def stamp_of(kind: str, value: Any) -> str:
    return f"{kind} " + str(value).removeprefix("W/").strip('"') if value else ""
