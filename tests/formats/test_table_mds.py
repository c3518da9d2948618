import bz2
import gzip
import io
import json
import pickle
import struct

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from support.tables import SKIP, batch, mds_shard, refusal, rows, write, write_mds

from feedline.formats.tables import mds

PACKED = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".br": lambda data: pa.compress(data, "brotli", asbytes=True),
    ".snappy": lambda data: pa.compress(data, "snappy", asbytes=True),
}
COLUMNS = {
    "any": ("ndarray", None),
    "blob": ("bytes", None),
    "fixed": ("ndarray:float32:1,2", 8),
    "id": ("int", 8),
    "input_ids": ("ndarray:uint16", None),
    "meta": ("json", None),
    "small": ("float16", 2),
    "spelled": ("str_int", None),
    "text": ("str", None),
}


def sample(n):
    """Return a sample's values, and their encodings."""
    square = np.full((n % 2 + 1,) * 2, n, np.int8)
    values = {
        "any": square.tolist(),
        "blob": b"\xff" * n,
        "fixed": [[n, 0.5]],
        "id": -n,
        "input_ids": [60000] * n,
        "meta": {"n": [n]},
        "small": n / 2,
        "spelled": 10**n,
        "text": "é" * n,
    }
    return values, {
        "any": bytes([9, 2 << 2, *square.shape]) + square.tobytes(),
        "blob": values["blob"],
        "fixed": struct.pack("<ff", n, 0.5),
        "id": struct.pack("<q", -n),
        "input_ids": struct.pack(f"<BB{n}H", 1 << 2, n, *values["input_ids"]),
        "meta": json.dumps(values["meta"]).encode(),
        "small": struct.pack("<e", n / 2),
        "spelled": str(10**n).encode(),
        "text": values["text"].encode(),
    }


VALUES, SAMPLES = map(list, zip(*map(sample, range(25)), strict=True))


@pytest.mark.parametrize("suffix", PACKED)
def test_every_encoding_reads_plain_or_compressed(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(mds, "_PART", 600)
    write_mds(tmp_path, COLUMNS, [SAMPLES[:9], [], SAMPLES[9:]], suffix, PACKED[suffix])
    for path in (tmp_path, tmp_path / "index.json", tmp_path / "shard.*"):
        assert rows("mds", path) == VALUES
    found = batch("mds", tmp_path, fields=["input_ids", "fixed"])
    assert found["attention_mask"].sum(1).tolist() == list(range(25))
    assert found["fixed"].shape == (25, 1, 2)


def test_a_shard_that_lies_there_packed_and_unpacked_is_read_once(tmp_path):
    write_mds(tmp_path, COLUMNS, [SAMPLES], ".gz", gzip.compress)
    write(tmp_path / "shard.00000.mds", mds_shard(COLUMNS, SAMPLES))
    assert rows("mds", tmp_path) == rows("mds", tmp_path / "shard.*") == VALUES


def test_datasets_in_subfolders_are_read_once_with_or_without_a_merged_index(tmp_path):
    write_mds(tmp_path / "a", COLUMNS, [SAMPLES[:2]])
    write_mds(tmp_path / "b", COLUMNS, [SAMPLES[2:3]])
    assert rows("mds", tmp_path) == VALUES[:3]
    shards = [
        {"format": "mds", "samples": count, "zip_data": None, "raw_data": {"basename": name}}
        for name, count in (("b/shard.00000.mds", 1), ("a/shard.00000.mds", 2))
    ]
    write(tmp_path / "index.json", json.dumps({"shards": shards}))
    assert rows("mds", tmp_path) == [VALUES[2], *VALUES[:2]]


def test_a_pickle_is_refused_when_read_and_the_other_fields_work(tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    columns = {"object": ("pkl", None), "text": ("str", None)}
    write_mds(tmp_path, columns, [[{"object": pickle.dumps(Planted()), "text": b"a"}]])
    assert "could run code" in refusal("mds", tmp_path)
    assert rows("mds", tmp_path, fields=["text"]) == [{"text": "a"}]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_bare_pixels_come_as_an_image_file(tmp_path, mode):
    pixels = bytes(range(6 * len(mode)))
    value = struct.pack("<III", 3, 2, len(mode)) + mode.encode() + pixels
    (row,) = rows("mds", write_mds(tmp_path, {"image": ("pil", None)}, [[{"image": value}]]))
    image = Image.open(io.BytesIO(row["image"]))
    assert (image.mode, image.size, image.tobytes()) == (mode, (3, 2), pixels)


def test_a_sample_whose_sizes_are_wrong_is_named_or_skipped_alone(tmp_path):
    shard = mds_shard({"text": ("str", None)}, [{"text": t} for t in (b"a", b"bb", b"c")])
    path = write(tmp_path / "a.mds", shard.replace(b"\2\0\0\0bb", b"\xff\xff\xff\xffbb"))
    assert f"{path}, sample 1: " in refusal("mds", path)
    assert rows("mds", path, SKIP) == [{"text": "a"}, {"text": "c"}]


def test_a_dataset_that_is_not_whole_is_refused(tmp_path):
    shard = write_mds(tmp_path, COLUMNS, [SAMPLES]) / "shard.00000.mds"
    write(shard, shard.read_bytes()[:-1])
    assert "cut short" in refusal("mds", tmp_path)
    write(shard, mds_shard(COLUMNS, SAMPLES[:3]))
    assert "has 3 samples, but index.json says 25" in refusal("mds", tmp_path)
    shard.unlink()
    assert "lists shard.00000.mds, which is missing" in refusal("mds", tmp_path)
