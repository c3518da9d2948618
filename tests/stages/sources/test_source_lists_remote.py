"""The sources of arrays and of listed files, over HTTP and into `decode`."""

import pickle
import struct
import wave

import numpy as np
import pytest
import torch
from PIL import Image
from support.damage import read, refusal


@pytest.fixture
def site(web):
    values = np.arange(12).reshape(4, 3)
    for name in ("arrays", "shards", "batches", "images/cat", "images/dog", "speech"):
        (web.folder / name).mkdir(parents=True)
    np.savez(web.folder / "arrays/a.npz", x=values, turned=np.asfortranarray(values))
    np.savez_compressed(web.folder / "arrays/b.npz", x=values, turned=values)
    torch.save(torch.tensor(values).float(), web.folder / "shards/a_0-3.pt")
    (web.folder / "batches/data_batch_1").write_bytes(pickle.dumps({"x": values, "y": [b"a"] * 4}))
    for name, colour in [("cat/my 1.png", "red"), ("dog/1.png", "blue")]:
        Image.new("RGB", (1, 1), colour).save(web.folder / "images" / name)
    (web.folder / "images/list.txt").write_text("dog/1.png 4\n")
    with wave.open(str(web.folder / "speech/r.wav"), "wb") as out:
        out.setparams((1, 2, 100, 0, "NONE", ""))
        out.writeframes(np.arange(200, dtype="<i2").tobytes())
    (web.folder / "speech/wav.scp").write_text("r r.wav\n")
    (web.folder / "speech/segments").write_text("u r 0.5 0.53\n")
    (web.folder / "speech/feats.scp").write_text("u a.ark:2\n")
    (web.folder / "speech/a.ark").write_bytes(b"u \0BFM " + struct.pack("<bibif", 4, 1, 4, 1, 2))
    return web


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("arrays", "arrays"),
        ("tensor_shards", "shards"),
        ("pickle_batches", "batches"),
        ("image_folder", "images"),
        ("image_folder", "images/list.txt"),
    ],
)
def test_remote_files_read_as_local_ones_do(site, kind, path):
    assert read(kind, f"{site.url}/{path}") == read(kind, site.folder / path) != []


@pytest.mark.parametrize("remote", [False, True])
def test_decode_cuts_a_kaldi_segment_and_reads_listed_images(site, remote):
    root = site.url if remote else site.folder
    (row,) = read("kaldi", f"{root}/speech", {"type": "decode", "field": "audio", "as": "audio"})
    assert (np.ravel(row["audio"]) * 32768).tolist() == [50, 51, 52]
    assert row["feats"] == [[2]]
    found = read(
        "image_folder", f"{root}/images", {"type": "decode", "field": "image", "as": "image"}
    )
    assert [np.ravel(row["image"]).tolist() for row in found] == [[255, 0, 0], [0, 0, 255]]


def test_a_url_in_a_list_is_opened_only_under_base(site, tmp_path):
    (tmp_path / "list.txt").write_text(f"{site.url}/images/dog/1.png 0")
    (tmp_path / "feats.scp").write_text(f"u {site.url}/speech/a.ark:2")
    cases = [("image_folder", tmp_path / "list.txt"), ("kaldi", tmp_path)]
    for kind, path in cases:
        assert "only the data names" in refusal(kind, path)
    assert not site.requests
    for kind, path in cases:
        assert len(read(kind, path, base=site.url)) == 1


def test_a_password_in_a_folders_address_stays_out_of_messages_and_values(site):
    url = site.url.replace("://", "://me:s3cret@")
    assert "s3cret" not in refusal("image_folder", f"{url}/images", classes=["cat"])
    assert "s3cret" not in refusal("kaldi", f"{url}/images")
    assert (
        read("kaldi", f"{url}/speech", base=f"{url}/speech")[0]["audio"]
        == f"{site.url}/speech/r.wav"
    )
