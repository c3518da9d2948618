"""Find files on a server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from feedline.errors import DataError
from feedline.storage.cache import cache_folder
from feedline.storage.files import File, FileSystem, is_hidden
from feedline.storage.remote import cache
from feedline.storage.remote.clients import Info
from feedline.storage.remote.file import RemoteFile
from feedline.storage.remote.retries import Link
from feedline.storage.urls import Url
from feedline.util.keys import digest
from feedline.util.threads import in_parallel


def connect(url: str, storage_options: Mapping[str, Any], cache_limit: int | None) -> FileSystem:
    """Return the file system of URLs that have this one's scheme."""
    system = RemoteSystem(storage_options, cache_limit)
    system.link.client(Url.parse(url))
    return system


class RemoteSystem(FileSystem):
    """Looks each URL up once. A file's neighbours are reached with its login and its query."""

    def __init__(self, options: Mapping[str, Any], cache_limit: int | None) -> None:
        self.link = Link(options)
        self._cache = cache.shared(cache_folder(), cache_limit)
        self._cache.trim()
        self._known: dict[Url, Info | None] = {}
        self._logins: dict[str, str] = {}
        self._queries: dict[str, Url] = {}

    def file(self, path: str) -> File | None:
        url, info = self._find(path)
        if info is None or info.folder:
            return None
        stamp = digest([info.stamp, url.selector])
        holding = cache.Holding(digest([url.public, info.size, stamp]), info.size)
        return RemoteFile(url.public, info.size, stamp, url, info, self.link, self._cache, holding)

    def is_folder(self, path: str) -> bool:
        info = self._find(path)[1]
        return info is not None and info.folder

    def walk(self, folder: str) -> list[File]:
        url = self._url(folder)
        found = self.link.ask(url, lambda client, url: client.walk(url)) or {}
        paths = self._noted(url, found, len(url.public.rstrip("/")))
        return [file for path in paths if (file := self.file(path))]

    def glob(self, pattern: str) -> list[str]:
        url = self._url(pattern)
        found = self.link.ask(url, lambda client, url: client.glob(url)) or {}
        fixed = min(at for mark in "*?[" if (at := f"{url.public}{mark}".find(mark)) >= 0)
        return self._noted(url, found, fixed)

    def expect(self, paths: Sequence[str]) -> None:
        # The error comes again when that file is asked for, unless another name serves instead.
        with suppress(DataError):
            new = [path for path in paths if self._url(path) not in self._known]
            in_parallel([partial(self._find, path) for path in new])

    def _noted(self, url: Url, found: Mapping[str, Info | None], fixed: int) -> list[str]:
        """Take in a listing, apart from names that are hidden after the `fixed` characters."""
        paths = []
        for name, info in found.items():
            if not any(map(is_hidden, name.split("/")[url.public.count("/", 0, fixed + 1) :])):
                paths.append((each := Url(name, url.login, url.query)).whole())
                if info:
                    self._known[each] = info
        self.expect(paths)
        return paths

    def _url(self, path: str) -> Url:
        url = Url.parse(path)
        if url.login:
            self._logins[url.origin] = url.login
        return Url(url.public, self._logins.get(url.origin, ""), url.query)

    def _find(self, path: str) -> tuple[Url, Info | None]:
        url = self._url(path)
        if url.query:
            if info := self._info(url):
                self._queries[url.public.rpartition("/")[0]] = url
            return url, info
        # A file beside a signed one, such as its .idx, may need the same signature.
        signed = self._queries.get(url.public.rpartition("/")[0])
        if signed and signed.public != url.public:
            with suppress(DataError):
                if info := self._info(url):
                    return url, info
            url = Url(url.public, url.login, signed.query)
        return url, self._info(url)

    def _info(self, url: Url) -> Info | None:
        if url not in self._known:
            self._known[url] = self.link.ask(url, lambda client, url: client.info(url))
        return self._known[url]
