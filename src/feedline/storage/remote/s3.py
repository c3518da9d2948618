"""S3, and the stores that speak its protocol."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any
from urllib.request import getproxies
from xml.etree import ElementTree

from fsspec.utils import glob_translate

from feedline.errors import DataError
from feedline.storage.remote.clients import FOLDER, Client, Info, Reply, span_of, stamp_of
from feedline.storage.remote.loop import drained, event_loop
from feedline.storage.remote.volley import Target
from feedline.storage.urls import Url

_SIGNED_SECONDS = 600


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
            "signature_version": "s3v4",
            "max_pool_connections": 100,
            **options.get("config_kwargs", {}),
        }
        own = {"config_kwargs": config, "use_listings_cache": False, "skip_instance_cache": True}
        self.fs = S3FileSystem(**{**options, **own}, loop=event_loop())
        self.fs.retries = 1
        self._timeout = timeout
        self._signed: dict[Url, tuple[float, Target]] = {}
        own_way = options.get("client_kwargs", {}).keys() - {"endpoint_url", "region_name"}
        own_way |= options.get("config_kwargs", {}).keys() & {"proxies", "client_cert"}
        self._plain = not (own_way or self.fs.req_kw or getproxies().keys() & {"http", "https"})

    def target(self, url: Url) -> Target | None:
        """One signature serves for all of a file's ranges."""
        if not (self._plain and self.answered):
            return None
        if self._signed.get(url, (0,))[0] < time.monotonic():
            try:
                address = self.fs.url(url.public, expires=2 * _SIGNED_SECONDS)
            except Exception:
                # The general way meets the same fault, and reports it.
                return None
            until = time.monotonic() + _SIGNED_SECONDS
            self._signed[url] = until, Target.of(address, (), self._timeout)
        return self._signed[url][1]

    def walk(self, url: Url) -> dict[str, Info | None]:
        return dict(self._entries(url.public.rstrip("/") + "/"))

    def glob(self, url: Url) -> dict[str, Info | None]:
        start, rest = url.public[: url.fixed], url.public[url.fixed :]
        # A pattern for folders is walked level by level, which may pass over most of a bucket.
        if start.count("/") < 3 or ("/" in rest and "**" not in rest):
            return super().glob(url)
        wanted, found = re.compile(glob_translate(url.public)).match, {}
        for name, info in self._entries(start, **({} if "**" in rest else {"Delimiter": "/"})):
            found[name] = info
            while len(name := name.rpartition("/")[0]) > len(start) and name not in found:
                found[name] = FOLDER
        return {name: info for name, info in found.items() if wanted(name)}

    def around(self, urls: Sequence[Url]) -> dict[str, Info]:
        first, last = min(names := [url.public for url in urls]), max(names)
        start, found = os.path.commonprefix([first, last, first[:-1]]), {}  # noqa: RUF071
        entries = self._entries(start, StartAfter=first.split("/", 3)[-1][:-1])
        # A page costs about as much as looking up sixteen files.
        for name, info in islice(entries, max(len(names) // 16, 1) * 1000):
            found[name] = info
            if name >= last:
                break
        return found

    def _entries(self, start: str, **options: str) -> Iterator[tuple[str, Info]]:
        """Yield the files, and with a delimiter the folders, whose URL starts with `start`."""
        scheme, _, bucket, prefix = start.split("/", 3)
        self.fs.s3.meta.events.register("before-parse.s3.ListObjectsV2", _parse_files, __name__)
        options |= {"Bucket": bucket, "Prefix": prefix, **self.fs.req_kw}
        while True:
            page = self.fs.call_s3("list_objects_v2", **options)
            for each in page.get("Contents", ()):
                if not each["Key"].endswith("/"):
                    stamp = stamp_of("ETag", each.get("ETag"))
                    stamp = stamp or stamp_of("LastModified", each.get("LastModified"))
                    yield f"{scheme}//{bucket}/{each['Key']}", Info(each["Size"], stamp)
            for each in page.get("CommonPrefixes", ()):
                yield f"{scheme}//{bucket}/{each['Prefix'].removesuffix('/')}", FOLDER
            if not page.get("IsTruncated"):
                return
            if not (token := page.get("NextContinuationToken")):
                raise DataError("the server's listing is cut short, and does not say how to go on")
            options["ContinuationToken"] = token

    def get(self, url: Url, start: int, end: int) -> Reply:
        bucket, key, version = self.fs.split_path(url.public)
        more = {**self.fs.req_kw, **({"VersionId": version} if version else {})}
        span = f"bytes={start}-{end - 1}"
        found = self.fs.call_s3("get_object", Bucket=bucket, Key=key, Range=span, **more)
        body, loop = found["Body"], self.fs.loop
        first, size = span_of(found.get("ContentRange"), found.get("ContentLength"))
        pieces = drained(loop, body.read, b"")
        stamp = stamp_of("ETag", found.get("ETag"))
        return Reply(first, size, stamp, pieces, lambda: loop.call_soon_threadsafe(body.close))


def _parse_files(response_dict: Any, customized_response_dict: Any, **_: Any) -> None:
    """Take the files out of a page before botocore parses it, which takes ten times as long."""
    if response_dict["status_code"] != 200:
        return
    root = ElementTree.fromstring(response_dict["body"])
    space = root.tag[: root.tag.find("}") + 1]
    files = root.findall(f"{space}Contents")
    if files:
        names = "Key", "ETag", "LastModified"
        customized_response_dict["Contents"] = [
            {"Size": int(each.findtext(f"{space}Size", ""))}
            | {name: each.findtext(space + name) for name in names}
            for each in files
        ]
        root[:] = [each for each in root if each.tag != f"{space}Contents"]
        response_dict["body"] = ElementTree.tostring(root)
