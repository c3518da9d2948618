"""The contract, damaged files and limits, for all the sources of tables."""

import gzip
import io
import json
import os
import random
import struct
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import json_lines
from support.tables import SKIP, mds_shard, refusal, rows, stage, write

from feedline.storage.files import File
from feedline.testing import check_stage

ROWS = [{"n": n, "text": f'é, "{n}"\n', "ids": [n] * n, "meta": {"a": [n / 2]}} for n in range(7)]


def parquet(table, **options):
    pq.write_table(table, out := io.BytesIO(), **options)
    return out.getvalue()


def arrow(table, size=3):
    with pa.ipc.new_stream(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, size)
    return out.getvalue()


def mds():
    columns = {"a": ("ndarray", None), "j": ("json", None), "n": ("int", 8), "s": ("str", None)}
    samples = [
        {"a": bytes([8, 4, n, *range(n)]), "j": b"[1]", "n": struct.pack("<q", n), "s": b"abc"}
        | {"p": struct.pack("<III", 1, 2, 1) + b"Lxy", "i": b"12"}
        for n in range(7)
    ]
    return mds_shard(columns | {"p": ("pil", None), "i": ("str_int", None)}, samples)


FILES = [
    ("jsonl", json_lines(ROWS).encode()),
    ("jsonl", json_lines({"n": n, "ids": [n], "t": "x"} for n in range(24)).encode()),
    ("jsonl", json.dumps(ROWS, indent=1).encode()),
    ("jsonl", gzip.compress(json_lines(ROWS).encode(), mtime=0)),
    ("csv", ("A title\nn,text,x\n" + '1,"a ""b""\nc",2.5e3\n2,é,\n' * 4).encode()),
    ("csv", ("n; text\r\n" + '1; "a"\r\n' * 5).encode("utf-16")),
    ("text", "one\r\n\ntwo é\nthree\nfour".encode()),
    ("mds", mds()),
    ("parquet", parquet(pa.Table.from_pylist(ROWS), row_group_size=4, compression="none")),
    ("arrow", arrow(pa.Table.from_pylist(ROWS))),
]

# Reads each case with little memory to spare, and prints how it ended. A crash names its case.
READER = """
import json, re, resource, sys
import feedline, torch

def outcome(stage):
    try:
        spec = {"stages": {"s": stage}, "runner": {"workers": 0}}
        with feedline.load(spec) as loader:
            return sum(1 for _ in loader)
    except feedline.FeedlineError as error:
        return str(error)

warm, cases = json.load(sys.stdin)
assert all(isinstance(outcome(each), int) for each in warm)
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (600 << 20),) * 2)
for case in cases:
    print(case, file=sys.stderr, flush=True)
    print(json.dumps(outcome(case)))
"""


def outcomes(folder, cases):
    """Return each case's count of rows, or its error."""
    if not Path("/proc/self/status").exists():
        pytest.skip("needs Linux to cap memory")
    warm = [stage(kind, write(folder / f"w{at}", data)) for at, (kind, data) in enumerate(FILES)]
    done = subprocess.run(
        [sys.executable, "-c", READER],
        input=json.dumps([warm, cases]),
        # Arrow's own allocator reserves far more than it uses.
        env={**os.environ, "ARROW_DEFAULT_MEMORY_POOL": "system"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return list(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize(("kind", "data"), dict(FILES[::-1]).items(), ids=lambda v: str(v)[:7])
def test_each_source_keeps_the_contract(tmp_path, kind, data):
    check_stage(kind, {"path": str(write(tmp_path / "data", data)), "shuffle": True})


@pytest.mark.parametrize(("kind", "data"), dict(FILES[::-1]).items(), ids=lambda v: str(v)[:7])
def test_a_file_reads_the_same_over_http(web, kind, data, monkeypatch, tmp_path):
    path = write(web.folder / "data", data)
    remote = rows(kind, f"{web.url}/data", shuffle=True)
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path))
    assert remote == rows(kind, path, shuffle=True)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl", "csv", "text", "mds"])
def test_a_shuffle_of_a_packed_file_reads_only_what_was_unpacked_once(tmp_path, kind, monkeypatch):
    data = dict(FILES[::-1])[kind]
    path = write(tmp_path / "data", data if kind == "parquet" else gzip.compress(data))
    expected = sorted(map(repr, rows(kind, path)))
    monkeypatch.setattr(File, "open", lambda file: pytest.fail(f"{file} was opened again"))
    assert sorted(map(repr, rows(kind, path, shuffle=True))) == expected != []


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8])
        new = rng.choice(
            [
                rng.randbytes(size),
                rng.choice([b"\0", b"\xff", b"\x7f"]) * size,
                bytes(rng.choices(b'{}[]",;\n\r\\ 0e-.:', k=size)),
                data[rng.randrange(len(data) + 1) :][:size],
            ]
        )
        data[at : at + rng.choice([len(new)] * 6 + [0, 9, 10**6])] = new
    return bytes(data)


def test_mutated_files_are_read_or_refused_without_a_crash(tmp_path):
    count = int(os.environ.get("FEEDLINE_MUTATIONS", "25"))
    rng = random.Random(count)
    cases = [
        stage(kind, write(tmp_path / f"{number}-{at}", mutated(data, rng)))
        for number, (kind, data) in enumerate(FILES)
        for at in range(count)
    ]
    found = outcomes(tmp_path, cases)
    assert len(found) == len(cases)
    assert {type(each) for each in found} == {int, str}


@pytest.mark.slow
def test_files_past_the_limits_are_refused_in_little_memory(tmp_path):
    def repeated(start, middle, mebibytes):
        parts = start, middle * ((1 << 20) // len(middle))
        first, second = (pa.compress(part, "zstd", asbytes=True) for part in parts)
        return first + second * mebibytes

    same = pa.DictionaryArray.from_arrays(pa.array([0] * 10**6, pa.int32()), ["x" * 10**4])
    unpacks, long = "500 times its size", "over 64 MiB"
    cases = [
        ("text", repeated(b"", b"x", 20_000), unpacks),
        ("jsonl", gzip.compress(bytes(64 << 20)) * 300, unpacks),
        ("mds", repeated(b"", b"\0", 20_000), unpacks),
        ("parquet", repeated(b"PAR1", b"\0", 20_000), unpacks),
        ("parquet", parquet(pa.table({"text": same}), store_schema=False), unpacks),
        ("arrow", arrow(pa.table({"text": same}), None), unpacks),
        ("text", repeated(b"a\n", b"x", 200), f"line 2: the record is {long}"),
        ("jsonl", repeated(b'{"a": "', b"x", 200), f"line 1: the record is {long}"),
        ("jsonl", repeated(b'[{"a": "', b"x", 200), f"line 1: the record is {long}"),
        ("jsonl", b'[{"a": ' + b"[" * 10**6, "nested over 100 deep"),
        ("jsonl", json_lines({f"key{n}": n} for n in range(10**4)).encode(), "10,000 different"),
        ("csv", repeated(b"", b"x", 200), f"line 1: the record is {long}"),
        (
            "csv",
            repeated(b'a,b\n1,2\n3,"', b"x," + b"y" * 1021 + b"\n", 80),
            f"line 3: the record is {long}",
        ),
        ("csv", b"a," * 200_000 + b"a\n", "over 100,000 columns"),
        ("mds", b"\xff" * 100, "cannot hold 4,294,967,295 samples"),
    ]
    stages = [stage(kind, write(tmp_path / str(at), d)) for at, (kind, d, _) in enumerate(cases)]
    for (_, _, expected), found in zip(cases, outcomes(tmp_path, stages), strict=True):
        assert expected in str(found)


@pytest.mark.slow
def test_a_parquet_file_larger_than_memory_is_read(tmp_path):
    group = pa.table({"blob": [os.urandom(500) * 200 for _ in range(1000)]})
    with pq.ParquetWriter(tmp_path / "a.parquet", group.schema, use_dictionary=False) as writer:
        for _ in range(8):
            writer.write_table(group)
    assert outcomes(tmp_path, [stage("parquet", tmp_path / "a.parquet")]) == [8000]


LONG = "x" * 100
OVER = {
    "text": ("text", f"1\n{LONG}\n{LONG}\r\n2\n{LONG}", 2),
    "first line": ("text", f"{LONG}\n1\n2\n", 1),
    "jsonl": ("jsonl", f'{{"text": "1"}}\n{{"text": "{LONG}"}}\n{{"text": "2"}}\n', 2),
    "csv": ("csv", f"text,b\n1,u\n9,{LONG}\n2,v\n9,{LONG}", 3),
    "first row": ("csv", f"text,b\n9,{LONG}\n1,u\n2,v\n", 2),
    "open quote": ("csv", 'text,b\n9,"u\n' + "\n" * 100 + "1,u\n2,v\n", 2),
}


@pytest.fixture
def short_records(monkeypatch):
    monkeypatch.setattr("feedline.formats.lines.MOST_RECORD", 40)
    monkeypatch.setattr("feedline.formats.compressed.CHUNK", 16)
    monkeypatch.setattr("feedline.formats.streamed.csv.SAMPLE_BYTES", 16)


@pytest.mark.parametrize("options", [{}, {"stream": True, "block_bytes": 8}])
@pytest.mark.parametrize("case", OVER)
def test_a_record_over_the_limit_costs_no_other_row(tmp_path, short_records, case, options):
    kind, text, line = OVER[case]
    path = write(tmp_path / "a", text)
    assert [str(row["text"]) for row in rows(kind, path, SKIP, **options)] == ["1", "2"]
    where = "" if options else f"line {line}"
    assert f"{where}: the record is over" in refusal(kind, path, **options)


@pytest.mark.parametrize(
    ("kind", "text", "options", "told"),
    [
        ("csv", f"{LONG},b\n1,2\n", {}, "line 1: the record is over"),
        ("csv", f"{LONG},b\n1,2\n", {"stream": True}, "line 1: the record is over"),
        ("text", "a\n" * 21, {"sample_by": "file"}, "Try sample_by: line"),
        ("jsonl", f'[{{"a": 1}},\n{{"a": "{LONG}"}}]', {}, "line 2: the record is over"),
        ("jsonl", '[{"a": 1}\n{"a": 2}]', {}, "line 2: not valid JSON: expected , or ]"),
        ("jsonl", '[{"a": 1},\n{"a": 2}]\n[]', {}, "line 3: not valid JSON: more follows"),
    ],
)
def test_a_fault_that_hides_the_later_rows_is_named(
    tmp_path, short_records, kind, text, options, told
):
    assert told in refusal(kind, write(tmp_path / "a", text), **options)
