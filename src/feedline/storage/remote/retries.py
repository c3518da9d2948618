"""Requests that outlast a bad moment, and errors that hold no secret."""

from __future__ import annotations

import atexit
import logging
import os
import random
import re
import ssl
import threading
import time
from collections.abc import Callable, Generator, Mapping
from email.utils import mktime_tz, parsedate_tz
from http.client import responses
from typing import Any, TypeVar

from feedline.errors import DataError
from feedline.storage.files import Forbidden
from feedline.storage.remote.clients import Client, Info, Refused, Reply
from feedline.storage.remote.http import Http
from feedline.storage.remote.loop import cancel_requests
from feedline.storage.remote.s3 import S3
from feedline.storage.urls import Url, scrub
from feedline.util.keys import digest

log = logging.getLogger("feedline")
T = TypeVar("T")

TIMEOUT, RETRIES = 30, 8
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 10
# The Hub counts requests in windows of five minutes.
_LONGEST_ASKED = 600
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidAccessKeyId"}
# A server that has never answered is more likely misspelt than busy.
_RETRIES_UNHEARD = 3

# By process, since a forked child can use neither its parent's thread nor its sockets.
_clients: dict[tuple[Any, ...], Client] = {}
_jitter = random.SystemRandom()
_ending = threading.Event()


@atexit.register
def _end() -> None:
    """Threads that fetch ahead must not keep a finished program waiting for a server."""
    _ending.set()
    cancel_requests()


class Link:
    """The way to the servers of one source."""

    def __init__(self, options: Mapping[str, Any], kind: type[Client] | None = None) -> None:
        self._options, self._kind = dict(options), kind
        self._timeout = self._options.pop("timeout", TIMEOUT)
        self._retries = self._options.pop("retries", RETRIES)
        if type(self._timeout) not in (int, float) or not self._timeout > 0:
            raise DataError("storage_options.timeout must be a number of seconds, above 0")
        if type(self._retries) is not int or self._retries < 0:
            raise DataError("storage_options.retries must be a whole number, 0 or more")
        environment = sorted(
            each for each in os.environ.items() if each[0].startswith(("AWS_", "HF_"))
        )
        self._key = digest([repr(self._options), self._timeout, environment])
        self._given_up: set[str] = set()

    def client(self, url: Url) -> Client:
        if _ending.is_set() and threading.current_thread().daemon:
            raise DataError(f"{url} is not read, since the program is exiting", transient=True)
        key = self._client_key(url)
        return _clients.get(key) or _clients.setdefault(key, self._new_client(url))

    def _client_key(self, url: Url) -> tuple[Any, ...]:
        return os.getpid(), self._key, url.origin, url.login

    def _new_client(self, url: Url) -> Client:
        kind = self._kind or (Http if url.is_web else S3 if url.public[:2] == "s3" else Client)
        try:
            return kind(url, self._options, self._timeout)
        except Exception as error:
            cause = scrub(str(error), url, self._options)
        raise DataError(f"{url.origin} cannot be opened: {cause}")

    def ask(self, url: Url, request: Callable[[Any, Url], T]) -> T | None:
        """Return what a request gives, or None if there is no such file."""
        failures = 0
        while True:
            client = self.client(url)
            try:
                found = request(client, url)
            except Exception as error:
                failure = error
            else:
                self._succeeded(client, url)
                return found
            if _is_missing(failure):
                client.answered = True
                return None
            self._wait_or_raise(client, url, failure, failures := failures + 1)

    def pieces(
        self, url: Url, info: Info, start: int, end: int, *, or_more: bool = False
    ) -> Generator[bytes, None, None]:
        """Yield a range, taking up a broken reply where it stopped.

        With `or_more`, go on to the end of the file if the server sends it all anyway.
        """
        failures = 0
        while start < end:
            client, before, reply = self.client(url), start, None
            try:
                reply = client.get(url, start, end)
                self._check(client, reply, info, start, end)
                at = reply.start or 0
                end = info.size if or_more and reply.start is None else end
                for piece in reply.pieces:
                    wanted = piece[max(start - at, 0) : end - at]
                    at, start = at + len(piece), start + len(wanted)
                    if wanted:
                        self._succeeded(client, url)
                        yield wanted
                    if start == end:
                        return
                raise ConnectionError("the reply ended early")
            except Exception as error:
                failure = error
            finally:
                if reply:
                    reply.close()
            if start > before:
                failures = 0
            else:
                self._wait_or_raise(client, url, failure, failures := failures + 1)

    @staticmethod
    def _check(client: Client, reply: Reply, info: Info, start: int, end: int) -> None:
        if info.differs(reply.size, reply.stamp):
            raise Refused(412)
        if (reply.start or 0) > start:
            raise ConnectionError("the reply holds another range than was asked for")
        if reply.start is not None or end - start < info.size:
            client.ranges = reply.start is not None

    def _succeeded(self, client: Client, url: Url) -> None:
        client.answered = True
        self._given_up.discard(url.origin)

    def _wait_or_raise(self, client: Client, url: Url, error: Exception, failures: int) -> None:
        """Called outside `except`, so that no error with a URL in it is chained to ours."""
        status, cause = _status(error), self._cause(client, url, error)
        allowed = self._retries
        if client.answered and not url.is_web and _has_expired(error):
            # A new client reads the keys again. One that was made meanwhile has done so.
            if _clients.get(key := self._client_key(url)) is client:
                _clients[key] = self._new_client(url)
                _clients[key].answered = True
            # Only S3's own word for it shows that new keys may be on their way.
            if failures > 1 and _reply_of(error).get("Error", {}).get("Code") != "ExpiredToken":
                raise Forbidden(f"{url} {cause}", transient=True)
        elif _ending.is_set() or not _may_pass(error):
            kind = Forbidden if status in (401, 403) else DataError
            raise kind(f"{url} {cause}", transient=True)
        if not (client.answered or status):
            allowed = min(allowed, _RETRIES_UNHEARD)
        # A failed batch is read again row by row, which must not take the whole wait each time.
        if failures > allowed or url.origin in self._given_up:
            self._given_up.add(url.origin)
            raise DataError(
                f"{url} {cause}. Retrying did not help; storage_options takes `retries` "
                f"(now {self._retries}) and `timeout` (now {self._timeout:g} seconds).",
                transient=True,
            )
        wait = min(_FIRST_WAIT * 2 ** min(failures - 1, 20), _LONGEST_WAIT)
        wait = wait * _jitter.uniform(0.7, 1.3) + min(_asked_wait(error), _LONGEST_ASKED)
        level = logging.WARNING if wait > 2 else logging.INFO
        log.log(level, "%s %s; trying again in %.1f s", url, cause, wait)
        if _ending.wait(wait):
            raise DataError(f"{url} {cause}", transient=True)

    def _cause(self, client: Client, url: Url, error: Exception) -> str:
        status = _status(error)
        if status in (412, 416):
            return "changed on the server while in use. Start again once it is complete."
        if _is_missing(error):
            return "is no longer on the server."
        said = scrub(str(error), url, self._options)
        if status:
            said = "" if isinstance(error, Refused) else f" ({said})"
            said = f"the server answered {status} {responses.get(status, '')}".strip() + said
        elif isinstance(error, TimeoutError) or "Timeout" in type(error).__name__:
            said = "the server did not answer in time"
        if status in (401, 403) or "Credential" in type(error).__name__:
            said += f". {client.advice}"
        return f"cannot be read: {said or type(error).__name__}"


def _reply_of(error: BaseException) -> dict[str, Any]:
    """Return what botocore tells of a failed request."""
    reply = getattr(error.__cause__ or error, "response", None)
    return reply if type(reply) is dict else {}


def _status(error: BaseException) -> int | None:
    if isinstance(error, Refused):
        return error.status
    return _reply_of(error).get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]


def _has_expired(error: Exception) -> bool:
    """The reply to a HEAD has no body, so there a bare 400 is all that tells of old keys."""
    code = _reply_of(error).get("Error", {}).get("Code")
    return code in _EXPIRED or code == "400" or _status(error) == 401


def _asked_wait(error: Exception) -> float:
    """Return the seconds that the server asks for, in any of the ways to do so."""
    headers = _reply_of(error).get("ResponseMetadata", {}).get("HTTPHeaders", {})
    headers = error.headers if isinstance(error, Refused) else headers
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        return float(after)
    if date := parsedate_tz(after):
        # By the server's clock, since this machine's may differ.
        now = parsedate_tz(headers.get("date", ""))
        return max(mktime_tz(date) - (mktime_tz(now) if now else time.time()), 0)
    spent = re.findall(r";\s*r=0\s*;\s*t=([0-9]+)", headers.get("ratelimit", ""))
    return max(map(float, spent), default=0)


def _is_missing(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) or _status(error) in (404, 410)


def _may_pass(error: Exception) -> bool:
    if status := _status(error):
        return status in (408, 429) or (status >= 500 and status != 501)
    lasting = DataError, ValueError, TypeError, FileNotFoundError, PermissionError
    if isinstance(error, (*lasting, ssl.SSLCertVerificationError)):
        return False
    return "Credential" not in type(error).__name__
