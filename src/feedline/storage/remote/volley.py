"""Many small ranges at once: ask on many open connections, then read the replies in turn.

A general client spends several times longer on a request than the kernel does, and that limits
how many shuffled samples arrive in a second. This one takes only the plainest reply. Whatever
else comes back is left to the general client, with its redirects, retries and messages.
"""

from __future__ import annotations

import atexit
import os
import resource
import select
import socket
import ssl
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple
from urllib.parse import urlsplit

from feedline.util.threads import in_parallel, new_lock

LONGEST = 1 << 18
"""A longer range gains nothing here, and would wait in the socket for those before it."""
FEWEST, _FIRST, _MOST = 16, 64, 512
_LONGEST_HEAD = 1 << 16
_PATIENCE = 5

_Server = tuple[bool, str, int]
Answer = tuple[dict[str, str], bytes]
"""A reply's headers, in lower case, and its body."""


@dataclass(frozen=True, slots=True)
class Target:
    """A file that answers ranges itself, with no redirect."""

    server: _Server
    head: bytes
    timeout: float

    @classmethod
    def of(cls, address: str, headers: Iterable[tuple[str, str]], timeout: float) -> Target:
        url = urlsplit(address)
        secure = url.scheme == "https"
        sent = {"Host": url.netloc, "User-Agent": "feedline", "Accept-Encoding": "identity"}
        sent |= {name.title(): value for name, value in headers}
        lines = [f"GET {url.path}{url.query and '?'}{url.query} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in sent.items()]
        server = secure, url.hostname or "", url.port or (443 if secure else 80)
        return cls(server, "\r\n".join([*lines, "Range: bytes="]).encode(), min(timeout, _PATIENCE))


class Ask(NamedTuple):
    target: Target
    start: int
    end: int


def volley(asks: Sequence[Ask]) -> list[Answer | None]:
    """Return the answer to each range, or None where it has to be asked for in the general way."""
    pool = _pool(os.getpid())
    answers: list[Answer | None] = []
    while len(answers) < len(asks):
        rest = asks[len(answers) : len(answers) + _MOST]
        sockets = pool.take([ask.target.server for ask in rest])
        stalled = False
        try:
            found, stalled = _exchange(rest[: len(sockets)], sockets)
        finally:
            pool.give_back([ask.target.server for ask in rest], sockets, stalled)
        answers += found
        if not (found and all(found)):
            break
    return answers + [None] * (len(asks) - len(answers))


def close_idle() -> None:
    """Give back the descriptors. Any loader that is still running connects again."""
    _pool(os.getpid()).close()


def _exchange(
    asks: Sequence[Ask], sockets: list[socket.socket | None]
) -> tuple[list[Answer | None], bool]:
    """Also return whether it timed out. Missing sockets are filled in, and spent ones closed."""
    answers: list[Answer | None] = [None] * len(asks)
    reusable = set()

    def connect(at: int) -> None:
        sockets[at] = _connected(asks[at].target)

    try:
        in_parallel([partial(connect, at) for at, it in enumerate(sockets) if not it], _FIRST)
        ready = [each for each in sockets if each]
        for each, (target, start, end) in zip(ready, asks, strict=True):
            each.sendall(b"%b%d-%d\r\n\r\n" % (target.head, start, end - 1))
        for at, (each, ask) in enumerate(zip(ready, asks, strict=True)):
            with suppress(ConnectionError, ValueError):
                answers[at] = headers, _ = _answer(each, ask)
                if headers.get("connection", "").lower() != "close":
                    reusable.add(at)
    except (OSError, ValueError) as error:
        return answers, isinstance(error, TimeoutError)
    finally:
        for at, used in enumerate(sockets):
            if used and at not in reusable:
                used.close()
                sockets[at] = None
    return answers, False


def _answer(connection: socket.socket, ask: Ask) -> Answer:
    size, data = ask.end - ask.start, b""
    while (border := data.find(b"\r\n\r\n")) < 0 and len(data) < _LONGEST_HEAD:
        data += _more(connection, size + 2048)
    status, *lines = data[:border].decode("latin-1").split("\r\n")
    pairs = (line.partition(":") for line in lines)
    headers = {name.lower(): value.strip() for name, _, value in pairs}
    pieces = [data[border + 4 :]]
    left = size - len(pieces[0])
    if (
        border < 0
        or left < 0
        or not status.startswith(("HTTP/1.1 206", "HTTP/1.1 200"))
        or "transfer-encoding" in headers
        or headers.get("content-length") != str(size)
        or not headers.get("content-range", "").startswith(f"bytes {ask.start}-{ask.end - 1}/")
    ):
        raise ValueError("not just the range that was asked for")
    while left:
        pieces.append(_more(connection, left))
        left -= len(pieces[-1])
    return headers, b"".join(pieces)


def _more(connection: socket.socket, most: int) -> bytes:
    if not (data := connection.recv(most)):
        raise ConnectionError("the reply ended early")
    return data


def _connected(target: Target) -> socket.socket:
    secure, host, port = target.server
    found = socket.create_connection((host, port), target.timeout)
    found.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return _tls().wrap_socket(found, server_hostname=host) if secure else found


_tls = cache(ssl.create_default_context)


class _Pool:
    """A process's connections. How many a server gets at once is found as TCP finds its pace."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._idle: dict[_Server, list[socket.socket]] = {}
        self._widths: dict[_Server, float] = defaultdict(lambda: _FIRST)
        self._growth: dict[_Server, float] = {}
        """What a good round adds, for a server that has failed. Until then the width doubles."""
        self._free = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 1024)
        atexit.register(self.close)

    def close(self) -> None:
        with self._lock:
            self._trim(0)

    def take(self, servers: Sequence[_Server]) -> list[socket.socket | None]:
        """Return a place for each of the first requests: an open connection, or None."""
        with self._lock:
            width = min(self._widths[server] for server in set(servers))
            if width < FEWEST:
                # Sit this one out, and so try a server that keeps failing only now and then.
                for server in set(servers):
                    self._widths[server] += self._growth.get(server, 0)
                return []
            chosen = servers[: min(int(width), self._free)]
            found = [idle.pop() if (idle := self._idle.get(each)) else None for each in chosen]
            self._free -= len(found)
            self._trim(self._free)
        # An idle connection has something to read only if the server has closed it.
        watch = select.poll()
        for each in filter(None, found):
            watch.register(each, select.POLLIN)
        closed = dict(watch.poll(0))
        for at, taken in enumerate(found):
            if taken and taken.fileno() in closed:
                taken.close()
                found[at] = None
        return found

    def give_back(
        self, servers: Sequence[_Server], sockets: list[socket.socket | None], stalled: bool
    ) -> None:
        with self._lock:
            self._free += len(sockets)
            for server, each in zip(servers, sockets, strict=False):
                if each:
                    self._idle.setdefault(server, []).append(each)
            # Servers end a connection after so many requests, so a few losses mean nothing.
            failed = stalled or sockets.count(None) > len(sockets) // 4
            for server in set(servers[: len(sockets)]):
                width = self._widths[server]
                if failed:
                    self._widths[server] = min(width, max(len(sockets), FEWEST)) / 2
                    self._growth[server] = 1 / 32 if stalled else 1
                else:
                    self._widths[server] = min(width + self._growth.get(server, width), _MOST)
            # A server with a thread for each connection has none left while these are open.
            if stalled:
                self._trim(0)

    def _trim(self, most: int) -> None:
        extra = sum(map(len, self._idle.values())) - most
        for idle in self._idle.values():
            while idle and extra > 0:
                idle.pop().close()
                extra -= 1


@cache
def _pool(process: int) -> _Pool:
    """A forked child must not speak on its parent's connections."""
    return _Pool()
