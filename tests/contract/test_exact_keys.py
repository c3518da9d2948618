"""Stages that go by a field's values see what Python would, wherever the field comes from."""

import datetime
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import chain, run, table
from support.plugins import plugin
from support.transforming import functions, jsonl, mapping, python

import feedline

pytestmark = pytest.mark.filterwarnings("ignore:.*must run on every sample")

CODE = """
import numpy as np, torch

def rows(text):
    return [{"id": at, "v": v} for at, v in enumerate(eval(text))]

def look(sample, values):
    return {"v": values[sample["id"]]}
"""
# Each has neighbours that are one float, and the last two have keys with the same low 64 bits.
POOLS = {
    "unsigned": [2**63 + 1, 2**63 + 2, 2**60 + 1, 2**60 + 2, 5],
    "both signs": [2**64 - 1, 2**63 + 2, 2**63 + 1, -1, 5],
    "wide": [2**70, 2**70 + 1, 2**71, 0, 1],
}


@pytest.fixture
def code(tmp_path):
    return functions(tmp_path, CODE)


def parquet(folder, values, kind=None):
    columns = {"id": range(len(values)), "v": pa.array(values, kind)}
    pq.write_table(pa.table(columns), folder / "v.parquet")
    return {"type": "parquet", "path": str(folder / "v.parquet")}


def ids(*stages):
    return [each["id"] for each in run(chain(*stages))]


@pytest.fixture(
    params=[(pool, origin) for pool in POOLS for origin in ("jsonl", "map", "cache", "decimal")]
    + [("unsigned", "uint64")],
    ids=" ".join,
)
def keyed(request, tmp_path, code):
    """The distinct keys, the key of each row, and the stages that give those as "v"."""
    pool, origin = POOLS[request.param[0]], request.param[1]
    values = random.Random(1).sample(pool * 3, 3 * len(pool))
    if origin == "jsonl":
        return pool, values, [table(tmp_path, "rows", v=values)]
    if origin == "uint64":
        return pool, values, [parquet(tmp_path, values, pa.uint64())]
    if origin == "decimal":
        return pool, values, [parquet(tmp_path, list(map(Decimal, values)), pa.decimal128(38))]
    looks = mapping(code, "look", writes=["v"], args={"values": values})
    stages = [table(tmp_path, "rows", n=range(len(values))), looks]
    return pool, values, stages + [{"type": "cache"}] * (origin == "cache")


def test_filters_tell_large_integers_apart(tmp_path, keyed):
    pool, values, stages = keyed
    chosen = [pool[1], pool[-1]]
    (tmp_path / "bad.txt").write_text(f"{pool[1]}\n")
    for options, holds in [
        ({"field": "v", "values": chosen}, lambda v: v in chosen),
        ({"where": f"v == {pool[1]}"}, lambda v: v == pool[1]),
        ({"where": "v % 2 == 1"}, lambda v: v % 2 == 1),
        ({"field": "v", "exclude": str(tmp_path / "bad.txt")}, lambda v: v != pool[1]),
    ]:
        expected = [at for at, v in enumerate(values) if holds(v)]
        assert ids(*stages, {"type": "filter", **options}) == expected, options


def test_groups_tell_large_integers_apart(keyed):
    pool, values, stages = keyed
    groups = ids(*stages, {"type": "group_batch", "key": "v", "size": 99})
    expected = [[at for at, v in enumerate(values) if v == key] for key in pool]
    assert sorted(map(sorted, groups)) == sorted(expected)
    first = ids(*stages, {"type": "blend_by", "key": "v"})[: len(pool)]
    assert {values[at] for at in first} == set(pool)


@pytest.mark.parametrize("held", [slice(1), slice(1, 3), slice(3, None), slice(None)], ids=str)
def test_a_join_tells_large_integers_apart(tmp_path, keyed, held):
    pool, values, stages = keyed
    join = {"type": "join", "other": "other", "key": "v", "missing": "drop"}
    spec = chain(*stages, join, output=f"s{len(stages)}")
    rows = [{"v": key, "text": str(key)} for key in pool[held]]
    spec["stages"]["other"] = jsonl(tmp_path / "other.jsonl", rows)
    assert [each["text"] for each in run(spec)] == [str(v) for v in values if v in pool[held]]


def test_large_integers_stay_whole_in_a_mix_with_floats_from_a_map(tmp_path, code):
    stages = {
        "whole": table(tmp_path, "whole", v=[2**60 + 1, 2**60 + 2]),
        "rows": table(tmp_path, "rows", n=[0]),
        "halves": mapping(code, "look", input="rows", writes=["v"], args={"values": [0.5]}),
        "mix": {"type": "concat", "inputs": ["whole", "halves"], "on_exhausted": "continue"},
        "kept": {"type": "filter", "input": "mix", "where": f"v == {2**60 + 2}"},
        "ids": {"type": "collate", "input": "kept", "keep": ["id"]},
    }
    assert run({"stages": stages}) == [{"id": 1}]


def test_a_bound_that_floats_round_is_warned_of(tmp_path):
    rows = table(tmp_path, "rows", v=[2**60 + 1, 2**60 + 2])
    with pytest.warns(feedline.FeedlineWarning, match=r"(?s)rounds its min.*where"):
        ids(rows, {"type": "filter", "field": "v", "min": 2**60 + 2})
    assert ids(rows, {"type": "filter", "where": f"v >= {2**60 + 2}"}) == [1]


def test_decimals_count_as_numbers(tmp_path):
    prices = [Decimal("0.10"), Decimal("2.50"), Decimal("7.00")]
    rows = parquet(tmp_path, prices)
    assert ids(rows, {"type": "filter", "field": "v", "values": [0.1, 7]}) == [0, 2]
    assert ids(rows, {"type": "filter", "field": "v", "min": 0.1, "max": 2.5}) == [0, 1]
    assert ids(rows, {"type": "filter", "where": "v * 2 > 4"}) == [1, 2]
    buckets = {"type": "bucketize", "length_field": "v", "budget": 7, "shuffle_batches": False}
    assert [each["v"] for each in run(chain(rows, buckets))] == [prices[:2], prices[2:]]


def test_a_list_that_can_name_no_value_does_not_pass_for_one_that_names_none(tmp_path):
    (tmp_path / "bad.txt").write_text("2024-01-02\n")
    excludes = {"type": "filter", "field": "v", "exclude": str(tmp_path / "bad.txt")}
    with pytest.raises(feedline.DataError, match='"v" holds a date, which no line'):
        ids(parquet(tmp_path, [datetime.date(2024, 1, 2)]), excludes)


@pytest.mark.parametrize("values", ["np.array(['a', 'bbbb', 'c'])", "[1, 2**70, 1]"])
def test_text_from_numpy_and_any_integer_have_a_length(code, values):
    buckets = {"type": "bucketize", "length_field": "v", "budget": 3, "too_long": "drop"}
    assert [sorted(each) for each in ids(python(code, "rows", values), buckets)] == [[0, 2]]


def test_a_time_is_not_a_length(code):
    rows = python(code, "rows", "np.array(['2024-01-02'], 'M8[D]')")
    with pytest.raises(feedline.DataError, match=r"row 0.*to serve as a length"):
        ids(rows, {"type": "bucketize", "length_field": "v", "budget": 3})


def test_a_tensor_is_tested_as_an_array_is(code):
    rows = python(code, "rows", "[torch.ones(2), 1, torch.ones(0), None]")
    assert ids(rows, {"type": "filter", "field": "v", "values": [1]}) == [1]
    assert ids(rows, {"type": "filter", "where": "v"}) == [0, 1]


def test_large_whole_decimals_stay_apart_in_a_column_with_decimal_places(tmp_path):
    rows = parquet(tmp_path, [Decimal(2**60 + 1), Decimal(2**60 + 2)], pa.decimal128(38, 18))
    assert ids(rows, {"type": "filter", "field": "v", "values": [2**60 + 1]}) == [0]
    assert sorted(ids(rows, {"type": "group_batch", "key": "v", "size": 2})) == [[0], [1]]


@pytest.mark.parametrize("texts", [["{", "1"], ["{", "{"]], ids=str)
def test_a_group_that_starts_with_filler_keeps_its_decimal(tmp_path, texts):
    columns = {"v": [Decimal("0.10")] * 2 + [Decimal("0.20")], "json": [*texts, "2"]}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    stages = [
        {"type": "parquet", "path": str(path)},
        {"type": "decode", "field": "json"},
        {"type": "group_batch", "key": "v", "size": 2},
    ]
    found = run(chain(*stages, runner={"on_error": "skip"}))
    assert sum(sum(each["is_filler"]) for each in found) == texts.count("{")
    assert sorted(each["v"] for each in found) == [Decimal("0.10"), Decimal("0.20")]


def test_decimals_that_are_one_float_stay_apart(tmp_path):
    close = [Decimal("0.5"), Decimal("0.500000000000000001"), Decimal("0.5")]
    rows = parquet(tmp_path, close, pa.decimal128(38, 18))
    assert ids(rows, {"type": "filter", "field": "v", "values": [0.5]}) == [0, 2]
    assert sorted(ids(rows, {"type": "group_batch", "key": "v", "size": 3})) == [[0, 2], [1]]


def test_a_plugin_plans_with_decimals_as_they_are_stored(tmp_path):
    seen = []

    def arrange(stage, step, window, key, last):
        seen[:] = stage.upstream.values(window, "v")
        return window

    looks = plugin(feedline.Windowed, asks=lambda _: ["v"], arrange=arrange)
    assert ids(parquet(tmp_path, [Decimal("0.10")]), looks) == [0]
    assert list(map(repr, seen)) == ["Decimal('0.10')"]
