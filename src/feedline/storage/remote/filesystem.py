"""Find files on a server."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from feedline.errors import DataError
from feedline.storage.cache import cache_folder
from feedline.storage.files import File, FileSystem, Forbidden, is_hidden
from feedline.storage.remote import cache
from feedline.storage.remote.clients import Info
from feedline.storage.remote.file import RemoteFile
from feedline.storage.remote.retries import Link
from feedline.storage.remote.volley import close_idle
from feedline.storage.urls import Url
from feedline.util.keys import digest
from feedline.util.threads import in_parallel

_MANY = 32


class RemoteSystem(FileSystem):
    """Looks each URL up once. A file's neighbours are reached with its login and its query."""

    def __init__(self, link: Link, cache_limit: int | None) -> None:
        self.link = link
        self._cache = cache.shared(cache_folder(), cache_limit)
        self._cache.trim()
        self._known: dict[Url, Info | None] = {}
        self._listable = True
        self._logins: dict[str, str] = {}
        self._queries: dict[str, Url] = {}

    def file(self, path: str) -> File | None:
        url, info = self._find(path)
        return None if info is None or info.folder else self._file(url.public, url, info)

    def is_folder(self, path: str) -> bool:
        info = self._find(path)[1]
        return info is not None and info.folder

    def walk(self, folder: str) -> list[File]:
        url = self._url(folder)
        found = self.link.ask(url, lambda client, url: client.walk(url)) or {}
        listed = self._noted(url, found, len(url.public.rstrip("/")))
        files = (self.file(each) if isinstance(each, str) else each for each in listed)
        return [file for file in files if file]

    def matches(self, pattern: str) -> Sequence[File | str]:
        url = self._url(pattern)
        found = self.link.ask(url, lambda client, url: client.glob(url)) or {}
        return self._noted(url, found, url.public.rfind("/", 0, url.fixed))

    def glob(self, pattern: str) -> list[str]:
        return [each if isinstance(each, str) else each.path for each in self.matches(pattern)]

    def expect(self, paths: Sequence[str]) -> None:
        # The error comes again when that file is asked for, unless another name serves instead.
        with suppress(DataError):
            new = {path: url for path in paths if (url := self._url(path)) not in self._known}
            for origin in {url.origin for url in new.values()}:
                if len(urls := [url for url in new.values() if url.origin == origin]) >= _MANY:
                    self._list_around(urls)
            new = {path: url for path, url in new.items() if url not in self._known}
            in_parallel([partial(self._find, path) for path in new])

    def close(self) -> None:
        close_idle()

    def _list_around(self, urls: Sequence[Url]) -> None:
        if self._listable:
            try:
                found = self.link.ask(urls[0], lambda client, _: client.around(urls)) or {}
            except Forbidden:
                self._listable = False
            else:
                self._known.update({Url(name): info for name, info in found.items()})

    def _file(self, path: str, url: Url, info: Info) -> File:
        stamp = digest([info.stamp, url.selector])
        holding = cache.Holding(digest([path, info.size, stamp]), info.size)
        return RemoteFile(path, info.size, stamp, url, info, self.link, self._cache, holding)

    def _noted(self, url: Url, found: Mapping[str, Info | None], fixed: int) -> list[File | str]:
        """Take in a listing. Give its files, and the paths of folders and of what is not known."""
        listed: list[File | str] = []
        for name in self._shown(found, fixed):
            each = Url(name, url.login, url.query)
            if info := found[name]:
                self._known[each] = info
            listed.append(
                self._file(name, each, info) if info and not info.folder else each.whole()
            )
        self.expect([each for each in listed if isinstance(each, str)])
        return listed

    @staticmethod
    def _shown(names: Iterable[str], fixed: int) -> list[str]:
        """Leave out the names that are hidden after their first `fixed` characters."""
        return [name for name in names if not any(map(is_hidden, name[fixed:].split("/")))]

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
