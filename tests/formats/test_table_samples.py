"""Public files that other programs wrote, against answers that were taken without Feedline."""

import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import plain
from support.tables import exactly, rows

JSON = {
    "jsonl/gsm8k_test.jsonl": (1319, "question", 316390),
    "jsonl/cc_en_head-0091.jsonl.gz": (10, "text", 94106),
    "jsonl/test.jsonl.zst": (1, "message", 14),
    "jsonl/c4-sample.01.json.gz": (10, "text", 14597),
    "jsonl/lorem_ipsum_without_last_newline.jsonl": (9, "text", 14451),
    "kaldi/wenet/data.list": (2, "txt", 155),
    "manifests/funasr_train.jsonl": (4, "target", 192),
    "manifests/nemo_an4/an4_val.json": (10, "text", 47),
    "manifests/nemo_fleurs_armenian.json": (1, "text", 137),
    "manifests/lhotse/recordings.jsonl.gz": (3, "sources", 3),
    "manifests/lhotse/supervisions.jsonl.gz": (3, "text", 584),
}


@pytest.mark.parametrize("name", JSON)
def test_json_samples(samples, name):
    count, field, total = JSON[name]
    found = rows("jsonl", samples / name)
    assert (len(found), sum(len(row[field]) for row in found)) == (count, total)
    if not name.endswith(".zst"):
        data = (samples / name).read_bytes()
        lines = (gzip.decompress(data) if name.endswith(".gz") else data).splitlines()
        assert list(map(exactly, found)) == [exactly(json.loads(line)) for line in lines]


def as_text(found):
    return [{key: "" if v is None else str(v) for key, v in row.items()} for row in found]


def test_csv_samples(samples):
    paths = list(samples.glob("csv/*.csv"))
    assert len(paths) == 7
    for path in paths:
        found = [{key: str(value) for key, value in row.items()} for row in rows("csv", path)]
        assert found == json.loads(path.with_suffix(".json").read_bytes()), path.name


def test_a_csv_export_equals_the_parquet_file_that_it_came_from(samples):
    path = samples / "parquet/delta_encoding_optional_column_expect.csv"
    found = as_text(rows("csv", path))
    original = as_text(rows("parquet", samples / "parquet/delta_encoding_optional_column.parquet"))
    with path.open(newline="") as stream:
        assert [list(row.values()) for row in found] == list(csv.reader(stream))[1:]
    assert (len(found), found) == (100, original)


def test_parquet_samples(samples):
    paths = list(samples.glob("parquet/*.parquet"))
    assert len(paths) == 13
    for path in paths:
        expected = plain(pq.ParquetFile(path).read().to_pylist())
        assert rows("parquet", path) == expected, path.name
    found = rows("parquet", samples / "parquet/mvp.parquet", shuffle={"blocks": 3})
    assert (len(found), sum(row["a"] or 0 for row in found)) == (100, 4500)


@pytest.mark.parametrize(("name", "count"), [("copa", 100), ("basic_arithmetic", 3000)])
def test_saved_dataset_samples(samples, name, count):
    folder = samples / "hf_disk" / name
    expected = pa.ipc.open_stream((folder / "data-00000-of-00001.arrow").read_bytes()).read_all()
    assert len(expected) == count
    assert rows("arrow", folder) == expected.to_pylist()


def test_mds_sample(samples):
    expected = [{"dummy_text": f"Dummy text {n}", "id": n} for n in range(1, 10000)]
    assert rows("mds", samples / "mds/mosaic-mix") == expected
