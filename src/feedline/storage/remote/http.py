"""Web servers. `cat_file` would hide what tells a range from a whole file, or a changed one."""

from __future__ import annotations

import fnmatch
import html
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote, urljoin

from fsspec.asyn import sync

from feedline.errors import DataError
from feedline.storage.remote.clients import (
    FOLDER,
    Client,
    Info,
    Refused,
    Reply,
    span_of,
    version_of,
)
from feedline.storage.remote.loop import PIECE, drained, event_loop
from feedline.storage.remote.volley import Target
from feedline.storage.urls import Url

_MOST_PAGE_BYTES = 256 << 20
_MOST_DEPTH = 32
_LEGAL = "%/?:@!$&'()*+,;=[]"


class Http(Client):
    ranges = None
    advice = "Check the credentials in storage_options."

    def __init__(self, url: Url, options: Mapping[str, Any], timeout: float) -> None:
        import aiohttp
        from fsspec.implementations.http import HTTPFileSystem

        silence = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        client = {
            "timeout": silence,
            "auto_decompress": False,
            # A redirect may be signed, so it is followed as it was written.
            "requote_redirect_url": False,
            "request_class": _legal_request,
            **options.get("client_kwargs", {}),
        }
        own = {"client_kwargs": client, "skip_instance_cache": True}
        self.fs = HTTPFileSystem(**{**options, **own}, loop=event_loop())
        self._targets: dict[Url, str] = {}
        """Where each address last led, after any redirects."""
        self._timeout = timeout
        # A proxy, a certificate or a cookie of the user's is known only to the general client.
        self._plain = options.keys() <= {"headers", "encoded"} and not url.login

    def info(self, url: Url) -> Info:
        try:
            response, _ = self._ask("HEAD", url)
        except Refused as error:
            # A signed address is good for GET alone, and some servers know no HEAD.
            if error.status not in (400, 401, 403, 405, 501):
                raise
        else:
            if self.ranges is None and response.headers.get("Accept-Ranges") == "bytes":
                self.ranges = True
            if _is_listing(response):
                return FOLDER
            _check_encoding(url, response)
            if response.content_length:
                return _info(response, response.content_length)
        try:
            response, data = self._ask("GET", url, "bytes=0-0")
        except Refused as error:
            if error.status != 416:
                raise
            return Info(0)
        reply = self._reply(response, data)
        try:
            _check_encoding(url, response)
            size = reply.size
            if size is None:
                size = sum(map(len, self._reply(*self._ask("GET", url)).pieces))
        finally:
            reply.close()
        return FOLDER if _is_listing(response) else _info(response, size)

    def walk(self, url: Url) -> dict[str, Info | None]:
        return self.glob(Url(f"{url.public.rstrip('/')}/**", url.login, url.query))

    def glob(self, url: Url) -> dict[str, Info | None]:
        steps = url.public.removeprefix(url.origin).strip("/").split("/")
        return dict.fromkeys(self._matches(url, url.origin, steps))

    def get(self, url: Url, start: int, end: int) -> Reply:
        return self._reply(*self._ask("GET", url, f"bytes={start}-{end - 1}"))

    def target(self, url: Url) -> Target | None:
        if not (self._plain and (address := self._targets.get(url))):
            return None
        own = address.startswith(f"{url.origin}/")
        headers = tuple(self.fs.kwargs.get("headers", {}).items()) if own else ()
        return _target(address, headers, self._timeout)

    def _matches(self, url: Url, folder: str, steps: list[str]) -> Iterator[str]:
        step, *rest = steps
        if rest and not re.search(r"[*\[]", step):
            yield from self._matches(url, f"{folder}/{step}", rest)
            return
        if folder.count("/") > _MOST_DEPTH:
            raise DataError(f"its folders are nested over {_MOST_DEPTH} deep")
        if step == "**" and rest:
            yield from self._matches(url, folder, rest)
        for entry in self._entries(Url(f"{folder}/", url.login, url.query)):
            name = entry.rstrip("/")
            if not fnmatch.fnmatchcase(name, step):
                continue
            if name != entry and (rest or step == "**"):
                yield from self._matches(url, f"{folder}/{name}", steps if step == "**" else rest)
            elif not rest:
                yield f"{folder}/{name}"

    def _entries(self, folder: Url) -> list[str]:
        """Return the names that a folder's page links to. Those of folders end in a slash."""
        page = self._whole(self._reply(*self._ask("GET", folder)))
        base, names = _unquoted(folder.public), set()
        for _, link in re.findall(r"""(?i)href=(["'])(.*?)\1""", page.decode(errors="replace")):
            target = _unquoted(urljoin(base, re.split("[?#]", html.unescape(link))[0]))
            if target.startswith(base) and re.fullmatch(r"[^/.][^/]*/?", target[len(base) :]):
                names.add(target[len(base) :])
        return sorted(names)

    @staticmethod
    def _whole(reply: Reply) -> bytearray:
        page = bytearray()
        for piece in reply.pieces:
            page += piece
            if len(page) > _MOST_PAGE_BYTES:
                reply.close()
                raise DataError(f"its listing has over {_MOST_PAGE_BYTES:,} bytes")
        return page

    def _ask(self, method: str, url: Url, span: str = "") -> tuple[Any, bytes]:
        """Return a response, and the start of its body."""
        headers = {**self.fs.kwargs.get("headers", {}), **({"Range": span} if span else {})}
        # The query goes as it was written, since it may be signed.
        path = self.fs.encode_url(Url(url.public, url.login).whole())
        response, data = self._request(method, f"{path}{url.query}", headers)
        self._targets[url] = str(response.url)
        return response, data

    def _request(self, method: str, address: str, headers: Mapping[str, str]) -> tuple[Any, bytes]:
        options = {"allow_redirects": True, **self.fs.kwargs}
        options["headers"] = {**headers, "Accept-Encoding": "identity"}
        target = _legal(address)

        async def ask() -> tuple[Any, bytes]:
            session = await self.fs.set_session()
            response = await session.request(method, target, **options)
            try:
                if response.status not in (200, 206):
                    raise Refused(response.status, response.headers)
                data = await response.content.read(PIECE)
            except BaseException:
                response.close()
                raise
            if response.content.at_eof():
                response.release()
            return response, data

        return sync(self.fs.loop, ask)  # type: ignore[no-any-return]

    def _reply(self, response: Any, data: bytes) -> Reply:
        loop, content, stamp = self.fs.loop, response.content, version_of(response.headers)
        # Some servers, such as rclone's for S3, send a range with the status 200.
        if response.status == 206 or "Content-Range" in response.headers:
            first, size = span_of(response.headers.get("Content-Range", "none"), None)
        else:
            first, size = None, response.content_length
        if content.at_eof():
            return Reply(first, size, stamp, (each for each in [data]))
        pieces = drained(loop, content.read, data)
        return Reply(first, size, stamp, pieces, lambda: loop.call_soon_threadsafe(response.close))


_target = lru_cache(4096)(Target.of)


def _legal(address: object) -> Any:
    """Escape only what cannot be sent as it is, such as a space."""
    import yarl

    return yarl.URL(quote(str(address), _LEGAL, errors="surrogateescape"), encoded=True)


def _legal_request(method: str, url: Any, **options: Any) -> Any:
    import aiohttp

    return aiohttp.ClientRequest(method, _legal(url.with_fragment(None)), **options)


def _info(response: Any, size: int) -> Info:
    return Info(size, version_of(response.headers), encoded="Content-Encoding" in response.headers)


def _check_encoding(url: Url, response: Any) -> None:
    """Readers know gzip and zstd by their first bytes. These codecs have no such mark."""
    encoding = response.headers.get("Content-Encoding", "").lower()
    if encoding in ("br", "deflate", "compress") and not url.public.endswith(f".{encoding}"):
        raise DataError(
            f"the server sends it with Content-Encoding: {encoding}, though it was asked for the "
            "plain bytes. Store the file unpacked."
        )


def _is_listing(response: Any) -> bool:
    return bool(response.url.path.endswith("/") and response.content_type == "text/html")


def _unquoted(url: str) -> str:
    """Undo escapes, apart from those of characters that would end or change a URL's path."""
    return unquote(re.sub(r"(?i)%(23|25|2F|3F)", r"%25\1", url))
