"""Parquet and Arrow in blocks give what their index gives."""

import datetime
import decimal
import itertools
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.blocks import Streamed, check, good_rows
from support.helpers import plain
from support.tables import PACKERS, write

from feedline.errors import DataError

N = range(9)
TABLE = pa.table(
    {
        "id": pa.array(N, pa.int32()),
        "text": [None if n == 4 else "é" * n for n in N],
        "kind": pa.array(["ab"[n % 2] for n in N]).dictionary_encode(),
        "ids": pa.array([list(range(n % 4)) for n in N], pa.list_(pa.uint16())),
        "pair": pa.array([[n, 0.5] for n in N], pa.list_(pa.float32(), 2)),
        "maybe": [None if n % 3 == 0 else n for n in N],
        "flag": [n % 2 == 0 for n in N],
        "nested": [{"a": [str(n)], "b": None if n % 2 else b"x"} if n else None for n in N],
        "map": pa.array([[("k", n)] * (n % 2) for n in N], pa.map_(pa.string(), pa.int8())),
        "when": [datetime.datetime(2020, 1, 1 + n) for n in N],
        "price": [decimal.Decimal(n) for n in N],
        "nothing": [None] * len(N),
    }
)


def parquet(path, table, **options):
    pq.write_table(pa.table(table), path, **options)
    return path


def test_parquet_gives_its_indexed_rows(tmp_path):
    paths = [parquet(tmp_path / "a", TABLE[:0]), parquet(tmp_path / "b", TABLE, row_group_size=4)]
    paths.append(write(tmp_path / "c", PACKERS["gz"](paths[1].read_bytes())))
    assert len(check("parquet", paths, sizes=(1, 120, 10**6))) == 18
    assert len(check("parquet", paths, sizes=[9], fields=["text", "id"])) == 18
    assert set(Streamed("parquet", paths, fields=["z"]).fields) == set(TABLE.column_names)


@pytest.mark.parametrize("value", [[None] * 5, [{"id": None, "name": "f"}] * 5])
def test_a_map_may_hold_what_is_always_null(tmp_path, value):
    rows = [[(key, value) for key in "abc"[: n % 4]] if n != 5 else None for n in N]
    maps = pa.array(rows, pa.map_(pa.string(), pa.scalar(value).type))
    path = parquet(tmp_path / "a", {"map": maps}, row_group_size=4)
    for size in 1, 12, 10**6:
        assert Streamed("parquet", path, size).column("map") == plain(rows)


def test_row_groups_tile_the_file(tmp_path):
    path = parquet(tmp_path / "a", TABLE, row_group_size=4)
    sections = [each for _, each in Streamed("parquet", path).sections()]
    assert [each.first_row for each in sections] == [0, 4, 8]
    assert [each.start for each in sections] == [0, *(each.stop for each in sections[:-1])]
    assert sections[-1].stop == path.stat().st_size


def test_blocks_depend_on_the_chosen_values_and_not_on_how_they_are_stored(tmp_path):
    table = {"text": ["abc"] * 10, "ids": pa.array([[1, 2]] * 10, pa.list_(pa.int32()))}
    one = parquet(tmp_path / "a", {**table, "other": ["x" * 99] * 10})
    two = parquet(tmp_path / "b", table, use_dictionary=False, compression="zstd")
    for size, counts in {36: [3, 3, 3, 1], 37: [4, 4, 2]}.items():
        found = [
            Streamed("parquet", each, size, fields=list(table)).blocks() for each in (one, two)
        ]
        assert [block.count for block in found[0]] == counts
        assert [block.digest for block in found[0]] == [block.digest for block in found[1]]
    assert len({b.digest for b in Streamed("parquet", parquet(one, TABLE), 1).blocks()}) == 9


def test_a_later_file_is_converted_or_refused(tmp_path):
    first = parquet(tmp_path / "a", {"x": pa.array([1], pa.int32())})

    def after(table):
        return Streamed("parquet", [first, parquet(tmp_path / "b", table)])

    stream = after({"x": [2, 2**40, None, 3], "y": [1] * 4})
    assert (stream.column("x"), list(stream.bad())) == ([1, 2, 3], [1, 2])
    assert stream.blocks()[1].unknown == ["y"]
    assert after({"x": [4.0, 2.0**31, np.nan]}).column("x") == [1, 4]
    with pytest.raises(DataError, match='b: field "x" is text here, but int32 in the first file'):
        after({"x": ["1"]}).blocks()
    with pytest.raises(DataError, match='b has no field "x"'):
        after({"y": [1]}).blocks()


@pytest.mark.parametrize(
    "damage", [lambda d: d[:-9], lambda d: d[:4] + bytes(40) + d[44:], lambda d: b""]
)
def test_damaged_parquet_stops_the_stream(tmp_path, damage):
    good = parquet(tmp_path / "a", TABLE)
    with pytest.raises(DataError, match="b cannot be read as Parquet"):
        Streamed("parquet", [good, write(tmp_path / "b", damage(good.read_bytes()))]).blocks()


def test_only_the_chosen_columns_are_downloaded_in_few_requests(web, cache):
    rng = random.Random(0)
    table = {"id": range(4000), "text": [rng.randbytes(500) for _ in range(4000)]}
    size = parquet(web.folder / "a.parquet", table, row_group_size=100).stat().st_size
    assert Streamed("parquet", f"{web.url}/a.parquet", fields=["id"]).column("id") == list(
        range(4000)
    )
    assert web.sent < size / 15
    stream = Streamed("parquet", f"{web.url}/a.parquet", fields=["text"])
    web.forget()
    assert stream.column("text") == table["text"]
    assert len(web.gets) <= 3
    assert not [each for each in cache.rglob("*") if each.is_file()]


def test_a_huge_row_group_is_read_a_piece_at_a_time(web):
    table = {"x": np.random.default_rng(0).integers(0, 2**62, 2_000_000)}
    parquet(web.folder / "a.parquet", table, row_group_size=10**7, compression="none")
    stream = Streamed("parquet", f"{web.url}/a.parquet", 90_000)
    (opened,) = stream.sections()
    web.forget()
    blocks = list(itertools.islice(stream.source.blocks_of(*opened), 2))
    assert web.sent < 5_000_000
    found = blocks[1].read(good_rows(blocks[1]), None)["x"].flat()
    assert found.tolist() == table["x"][10_000:20_000].tolist()


def test_real_parquet(samples):
    for path in sorted((samples / "parquet").glob("*.parquet")):
        check("parquet", path, sizes=[100_000])


def ipc(path, table, new, pack=bytes, rows=4, **options):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return write(path, pack(sink.getvalue().to_pybytes()))


@pytest.mark.parametrize("pack", [bytes, PACKERS["zst"]])
@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_gives_its_indexed_rows_in_blocks_that_ignore_its_batches(tmp_path, new, pack):
    for table in TABLE, TABLE.select(["id", "text", "ids"]):
        paths = [ipc(tmp_path / "a", table[:0], new, pack), ipc(tmp_path / "b", table, new, pack)]
        assert len(check("arrow", paths, sizes=[table.num_columns * 15])) == 9
    other = ipc(tmp_path / "c", table, new, rows=1, compression="lz4")
    found = [[b.digest for b in Streamed("arrow", each, 30).blocks()] for each in (paths, other)]
    assert found[0] == found[1]
    assert len(found[0]) > 2


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_an_arrow_bookmark_goes_straight_to_its_batch(web, new):
    path = ipc(web.folder / "a.arrow", pa.table({"x": np.arange(400_000)}), new, rows=1000)
    blocks = Streamed("arrow", path, 45_000).blocks()
    stream = Streamed("arrow", f"{web.url}/a.arrow", 45_000)
    (opened,) = stream.sections()
    web.forget()
    assert next(stream.source.blocks_of(*opened, blocks[60].next)).digest == blocks[61].digest
    assert web.sent < path.stat().st_size / 4
    with pytest.raises(DataError, match="cannot be read as Arrow"):
        Streamed("arrow", write(path, path.read_bytes()[:-5000])).blocks()


def test_real_saved_datasets(samples):
    for state in sorted((samples / "hf_disk").rglob("state.json")):
        assert check("arrow", state.parent, sizes=[20_000])


def test_a_file_that_is_listed_anew_is_not_read_by_its_old_footer(tmp_path):
    stream = Streamed("parquet", path := parquet(tmp_path / "a", {"x": [1]}))
    parquet(path, {"x": [2, 3]})
    with pytest.raises(DataError, match="changed"):
        stream.blocks()
    del stream.source.finder
    stream.units = stream.source.units()
    assert stream.column("x") == [2, 3]


def test_parquet_from_a_server_without_ranges_is_right_and_warned_of(web, caplog):
    values = np.random.default_rng(0).integers(0, 2**62, 240_000)
    parquet(web.folder / "a.parquet", {"x": values}, row_group_size=60_000)
    web.ranges = False
    assert Streamed("parquet", f"{web.url}/a.parquet").column("x") == values.tolist()
    assert "ignores range requests" in caplog.text


@pytest.mark.parametrize("nulls", [0, 1])
def test_a_later_file_whose_vectors_have_other_sizes_has_bad_rows(tmp_path, nulls):
    first = parquet(tmp_path / "a", {"x": pa.array([[1, 2]], pa.list_(pa.int64(), 2))})
    later = parquet(tmp_path / "b", {"x": [[3], [4, 5], [6, 7, 8], *[None] * nulls]})
    stream = Streamed("parquet", [first, later])
    assert stream.column("x") == [[1, 2], [4, 5]]
    assert list(stream.bad()) == [0, 2, *[3] * nulls]
