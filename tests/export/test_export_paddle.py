import io
import pickle
import struct

import numpy as np
import pytest
from PIL import Image
from support.exporting import checksums, export, files, manifest
from support.helpers import chain, run
from support.transforming import functions

BOTH = "--output", "train", "--output", "test"
SIZES = [(40, 20), (18, 54), (9, 9)]


def write_images(folder, counts):
    """Each image is a gradient of its own, so that a swap or a wrong crop shows."""
    for at, (name, count) in enumerate(counts.items()):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            width, height = SIZES[number % 3]
            pixels = np.empty((height, width, 3), np.uint8)
            pixels[..., 0] = np.linspace(0, 200, width)
            pixels[..., 1:] = 70 * at, 20 * number
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


def job(tmp_path, test=None, **options):
    write_images(tmp_path / "train", {"dog": 8, "cat": 4, "eel": 4})
    write_images(tmp_path / "test", test or {"cat": 1, "dog": 2, "eel": 1})
    folders = {
        n: {"type": "image_folder", "path": str(tmp_path / n), **options} for n in ("train", "test")
    }
    mixed = {"type": "stratify", "input": "images", "key": "label", "batch_size": 4}
    return {"stages": {"images": folders["train"], "train": mixed, "test": folders["test"]}}


def pixels(data, side=None):
    image = Image.open(io.BytesIO(data)).convert("RGB")
    size = [round(each * side / min(image.size)) for each in image.size] if side else image.size
    return np.asarray(image.resize(size), float)


def loaded(path):
    return pickle.loads(path.read_bytes())


def test_the_classic_job_writes_batches_lists_labels_and_the_mean(tmp_path):
    spec, out = job(tmp_path), tmp_path / "out"
    export(tmp_path, spec, "paddle", *BOTH, "--image-size", 16, "--rows-per-file", 12)
    assert set(files(out)) == {
        *("train_batch_000", "train_batch_001", "test_batch_000", "train.list", "test.list"),
        *("labels.pkl", "batches.meta", "manifest.json"),
    }
    assert (out / "train.list").read_text() == f"{out}/train_batch_000\n{out}/train_batch_001"
    assert loaded(out / "labels.pkl") == {"cat": 0, "dog": 1, "eel": 2}
    for name in ("train", "test"):
        batches = [loaded(path) for path in sorted(out.glob(f"{name}_batch_*"))]
        images, labels = ([v for batch in batches for v in batch[k]] for k in ("images", "labels"))
        expected = run(spec, output=name)
        assert labels == [row["label"] for row in expected]
        for image, row in zip(images, expected, strict=True):
            assert image.startswith(b"\xff\xd8")
            assert np.abs(pixels(image) - pixels(row["image"], 16)).mean() < 4
        ours = run(chain({"type": "pickle_batches", "path": str(out / f"{name}.list")}))
        assert ours == [{"images": a, "labels": b} for a, b in zip(images, labels, strict=True)]

    crops = []
    for row in run(spec, output="train"):
        image = pixels(row["image"], 16)
        top, left = ((size - 16) // 2 for size in image.shape[:2])
        crops.append(image[top : top + 16, left : left + 16].transpose(2, 0, 1))
    meta = loaded(out / "batches.meta")
    mean = meta.pop("data_mean")
    assert mean.dtype == np.int32
    assert mean.tolist() == np.mean(crops, axis=0).astype(int).ravel().tolist()
    assert meta == {"image_size": 16, "mean_image_size": 16, "num_classes": 3, "color": True}


def test_a_lost_batch_is_mended_with_the_same_mean(tmp_path):
    args = job(tmp_path), "paddle", *BOTH, "--image-size=8", "--rows-per-file=5"
    export(tmp_path, *args)
    before = checksums(tmp_path / "out")
    (tmp_path / "out" / "train_batch_001").unlink()
    export(tmp_path, *args)
    assert checksums(tmp_path / "out") == before


def test_classes_that_differ_are_named_before_anything_is_written(tmp_path):
    spec = job(tmp_path, {"cat": 1, "dog": 1, "fox": 1})
    result = export(tmp_path, spec, "paddle", *BOTH, code=1)
    assert 'only "images" has eel; only "test" has fox' in result.stderr
    assert not (tmp_path / "out").exists()


def test_pinned_classes_let_a_split_lack_one(tmp_path):
    spec = job(tmp_path, {"dog": 1}, classes=["eel", "dog", "cat"])
    export(tmp_path, spec, "paddle", *BOTH, "--image-size=8")
    assert loaded(tmp_path / "out" / "labels.pkl") == {"eel": 0, "dog": 1, "cat": 2}
    assert loaded(tmp_path / "out" / "test_batch_000")["labels"] == [1]


@pytest.mark.parametrize("last", [7, 8])
def test_list_files_give_their_own_labels_which_must_agree(tmp_path, last):
    write_images(tmp_path, {"any": 2})
    (tmp_path / "a.txt").write_text("any/0.png 3\nany/1.png 7\n")
    (tmp_path / "b.txt").write_text(f"any/0.png {last}\nany/1.png 3\n")
    stages = {
        n: {"type": "image_folder", "path": p} for n, p in [("train", "a.txt"), ("test", "b.txt")]
    }
    result = export(tmp_path, {"stages": stages}, "paddle", *BOTH, code=int(last == 8))
    if last == 8:
        assert 'only "train" has 7; only "test" has 8' in result.stderr
    else:
        assert loaded(tmp_path / "out" / "test_batch_000")["labels"] == [7, 3]


def test_a_damaged_image_is_named_or_left_out(tmp_path):
    spec = job(tmp_path)
    (tmp_path / "train" / "cat" / "2.png").write_bytes(b"not an image")
    assert "cat/2.png" in export(tmp_path, spec, "paddle", *BOTH, code=1).stderr
    export(tmp_path, spec, "paddle", *BOTH, "runner.on_error=skip")
    assert len(loaded(tmp_path / "out" / "train_batch_000")["images"]) == 15
    assert manifest(tmp_path / "out")["outputs"]["train"]["skipped"] == 1


def test_postscript_named_as_an_image_is_never_opened(tmp_path):
    # Pillow would hand it to Ghostscript, which runs it.
    spec = job(tmp_path)
    (tmp_path / "train" / "cat" / "2.png").write_bytes(
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\nshowpage\n"
    )
    assert "UnidentifiedImageError" in export(tmp_path, spec, "paddle", *BOTH, code=1).stderr


def test_a_16_bit_image_is_scaled_and_not_clipped(tmp_path):
    (tmp_path / "a" / "cat").mkdir(parents=True)
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(tmp_path / "a" / "cat" / "0.png")
    export(tmp_path, chain({"type": "image_folder", "path": "a"}), "paddle", "--image-size=8")
    (image,) = loaded(tmp_path / "out" / "s0_batch_000")["images"]
    assert (pixels(image) == 100).all()


def test_batches_can_be_exported_again_at_another_size(tmp_path):
    export(tmp_path, job(tmp_path), "paddle", "--output=test", "--image-size=16")
    again = chain({"type": "pickle_batches", "path": "out"})
    export(tmp_path, again, "paddle", "--image-size=4", to="small")
    batch = loaded(tmp_path / "small" / "s0_batch_000")
    assert batch["labels"] == [0, 1, 1, 2]
    assert [min(pixels(image).shape[:2]) for image in batch["images"]] == [4] * 4


def of_pixels(folder, image):
    source = f"""
        import numpy as np, torch
        from PIL import Image
        RGB = np.arange(0, 240, 2, dtype="u1").reshape(5, 8, 3)
        rows = lambda: [dict(image={image}, label=0)]
    """
    module = functions(folder, source)
    return chain({"type": "python", "target": f"{module.__name__}:rows"}), module.RGB


@pytest.mark.parametrize(
    ("image", "part"),
    [
        ("torch.tensor(RGB).permute(2, 0, 1)", np.s_[:]),
        ("RGB[None, ..., 0]", np.s_[..., :1]),
        ("RGB", np.s_[:]),
        ("Image.fromarray(RGB[:3])", np.s_[:3]),
    ],
)
def test_pixels_are_taken_as_decode_takes_them(tmp_path, image, part):
    spec, whole = of_pixels(tmp_path, image)
    export(tmp_path, spec, "paddle", "--image-size", len(whole[part]))
    (written,) = loaded(tmp_path / "out" / "s0_batch_000")["images"]
    assert np.abs(pixels(written) - whole[part]).max() < 6


@pytest.mark.parametrize("image", ["RGB / 255", "RGB.T[:, :0]", "[[1], [1, 2]]", "'a.png'"])
def test_what_is_no_image_is_an_error(tmp_path, image):
    spec, _ = of_pixels(tmp_path, image)
    assert "or pixels of uint8" in export(tmp_path, spec, "paddle", code=1).stderr


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize(("count", "shape"), [(1, (16, 8, 3)), (100, (8, 16, 3))])
def test_an_image_is_turned_by_its_tag_unless_that_is_damaged(tmp_path, count, shape):
    exif = b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, count, 6, 0, 0)
    (tmp_path / "a" / "cat").mkdir(parents=True)
    Image.new("RGB", (16, 8)).save(tmp_path / "a" / "cat" / "0.jpg", exif=exif)
    export(tmp_path, chain({"type": "image_folder", "path": "a"}), "paddle", "--image-size=8")
    (image,) = loaded(tmp_path / "out" / "s0_batch_000")["images"]
    assert pixels(image).shape == shape
