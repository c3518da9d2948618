"""Requests that outlast a bad moment, and errors that hold no secret."""

from __future__ import annotations

import atexit
import logging
import os
import random
import ssl
import threading
from collections.abc import Callable, Generator, Mapping
from http.client import responses
from typing import Any, TypeVar

from feedline.errors import DataError
from feedline.storage.remote.clients import S3, Client, Http, Info, Refused, Reply, cancel_requests
from feedline.storage.urls import Url, scrub
from feedline.util.keys import digest

log = logging.getLogger("feedline")
T = TypeVar("T")

TIMEOUT, RETRIES = 30, 8
_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED = 0.1, 10, 60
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

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        self._timeout = self._options.pop("timeout", TIMEOUT)
        self._retries = self._options.pop("retries", RETRIES)
        if type(self._timeout) not in (int, float) or not self._timeout > 0:
            raise DataError("storage_options.timeout must be a number of seconds, above 0")
        if type(self._retries) is not int or self._retries < 0:
            raise DataError("storage_options.retries must be a whole number, 0 or more")
        environment = sorted(each for each in os.environ.items() if each[0].startswith("AWS_"))
        self._key = digest([repr(self._options), self._timeout, environment])
        self._given_up: set[str] = set()

    def client(self, url: Url) -> Client:
        if _ending.is_set() and threading.current_thread().daemon:
            raise DataError(f"{url} is not read, since the program is ending")
        key = os.getpid(), self._key, url.origin, url.login
        if key not in _clients:
            kind = Http if url.is_web else S3 if url.public.startswith("s3") else Client
            try:
                _clients.setdefault(key, kind(url, self._options, self._timeout))
            except Exception as error:
                cause = scrub(str(error), url, self._options)
            else:
                return _clients[key]
            raise DataError(f"{url.origin} cannot be opened: {cause}")
        return _clients[key]

    def ask(self, url: Url, request: Callable[[Client, Url], T]) -> T | None:
        """Return what a request gives, or None if there is no such file."""
        client, failures = self.client(url), 0
        while True:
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
        client, failures = self.client(url), 0
        while start < end:
            before, reply = start, None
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
        comparable = reply.stamp.split()[:1] == info.stamp.split()[:1]
        if reply.size not in (None, info.size) or (comparable and reply.stamp != info.stamp):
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
        status, cause = _status(error), self._cause(url, error)
        if _ending.is_set() or not _may_pass(error):
            raise DataError(f"{url} {cause}", transient=True)
        allowed = self._retries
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
        wait = min(_FIRST_WAIT * 2 ** min(failures - 1, 20), _LONGEST_WAIT) * _jitter.uniform(
            0.7, 1.3
        )
        if isinstance(error, Refused) and error.retry_after.isdecimal():
            wait = max(wait, min(int(error.retry_after[:9]), _LONGEST_ASKED))
        level = logging.WARNING if wait > 2 else logging.INFO
        log.log(level, "%s %s; trying again in %.1f s", url, cause, wait)
        if _ending.wait(wait):
            raise DataError(f"{url} {cause}", transient=True)

    def _cause(self, url: Url, error: Exception) -> str:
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
            said += ". Check the credentials in storage_options"
            said += "." if url.is_web else "; a public bucket takes anon: true."
        return f"cannot be read: {said or type(error).__name__}"


def _status(error: BaseException) -> int | None:
    if isinstance(error, Refused):
        return error.status
    reply = getattr(error.__cause__ or error, "response", None)
    return reply.get("ResponseMetadata", {}).get("HTTPStatusCode") if type(reply) is dict else None


def _is_missing(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) or _status(error) in (404, 410)


def _may_pass(error: Exception) -> bool:
    if status := _status(error):
        return status in (408, 429) or (status >= 500 and status != 501)
    lasting = DataError, ValueError, TypeError, FileNotFoundError, PermissionError
    if isinstance(error, (*lasting, ssl.SSLCertVerificationError)):
        return False
    return "Credential" not in type(error).__name__
