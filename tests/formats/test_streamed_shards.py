"""MDS and tar shards in blocks give what their index gives."""

import json
import struct
import tarfile

import pyarrow as pa
import pytest
from support.blocks import Streamed, check
from support.shards import members_of, tar_bytes
from support.tables import PACKERS, mds_shard, write, write_mds

from feedline.errors import DataError

COLUMNS = {"ids": ("ndarray:int16", None), "j": ("json", None), "n": ("int", 8), "s": ("str", None)}
ROWS = [
    {
        "ids": bytes([4, n]) + struct.pack(f"<{n}h", *range(n)),
        "j": json.dumps({"a": n}).encode(),
        "n": struct.pack("<q", n),
        "s": ("é" * n).encode(),
    }
    for n in range(1, 7)
]
SAMPLES = [
    {"__key__": f"d/{n}", "jpg": bytes([n]) * 300 * n, "cls": b"%d" % n, "json": b'{"w": 1.5}'}
    for n in range(6)
]


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("", bytes), (".zstd", PACKERS["zst"]), (".br", lambda d: pa.compress(d, "brotli", True))],
)
def test_mds_gives_its_indexed_rows(tmp_path, suffix, pack):
    write_mds(tmp_path, COLUMNS, [[], ROWS[:4], ROWS[4:]], suffix, pack)
    assert len(check("mds", tmp_path, sizes=(1, 70, 999))) == 6
    assert len(check("mds", tmp_path, sizes=[70], fields=["s"])) == 6
    assert [block.count for block in Streamed("mds", tmp_path, 73).blocks()] == [3, 1, 2]


def test_a_damaged_mds_value_is_a_bad_row_and_a_cut_shard_stops_the_stream(tmp_path):
    write_mds(tmp_path, COLUMNS, [ROWS[:1], [ROWS[1], {**ROWS[2], "ids": b"\4\7"}, ROWS[3]]])
    stream = Streamed("mds", tmp_path)
    assert stream.column("ids") == [[0], [0, 1], [0, 1, 2, 3]]
    assert "is damaged" in stream.bad()[1]
    for pack in bytes, PACKERS["gz"]:
        with pytest.raises(DataError, match="cut short"):
            Streamed("mds", write(tmp_path / "x/a.mds", pack(mds_shard(COLUMNS, ROWS)[:-1])))


def test_listing_a_remote_dataset_opens_no_shard_and_leaves_nothing(web, cache):
    write_mds(web.folder, COLUMNS, [ROWS[:4], ROWS[4:]])
    stream = Streamed("mds", web.url)
    assert not [each for each in web.gets if "00001" in each.path]
    assert stream.column("n") == [1, 2, 3, 4, 5, 6]
    assert not [each for each in cache.rglob("*") if each.is_file()]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("pack", [bytes, PACKERS["gz"], PACKERS["zst"]])
def test_tars_give_their_indexed_rows(tmp_path, pack, format):
    members = [("README", b"x"), *members_of(SAMPLES), ("é.jpg", b""), ("é.cls", b"x")]
    del members[7]
    paths = [write(tmp_path / "a", pack(tar_bytes([], format=format)))]
    paths.append(write(tmp_path / "b", pack(tar_bytes(members, format=format) * 2)))
    assert len(check("webdataset", paths, sizes=(1, 7000))) == 14
    columns = {"label": "cls", "w": "json.w"}
    assert len(check("webdataset", paths, sizes=[7000], columns=columns)) == 12


def test_a_tar_block_ends_with_a_sample(tmp_path):
    path = write(tmp_path / "a.tar", tar_bytes(members_of(SAMPLES)))
    for size, counts in {2560: [1] * 6, 2561: [2, 1, 1, 1, 1]}.items():
        assert [block.count for block in Streamed("webdataset", path, size).blocks()] == counts
    assert list(Streamed("webdataset", path, fields=["cls"]).fields) == ["cls"]


def test_scattered_members_and_damage_stop_the_stream(tmp_path):
    scattered = sorted(members_of(SAMPLES), key=lambda member: member[0][::-1])
    with pytest.raises(DataError, match="d/0 are not next to each other"):
        Streamed("webdataset", write(tmp_path / "a", tar_bytes(scattered)), 1).blocks()
    with pytest.raises(DataError, match="cut short"):
        Streamed("webdataset", write(tmp_path / "b", tar_bytes(members_of(SAMPLES))[:9216]))


def test_a_link_to_an_earlier_sample_is_a_bad_row_in_any_block(tmp_path):
    link = tarfile.TarInfo("b.jpg")
    link.type, link.linkname = tarfile.LNKTYPE, "a.jpg"
    path = write(tmp_path / "a.tar", tar_bytes([("a.jpg", b"x"), link]))
    for size in (1, 9999):
        assert "--hard-dereference" in Streamed("webdataset", path, size).bad()[1]


def test_real_shards(samples):
    assert check("mds", samples / "mds" / "mosaic-mix", sizes=[100_000])
    for path in sorted((samples / "webdataset").glob("*.t*")):
        assert check("webdataset", path, sizes=[100_000])
