"""One attempt at one request, for each kind of server.

HTTP and S3 use fsspec's sessions but make their own requests, since `cat_file` hides what tells
a whole file from a range, and a changed file from the one that was indexed.
"""

from __future__ import annotations

import asyncio
import fnmatch
import html
import os
import re
import selectors
import threading
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, urljoin

import fsspec
from fsspec.asyn import sync

from feedline.errors import DataError
from feedline.storage.urls import Url

_PIECE = 1 << 20
_MOST_PAGE_BYTES = 256 << 20
_MOST_DEPTH = 32


@dataclass(frozen=True, slots=True)
class Info:
    size: int
    stamp: str = ""
    """What the server says of the version, after a word for the kind of evidence."""
    folder: bool = False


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
    def __init__(self, status: int, retry_after: str = "") -> None:
        super().__init__(status)
        self.status, self.retry_after = status, retry_after


class Client:
    """Any file system that fsspec knows."""

    ranges: bool | None = True
    """Whether the server honours ranges; None until it has shown that."""
    answered = False

    def __init__(self, url: Url, options: Mapping[str, Any], timeout: float) -> None:
        self.fs, _ = fsspec.core.url_to_fs(url.whole(), **options, skip_instance_cache=True)

    def info(self, url: Url) -> Info:
        return self._described(self.fs.info(url.public))

    def walk(self, url: Url) -> dict[str, Info | None]:
        """List the files under a folder, with what the listing says of them."""
        return self._listed(url, self.fs.find(url.public, detail=True))

    def glob(self, url: Url) -> dict[str, Info | None]:
        return self._listed(url, self.fs.glob(url.public, detail=True))

    def get(self, url: Url, start: int, end: int) -> Reply:
        steps = range(start, end, 8 * _PIECE)
        pieces = (self.fs.cat_file(url.public, at, min(at + steps.step, end)) for at in steps)
        return Reply(start, None, "", pieces)

    def _listed(self, url: Url, found: Mapping[str, Any]) -> dict[str, Info | None]:
        root = url.public.rstrip("/").removesuffix(self.fs._strip_protocol(url.public).strip("/"))
        return {
            root + name.lstrip("/"): self._described(info)
            for name, info in found.items()
            if not name.endswith("/")
        }

    @staticmethod
    def _described(info: Mapping[str, Any]) -> Info:
        if info["type"] == "directory":
            return FOLDER
        names = "ETag", "etag", "blob_id", "generation", "LastModified", "mtime", "created"
        stamp = next((_stamp(name, info[name]) for name in names if info.get(name)), "")
        return Info(int(info["size"]), stamp)


class S3(Client):
    def __init__(self, url: Url, options: Mapping[str, Any], timeout: float) -> None:
        if url.login:
            raise DataError("give the keys as storage_options: {key: ..., secret: ...} instead")
        try:
            from s3fs import S3FileSystem
        except ImportError:
            raise DataError('S3 needs an extra: pip install "feedline[s3]"') from None
        # Retries are counted by the caller alone, or three layers of them would multiply.
        config = {
            "retries": {"total_max_attempts": 1},
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "max_pool_connections": 100,
            **options.get("config_kwargs", {}),
        }
        own = {"config_kwargs": config, "use_listings_cache": False, "skip_instance_cache": True}
        self.fs = S3FileSystem(**{**options, **own}, loop=_loop())
        self.fs.retries = 1

    def get(self, url: Url, start: int, end: int) -> Reply:
        bucket, key, version = self.fs.split_path(url.public)
        more = {**self.fs.req_kw, **({"VersionId": version} if version else {})}
        span = f"bytes={start}-{end - 1}"
        found = self.fs.call_s3("get_object", Bucket=bucket, Key=key, Range=span, **more)
        body, loop = found["Body"], self.fs.loop
        first, size = _span(found.get("ContentRange"), found.get("ContentLength"))
        pieces = _drained(loop, body.read, b"")
        stamp = _stamp("ETag", found.get("ETag"))
        return Reply(first, size, stamp, pieces, lambda: loop.call_soon_threadsafe(body.close))


class Http(Client):
    ranges = None

    def __init__(self, url: Url, options: Mapping[str, Any], timeout: float) -> None:
        import aiohttp
        from fsspec.implementations.http import HTTPFileSystem

        silence = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        client = {"timeout": silence, "auto_decompress": False, **options.get("client_kwargs", {})}
        own = {"client_kwargs": client, "skip_instance_cache": True}
        self.fs = HTTPFileSystem(**{**options, **own}, loop=_loop())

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
            if response.content_length:
                return Info(response.content_length, _version(response))
        try:
            response, data = self._ask("GET", url, "bytes=0-0")
        except Refused as error:
            if error.status != 416:
                raise
            return Info(0)
        reply = self._reply(response, data)
        try:
            size = reply.size
            if size is None:
                size = sum(map(len, self._reply(*self._ask("GET", url)).pieces))
        finally:
            reply.close()
        return FOLDER if _is_listing(response) else Info(size, reply.stamp)

    def walk(self, url: Url) -> dict[str, Info | None]:
        return self.glob(Url(f"{url.public.rstrip('/')}/**", url.login, url.query))

    def glob(self, url: Url) -> dict[str, Info | None]:
        steps = url.public.removeprefix(url.origin).strip("/").split("/")
        return dict.fromkeys(self._matches(url, url.origin, steps))

    def get(self, url: Url, start: int, end: int) -> Reply:
        return self._reply(*self._ask("GET", url, f"bytes={start}-{end - 1}"))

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
        page = bytearray()
        reply = self._reply(*self._ask("GET", folder))
        for piece in reply.pieces:
            page += piece
            if len(page) > _MOST_PAGE_BYTES:
                reply.close()
                raise DataError(f"its listing has over {_MOST_PAGE_BYTES:,} bytes")
        base, names = _unquoted(folder.public), set()
        for _, link in re.findall(r"""(?i)href=(["'])(.*?)\1""", page.decode(errors="replace")):
            target = _unquoted(urljoin(base, re.split("[?#]", html.unescape(link))[0]))
            if target.startswith(base) and re.fullmatch(r"[^/.][^/]*/?", target[len(base) :]):
                names.add(target[len(base) :])
        return sorted(names)

    def _ask(self, method: str, url: Url, span: str = "") -> tuple[Any, bytes]:
        """Return a response, and the start of its body."""
        import yarl

        options = {"allow_redirects": True, **self.fs.kwargs}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        headers |= {"Range": span} if span else {}
        # The query goes as it was written, since it may be signed.
        path = self.fs.encode_url(Url(url.public, url.login).whole())
        target = yarl.URL(f"{path}{quote(url.query, safe='%/?:@!$&()*+,;=[]')}", encoded=True)

        async def ask() -> tuple[Any, bytes]:
            session = await self.fs.set_session()
            response = await session.request(method, target, headers=headers, **options)
            try:
                if response.status not in (200, 206):
                    raise Refused(response.status, response.headers.get("Retry-After", ""))
                data = await response.content.read(_PIECE)
            except BaseException:
                response.close()
                raise
            if response.content.at_eof():
                response.release()
            return response, data

        return sync(self.fs.loop, ask)  # type: ignore[no-any-return]

    def _reply(self, response: Any, data: bytes) -> Reply:
        loop, content = self.fs.loop, response.content
        if response.status == 206:
            first, size = _span(response.headers.get("Content-Range", "none"), None)
        else:
            first, size = None, response.content_length
        if content.at_eof():
            return Reply(first, size, _version(response), (each for each in [data]))
        pieces = _drained(loop, content.read, data)
        stamp = _version(response)
        return Reply(first, size, stamp, pieces, lambda: loop.call_soon_threadsafe(response.close))


def _drained(
    loop: Any, read: Callable[[int], Awaitable[bytes]], first: bytes
) -> Generator[bytes, None, None]:
    yield first
    while piece := sync(loop, read, _PIECE):
        yield piece


def _span(header: str | None, length: int | None) -> tuple[int | None, int | None]:
    if header is None:
        return None, length
    if not (match := re.fullmatch(r"bytes[ =](\d+)-\d+/(?:(\d+)|\*)", header.strip())):
        raise ConnectionError("the reply does not say which range it holds")
    return int(match[1]), int(match[2]) if match[2] else None


def _stamp(kind: str, value: Any) -> str:
    return f"{kind} " + str(value).removeprefix("W/").strip('"') if value else ""


def _version(response: Any) -> str:
    headers = response.headers
    return _stamp("ETag", headers.get("ETag")) or _stamp("Time", headers.get("Last-Modified"))


def _is_listing(response: Any) -> bool:
    return bool(response.url.path.endswith("/") and response.content_type == "text/html")


def _unquoted(url: str) -> str:
    """Undo escapes, apart from those of characters that would end or change a URL's path."""
    return unquote(re.sub(r"(?i)%(23|25|2F|3F)", r"%25\1", url))


_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    """Return this process's event loop."""
    if os.getpid() not in _loops:
        # Not epoll, whose state is shared with forked children, who would spoil it as they exit.
        loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        if _loops.setdefault(os.getpid(), loop) is loop:
            threading.Thread(target=loop.run_forever, name="feedline-net", daemon=True).start()
    return _loops[os.getpid()]


def cancel_requests() -> None:
    if loop := _loops.get(os.getpid()):
        loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks(loop)])
