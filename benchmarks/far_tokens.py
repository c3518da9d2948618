"""Shuffled Megatron documents from a server with 30 ms of delay, one request for each."""

import asyncio
import multiprocessing
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import fsspec
import numpy as np
import tokens
import torch
from corpora import read_megatron
from timing import race, row

DELAY, THREADS = 0.03, 32
_REQUEST = re.compile(rb"(\w+) /(\S*) (?:.*?\r\nrange: bytes=(\d+)-(\d+))?", re.I | re.S)


class _Delayed(asyncio.Protocol):
    """As little work as a server can do, since it shares the cores with what is measured."""

    def __init__(self, content):
        self.content, self.buffer = content, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        *requests, self.buffer = (self.buffer + data).split(b"\r\n\r\n")
        for request in requests:
            asyncio.get_running_loop().call_later(DELAY, self.answer, request)

    def answer(self, request):
        method, name, first, last = _REQUEST.match(request).groups()
        status, body = b"200 OK", self.content(name.decode())
        if body is None:
            status, body = b"404 Not Found", b""
        elif first:
            size, body = len(body), body[int(first) : int(last) + 1]
            span = int(first), int(first) + len(body) - 1, size
            status = b"206 Partial Content\r\nContent-Range: bytes %d-%d/%d" % span
        head = b"HTTP/1.1 %b\r\nAccept-Ranges: bytes\r\nContent-Length: %d\r\n\r\n"
        if not self.transport.is_closing():
            self.transport.write(head % (status, len(body)) + bytes(body) * (method == b"GET"))


@contextmanager
def served(folder):
    """Serve a folder on loopback from another process, and give its address."""

    @cache
    def content(name):
        return np.memmap(folder / name, mode="r").data if (folder / name).is_file() else None

    async def serve():
        start = asyncio.get_running_loop().create_server
        server = await start(lambda: _Delayed(content), sock=listener, backlog=1024)
        await server.serve_forever()

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(serve()))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


def baseline(prefixes, url):
    """Random documents through fsspec on threads, joined into rows."""
    bounds = [read_megatron(prefix, "uint16")[1] * 2 for prefix in prefixes]
    system, rng = fsspec.filesystem("http"), np.random.default_rng(0)
    size, held = tokens.BATCH * (tokens.LENGTH + 1), b""

    def document(pick, share):
        at = int(share * (len(bounds[pick]) - 1))
        return system.cat_file(f"{url}/{prefixes[pick].name}.bin", *bounds[pick][at : at + 2])

    with ThreadPoolExecutor(THREADS) as pool:
        while True:
            picks = rng.integers(len(prefixes), size=16 * THREADS)
            for data in pool.map(document, picks, rng.random(len(picks))):
                held += data
                if len(held) >= 2 * size:
                    ids, held = np.frombuffer(held, np.uint16, size), held[2 * size :]
                    rows = ids.astype(np.int64).reshape(tokens.BATCH, -1)
                    yield {"input_ids": torch.from_numpy(rows)}


def measure(settings):
    prefixes = tokens.prefixes(settings.scale)
    with served(prefixes[0].parent) as url:
        spec = tokens.blended(prefixes, tokens.WEIGHTS)
        for name in (prefix.name for prefix in prefixes):
            spec["stages"][name]["path"] = f"{url}/{name}.idx"
        # Nothing is kept, as with a corpus that is far larger than the disk.
        spec["runner"] = {"cache_limit": 1}
        found = race(spec, baseline(prefixes, url), tokens.count, settings, seconds=4)
    return [row("far tokens", tokens.UNIT, f"fsspec on {THREADS} threads", found, least=8)]
