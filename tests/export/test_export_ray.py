"""`--engine ray`, on a cluster of two nodes that listens on loopback only."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from support import servers
from support.commands import invoke, saved
from support.exporting import checksums, doubting, export, files, stamps, write_tokenizer
from support.helpers import chain, cli, corpus, run, table
from support.recipes import REPO

pytestmark = pytest.mark.slow

# Notes each row's node, which waits until both have a row; and dies once, at the row `fatal`.
WATCHED = """
import os, pathlib, signal, sys, time

here = pathlib.Path(__file__).parent

def ids(sample):
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        (here / f"node-{sys.modules['ray'].get_runtime_context().get_node_id()}").touch()
        deadline = time.monotonic() + 60
        while len(list(here.glob("node-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        if sample["fatal"] and not (here / "killed").exists():
            (here / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
    with open(here / "calls", "a") as calls:
        calls.write(f"{os.getpid()}\\n")
    return {"input_ids": [sample["id"]] * (1 + sample["id"] % 7)}
"""

# `ray start` adds no second node while Ray keeps to loopback. This is Ray's way for one machine.
NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
print("\\naddress", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextmanager
def two_nodes(env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    start = [sys.executable, "-c", NODES]
    with subprocess.Popen(start, env=env, start_new_session=True, **pipes) as process:
        try:
            yield next(line.split()[1] for line in process.stdout if line.startswith("address"))
        finally:
            process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """Started before the cluster, whose workers find it through their environment."""
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        found = None
        with suppress(pytest.skip.Exception):
            found = stack.enter_context(
                contextmanager(servers.s3.__wrapped__)(tmp_path_factory, patch)
            )
        yield found


@pytest.fixture(scope="module")
def cluster(bucket):
    """The variables with which a command joins the cluster."""
    pytest.importorskip("ray")
    # A short path, since Ray keeps its sockets there.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        # Without this file Ray asks the clouds' metadata addresses where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        own = {"HOME": folder, "RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0"}
        own |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "AWS_EC2_METADATA_DISABLED": "true"}
        own |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
        env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | own
        with two_nodes(env) as address:
            assert address.startswith("127.0.0.1:")
            yield {**own, "RAY_ADDRESS": address}


@pytest.fixture
def on_ray(cluster, tmp_path):
    def call(name, spec, *args, code=0):
        result = cli(name, saved(tmp_path, spec), *args, "--engine=ray", env=os.environ | cluster)
        assert result.returncode == code, result.stderr
        return result

    return call


def watched(tmp_path, name, files=1):
    (tmp_path / f"{name}.py").write_text(WATCHED)
    for at in range(files):
        table(tmp_path, f"in{at}", fatal=[(at, row) == (0, 65) for row in range(100)])
    source = {"type": "jsonl", "path": "in*.jsonl", "shuffle": True}
    return source, {"type": "map", "fn": f"{name}:ids"}


def test_two_nodes_write_the_local_engines_bytes_though_a_worker_is_killed(tmp_path, on_ray):
    spec = chain(*watched(tmp_path, "watched_export"))
    on_ray("export", spec, "--to", tmp_path / "ray", "--format=megatron", "--rows-per-file=20")
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("node-*"))) == 2
    export(tmp_path, spec, "megatron", "--rows-per-file=20")
    assert checksums(tmp_path / "ray") == checksums(tmp_path / "out")
    assert len(files(tmp_path / "ray")) == 11


def test_two_nodes_write_a_stream_file_by_file_though_a_worker_is_killed(tmp_path, on_ray):
    source, ids = watched(tmp_path, "watched_stream", 3)
    spec = chain({**source, "shuffle": False, "stream": True}, ids)
    on_ray("export", spec, "--to", tmp_path / "ray", "--format=megatron")
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("node-*"))) == 2
    export(tmp_path, spec, "megatron")
    assert checksums(tmp_path / "ray") == checksums(tmp_path / "out")
    assert len(files(tmp_path / "ray")) == 7


def test_two_nodes_fill_the_cache_as_one_machine_does(tmp_path, on_ray, cache, monkeypatch):
    stages = *watched(tmp_path, "watched_index", 4), {"type": "cache"}
    spec = chain(*stages, {"type": "pack", "length": 16})
    assert "s0: 400 rows" in on_ray("index", spec).stdout
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("node-*"))) == 2
    before, calls = stamps(cache), (tmp_path / "calls").read_text()
    rows = run(tmp_path / "spec.yaml")
    assert stamps(cache) == before and (tmp_path / "calls").read_text() == calls

    monkeypatch.setenv("FEEDLINE_CACHE", str(local := tmp_path / "local"))
    assert invoke("index", tmp_path / "spec.yaml").returncode == 0
    assert run(tmp_path / "spec.yaml") == rows
    assert checksums(local / "indexes-v1") == checksums(cache / "indexes-v1")


def test_two_nodes_measure_files_that_the_run_then_need_not_open(tmp_path, on_ray):
    for at in range(4):
        (tmp_path / f"{at}.pgm").write_bytes(b"P5 %d 1 255 " % (at + 1) + bytes(at + 1))
        table(tmp_path, f"in{at}", image=[f"{at}.pgm"])
    source = {"type": "jsonl", "path": "in*.jsonl"}
    on_ray("index", chain(source, {"type": "measure", "field": "image"}))
    for file in tmp_path.glob("*.pgm"):
        file.unlink()
    assert [row["width"] for row in run(tmp_path / "spec.yaml")] == [1, 2, 3, 4]


def test_two_nodes_measure_what_a_join_brings(tmp_path, on_ray):
    for at in range(4):
        (tmp_path / f"{at}.pgm").write_bytes(b"P5 %d 1 255 " % (at + 1) + bytes(at + 1))
    for at, keys in enumerate(([3, 9], [0, 2])):
        table(tmp_path, f"in{at}", key=keys)
    other = table(tmp_path, "other", key=range(4), image=[f"{at}.pgm" for at in range(4)])
    join = {"type": "join", "other": "other", "key": "key", "missing": "drop"}
    source = {"type": "jsonl", "path": "in*.jsonl"}
    spec = chain(source, join, {"type": "measure", "field": "image"})
    spec["stages"] = {"other": {**other, "fields": ["key", "image"]}, **spec["stages"]}
    on_ray("index", spec)
    for file in tmp_path.glob("*.pgm"):
        file.unlink()
    assert [row["width"] for row in run(tmp_path / "spec.yaml")] == [4, 1, 3]


def test_two_nodes_tokenize_into_s3(tmp_path, on_ray, bucket):
    if bucket is None:
        pytest.skip("needs rclone and s3fs")
    source = table(tmp_path, "in", text=[f"w{at} w7" for at in range(50)])
    spec = chain(source, {"type": "tokenize", "tokenizer": write_tokenizer(tmp_path / "t.json")})
    args = "--to", f"{bucket.url}/tokens", "--format=parquet", "--rows-per-file=20"
    on_ray("export", spec, *args)
    export(tmp_path, spec, "parquet", "--rows-per-file=20")
    assert checksums(bucket.folder / "tokens") == checksums(tmp_path / "out")
    assert "up to date" in cli("export", tmp_path / "spec.yaml", *args).stdout
    assert "--overwrite" in cli("export", tmp_path / "spec.yaml", *args[:3]).stderr
    assert cli("export", tmp_path / "spec.yaml", *args[:3], "--overwrite").returncode == 0
    assert list(files(bucket.folder / "tokens")) == ["manifest.json", "s1-00000.parquet"]


def test_the_manuals_export_format_is_written_on_the_nodes(tmp_path, on_ray):
    page = (REPO / "docs/guides/plugins.md").read_text("utf-8").partition("## An export format")[2]
    (tmp_path / "ray_format.py").write_text(page.split("```")[1].removeprefix("python"))
    spec = chain(table(tmp_path, "in", n=[7, 8, 9]), plugins=["ray_format"])
    on_ray("export", spec, "--to", tmp_path / "out", "--format=jsonl", "--rows-per-file=2")
    assert (tmp_path / "out/s0-00001.jsonl").read_text() == '{"n": 9, "id": 2}\n'


def test_a_warning_on_a_worker_is_shown_once(tmp_path, on_ray):
    to = "--to", tmp_path / "out", "--format=parquet", "--rows-per-file=50"
    assert on_ray("export", doubting(tmp_path), *to).stderr.count("has a doubt") == 1
    assert on_ray("index", doubting(tmp_path, {"type": "cache"})).stderr.count("has a doubt") == 1


def test_a_fault_on_a_worker_is_shown_without_a_traceback(tmp_path, on_ray):
    spec = chain(corpus(tmp_path, 30, [3]))
    result = on_ray("export", spec, "--to", tmp_path / "out", "--format=megatron", code=1)
    assert "out of range" in result.stderr and "Traceback" not in result.stderr


def test_an_address_where_no_cluster_listens_is_a_clear_error(tmp_path, cluster):
    spec = saved(tmp_path, chain(corpus(tmp_path, 0, [3])))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = os.environ | cluster | {"RAY_ADDRESS": f"127.0.0.1:{closed.getsockname()[1]}"}
        result = cli("index", spec, "--engine=ray", env=env)
    assert result.returncode == 1 and "no Ray cluster answers" in result.stderr
