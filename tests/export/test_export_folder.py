import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support.commands import invoke, saved
from support.exporting import checksums, export, files, manifest, stamps
from support.helpers import chain, cli, corpus, run, table

import feedline

FAULTY = """
def check(sample):
    if sample["id"] % 100 == 42:
        raise ValueError("no good")
    return sample
"""
# Holds the export at one row for as long as a file is there.
GATED = """
import os, pathlib, time

def wait(sample):
    gate = pathlib.Path(__file__).with_name("gate")
    while sample["id"] == 35 and gate.exists():
        time.sleep(0.02)
    return sample
"""


@pytest.fixture
def spec(tmp_path):
    return chain(corpus(tmp_path, 0, [5] * 25, shuffle=True), seed=1)


def read(kind, path):
    return run(chain({"type": kind, "path": str(path)}))


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_manifest_has_the_version_the_spec_the_counts_and_every_checksum(tmp_path):
    spec = chain(corpus(tmp_path, 0, [5] * 25), {"type": "pack", "length": 10}, seed=7)
    result = export(tmp_path, spec, "megatron", "--rows-per-file", 10)
    found, sums = manifest(tmp_path / "out"), checksums(tmp_path / "out")
    del sums["manifest.json"]
    assert {f["name"]: f["sha256"] for part in found["parts"] for f in part["files"]} == sums
    assert (found["version"], found["format"]) == (1, "megatron")
    assert run(found["spec"]) == run(spec)
    assert found["outputs"]["s1"] == {
        "rows": 12,
        "tokens": 120,
        "files": 4,
        "skipped": 0,
        "bytes": sum((tmp_path / "out" / name).stat().st_size for name in sums),
        "dropped": [{"stage": "s1", "reason": "last", "samples": 1, "tokens": 5}],
    }
    assert "12 rows, 120 tokens" in result.stdout and "12 of 12 rows" in result.stderr


def test_the_manifest_holds_no_credentials(tmp_path):
    source = corpus(tmp_path, 0, [5], storage_options={"key": "${vars.key}"})
    (tmp_path / "keyed.py").write_text("def rows(**args): return [{'input_ids': [1]}]")
    args = {"api_key": "hunter2", "url": "https://me:hunter2@example.invalid/x", "pin": "hunter2"}
    other = {"type": "python", "target": "keyed:rows", "args": args}
    spec = {"vars": {"key": "hunter2"}, "stages": {"a": source, "b": other}}
    export(tmp_path, spec, "megatron", "--output", "a", "--output", "b")
    assert "hunter2" not in (tmp_path / "out" / "manifest.json").read_text()


def test_a_second_run_does_nothing_even_after_the_data_has_moved(tmp_path, spec):
    export(tmp_path, spec, "megatron")
    before = stamps(tmp_path / "out")
    for end in ("bin", "idx"):
        (tmp_path / f"corpus0.{end}").rename(tmp_path / f"moved.{end}")
    assert (
        "up to date"
        in export(tmp_path, spec, "megatron", "stages.s0.path=" + str(tmp_path / "moved")).stdout
    )
    assert stamps(tmp_path / "out") == before


def test_a_file_that_was_lost_or_cut_is_written_again_and_no_other(tmp_path, spec):
    out = tmp_path / "out"
    export(tmp_path, spec, "parquet", "--rows-per-file", 10)
    sums, before = checksums(out), stamps(out)
    (out / "s0-00000.parquet").unlink()
    os.truncate(out / "s0-00002.parquet", 10)
    export(tmp_path, spec, "parquet", "--rows-per-file", 10)
    assert checksums(out) == sums
    assert stamps(out)["s0-00001.parquet"] == before["s0-00001.parquet"]


@pytest.mark.parametrize("change", ["seed", "data", "rows", "format"])
def test_another_export_is_replaced_only_with_overwrite_and_wholly(tmp_path, spec, change):
    out = tmp_path / "out"
    export(tmp_path, spec, "megatron", "--rows-per-file", 5)
    (out / "notes.txt").write_text("mine")
    before = stamps(out)
    if change == "data":
        corpus(tmp_path, 0, [4] * 10)
    format = "parquet" if change == "format" else "megatron"
    again = {**spec, "seed": 2} if change == "seed" else spec
    args = again, format, "--rows-per-file", 20 if change == "rows" else 5
    assert "--overwrite" in export(tmp_path, *args, code=1).stderr
    assert stamps(out) == before
    export(tmp_path, *args, "--overwrite")
    export(tmp_path, *args, to="fresh")
    assert (out / "notes.txt").read_text() == "mine"
    (out / "notes.txt").unlink()
    assert checksums(out) == checksums(tmp_path / "fresh")


def test_a_changed_function_is_another_export(tmp_path):
    spec = chain(table(tmp_path, "in", x=[1]), {"type": "map", "fn": "changing:fn"})
    (tmp_path / "changing.py").write_text("def fn(sample): return {'x': 1}")
    export(tmp_path, spec, "parquet")
    (tmp_path / "changing.py").write_text("def fn(sample): return {'x': 22}")
    del sys.modules["changing"]
    assert "another spec" in export(tmp_path, spec, "parquet", code=1).stderr


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "s0-00000.bin", "deep/file"])
@pytest.mark.parametrize("more", [[], ["--overwrite"]])
def test_a_folder_with_other_content_is_left_alone(tmp_path, spec, name, more):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    assert "other content" in export(tmp_path, spec, "megatron", *more, code=1).stderr
    assert list(files(tmp_path / "out")) == [name] and path.read_text() == "{}"


def test_overwrite_spares_a_file_that_only_looks_exported(tmp_path, spec):
    export(tmp_path, spec, "parquet")
    (tmp_path / "out" / "s0-00001.parquet").write_text("mine")
    before = stamps(tmp_path / "out")
    export(tmp_path, spec, "parquet", "--overwrite", "--rows-per-file", 5, code=1)
    assert stamps(tmp_path / "out") == before


def test_overwrite_never_replaces_the_input_even_through_a_link(tmp_path, spec):
    export(tmp_path, spec, "megatron")
    (tmp_path / "link").symlink_to(tmp_path / "out")
    before = stamps(tmp_path / "out")
    circular = chain({"type": "megatron", "path": "link"})
    result = export(tmp_path, circular, "parquet", "--overwrite", code=1)
    assert "never replaces its input" in result.stderr
    assert stamps(tmp_path / "out") == before


def test_an_edited_manifest_cannot_have_files_elsewhere_removed(tmp_path, spec):
    export(tmp_path, spec, "parquet")
    (victim := tmp_path / "victim").write_text("x")
    (tmp_path / "out" / "link").symlink_to(tmp_path)
    found = manifest(tmp_path / "out")
    found["files"] = [{"name": n, "bytes": 1} for n in ("../victim", str(victim), "link/victim")]
    (tmp_path / "out" / "manifest.json").write_text(json.dumps(found))
    export(tmp_path, spec, "parquet", "--overwrite")
    assert victim.exists()


def test_a_killed_export_is_not_readable_and_goes_on_from_the_files_done(tmp_path):
    (tmp_path / "gated.py").write_text(GATED)
    (tmp_path / "gate").touch()
    spec, out = (
        chain(table(tmp_path, "in", x=range(40)), {"type": "map", "fn": "gated:wait"}),
        tmp_path / "out",
    )
    args = ["export", saved(tmp_path, spec), "--to", out, "--format=parquet", "--rows-per-file=10"]
    with subprocess.Popen([sys.executable, "-m", "feedline", *args]) as process:
        try:
            until(lambda: len(list(out.glob("*.parquet"))) == 3 or process.poll() is not None)
            assert "another export is writing" in invoke(*args).stderr
        finally:
            process.kill()
    (tmp_path / "gate").unlink()
    before = {name: stamp for name, stamp in stamps(out).items() if name[0] != "."}
    assert list(before) == [f"s1-0000{at}.parquet" for at in range(3)]
    with pytest.raises(feedline.DataError, match="export that has not finished"):
        read("parquet", out)
    assert "an unfinished export" in export(tmp_path, spec, "parquet", code=1).stderr
    assert "keeping 3 parts" in invoke(*args).stdout
    assert before.items() <= stamps(out).items()
    export(tmp_path, spec, "parquet", "--rows-per-file=10", to="whole")
    assert checksums(out) == checksums(tmp_path / "whole")


@pytest.mark.parametrize("format", ["megatron", "parquet", "webdataset"])
def test_out_of_room_nothing_looks_finished_and_the_next_run_completes(tmp_path, format):
    spec, out = chain(corpus(tmp_path, 0, [2] * 20 + [999] * 20, slice=[0, 1])), tmp_path / "out"
    export(tmp_path, spec, format, "--rows-per-file", 20, to="whole")
    largest = max(path.stat().st_size for path in files(tmp_path / "whole").values())
    # A limit on the size of files fails a write as a full disk does.
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    assert handler == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest - 1, limits[1]))
    try:
        result = export(tmp_path, spec, format, "--rows-per-file", 20, code=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Make room" in result.stderr
    assert all(name.startswith((".", "s0-00000")) for name in files(out))
    export(tmp_path, spec, format, "--rows-per-file", 20)
    assert checksums(out) == checksums(tmp_path / "whole")


def test_a_bad_sample_is_named_or_else_left_out_and_counted(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    spec = chain(table(tmp_path, "in", x=range(250)), {"type": "map", "fn": "faulty:check"})
    assert "row 42 of" in export(tmp_path, spec, "parquet", code=1).stderr
    skip = "runner.on_error=skip", "--rows-per-file", 100
    assert (
        "max_errors (2)"
        in export(tmp_path, spec, "parquet", *skip, "runner.max_errors=2", to="few", code=1).stderr
    )
    assert "row 142 of" in export(tmp_path, spec, "parquet", *skip).stderr
    assert [row["x"] for row in read("parquet", tmp_path / "out")] == [
        x for x in range(250) if x % 100 != 42
    ]
    assert manifest(tmp_path / "out")["outputs"]["s1"]["skipped"] == 3


def test_an_iterable_is_read_once_and_exported_whole(tmp_path):
    (tmp_path / "once.py").write_text(
        "ROWS = ({'x': x} for x in range(900))\ndef rows(): return ROWS"
    )
    spec = chain({"type": "python", "target": "once:rows"})
    export(tmp_path, spec, "parquet", "--rows-per-file", 400)
    assert read("parquet", tmp_path / "out") == [{"x": x} for x in range(900)]


def test_an_endless_or_empty_output_is_an_error_that_writes_nothing(tmp_path, spec):
    source = spec["stages"]["s0"]
    endless = {
        "stages": {
            "a": source,
            "mix": {"type": "blend", "weights": {"a": 1}, "on_exhausted": "repeat"},
        }
    }
    assert "error[endless-output]" in export(tmp_path, endless, "parquet", code=1).stderr
    empty = chain(source, {"type": "pack", "length": 1000})
    assert "has no rows" in export(tmp_path, empty, "parquet", code=1).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "args", [["zip"], ["parquet", "--rows-per-file=0"], ["parquet", "--image-size=8"]]
)
def test_wrong_usage_exits_with_2(tmp_path, spec, args):
    assert "Usage" in export(tmp_path, spec, *args, code=2).stderr


def test_a_file_in_place_of_the_folder_is_a_clear_error(tmp_path, spec):
    assert "cannot write to" in export(tmp_path, spec, "parquet", to="corpus0.bin", code=1).stderr


@pytest.mark.parametrize("address", [None, "local"])
def test_the_ray_engine_never_starts_a_cluster(tmp_path, spec, monkeypatch, address):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    if address:
        monkeypatch.setenv("RAY_ADDRESS", address)
    # With Ray out of reach, a fault in the check cannot start one either.
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "Set RAY_ADDRESS" in export(tmp_path, spec, "parquet", "--engine=ray", code=1).stderr
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert "feedline[ray]" in invoke("index", tmp_path / "spec.yaml", "--engine=ray").stderr


def test_a_copied_read_only_cache_serves_a_run_with_no_indexing(tmp_path, cache, monkeypatch):
    (tmp_path / "counted.py").write_text(
        "def ids(sample):\n"
        "    open(__file__ + '.calls', 'a').write('x')\n"
        "    return {'input_ids': [len(sample['text'])] * 3}"
    )
    stages = [
        {"type": "map", "fn": "counted:ids"},
        {"type": "cache"},
        {"type": "pack", "length": 6},
    ]
    spec = chain(table(tmp_path, "in", text=["a", "bb", "ccc", "dddd"]), *stages)
    spec["stages"]["other"] = corpus(tmp_path, 0, [2, 3])
    path = saved(tmp_path, spec)
    result = cli("index", path)
    assert "s0: 4 rows" in result.stdout and "other: 2 rows" in result.stdout, result.stderr
    copy = shutil.copytree(cache, tmp_path / "copy", copy_function=shutil.copy)
    shutil.rmtree(cache)
    for each in [copy, *copy.rglob("*")]:
        each.chmod(0o555)
    monkeypatch.setenv("FEEDLINE_CACHE", str(copy))
    before, calls = stamps(copy), (tmp_path / "counted.py.calls").read_text()
    assert run(path, output="s3") == [
        {"input_ids": [1, 1, 1, 2, 2, 2]},
        {"input_ids": [3, 3, 3, 4, 4, 4]},
    ]
    assert len(run(path, output="other")) == 2
    assert stamps(copy) == before and (tmp_path / "counted.py.calls").read_text() == calls
    assert not cache.exists()


@pytest.mark.parametrize("format", ["megatron", "parquet", "webdataset"])
def test_a_part_of_only_bad_rows_has_no_file_and_an_output_of_them_is_an_error(tmp_path, format):
    (tmp_path / "faulty.py").write_text(FAULTY)
    source = table(tmp_path, "in", input_ids=[[7]] * 43)
    spec = chain(source, {"type": "map", "fn": "faulty:check"}, runner={"on_error": "skip"})
    export(tmp_path, spec, format, "--rows-per-file=42")
    assert {name.partition(".")[0] for name in files(tmp_path / "out")} == {"manifest", "s1-00000"}
    assert len(read(format, tmp_path / "out")) == 42
    result = export(tmp_path, spec, format, "stages.s0.slice=[0.98,1]", to="none", code=1)
    assert 'every row of "s1" is bad' in result.stderr
