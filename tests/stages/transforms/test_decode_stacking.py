import io
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageOps
from support.helpers import chain
from support.media import decode, pixels, saved, tar
from support.transforming import batch, jsonl

import feedline


def noise(rng, height, width):
    (exif := Image.Exif())[0x0112] = int(rng.integers(1, 9))
    return saved(Image.fromarray(rng.integers(256, size=(height, width, 3), dtype="u1")), exif=exif)


def by_torch(value, side, kept, flip):
    given = pixels(ImageOps.exif_transpose(Image.open(io.BytesIO(value))))
    size = [side * each // min(given.shape[1:]) for each in given.shape[1:]]
    (made,) = torch.nn.functional.interpolate(given[None], size, mode="bilinear", antialias=True)
    down, across = (max(want - have, 0) for want, have in zip(kept, size, strict=True))
    made = torch.nn.functional.pad(made, (across // 2, -(-across // 2), down // 2, -(-down // 2)))
    top, left = (round((have - want) / 2) for want, have in zip(kept, made.shape[1:], strict=True))
    made = made[:, top : top + kept[0], left : left + kept[1]]
    return made.flip(2) if flip else made


@pytest.mark.parametrize("flip", [0.0, 1.0])
@pytest.mark.parametrize(
    ("side", "kept"), [(16, [16, 16]), (21, [9, 18]), (12, [1, 1]), (12, [13, 5]), (9, [4, 14])]
)
def test_a_batch_holds_each_picture_resized_cropped_and_flipped(tmp_path, side, kept, flip):
    rng = np.random.default_rng(side)
    # Some need no resizing or need a border, and the large ones are not resized all at once.
    sizes = [(side, side + 3), (450, 420), (1, 2), *rng.integers(2, 60, (7, 2))] * 4
    values = [noise(rng, *size) for size in sizes]
    stage = decode("png", resize=side, center_crop=kept, flip=flip)
    (found,) = feedline.load(chain(tar(tmp_path, "png", *values), stage, batch(len(values))))
    assert torch.equal(found["png"], torch.stack([by_torch(v, side, kept, flip) for v in values]))


def test_pictures_before_and_after_a_list_are_resized_too(tmp_path):
    rng = np.random.default_rng(0)
    first, *inner, last = (noise(rng, 30, 40) for _ in range(4))
    for name, value in zip("abcd", (first, *inner, last), strict=True):
        (tmp_path / name).write_bytes(value)
    source = jsonl(tmp_path / "rows.jsonl", [{"png": "a"}, {"png": ["b", "c"]}, {"png": "d"}])
    (found,) = feedline.load(chain(source, decode("png", resize=8, center_crop=8), batch(3)))
    wanted = [by_torch(each, 8, (8, 8), False).tolist() for each in (first, *inner, last)]
    one, several, other = found["png"]
    assert [each.tolist() for each in (one, *several, other)] == wanted


@pytest.mark.parametrize("listed", [False, True])
def test_large_pictures_are_not_all_alive_at_their_full_size(tmp_path, listed):
    values = [saved(Image.new("RGB", (600, 500)))] * 64
    pq.write_table(pa.table({"png": [values] if listed else values}), tmp_path / "a.parquet")
    source = {"type": "parquet", "path": str(tmp_path / "a.parquet")}
    with feedline.load(chain(source, decode("png", resize=[8, 8]), batch(64))) as loader:
        list(loader)
        tracemalloc.start()
        try:
            list(loader)
            _, most = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert most < 8 * (600 * 500 * 4)
