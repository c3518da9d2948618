"""Labels stay labels and move with their image; a field may hold several values, or none."""

import io
import pickle
import struct
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, PngImagePlugin
from support.helpers import chain, run
from support.media import decode, one, photo, pixels, saved, tar, wav
from support.tables import write_mds
from support.transforming import batch, jsonl

import feedline

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")


def palette(values):
    image = Image.fromarray(np.array(values, np.uint8), "P")
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    return image


def chunk(name, content):
    return struct.pack(">I", len(content)) + name + content + zlib.crc32(name + content).to_bytes(4)


def grey_png(depth, line):
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 4, 1, depth, 0, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"\0" + line))
    return b"\x89PNG\r\n\x1a\n" + head + body + chunk(b"IEND", b"")


def shard(folder, *samples):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for at, sample in enumerate(samples):
            for name, value in sample.items():
                member = tarfile.TarInfo(f"{at}.{name}")
                member.size = len(value)
                archive.addfile(member, io.BytesIO(value))
    return {"type": "webdataset", "path": str(folder / "a.tar")}


def of(values, dtype):
    return Image.fromarray(np.array([values], dtype))


STORED = {
    "palette": (saved(palette([[0, 1, 2, 255]])), [0, 1, 2, 255]),
    "transparent palette": (saved(palette([[0, 1, 2, 3]]), transparency=0), [0, 1, 2, 3]),
    "16 bits": (saved(of([0, 1, 2, 200], "u2")), [0, 1, 2, 200]),
    "32 bits": (saved(of([0, -1, 2, 2**30], "i4"), "TIFF"), [0, -1, 2, 2**30]),
    "floats": (saved(of([0, 1, 2, 300], "f4"), "TIFF"), [0, 1, 2, 300]),
    "1 bit": (grey_png(1, b"\x50"), [0, 1, 0, 1]),
    "2 bits": (grey_png(2, b"\x1b"), [0, 1, 2, 3]),
    "4 bits": (grey_png(4, b"\x01\x2f"), [0, 1, 2, 15]),
    "pgm up to 20": (b"P5 4 1 20 \0\1\2\x14", [0, 1, 2, 20]),
    "pgm up to 999": (b"P2 4 1 999 0 1 2 998", [0, 1, 2, 998]),
    "grey in colour": (saved(of([0, 1, 2, 9], "u1").convert("RGBA")), [0, 1, 2, 9]),
}


@pytest.mark.parametrize("name", STORED)
def test_a_mask_is_its_stored_integers(tmp_path, name):
    data, wanted = STORED[name]
    found = one(tmp_path, "png", data, **{"as": "mask"})
    assert found.dtype == torch.int64 and found.tolist() == [wanted]


def test_a_mask_is_resized_to_the_nearest_label_and_padded_with_no_class(tmp_path):
    image = palette(np.random.default_rng(0).choice([0, 7, 255], (15, 21)))
    wanted = np.asarray(image.resize((7, 31), Image.Resampling.NEAREST))
    assert one(tmp_path, "mask", saved(image), resize=[31, 7]).tolist() == wanted.tolist()
    found = one(tmp_path, "mask", saved(palette([[1, 2]])), center_crop=[1, 4])
    assert found.tolist() == [[-100, 1, 2, -100]]


def test_a_mask_in_colour_needs_channels(tmp_path):
    with pytest.raises(feedline.DataError, match=r"in colour.*channels: 3"):
        one(tmp_path, "mask", saved(photo(4, 3)))
    found = one(tmp_path, "mask", saved(photo(4, 3)), channels=3)
    assert found.tolist() == pixels(photo(4, 3)).tolist()


@pytest.mark.parametrize(
    ("values", "dtype", "wanted"),
    [
        ([0, 1, 2, 200], "u2", [0, 0, 0, 1]),
        ([0, 1, 2, 65535], "u2", [0, 0, 0, 255]),
        ([0, 900, 2000, 3000], "f4", [0, 255, 255, 255]),
    ],
)
def test_values_that_are_lost_in_eight_bits_are_told_of(tmp_path, values, dtype, wanted):
    with pytest.warns(feedline.FeedlineWarning, match="(?s)lost-depth.*row 0.*as: mask"):
        found = one(tmp_path, "img", saved(of(values, dtype), "TIFF"), channels=1)
    assert found.tolist() == [[wanted]]


def test_no_real_image_is_told_of(tmp_path, samples):
    files = [each.read_bytes() for each in (samples / "images").iterdir()]
    assert len(run(chain(tar(tmp_path, "img", *files), decode("img", resize=4)))) == len(files)


@pytest.mark.parametrize("scale", [1, 2])
def test_masks_get_their_images_own_crop_and_flip(tmp_path, scale):
    x, y = np.meshgrid(*[np.linspace(0, 255, 256 // scale)] * 2)
    sample = {"jpg": saved(photo(256, 256), "JPEG", quality=95)}
    sample |= {"x.png": saved(palette(x)), "y.png": saved(palette(y))}
    source, options = shard(tmp_path, *[sample] * 16), {"random_resized_crop": 32, "flip": True}
    (found,) = feedline.load(
        chain(source, decode("jpg", masks=["x.png", "y.png"], **options), batch(16))
    )
    assert found["x.png"].shape == (16, 32, 32) and found["x.png"].dtype == torch.int64
    assert (found["jpg"][:, 0] - found["x.png"]).abs().max() <= 8
    assert (found["jpg"][:, 1] - found["y.png"]).abs().max() <= 8
    assert 0 < (found["x.png"][:, 0, 0] > found["x.png"][:, 0, -1]).sum() < 16
    (alone,) = feedline.load(chain(source, decode("jpg", **options), batch(16)))
    assert torch.equal(alone["jpg"], found["jpg"])


def test_an_image_and_a_mask_that_are_flipped_apart_are_told_of(tmp_path):
    source = shard(tmp_path, {"jpg": saved(photo(4, 3)), "mask": saved(palette([[1]]))})
    with pytest.warns(feedline.FeedlineWarning, match=r"(?s)unpaired-mask.*masks: \[mask\]"):
        run(chain(source, decode("jpg", flip=True), decode("mask", flip=True)))


@pytest.mark.parametrize("upright", [True, False])
def test_a_mask_follows_an_image_that_lies_on_its_side(tmp_path, upright):
    (exif := Image.Exif())[0x0112] = 6
    red = np.asarray(photo(6, 4))[..., 0]
    mask = saved(palette(np.rot90(red, -1) if upright else red))
    source = shard(tmp_path, {"png": saved(photo(6, 4), exif=exif), "mask": mask})
    (found,) = run(chain(source, decode("png", masks=["mask"])))
    assert found["mask"] == found["png"][0] and len(found["mask"]) == 6


def test_a_mask_of_another_shape_is_a_bad_sample(tmp_path):
    source = shard(tmp_path, {"png": saved(photo(8, 8)), "mask": saved(palette([[1] * 8] * 4))})
    with pytest.raises(feedline.DataError, match='"mask": a mask of 8 x 4 does not fit'):
        run(chain(source, decode("png", masks=["mask"])))


@pytest.mark.parametrize("cached", [[], [{"type": "cache"}]])
def test_masks_are_batched_as_their_images_are_and_never_padded(tmp_path, cached):
    samples = [
        {"png": saved(photo(4, height)), "mask": saved(palette([[1] * 4] * height))}
        for height in (2, 2, 2, 3)
    ]
    stages = shard(tmp_path, *samples), decode("png", masks=["mask"]), *cached, batch(2)
    alike, unlike = feedline.load(chain(*stages))
    assert alike.keys() == unlike.keys() == {"__key__", "png", "mask"}
    assert alike["mask"].shape == (2, 2, 4)
    assert [each.shape for each in unlike["mask"]] == [(2, 4), (3, 4)]


def test_an_image_is_read_whatever_its_metadata(tmp_path):
    (notes := PngImagePlugin.PngInfo()).add_text("prompt", "a" * (2 << 20), zip=True)
    image, jpeg = photo(5, 4), saved(photo(5, 4), "JPEG")
    plain = saved(image)
    for data in (
        saved(image, pnginfo=notes),
        saved(image, icc_profile=bytes(2 << 20)),
        plain[:-12] + chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2 << 20))) + plain[-12:],
        plain[:33] + chunk(b"tEXt", b"a\0b")[:-1] + b"?" + plain[33:],
        plain[:33] + chunk(b"eXIf", b"MM\0*\0") + plain[33:],
    ):
        assert torch.equal(one(tmp_path, "png", data), pixels(image))
    broken = jpeg[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + jpeg[2:]
    assert torch.equal(one(tmp_path, "jpg", broken), one(tmp_path, "jpg", jpeg))
    with pytest.raises(feedline.DataError, match="damaged"):
        one(tmp_path, "png", saved(image, pnginfo=notes)[:-30])


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 2}])
def test_a_jpeg_that_lacks_only_its_end_mark_is_whole(tmp_path, options):
    noise = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)
    data = saved(Image.fromarray(noise), "JPEG", **options)
    assert torch.equal(one(tmp_path, "jpg", data[:-2]), one(tmp_path, "jpg", data))
    cuts = [data[:end] for end in range(len(data) - 5, 600, -37)]
    stages = tar(tmp_path, "jpg", data, *cuts), decode("jpg"), batch(99)
    (found,) = feedline.load(chain(*stages, runner={"on_error": "skip", "max_errors": 99}))
    assert found["is_filler"].tolist() == [False] + [True] * len(cuts)


def test_the_first_field_that_is_not_null_is_decoded(tmp_path):
    small, large = saved(photo(2, 2)), saved(photo(3, 3))
    source = shard(tmp_path, {"jpg": small}, {"png": large}, {"png": large, "jpg": small})
    stage = decode(["jpg", "png", "webp"], to="image")
    found = run(chain(source, stage))
    assert [len(each["image"][0]) for each in found] == [2, 3, 2]
    assert found[0].keys() == {"__key__", "image"}
    with pytest.raises(feedline.DataError, match=r'row 1 .*"jpg" or "png": it is null'):
        run(chain(shard(tmp_path, {"jpg": small, "png": large}, {"txt": b""}), stage))


def test_optional_keeps_null_and_always_gives_a_list(tmp_path):
    image = {"png": saved(photo(2, 2))}
    source = shard(tmp_path, image, image, {"wav": wav(np.ones((3, 1)))}, image)
    stages = decode("png", optional=True, resize=[4, 4]), decode("wav", optional=True), batch(2)
    full, holed = feedline.load(chain(source, *stages))
    assert [each.shape for each in full["png"]] == [(3, 4, 4)] * 2 and type(full["png"]) is list
    assert holed["png"][0] is None and torch.equal(holed["png"][1], full["png"][0])
    assert (full["wav"], holed["wav_sample_rate"]) == ([None, None], [8000, None])


@pytest.mark.parametrize("options", [{}, {"center_crop": [2, 3]}])
@pytest.mark.parametrize("cached", [[], [{"type": "cache"}]])
def test_a_list_of_images_gives_a_list_of_tensors(tmp_path, options, cached):
    photo(3, 2).save(tmp_path / "a.png")
    counts = [2, 0, 0, 0, 1, 1]
    rows = jsonl(tmp_path / "a.jsonl", [{"images": ["a.png"] * count} for count in counts])
    found = list(feedline.load(chain(rows, decode("images", **options), *cached, batch(2))))
    assert [list(each) for each in found] == [["images"]] * 3
    lists = [images for each in found for images in each["images"]]
    assert [len(each) for each in lists] == counts and {type(each) for each in lists} == {list}
    assert all(torch.equal(image, pixels(photo(3, 2))) for each in lists for image in each)


def test_lists_in_parquet_hold_bytes_or_structs(tmp_path):
    data = saved(photo(3, 2))
    columns = {"png": [[data, data]], "images": [[{"bytes": data, "path": None}] * 2]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    source = {"type": "parquet", "path": str(tmp_path / "a.parquet")}
    (found,) = run(chain(source, decode("png"), decode("images")))
    assert found["png"] == found["images"] == [pixels(photo(3, 2)).tolist()] * 2


def test_lists_of_images_pair_with_lists_of_masks_and_other_kinds_are_lists_too(tmp_path):
    photo(9, 2).save(tmp_path / "a.png")
    palette(np.asarray(photo(9, 2))[..., 0]).save(tmp_path / "m.png")
    (tmp_path / "a.wav").write_bytes(wav(np.full((2, 1), 16384)))
    row = {"image": ["a.png"] * 12, "m": ["m.png"] * 12, "wav": ["a.wav"], "json": ["[1]", "2"]}
    stages = decode("image", masks=["m"], flip=True), decode("wav"), decode("json")
    (found,) = run(chain(jsonl(tmp_path / "a.jsonl", [row]), *stages))
    assert [image[0] for image in found["image"]] == found["m"]
    assert {mask[0][0] for mask in found["m"]} == {0, 255}
    assert (found["wav"], found["wav_sample_rate"]) == ([[0.5, 0.5]], [8000])
    assert found["json"] == [[1], 2]
    with pytest.raises(feedline.DataError, match="a mask for each image"):
        run(chain(jsonl(tmp_path / "b.jsonl", [{**row, "m": ["m.png"]}]), *stages))


@pytest.mark.parametrize("encoding", ["jpeg_array", "list[jpeg]", "list[png]", "list[pil]"])
def test_mds_lists_of_images_are_lists_of_files(tmp_path, encoding):
    images = [photo(3, 2), photo(4, 5)]
    files = items = [saved(each, "JPEG" if "jpeg" in encoding else "PNG") for each in images]
    if encoding == "list[pil]":
        items = [struct.pack("<III", *each.size, 3) + b"RGB" + each.tobytes() for each in images]
    head = struct.pack("<III", 2, *map(len, items))
    value = bytes(4 * (encoding != "jpeg_array")) + head + b"".join(items)
    write_mds(tmp_path, {"images": (encoding, None)}, [[{"images": value}, {"images": value[:-1]}]])
    source = {"type": "mds", "path": str(tmp_path)}
    samples = iter(feedline.load(chain(source, decode("images"))))
    assert [each.tolist() for each in next(samples)["images"]] == [
        pixels(Image.open(io.BytesIO(each))).tolist() for each in files
    ]
    with pytest.raises(feedline.DataError, match="is damaged: its 2 images take"):
        next(samples)
    if encoding != "list[pil]":
        assert next(iter(feedline.load(chain(source))))["images"] == files


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field": ["jpg", "png"]}, "needs to"),
        ({"field": ["jpg", "wav"], "to": "x"}, "say what"),
        ({"field": "jpg", "masks": ["jpg"]}, "other fields"),
        ({"field": "jpg", "masks": ["seg"]}, 'needs the field "seg"'),
        ({"field": "jpg", "as": "mask", "masks": ["seg"]}, "masks is for as: image"),
    ],
)
def test_options_for_masks_and_lists_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises(feedline.SpecError, match=message):
        run(chain(tar(tmp_path, "jpg", b""), {"type": "decode", **options}))


@pytest.mark.parametrize("shape", [(2, 5), (1, 2, 5), (2, 5, 1)])
@pytest.mark.parametrize("dtype", ["i8", "f4"])
def test_a_mask_that_is_an_array_is_those_labels_and_can_be_measured(tmp_path, shape, dtype):
    labels = np.arange(10).reshape(2, 5) * 100
    np.savez(tmp_path / "a.npz", mask=labels.reshape(1, *shape).astype(dtype))
    stages = {"type": "measure", "field": "mask"}, decode("mask", **{"as": "mask"})
    found = run(chain({"type": "arrays", "path": str(tmp_path / "a.npz")}, *stages))
    assert found == [{"mask": labels.tolist(), "height": 2, "width": 5}]


@pytest.mark.parametrize(
    ("value", "told"),
    [
        (np.eye(6, dtype=int)[None, [5] * 5].repeat(2, 0), "a stack of masks"),
        (np.full((2, 2), 0.5), "holds fractions"),
        (np.full((2, 2), 2**63, np.uint64), "a mask is int64"),
        (np.ones((1, 1, 2, 2)), r"shape \(1, 1, 2, 2\) is not a mask"),
        ([[1], [1, 2]], "rows differ in length"),
    ],
)
def test_an_array_that_is_not_one_mask_is_refused(tmp_path, value, told):
    (tmp_path / "batch").write_bytes(pickle.dumps({"mask": [value]}))
    source = {"type": "pickle_batches", "path": str(tmp_path / "batch")}
    with pytest.raises(feedline.DataError, match=told):
        run(chain(source, decode("mask", **{"as": "mask"})))
