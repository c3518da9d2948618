import datetime
import decimal
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support.tables import batch, refusal, rows, write

import feedline
from feedline.formats.tables import columnar
from feedline.stages.sources._tables import TableSource

COLUMNS = {
    "n": pa.array([1, 2, 3], pa.int16()),
    "a.b": pa.array([0.5, 1.5, 2.5], pa.float32()),
    "a": [{"b": 1, "c": None}, None, {"b": 2, "c": "x"}],
    "holes": [1, None, 2**62 + 1],
    "huge": pa.array([0, 1, 2**64 - 1], pa.uint64()),
    "flag": [True, False, True],
    "text": ["é", None, ""],
    "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
    "blob": [b"\xff", b"", None],
    "input_ids": pa.array([[1, 2], [], [3]], pa.list_(pa.int32())),
    "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
    "words": [["a"], [], ["b", None]],
    "nothing": [None] * 3,
    "day": [datetime.date(2024, 1, 2)] * 3,
    "price": [decimal.Decimal("1.10")] * 3,
}


def stream(path, table, rows=2, opener=pa.ipc.new_stream, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with opener(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        out.write_table(table, rows)
    return path


WRITERS = {
    "parquet": lambda path, table: pq.write_table(table, path, row_group_size=2),
    "parquet zstd": lambda path, table: pq.write_table(table, path, compression="zstd"),
    "arrow stream": stream,
    "arrow file": lambda path, table: stream(path, table, opener=pa.ipc.new_file),
    "arrow lz4": lambda path, table: stream(path, table, opener=pa.ipc.new_file, compression="lz4"),
}


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_every_type_comes_back_as_arrow_reads_it(tmp_path, writer, gzipped):
    kind, table = writer.split()[0], pa.table(COLUMNS)
    WRITERS[writer](path := tmp_path / f"É A.{kind.upper()}", table)
    if gzipped:
        write(path, gzip.compress(path.read_bytes()))
    assert rows(kind, tmp_path) == table.to_pylist()
    assert rows(kind, path, fields=["a.b"]) == table.select(["a.b"]).to_pylist()
    found = batch(kind, path, fields=["input_ids", "vector", "n"])
    assert found["input_ids"].tolist() == [[1, 2], [0, 0], [3, 0]]
    assert (found["input_ids"].dtype, found["n"].dtype) == (torch.int64, torch.int16)
    assert found.keys() == {"input_ids", "attention_mask", "vector", "n"}
    assert 'did you mean "text"?' in refusal(kind, path, fields=["txet"])


@pytest.mark.parametrize("writer", WRITERS)
def test_a_shuffle_of_many_parts_gives_each_row_once_and_whole(tmp_path, writer, monkeypatch):
    monkeypatch.setattr(columnar, "_PART", 300)
    written = [
        {"n": n, "text": "é" * (n % 7), "ids": [n] * (n % 4), "o": {"n": n}} for n in range(99)
    ]
    WRITERS[writer](tmp_path / "a", pa.Table.from_pylist(written))
    found = rows(writer.split()[0], tmp_path / "a", shuffle=True)
    assert found != written
    assert sorted(found, key=lambda row: row["n"]) == written


def test_row_groups_are_the_blocks_of_a_shuffle(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "_PART", 16)
    pq.write_table(pa.table({"n": range(100)}), tmp_path / "a.parquet", row_group_size=10)
    found = np.array([row["n"] for row in rows("parquet", tmp_path, shuffle={"blocks": 2})])
    assert sorted(found) == list(range(100))
    assert [len(set(run // 10)) for run in found.reshape(5, 20)] == [2] * 5
    assert set(found[:20]) != set(range(20))


def test_columns_that_are_not_asked_for_are_not_decoded(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"image": [b"x" * 999], "label": [7]}), path)
    chunk = pq.read_metadata(path).row_group(0).column(0)
    data = bytearray(path.read_bytes())
    data[4 : 4 + chunk.total_compressed_size] = b"\xff" * chunk.total_compressed_size
    write(path, data)
    assert rows("parquet", path, fields=["label"]) == [{"label": 7}]
    assert f"{path} cannot be read as Parquet" in refusal("parquet", path)


def test_files_whose_schemas_differ_are_one_table(tmp_path):
    one = {
        "n": pa.array([1], pa.int32()),
        "ids": [[]],
        "note": [None],
        "x": pa.array([1], pa.int8()),
    }
    other = {"x": [0.5], "note": ["a"], "ids": [[0.5]], "n": [2**40], "new": ["b"]}
    pq.write_table(pa.table(one), tmp_path / "1.parquet")
    pq.write_table(pa.table(other).slice(0, 0), tmp_path / "2.parquet")
    pq.write_table(pa.table(other), tmp_path / "3.parquet")
    found = batch("parquet", tmp_path)
    assert [found[name].tolist() for name in ("n", "x", "ids")] == [
        *([1, 2**40], [1.0, 0.5], [[0.0], [0.5]])
    ]
    assert (found["note"], found["new"]) == ([None, "a"], [None, "b"])


def test_tensors_keep_their_shape_and_times_their_nanoseconds(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    times = pa.array([1, 1000], pa.timestamp("ns"))
    table = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(images), "at": times})
    found = batch("arrow", stream(tmp_path / "a.arrow", table))
    assert found["image"].tolist() == images.tolist()
    assert [np.datetime64(str(each), "ns").astype(int) for each in found["at"]] == [1, 1000]


def test_plain_arrow_files_are_not_copied_into_the_cache(tmp_path, cache):
    table = pa.table({"text": ["x" * 5000] * 50, "input_ids": [list(range(999))] * 50})
    assert rows("arrow", stream(tmp_path / "a.arrow", table, 7)) == table.to_pylist()
    assert sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) < 10_000


def save_to_disk(folder, **files):
    for name, value in files.items():
        stream(folder / f"{name}.arrow", pa.table({"n": [value]}))
    listed = [{"filename": f"{name}.arrow"} for name in files]
    write(folder / "state.json", json.dumps({"_data_files": listed}))
    write(folder / "dataset_info.json", "{}")


def test_a_saved_dataset_is_the_files_that_its_state_lists(tmp_path):
    save_to_disk(tmp_path, b=1, a=2)
    stream(tmp_path / "cache-1f3a.arrow", pa.table({"n": [9]}))
    assert rows("arrow", tmp_path) == [{"n": 1}, {"n": 2}]
    (tmp_path / "a.arrow").unlink()
    assert "lists a.arrow, which is missing" in refusal("arrow", tmp_path)
    write(tmp_path / "state.json", "{}")
    assert "lacks the key '_data_files'" in refusal("arrow", tmp_path)


def test_splits_are_never_mixed_by_accident(tmp_path):
    save_to_disk(tmp_path / "train", a=1)
    save_to_disk(tmp_path / "test", a=2)
    write(tmp_path / "dataset_dict.json", '{"splits": ["train", "test"]}')
    assert f"path: {tmp_path}/train" in refusal("arrow", tmp_path)
    assert rows("arrow", tmp_path / "test") == [{"n": 2}]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_is_cut_short_or_of_another_format_is_refused(tmp_path, writer):
    kind, path = writer.split()[0], tmp_path / "a"
    WRITERS[writer](path, pa.table(COLUMNS))
    assert f"type: {kind}" in refusal("jsonl", path)
    for at, data in enumerate([path.read_bytes()[:-30], b"", b'{"a": 1}\n']):
        assert "cannot be read as" in refusal(kind, write(tmp_path / str(at), data))


def test_text_that_lies_under_a_null_is_not_given_to_the_next_row(tmp_path):
    buffers = [b"\5", np.array([0, 1, 4, 6], np.int32), b"aXXXbc"]
    text = pa.Array.from_buffers(pa.string(), 3, list(map(pa.py_buffer, buffers)))
    for compression in None, "lz4":
        path = stream(
            tmp_path / f"{compression}", pa.table({"t": text}), 3, compression=compression
        )
        assert batch("arrow", path)["t"] == ["a", None, "bc"]


def test_a_large_batch_of_durations_keeps_its_nanoseconds(tmp_path):
    spans = pa.array(range(995, 1005), pa.duration("ns"))
    found = batch("arrow", stream(tmp_path / "a.arrow", pa.table({"span": spans}), 10))["span"]
    assert list(map(np.timedelta64, found)) == [np.timedelta64(n, "ns") for n in range(995, 1005)]


@pytest.mark.parametrize("writer", ["parquet", "arrow stream"])
def test_an_index_from_before_tensors_were_turned_is_told_of(tmp_path, monkeypatch, writer):
    turned = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 3)).transpose(0, 2, 1))
    WRITERS[writer](tmp_path / "a", pa.table({"x": turned}))
    kind, scan = writer.split()[0], TableSource.scan

    def as_released(self, unit, out):
        scan(self, unit, out)
        del out.meta["doubts"]

    monkeypatch.setattr(TableSource, "scan", as_released)
    with pytest.warns(feedline.FeedlineWarning, match='stale-index.*wrong values of "x"'):
        rows(kind, tmp_path / "a")
