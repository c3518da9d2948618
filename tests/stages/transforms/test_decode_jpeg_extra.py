"""The `jpeg` extra changes no pixel, and no verdict on a damaged file."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image

import feedline
from feedline.errors import DataError
from feedline.formats.media import images

pytest.importorskip("simplejpeg")


def jpeg(size, **options):
    noise = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.fixture
def both_ways(tmp_path, monkeypatch):
    """Decode a file with the extra and without. Each gives the pixels or the error's text."""
    (tmp_path / "rows.jsonl").write_text('{"jpg": "picture.jpg"}\n')

    def once(options):
        stages = {
            "rows": {"type": "jsonl", "path": str(tmp_path / "rows.jsonl")},
            "pixels": {"type": "decode", "input": "rows", "field": "jpg", **options},
            "batches": {"type": "batch", "input": "pixels", "size": 1},
        }
        try:
            with feedline.load({"stages": stages, "runner": {"workers": 0}}) as loader:
                return next(iter(loader))["jpg"][0].tolist()
        except DataError as error:
            return str(error)

    def decode(data, **options):
        (tmp_path / "picture.jpg").write_bytes(data)
        with monkeypatch.context() as patch:
            patch.setattr(images, "simplejpeg", None)
            plain = once(options)
        return once(options), plain

    return decode


@pytest.mark.parametrize("size", [(4, 4), (8, 9), (16, 17), (67, 75)])
@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_pixels_are_the_same_at_every_scale(both_ways, size, subsampling):
    for progressive, scale in itertools.product([False, True], [1, 2, 4, 8]):
        data = jpeg(size, subsampling=subsampling, progressive=progressive)
        fast, plain = both_ways(data, resize=[max(side // scale, 1) for side in size])
        assert isinstance(plain, list)
        assert fast == plain


def test_damaged_files_fare_the_same(both_ways):
    whole, rng = jpeg((24, 40)), np.random.default_rng(1)
    damaged = [whole[:-2], whole[:-100], whole[:-100] + b"\xff\xd9", whole + b"more"]
    for at in rng.integers(len(whole), size=60).tolist():
        damaged.append(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
    fast, plain = zip(*map(both_ways, damaged), strict=True)
    assert {type(each) for each in plain} == {list, str}
    assert fast == plain


@pytest.mark.parametrize("size", [(9, 300), (130, 171), (257, 90)])
def test_random_crops_are_the_same_for_bare_tagged_and_irregular_files(both_ways, size):
    (turned := Image.Exif())[0x0112] = 6
    bare = jpeg(size)
    for data in bare, jpeg(size, exif=turned), bare[:-2], bare[:-40] + b"\xff\xd9":
        for side in 4, 11, 30:
            fast, plain = both_ways(data, random_resized_crop=side, flip=0.5)
            assert isinstance(plain, list)
            assert fast == plain


def test_a_bare_file_with_too_many_pixels_is_refused_the_same(both_ways):
    fast, plain = both_ways(jpeg((20, 20)), max_pixels=399)
    assert "max_pixels" in plain
    assert fast == plain
