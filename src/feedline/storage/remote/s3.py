"""S3, and the stores that speak its protocol."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any
from urllib.request import getproxies

from feedline.errors import DataError
from feedline.storage.remote.clients import Client, Reply, span_of, stamp_of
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
            self._signed[url] = until, Target.of(address, {}, self._timeout)
        return self._signed[url][1]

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
