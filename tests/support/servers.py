"""Real servers on loopback, which any test gets through the fixtures `web` and `s3`."""

import html
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import weakref
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

import pytest


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: str
    headers: object


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        server = self.server
        path, _, query = self.path.partition("?")
        request = Request(self.command, unquote(path), query, self.headers)
        with server.lock:
            server.requests.append(request)
        self.fault = server.fault(request)
        if self.fault in ("drop", "stall"):
            server.closing.wait(60 if self.fault == "stall" else 0)
            self.close_connection = True
        elif isinstance(self.fault, int):
            self.answer(self.fault)
        elif isinstance(self.fault, tuple):
            self.answer(self.fault[0], *self.fault[2:], **self.fault[1])
        else:
            self.serve(request)

    def serve(self, request):
        path, _, query = self.path.partition("?")
        file = self.server.folder / request.path.lstrip("/")
        if file.is_dir() and not path.endswith("/"):
            self.answer(301, Location=f"{path}/?{query}".rstrip("?"))
        elif file.is_dir():
            names = ["../", *(each.name + "/" * each.is_dir() for each in file.iterdir())]
            page = "".join(f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in names)
            self.answer(200, page.encode(), **{"Content-Type": "text/html"})
        elif file.is_file():
            self.send_file(file)
        else:
            self.answer(404)

    do_HEAD = do_GET

    def send_file(self, file):
        server, found = self.server, file.stat()
        versions = {"ETag": f'"{found.st_mtime_ns}"'}
        versions["Last-Modified"] = self.date_time_string(found.st_mtime)
        headers = {server.version: versions[server.version]} if server.version else {}
        headers |= server.extra_headers
        status, start, end = 200, 0, found.st_size
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if server.ranges:
            headers["Accept-Ranges"] = "bytes"
        if server.ranges and span:
            status, start, end = 206, int(span[1]), min(int(span[2]) + 1, end)
            if start >= end:
                return self.answer(416)
            start += self.fault == "shifted"
            end -= (end - start) // 2 * (self.fault == "short")
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{found.st_size}"
        with file.open("rb") as stream:
            stream.seek(start)
            return self.answer(status, stream.read(end - start), **headers)

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        if self.server.lengths:
            headers["Content-Length"] = len(body)
        else:
            headers["Connection"] = "close"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            if self.fault == "cut":
                body, self.close_connection = body[: len(body) // 2], True
            with self.server.lock:
                self.server.sent += len(body)
            self.wfile.write(body)


class WebServer(ThreadingHTTPServer):
    """Serves a folder, counts what it sends, and misbehaves as `fault` says.

    `fault` gets each request, and returns None, a status, a status with headers and perhaps a
    body, or the name of a way to go wrong: "drop" (no reply), "cut" (half the promised bytes),
    "short" (an honest half of the range), "stall" (silence), "shifted" (another range).
    """

    request_queue_size = 512
    handler = Handler

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), self.handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda request: None
        self.ranges = self.lengths = True
        self.version, self.extra_headers = "ETag", {}
        self.requests, self.sent = [], 0
        self.connections = weakref.WeakSet()
        self.lock, self.closing = threading.Lock(), threading.Event()

    def forget(self):
        self.requests, self.sent = [], 0

    @property
    def gets(self):
        return [each for each in self.requests if each.method == "GET"]

    def get_request(self):
        connection, address = super().get_request()
        self.connections.add(connection)
        return connection, address

    def hang_up(self):
        """Or idle connections would use up the descriptors of later tests."""
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request, client_address):
        """Clients hang up when they have what they need."""


@contextmanager
def serve_http(folder, kind=WebServer):
    with kind(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            server.hang_up()


@pytest.fixture
def web(tmp_path_factory):
    """An HTTP server: `web.url` shows what is written to `web.folder`."""
    with serve_http(tmp_path_factory.mktemp("web")) as server:
        yield server


@dataclass(frozen=True)
class Bucket:
    url: str
    folder: Path
    options: dict
    """The `storage_options` that reach it."""


def tool(name):
    """Return a program that `.ci/run` installs, or skip the test."""
    tools = Path(__file__).parents[2] / ".venv" / "tools" / "bin"
    found = shutil.which(name) or shutil.which(name, path=tools)
    return found or pytest.skip(f"needs {name}, on PATH or in .venv/tools/bin")


@pytest.fixture
def s3(tmp_path_factory, monkeypatch):
    """A bucket on rclone's S3 server: `s3.url` shows what is written to `s3.folder`."""
    rclone = tool("rclone")
    pytest.importorskip("s3fs")
    root = tmp_path_factory.mktemp("s3")
    (folder := root / "store" / "bucket").mkdir(parents=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    key, secret, endpoint = "made-up-key", "made-up-secret", f"http://127.0.0.1:{port}"
    # Even a client that is given no options must find this server, and no real account.
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "EC2_METADATA_DISABLED": "true",
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": key,
        "SECRET_ACCESS_KEY": secret,
        "DEFAULT_REGION": "us-east-1",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    command = [rclone, "serve", "s3", folder.parent, "--addr", f"127.0.0.1:{port}"]
    # Shorter than a request, so that it sees what tests write. With 0s it spins for each folder.
    command += ["--auth-key", f"{key},{secret}", "--dir-cache-time", "1ms"]
    command += ["--config", os.devnull, "--cache-dir", root / "cache", "--log-file", root / "log"]
    with subprocess.Popen(command) as process:
        try:
            _await_port(process, port, root / "log")
            options = {"endpoint_url": endpoint, "key": key, "secret": secret}
            yield Bucket("s3://bucket", folder, options)
        finally:
            process.kill()


def _await_port(process, port, log):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.05)
    pytest.fail(f"rclone did not start: {log.read_text() if log.exists() else ''}")
