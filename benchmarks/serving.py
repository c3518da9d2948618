"""Servers on loopback: HTTP with a delay, and S3."""

import asyncio
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

_REQUEST = re.compile(rb"(\w+) /(\S*) (?:.*?\r\nrange: bytes=(\d+)-(\d+))?", re.I | re.S)


class _Delayed(asyncio.Protocol):
    """As little work as a server can do, since it shares the cores with what is measured."""

    def __init__(self, content, delay, sent):
        self.content, self.delay, self.sent, self.buffer = content, delay, sent, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        *requests, self.buffer = (self.buffer + data).split(b"\r\n\r\n")
        for request in requests:
            asyncio.get_running_loop().call_later(self.delay, self.answer, request)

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
            data = bytes(body) if method == b"GET" else b""
            self.sent.value += len(data)
            self.transport.write(head % (status, len(body)) + data)


@contextmanager
def served(folder, delay):
    """Serve a folder from another process. Give its address, and a count of the bytes sent."""
    sent = multiprocessing.RawValue("q")

    @cache
    def content(name):
        return np.memmap(folder / name, mode="r").data if (folder / name).is_file() else None

    async def serve():
        start = asyncio.get_running_loop().create_server
        server = await start(lambda: _Delayed(content, delay, sent), sock=listener, backlog=1024)
        await server.serve_forever()

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(serve()))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", sent
        finally:
            process.kill()
            process.join()


@contextmanager
def s3(folder):
    """Serve the folders in a folder as buckets. Give an environment that reaches only them."""
    tools = Path(__file__).resolve().parents[1] / ".venv/tools/bin"
    rclone = shutil.which("rclone") or shutil.which("rclone", path=tools)
    assert rclone, "this needs rclone, on PATH or in .venv/tools/bin"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    env |= {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up"}
    env |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    line = [rclone, "serve", "s3", folder, f"--addr=127.0.0.1:{port}", "--auth-key=made-up,made-up"]
    # Or it would read every file for its checksum, for each page of a listing.
    line += ["--etag-hash=", "--config", os.devnull, "--quiet", "--cache-dir"]
    with tempfile.TemporaryDirectory() as scratch, subprocess.Popen([*line, scratch]) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                    break
                time.sleep(0.05)
            assert process.poll() is None, "rclone did not start"
            yield {**env, "AWS_DEFAULT_REGION": "us-east-1"}
        finally:
            process.kill()
