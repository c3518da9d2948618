"""Numbers with nulls among them: lists as ever, and tensors again on request."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support.helpers import chain, run, table
from support.tables import SKIP, exactly, stage, write

import feedline
from feedline.formats import compressed
from feedline.storage.index import arrow

KEEP = {"type": "filter", "field": "v", "min": -1e99}
PAIRS = {"type": "batch", "size": 2}


def typed(dtype, **more):
    return {"type": "collate", "dtypes": {"v": dtype}, "keep": ["v"], **more}


def column(spec, name="v"):
    with feedline.load(spec) as loader:
        return [batch[name] for batch in loader]


def kinds(sample):
    return {"kind": type(sample["v"]).__name__}


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([1, None, 2**62 + 1], "int64", [1, 2**62 + 1]),
        ([None, 0.5, 2], "float32", [0.5, 2.0]),
        ([True, None, False], "bool", [True, False]),
        ([[1, 2], None, [3]], "int32", [[1, 2], [3, 0]]),
        ([[], None, [0.5]], "float16", [[0.0], [0.5]]),
    ],
    ids=str,
)
@pytest.mark.parametrize("split", ["one file", "a file each"])
def test_filtered_numbers_are_a_list_unless_dtypes_asks(tmp_path, values, dtype, expected, split):
    for at, some in enumerate([values] if split == "one file" else [[each] for each in values]):
        table(tmp_path, str(at), v=some)
    source = stage("jsonl", tmp_path)
    assert column(chain(source, KEEP, PAIRS)) == [[each for each in values if each is not None]]
    for last in ([PAIRS, typed(dtype)], [typed(dtype), PAIRS]):
        (found,) = column(chain(source, KEEP, *last))
        assert (found.tolist(), found.dtype) == (expected, getattr(torch, dtype))


def test_a_null_that_would_be_a_tensor_is_a_bad_sample(tmp_path):
    source = stage("csv", write(tmp_path / "a.csv", "v,w\n1,a\n,b\n3,c\n4,d\n"))
    with pytest.raises(feedline.DataError, match=r'row 1 of .*"v" is null.*field: v, min: -1e99'):
        run(chain(source, PAIRS, typed("int64")))
    found = run(chain(source, PAIRS, typed("int64"), runner=SKIP))
    assert [(each["v"], each["is_filler"]) for each in found] == [
        *(([1, 0], [False, True]), ([3, 4], [False, False]))
    ]


def test_a_null_inside_a_list_is_a_bad_sample_too(tmp_path):
    pq.write_table(pa.table({"v": [[1], [2, None]]}), tmp_path / "a.parquet")
    with pytest.raises(feedline.DataError, match=r"row 1 of .*holds a null"):
        run(chain(stage("parquet", tmp_path), typed("int64"), PAIRS))


def test_a_field_with_nulls_mixes_with_a_clean_one(tmp_path):
    pq.write_table(pa.table({"v": pa.array([[7], [8], [9]], pa.list_(pa.int8()))}), tmp_path / "b")
    stages = {
        "a": table(tmp_path, "a", v=[[1, 2], None, [3]]) | {"fields": ["v"]},
        "b": stage("parquet", tmp_path / "b"),
        "mix": {"type": "concat", "inputs": ["a", "b"]},
    }

    def after(*more):
        spec = chain(*more)["stages"]
        return {"stages": stages | spec | {"s0": spec["s0"] | {"input": "mix"}}}

    assert exactly(column(after(PAIRS))) == exactly([[[1, 2], None], [[3], [7]], [[8], [9]]])
    found = column(after(KEEP, PAIRS, typed("int64", pad={"v": -1})))
    assert [each.tolist() for each in found] == [[[1, 2], [3, -1]], [[7], [8]], [[9]]]


def test_a_function_gets_lists_whatever_lies_beside_a_row(tmp_path):
    source = table(tmp_path, "a", v=[[1], None, [2]])
    mapped = {"type": "map", "fn": f"{__name__}:kinds", "writes": ["kind"]}
    assert column(chain(source, KEEP, mapped), "kind") == ["list", "list"]


@pytest.mark.parametrize("seed", range(3))
def test_filtered_ids_pack_as_clean_ones_with_no_python_values(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(compressed, "CHUNK", 400)
    monkeypatch.setattr(arrow, "to_python", None)
    ids = [None if rng.random() < 0.1 else [n] * rng.randrange(9) for n in range(200)]
    keep = {"type": "filter", "field": "input_ids", "min": 0}
    rest = {"type": "pack", "length": 16}, PAIRS, {"type": "collate", "keep": ["input_ids"]}
    clean = table(tmp_path, "clean", input_ids=[each for each in ids if each is not None])
    assert run(chain(table(tmp_path, "a", input_ids=ids), keep, *rest)) == run(chain(clean, *rest))
