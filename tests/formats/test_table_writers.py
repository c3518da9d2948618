"""What Spark, pandas, Polars, `datasets` and the table formats write."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import json_lines
from support.tables import batch, refusal, rows, write

from feedline import FeedlineWarning


def parquet(path, *numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"n": numbers}), path)


def ipc(path, **columns):
    table = pa.table(columns)
    with pa.ipc.new_file(str(path), table.schema) as out:
        out.write_table(table)
    return path


def numbers(path, kind="parquet"):
    return [row["n"] for row in rows(kind, path)]


@pytest.mark.parametrize("pattern", ["", "/*", "/**/*.parquet"])
def test_what_a_job_leaves_behind_is_not_data(tmp_path, pattern):
    parquet(tmp_path / "part-0.parquet", 1)
    parquet(tmp_path / "_mine/part-0.parquet", 2)
    for folder in ("_temporary/0", "__magic_job-1", "_tmp.-ext-10000", "_change_data"):
        parquet(tmp_path / folder / "part-0.parquet", 9)
    write(tmp_path / "_SUCCESS", "")
    assert numbers(f"{tmp_path}{pattern}") == [2, 1]
    assert numbers(f"{tmp_path}/_temporary{pattern}") == [9]


def test_a_job_that_never_finished_is_refused(tmp_path):
    write(tmp_path / "_temporary/0/part-0.json", '{"n": 1}')
    assert "Run the writer again" in refusal("jsonl", tmp_path)


def test_what_map_has_cached_is_not_data(tmp_path):
    ipc(tmp_path / "squad-train.arrow", n=[1])
    ipc(tmp_path / "cache-0123456789abcdef_00000_of_00002.arrow", n=[9])
    assert numbers(tmp_path, "arrow") == numbers(tmp_path / "*.arrow", "arrow") == [1]
    assert numbers(tmp_path / "cache-*.arrow", "arrow") == [9]


def commit(table, version, *actions):
    write(table / f"_delta_log/{version:020}.json", json_lines(actions))


def add(path, **more):
    return {"add": {"path": path, **more}}


@pytest.fixture
def delta(tmp_path):
    for name, number in {"k=a b/1": 1, "k=a b/2": 2, "k=c/3": 3, "k=c/uncommitted": 4}.items():
        parquet(tmp_path / f"{name}.parquet", number)
    commit(tmp_path, 0, add("k=a%20b/1.parquet"), add("k=c/3.parquet"))
    commit(tmp_path, 1, add("k=a%20b/2.parquet"), {"remove": {"path": "k=a%20b/1.parquet"}})
    return tmp_path


def test_a_delta_table_gives_its_latest_version(delta):
    assert numbers(delta) == numbers(delta / "*/*.parquet") == [2, 3]
    assert numbers(delta / "k=c") == [3]
    assert numbers(delta / "k=a b/1.parquet") == [1]


def test_delta_tables_may_lie_in_folders_that_look_like_partitions(tmp_path):
    for number in (1, 2):
        parquet(tmp_path / f"v={number}/old.parquet", 9)
        parquet(tmp_path / f"v={number}/new.parquet", number)
        commit(tmp_path / f"v={number}", 0, add("new.parquet"))
    assert numbers(tmp_path) == [1, 2]


def test_a_delta_table_on_a_server_gives_its_latest_version(web):
    old, new = (f"part-0-{n:08}-0000-0000-0000-{n:012}.parquet" for n in (1, 2))
    parquet(web.folder / "t" / old, 1)
    parquet(web.folder / "t" / new, 2)
    commit(web.folder / "t", 0, add(new))
    assert numbers(f"{web.url}/t") == [2]


def test_a_delta_log_is_read_from_its_last_whole_checkpoint(delta):
    for old in (delta / "_delta_log").iterdir():
        old.unlink()
    commit(delta, 2, {"remove": {"path": "k=c/3.parquet"}})
    assert "lacks commits" in refusal("parquet", delta)
    files = pa.Table.from_pylist([add("k=a%20b/2.parquet"), add("k=c/3.parquet")])
    pq.write_table(files, delta / f"_delta_log/{1:020}.checkpoint.parquet")
    pq.write_table(files, delta / f"_delta_log/{2:020}.checkpoint.{1:010}.{2:010}.parquet")
    assert numbers(delta) == [2]


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (add("k=c/3.parquet", deletionVector={"cardinality": 1}), "deletion vectors"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "column mapping"),
        (add("lost.parquet"), "lists lost.parquet, which is not in its folder"),
        ({"add": {"size": 1}}, "lacks the key 'path'"),
    ],
)
def test_a_delta_table_that_its_files_do_not_describe_is_refused(delta, action, cause):
    commit(delta, 2, action)
    assert cause in refusal("parquet", delta)


def test_an_iceberg_table_is_read_only_while_all_its_files_are_current(tmp_path):
    def version(number, files, deletes=0):
        summary = {"total-data-files": str(files), "total-delete-files": str(deletes)}
        about = {"current-snapshot-id": 7, "snapshots": [{"snapshot-id": 7, "summary": summary}]}
        write(tmp_path / f"metadata/v{number}.metadata.json", json.dumps(about))

    parquet(tmp_path / "data/k=a/1.parquet", 1)
    parquet(tmp_path / "data/k=b/2.parquet", 2)
    version(9, files=2)
    assert (numbers(tmp_path), numbers(tmp_path / "data/k=b")) == ([1, 2], [2])
    for counts in ((1, 0), (2, 1)):
        version(10, *counts)
        assert "has deleted or replaced rows" in refusal("parquet", tmp_path)
    assert numbers([tmp_path / "data/k=b/2.parquet"]) == [2]


def test_a_hudi_table_is_told(tmp_path):
    parquet(tmp_path / "1f3a-0_0-25-34_20240102030405678.parquet", 1)
    with pytest.warns(FeedlineWarning, match="Hudi"):
        assert numbers(tmp_path) == [1]


def test_sparks_times_keep_their_year_and_impalas_their_nanoseconds(tmp_path):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 2, 0, 0, 0, 5), None]
    far = pa.table({"at": times, "nested": [{"all": [each]} for each in times]})
    fine = pa.table({"at": pa.array([1], pa.timestamp("ns"))})
    for name, table in {"far": far, "fine": fine}.items():
        pq.write_table(table, tmp_path / name, flavor="spark", store_schema=False)
    assert rows("parquet", tmp_path / "far") == far.to_pylist()
    assert rows("parquet", tmp_path / "far", fields=["nested"])[0] == {"nested": {"all": times[:1]}}
    assert np.datetime64(str(batch("parquet", tmp_path / "fine")["at"][0])).astype(int) == 1


def test_times_that_python_cannot_hold_come_back_at_any_depth(tmp_path):
    time = pa.timestamp("us")
    path = ipc(
        tmp_path / "a.arrow",
        day=pa.array([3_000_000], pa.date32()),
        nested=pa.array([{"all": [2**60, None]}], pa.struct({"all": pa.list_(time)})),
        pairs=pa.array([[("a", 2**60)]], pa.map_(pa.string(), time)),
    )
    far = np.datetime64(2**60, "us")
    assert batch("arrow", path) == {
        "day": [np.datetime64(3_000_000, "D")],
        "nested": [{"all": [far, None]}],
        "pairs": [[("a", far)]],
    }


def test_categories_from_polars_are_text(tmp_path):
    kinds = pa.DictionaryArray.from_arrays([1, None, 0], pa.array(["a", "b"], pa.string_view()))
    assert batch("arrow", ipc(tmp_path / "a.arrow", kind=kinds)) == {"kind": ["b", None, "a"]}


@pytest.mark.parametrize("axes", [[0, 1, 2], [2, 0, 1]])
@pytest.mark.parametrize("nulls", [0, 1])
def test_tensors_keep_their_axes_in_any_stored_order_and_beside_nulls(tmp_path, axes, nulls):
    stored = np.arange(48).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=axes)
    flat = pa.array([None] * nulls + stored.reshape(2, -1).tolist(), kind.storage_type)
    path = ipc(tmp_path / "a.arrow", v=pa.ExtensionArray.from_storage(kind, flat))
    meant = [each.transpose(axes).tolist() for each in stored]
    assert [row["v"] for row in rows("arrow", path)] == [None] * nulls + meant
