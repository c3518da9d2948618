"""`feedline export` and `feedline index` of sources with `stream: true`."""

import gzip
import json
import tarfile

import pyarrow.parquet as pq
import pytest
from support.commands import invoke, saved
from support.exporting import checksums, export, files, manifest, write_tokenizer
from support.helpers import chain, run

COUNTS = 40, 0, 1, 25


def stream(folder, name="in", counts=COUNTS, **more):
    for at, count in enumerate(counts):
        rows = ({"text": f"w{at} " * (1 + n % 4), "n": 100 * at + n} for n in range(count))
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"{name}{at}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    path = f"{name}*.jsonl.gz"
    return {"type": "jsonl", "path": path, "stream": True, "block_bytes": 200, **more}


def rows_in(folder):
    paths = sorted(folder.glob("*.parquet"))
    return [row for path in paths for row in pq.read_table(path).to_pylist()]


def test_each_file_makes_one_with_the_loaders_rows(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("feedline.export.streams._RUN_ROWS", 7)
    tokenizer = write_tokenizer(tmp_path / "t.json")
    stages = {
        "a": stream(tmp_path, "a"),
        "b": stream(tmp_path, "b", [6]),
        "both": {"type": "concat", "inputs": ["b", "a"]},
        "ids": {"type": "tokenize", "input": "both", "tokenizer": tokenizer},
        "long": {"type": "filter", "input": "ids", "field": "input_ids", "min": 2},
    }
    export(tmp_path, {"stages": stages}, "parquet")
    out = tmp_path / "out"
    assert list(files(out)) == [*(f"long-0000{n}.parquet" for n in (0, 1, 4)), "manifest.json"]
    expected = [
        {"n": 100 * at + n, "input_ids": [at] * (1 + n % 4)}
        for at, count in [(0, 6), *enumerate(COUNTS)]
        for n in range(count)
        if n % 4
    ]
    assert rows_in(out) == expected == run(tmp_path / "spec.yaml")
    dropped = {"stage": "long", "reason": "filtered", "samples": 20, "tokens": 20}
    assert manifest(out)["outputs"]["long"]["dropped"] == [dropped]
    assert not list(cache.glob("indexes*/*"))


def test_it_goes_on_without_reading_finished_files_and_refuses_another_listing(
    tmp_path, web, monkeypatch
):
    monkeypatch.setattr("feedline.export.local.usable_cpus", lambda: 1)
    spec = chain({**stream(web.folder, counts=[9] * 4), "path": f"{web.url}/in{{0..3}}.jsonl.gz"})
    export(tmp_path, spec, "parquet", to="whole")
    web.fault = lambda request: 403 if request.method == "GET" and "in3" in request.path else None
    assert "in3" in export(tmp_path, spec, "parquet", code=1).stderr
    web.fault = lambda request: None
    stream(web.folder, counts=[9, 9, 9, 30])
    assert "other data" in export(tmp_path, spec, "parquet", code=1).stderr
    stream(web.folder, counts=[9] * 4)
    web.forget()
    assert "keeping 3 parts" in export(tmp_path, spec, "parquet").stdout
    assert {each.path for each in web.gets} == {"/in0.jsonl.gz", "/in3.jsonl.gz"}
    assert checksums(tmp_path / "out") == checksums(tmp_path / "whole")


@pytest.mark.parametrize(
    ("options", "later"),
    [({"shuffle": {"blocks": 2}}, []), ({}, [{"type": "take", "count": 50}])],
)
def test_what_works_across_files_is_refused_or_goes_in_order(tmp_path, options, later):
    spec = chain(stream(tmp_path, **options), *later)
    said = export(tmp_path, spec, "parquet", code=1).stderr
    assert "needs-rows" in said and "--rows-per-file" in said
    assert not (tmp_path / "out").exists()
    export(tmp_path, spec, "parquet", "--rows-per-file=20")
    assert rows_in(tmp_path / "out") == run(tmp_path / "spec.yaml")
    on_ray = export(tmp_path, spec, "parquet", "--rows-per-file=20", "--engine=ray", code=2)
    assert "--rows-per-file" in on_ray.stderr


def test_bad_rows_count_for_the_whole_output_across_runs(tmp_path):
    for at in range(3):
        (tmp_path / f"{at}.jsonl").write_text(f'{{"n": {at}}}\n{{oops\n')
    source = {"type": "jsonl", "path": "*.jsonl", "stream": True}
    for _ in range(2):
        spec = chain(source, runner={"on_error": "skip", "max_errors": 2})
        assert "max_errors" in export(tmp_path, spec, "parquet", code=1).stderr
    spec = chain(source, runner={"on_error": "skip", "max_errors": 3})
    assert "dropped 3 samples" in export(tmp_path, spec, "parquet").stdout
    assert rows_in(tmp_path / "out") == [{"n": n} for n in range(3)]


def test_made_up_keys_differ_between_files(tmp_path):
    export(tmp_path, chain(stream(tmp_path, fields=["n"])), "webdataset")
    names = set()
    for path in (tmp_path / "out").glob("*.tar"):
        with tarfile.open(path) as tar:
            names.update(tar.getnames())
    assert len(names) == sum(COUNTS)


def test_a_stream_that_gives_nothing_or_reads_the_folder_is_refused(tmp_path):
    spec = chain(stream(tmp_path), {"type": "filter", "field": "n", "min": 1000})
    assert "has no rows" in export(tmp_path, spec, "parquet", to="none", code=1).stderr
    export(tmp_path, chain(stream(tmp_path)), "parquet")
    spec = chain({"type": "parquet", "path": "out", "stream": True})
    assert "never replaces" in export(tmp_path, spec, "parquet", "--overwrite", code=1).stderr


def test_index_lists_a_stream_and_stores_nothing(tmp_path, cache):
    done = invoke("index", saved(tmp_path, chain(stream(tmp_path))))
    assert "s0: streamed, so it needs no index (4 files" in done.stdout
    assert not list(cache.glob("indexes*/*"))
