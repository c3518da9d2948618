"""Servers do what their documentation allows, and the bytes moved stay in proportion."""

import gzip
import json
import os
import shutil
import ssl
import subprocess
import threading
import time
import warnings
from email.utils import formatdate
from functools import cache
from itertools import count, islice

import numpy as np
import pytest
from support.helpers import chain, corpus, json_lines, plain, run, write_megatron
from support.servers import WebServer, serve_http
from support.transforming import functions, mapping

import feedline
from feedline.contract import downloads
from feedline.storage.paths import Finder
from feedline.storage.remote import volley
from feedline.storage.remote.cache import SEGMENT

NO_ROOM = {"cache_limit": 1}
IDS = np.random.default_rng(0).integers(50_000, size=3001, dtype=np.uint16)


def tokens(path, **options):
    return chain({"type": "tokens", "path": path, "dtype": "uint16", **options})


@pytest.mark.parametrize("name", ["train.bin", "train.bin.gz"])
def test_compressed_bytes_never_become_token_ids(web, name):
    packed = gzip.compress(IDS.tobytes())
    (web.folder / name).write_bytes(packed + bytes(len(packed) % 2))
    web.extra_headers = {"Content-Encoding": "gzip"} if name == "train.bin" else {}

    for folder in web.url, web.folder:
        with pytest.raises(feedline.DataError, match="is compressed with gzip"):
            run(tokens(f"{folder}/{name}"))


def test_an_index_that_took_compressed_bytes_for_ids_is_not_trusted(web, monkeypatch):
    packed = gzip.compress(IDS.tobytes())
    (web.folder / "train.bin").write_bytes(packed + bytes(len(packed) % 2))
    with monkeypatch.context() as patch:
        patch.setattr("feedline.formats.tokens.flat.codec_of", lambda head: None)
        run(tokens(f"{web.url}/train.bin"))
    web.extra_headers = {"Content-Encoding": "gzip"}
    with pytest.raises(feedline.DataError, match="is compressed with gzip"):
        run(tokens(f"{web.url}/train.bin"))


def test_an_encoding_that_has_no_mark_is_refused(web):
    IDS.tofile(web.folder / "train.bin")
    web.extra_headers = {"Content-Encoding": "br"}
    with pytest.raises(feedline.DataError, match="Content-Encoding: br"):
        run(tokens(f"{web.url}/train.bin"))


def test_ids_that_only_begin_like_gzip_and_tables_sent_as_gzip_are_read(web):
    ids = [0x8B1F, 8, *IDS.tolist()]
    np.array(ids, np.uint16).tofile(web.folder / "train.bin")
    assert run(tokens(f"{web.url}/train.bin")) == [{"input_ids": ids}]

    (web.folder / "a.jsonl").write_bytes(gzip.compress(b'{"x": 1}\n{"x": 2}\n'))
    web.extra_headers = {"Content-Encoding": "gzip"}
    assert run(chain({"type": "jsonl", "path": f"{web.url}/a.jsonl"})) == [{"x": 1}, {"x": 2}]


def test_a_signed_redirect_is_followed_as_it_was_written(web):
    IDS.tofile(web.folder / "real one.bin")
    query = "X-Amz-Credential=a%2Fb%3Ac%7Ed&e=f%2B+g"

    def redirect(request):
        if request.path == "/train.bin":
            return 302, {"Location": f"/real one.bin?{query}"}
        return None if request.query == query else 403

    web.fault = redirect
    assert run(tokens(f"{web.url}/train.bin")) == [{"input_ids": IDS.tolist()}]


@pytest.mark.parametrize("way", ["seconds", "date"])
def test_a_server_is_given_the_time_that_it_asks_for(web, way):
    IDS.tofile(web.folder / "train.bin")
    opens = []

    def busy(request):
        opens.append(int(time.time()) + 2 if way == "date" else time.time() + 0.5)
        after = formatdate(opens[0], usegmt=True) if way == "date" else "0.5"
        return (503, {"Retry-After": after}) if time.time() < opens[0] else None

    web.fault = busy
    assert len(run(tokens(f"{web.url}/train.bin", storage_options={"retries": 1}))) == 1


def test_an_absent_plain_shard_may_be_answered_with_403(web):
    rows = [b"first", b"second"]
    column = {"column_names": ["x"], "column_encodings": ["bytes"], "column_sizes": [None]}
    header = json.dumps({**column, "format": "mds", "version": 2}).encode()
    samples = [np.uint32(len(row)).tobytes() + row for row in rows]
    bounds = np.cumsum([16 + len(header), *map(len, samples)], dtype=np.uint32)
    shard = np.uint32(2).tobytes() + bounds.tobytes() + header + b"".join(samples)
    (web.folder / "shard.00000.mds.gz").write_bytes(gzip.compress(shard))
    names = {"raw_data": "shard.00000.mds", "zip_data": "shard.00000.mds.gz"}
    listed = {key: {"basename": name} for key, name in names.items()}
    index = {"shards": [{**listed, "format": "mds", "samples": 2}]}
    (web.folder / "index.json").write_text(json.dumps(index))
    spec = chain({"type": "mds", "path": f"{web.url}/index.json"})

    web.fault = lambda request: 403 if request.path.endswith(".mds") else None
    assert run(spec) == [{"x": row} for row in rows]
    web.fault = lambda request: 403 if ".mds" in request.path else None
    with pytest.raises(feedline.DataError, match="Check the credentials") as caught:
        run(spec)
    assert caught.value.transient


def test_the_container_before_an_at_sign_is_no_login(tmp_path, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem
    from fsspec.registry import _registry

    class Azure(LocalFileSystem):
        """Names files as adlfs does, by container and path alone."""

        @classmethod
        def _strip_protocol(cls, path):
            if "://" not in path:
                return path
            place, _, rest = path.partition("://")[2].partition("/")
            return f"{tmp_path}/{place.partition('@')[0]}/{rest}".rstrip("/")

    monkeypatch.setitem(_registry, "abfss", Azure)
    for box in "box", "other":
        (tmp_path / box / "in").mkdir(parents=True)
        (tmp_path / box / "in" / "a.jsonl").write_text(json_lines([{"box": box}]))

    for path in "in/a.jsonl", "in", "*/*.jsonl":
        paths = [f"abfss://{box}@account.dfs.example/{path}" for box in ("box", "other")]
        assert run(chain({"type": "jsonl", "path": paths})) == [{"box": "box"}, {"box": "other"}]


def test_scattered_documents_stay_in_a_cache_that_has_room_for_their_bytes(web):
    write_megatron(web.folder / "a", [[7] * 1000] * 2, "uint16")
    with (web.folder / "a.bin").open("r+b") as file:
        file.truncate(128 << 20)
    finder = Finder({}, 4_000_000)
    file = finder.file(f"{web.url}/a.bin")
    starts, sizes = np.arange(128) << 20, np.full(128, 2000)
    first = file.ranges(starts, sizes)
    finder.close()
    web.forget()

    assert (file.ranges(starts, sizes) == first).all() and first.sum() == 7000
    assert not web.gets


def test_an_open_file_seeks_back_and_forth_over_its_segments(web):
    data = np.random.default_rng(0).bytes(2 * SEGMENT + 99)
    (web.folder / "a.bin").write_bytes(data)
    with Finder({}, 0).file(f"{web.url}/a.bin").open() as stream:
        for at in 2 * SEGMENT + 50, 5, SEGMENT - 40, 0, len(data):
            stream.seek(at)
            assert stream.read(80) == data[at : at + 80]


def test_connections_that_the_server_closed_while_idle_are_replaced(web):
    (web.folder / "a.bin").write_bytes(data := np.random.default_rng(0).bytes(1 << 20))
    finder, starts = Finder({}, 0), np.arange(32) << 15
    file = finder.file(f"{web.url}/a.bin")
    for shift in range(3):
        found = file.ranges(starts + shift, np.full(32, 9))
        assert found.tobytes() == b"".join(data[at : at + 9] for at in starts + shift)
        web.hang_up()
    finder.close()


def far_and_near(web, documents=200):
    local = corpus(web.folder, 1, [30] * documents * 20, shuffle=True)
    rest = {"type": "batch", "size": documents}, {"type": "take", "count": 1}
    remote = {**local, "path": f"{web.url}/corpus1.idx"}
    return chain(remote, *rest, runner=NO_ROOM), run(chain(local, *rest))


def test_small_ranges_are_asked_for_by_the_dozen(web):
    spec, expected = far_and_near(web)
    together, seen = threading.Barrier(48, timeout=20), count()

    def wait(request):
        if request.method == "GET" and request.path.endswith(".bin") and next(seen) < 48:
            together.wait()

    web.fault = wait
    with feedline.load(spec) as loader:
        assert plain(list(loader)) == expected
        descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    assert not together.broken
    assert len(os.listdir("/proc/self/fd")) <= descriptors - 48  # noqa: PTH208


@pytest.mark.parametrize("fault", [503, "drop", "cut", "short", "shifted", "no lengths"])
def test_faults_among_many_small_ranges_change_nothing(web, fault):
    (spec, expected), seen = far_and_near(web, 80), count(1)
    with feedline.load(spec) as loader:
        web.lengths = fault != "no lengths"
        web.fault = lambda request: None if next(seen) % 9 else fault
        assert plain(list(loader)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["127.0.0.1", "127.0.0.2"])
def test_small_ranges_over_tls_need_the_right_certificate(tmp_path, monkeypatch, name):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    line = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    line += f" -addext subjectAltName=IP:{name} -keyout key -out cert"
    subprocess.run(line.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    monkeypatch.setattr(volley, "_tls", cache(ssl.create_default_context))
    (tmp_path / "a").write_bytes(data := IDS.tobytes() * 20)

    class Secure(WebServer):
        def server_activate(self):
            self.socket = context.wrap_socket(self.socket, server_side=True)
            super().server_activate()

    with serve_http(tmp_path, Secure) as server:
        target = volley.Target.of(f"https://127.0.0.1:{server.server_port}/a", (), 5)
        for _ in range(2):
            answers = volley.volley([volley.Ask(target, at, 5000 * at) for at in range(1, 21)])
            bodies = [each and each[1] for each in answers]
            trusted = name == "127.0.0.1"
            assert bodies == [data[at : 5000 * at] if trusted else None for at in range(1, 21)]
    volley.close_idle()


def test_a_server_with_few_threads_is_not_starved_by_idle_connections(web):
    spec, expected = far_and_near(web, 80)
    spec["stages"]["s0"]["storage_options"] = {"timeout": 0.5}
    threads, serve = threading.Semaphore(24), web.finish_request

    def in_turn(*connection):
        with threads:
            serve(*connection)

    web.finish_request = in_turn
    assert run(spec) == expected


def test_a_file_that_changes_is_noticed_among_many_small_ranges(web):
    with feedline.load(far_and_near(web, 40)[0]) as loader:
        os.utime(web.folder / "corpus1.bin", (0, 0))
        with pytest.raises(feedline.DataError, match="changed on the server"):
            list(loader)


def test_headers_do_not_follow_many_small_ranges_to_another_host(web):
    spec, expected = far_and_near(web, 40)
    spec["stages"]["s0"]["storage_options"] = {"headers": {"Authorization": "Bearer made-up"}}
    with serve_http(web.folder) as other:
        web.fault = lambda request: (307, {"Location": other.url + request.path})
        assert run(spec) == expected
    assert len(other.gets) > 30
    assert not any(each.headers["Authorization"] for each in other.requests)


LONE = """
import threading, time
alone = threading.Lock()
def size(sample):
    assert alone.acquire(blocking=False), "called on two threads at once"
    time.sleep(0.002)
    alone.release()
    return {"size": len(sample["input_ids"])}
"""


@pytest.mark.parametrize("when", ["listing", "indexing", "reading"])
def test_remote_sources_are_opened_and_read_at_once(web, tmp_path, when):
    stages, code = {}, functions(tmp_path, LONE)
    for at in range(8):
        stages[f"a{at}"] = {**corpus(web.folder, at, [at + 1]), "path": f"{web.url}/corpus{at}.idx"}
        stages[f"b{at}"] = {**mapping(code, "size"), "input": f"a{at}"}
    stages["mix"] = {"type": "round_robin", "inputs": [f"b{at}" for at in range(8)]}
    stages["out"] = {"type": "batch", "input": "mix", "size": 8}
    kind = {"listing": "HEAD .idx", "indexing": "GET .idx", "reading": "GET .bin"}[when]
    together, seen = threading.Barrier(8, timeout=10), count()

    def wait(request):
        if f"{request.method} {request.path[-4:]}" == kind and next(seen) < 8:
            together.wait()

    web.fault = wait
    (batch,) = run({"stages": stages, "runner": {"workers": 1, **NO_ROOM}})
    assert batch["size"] == list(range(1, 9))
    assert not together.broken


def test_a_large_download_is_announced_before_its_first_byte_and_only_once(web, monkeypatch):
    (web.folder / "a.jsonl").write_text(json_lines([{"x": "y" * 990}] * 3))
    spec = chain({"type": "jsonl", "path": f"{web.url}/a.jsonl"})
    monkeypatch.setattr(downloads, "LARGE_DOWNLOAD", 3000)
    said = r"(?s)large-download.*download 3 kB and unpack 3 kB.*stream: true"

    with warnings.catch_warnings():
        warnings.simplefilter("error", feedline.FeedlineWarning)
        with pytest.raises(feedline.FeedlineWarning, match=said):
            feedline.load(spec)
    assert not web.gets
    with pytest.warns(feedline.FeedlineWarning, match=said):
        run(spec)
    with warnings.catch_warnings():
        warnings.simplefilter("error", feedline.FeedlineWarning)
        assert len(list(islice(feedline.load(spec), 5))) == 3
