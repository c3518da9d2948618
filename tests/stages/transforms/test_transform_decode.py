import gzip
import hashlib
import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support.damage import capped, mutations
from support.helpers import chain, plain, run
from support.media import decode, distance, npy, one, photo, pixels, saved, tar, wav
from support.transforming import batch, column, jsonl, tiny_tokenizer

import feedline


@pytest.mark.parametrize(
    ("name", "size", "mean"),
    [
        ("pil_sample_cmyk.jpg", (100, 100), [30, 5, 7]),
        ("hopper_gray.jpg", (128, 128), [85, 85, 85]),
        ("pil123p.png", (150, 162), [21, 20, 2]),
        ("pil123rgba.png", (150, 162), [21, 20, 3]),
        ("hopper.gif", (128, 128), [90, 80, 95]),
        ("hopper.webp", (128, 128), [90, 80, 96]),
        ("hopper.bmp", (128, 128), [90, 80, 95]),
        ("hopper_orientation_3.jpg", (128, 128), [90, 80, 95]),
        ("Landscape_6.jpg", (1200, 1800), [98, 116, 134]),
    ],
)
def test_real_images_give_their_known_means(tmp_path, samples, name, size, mean):
    rows = jsonl(tmp_path / "a.jsonl", [{"image": name}])
    for options, shape in (({}, size), ({"resize": [20, 30]}, (20, 30))):
        (found,) = feedline.load(chain(rows, decode("image", base=f"{samples}/images", **options)))
        assert found["image"].shape == (3, *shape)
        assert found["image"].float().mean((1, 2)).tolist() == pytest.approx(mean, abs=2)


def test_a_real_16_bit_image_is_scaled_and_not_clipped(tmp_path, samples):
    data = (samples / "images" / "16_bit_binary.pgm").read_bytes()
    wanted = np.frombuffer(data[-4000:], ">u2").reshape(1, 100, 20) / 257
    assert np.abs(one(tmp_path, "pgm", data, channels=1).numpy() - wanted).max() <= 0.51


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "F"])
def test_every_mode_gives_the_channels_asked_for(tmp_path, mode):
    image = wanted = photo(9, 6).convert("L" if mode in ("I;16", "F") else mode)
    if mode in ("I;16", "F"):
        values = np.asarray(image)
        image = Image.fromarray(
            values / np.float32(255) if mode == "F" else values * np.uint16(257)
        )
    data = saved(image, "TIFF")
    assert torch.equal(one(tmp_path, "img", data), pixels(wanted))
    for channels in (1, 4):
        assert one(tmp_path, "img", data, channels=channels, resize=4).shape == (channels, 4, 6)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_images_are_turned_upright(tmp_path, kind):
    values = []
    for turn in range(1, 9):
        (exif := Image.Exif())[0x0112] = turn
        values.append(saved(photo(96, 64), kind, exif=exif))
    upright = [ImageOps.exif_transpose(Image.open(io.BytesIO(each))) for each in values]
    (whole,) = feedline.load(chain(tar(tmp_path, "img", *values), decode("img"), batch(8)))
    small = feedline.load(chain(tar(tmp_path, "img", *values), decode("img", resize=16)))
    for found, sample, wanted in zip(whole["img"], small, upright, strict=True):
        assert torch.equal(found, pixels(wanted))
        wanted = wanted.resize((wanted.width // 4, wanted.height // 4), Image.Resampling.BILINEAR)
        assert distance(sample["img"], pixels(wanted)).mean() < 4


def test_resize_and_centre_crop_match_pillow(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 100, 3), np.uint8))
    wanted = pixels(noise.resize((40, 24), Image.Resampling.BILINEAR))
    assert distance(one(tmp_path, "png", saved(noise), resize=24), wanted).max() <= 2
    found = one(tmp_path, "png", saved(noise), resize=24, center_crop=[20, 10])
    assert distance(found, wanted[:, 2:22, 15:25]).max() <= 2
    found = one(tmp_path, "png", saved(noise), center_crop=[64, 100])
    assert torch.equal(found[:, 2:62], pixels(noise)) and not found[:, :2].any()


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 3), (8, 8), (17, 5), (33, 70)])
def test_resizing_gives_the_very_bytes_that_torch_gives(tmp_path, size):
    rng, values = np.random.default_rng(size), []
    for at in range(96):
        shape = *rng.integers(1, rng.choice([4, 20, 120]), 2), 3
        # Weights that add up to over one must not make white wrap round to black.
        noise = rng.integers(255 * (at % 5 == 0), 256, shape, np.uint8)
        (exif := Image.Exif())[0x0112] = at % 8 + 1
        values.append(saved(Image.fromarray(noise), exif=exif))
    found = feedline.load(chain(tar(tmp_path, "png", *values), decode("png", resize=list(size))))
    for sample, value in zip(found, values, strict=True):
        given = pixels(ImageOps.exif_transpose(Image.open(io.BytesIO(value))))[None]
        wanted = torch.nn.functional.interpolate(given, size, mode="bilinear", antialias=True)
        assert torch.equal(sample["png"], wanted[0])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_a_jpeg_decodes_exactly_as_in_pillow(tmp_path, options):
    data = saved(photo(101, 67), "JPEG", **options)
    assert torch.equal(one(tmp_path, "jpg", data), pixels(Image.open(io.BytesIO(data))))


def test_random_crops_and_flips_follow_the_sample_and_the_epoch(tmp_path):
    source = tar(tmp_path, "jpg", *[saved(photo(256, 256), "JPEG", quality=95)] * 40)
    stage = decode("jpg", random_resized_crop=32, scale=[0.25, 0.25], ratio=[1, 1], flip=True)
    threads = torch.get_num_threads()
    with feedline.load(chain(source, stage, batch(40), runner={"workers": 0})) as loader:
        (first,), (second,) = loader, loader
    other = feedline.load(chain({**source, "shuffle": True}, stage, runner={"workers": 3}))
    assert all(torch.equal(s["jpg"], first["jpg"][int(s["__key__"])]) for s in other)
    assert not torch.equal(first["jpg"], second["jpg"]) and torch.get_num_threads() == threads
    images = first["jpg"].float()
    across, down = (
        images[:, 0, 16, -1] - images[:, 0, 16, 0],
        images[:, 1, -1, 9] - images[:, 1, 0, 9],
    )
    assert (across.abs() - 124).abs().max() < 8 and (down - 124).abs().max() < 8
    assert 8 < (across < 0).sum() < 32 and images[:, 1, 0, 0].std() > 20


def test_cached_pixels_can_be_cropped_at_random_afterwards(tmp_path):
    source, flip = tar(tmp_path, "png", *[saved(photo(8, 6))] * 20), decode("png", flip=True)
    with pytest.raises(feedline.SpecError, match="random draws"):
        run(chain(source, flip, {"type": "cache"}))
    found = run(chain(source, decode("png", resize=[6, 8]), {"type": "cache"}, flip, batch(20)))
    wanted = pixels(photo(8, 6))
    assert {str(each) for each in found[0]["png"]} == {
        str(each.tolist()) for each in (wanted, wanted.flip(2))
    }


def test_real_audio_gives_its_known_samples(tmp_path, samples):
    names = ["stereo.wav", "mono_c0.wav", "LJ002-0020.wav", "2412-153948-0000.flac"]
    rows = jsonl(tmp_path / "a.jsonl", [{"audio": f"{samples}/audio/{name}"} for name in names])
    found = list(feedline.load(chain(rows, decode("audio", mono=False))))
    pcm = [(each["audio"] * 32768).numpy().astype("<i2") for each in found]
    assert [each.shape for each in pcm] == [(8000, 2), (4000, 1), (33949, 1), (186560, 1)]
    assert [each["audio_sample_rate"] for each in found] == [8000, 8000, 22050, 16000]
    assert [int(each.sum()) for each in pcm[:3]] == [255992000, 7998000, 3451]
    assert hashlib.md5(pcm[3].tobytes()).hexdigest() == "5f641f92d4059f1cad5d601b35b4af38"


def test_real_lists_of_speech_lead_to_their_known_samples(samples):
    def sounds(kind, path, field):
        found = feedline.load(chain({"type": kind, "path": str(samples / path)}, decode(field)))
        return sorted((len(each[field]), int((each[field] * 32768).long().sum())) for each in found)

    assert sounds("kaldi", "kaldi/wenet", "audio") == [(68496, 6555), (139680, -185533)]
    assert sounds("jsonl", "manifests/nemo_an4/an4_val.json", "audio_filepath") == [
        *[(11200, 4452), (12800, 23920), (12800, 32386), (12800, 76494), (12800, 82154)],
        *[(12800, 109994), (14400, 13380), (16000, 73446), (19200, 264588), (20800, 160280)],
    ]


def test_audio_is_cut_by_offset_mixed_down_and_padded(tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(np.arange(80)[:, None] * [1, 3], rate=10))
    cuts = [{"offset": 1, "duration": 0.3}, {"offset": 7.8, "duration": 5}]
    rows = jsonl(tmp_path / "a.jsonl", [{"audio_filepath": "a.wav", **each} for each in cuts])
    (found,) = feedline.load(chain(rows, decode("audio_filepath", to="audio"), batch(2)))
    assert (found["audio"] * 32768).tolist() == [[20, 22, 24], [156, 158, 0]]
    assert found["audio_length"].tolist() == [3, 2] and "audio_filepath" not in found


def test_a_duration_alone_cuts_only_when_asked(tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(np.ones((80, 1)), rate=10))
    rows = jsonl(tmp_path / "a.jsonl", [{"audio": "a.wav", "duration": 2, "start": 9}])
    assert len(run(chain(rows, decode("audio")))[0]["audio"]) == 80
    assert len(run(chain(rows, decode("audio", duration="duration")))[0]["audio"]) == 20
    with pytest.raises(feedline.DataError, match="9 s, is past the audio's end, 8 s"):
        run(chain(rows, decode("audio", offset="start")))


def test_resampling_keeps_a_tone(tmp_path):
    def tone(rate):
        return np.sin(np.arange(rate) * 2 * np.pi * 440 / rate) / 2

    found = one(tmp_path, "wav", wav(tone(8000)[:, None] * 32768), sample_rate=22050)
    assert (
        found.dtype == torch.float32 and np.abs(found.numpy() - tone(22050))[500:-500].max() < 1e-3
    )


def test_json_text_npy_and_gzip(tmp_path):
    assert one(tmp_path, "json.gz", gzip.compress(b'\xef\xbb\xbf{"a": [1]}')) == {"a": [1]}
    assert (
        one(tmp_path, "txt", "né".encode("utf-16")) == one(tmp_path, "txt", "né".encode()) == "né"
    )
    assert one(tmp_path, "cls", b"7\n") == 7
    values = np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    assert one(tmp_path, "npy", npy(values)).tolist() == values.tolist()
    assert one(tmp_path, "png.gz", gzip.compress(saved(photo(3, 2)))).shape == (3, 2, 3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "utf-32-be"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    assert one(tmp_path, "txt", "a né".encode(encoding)) == "a né"
    assert one(tmp_path, "json", '"né"'.encode(encoding)) == "né"
    source = tar(tmp_path, "txt", "ab".encode(encoding))
    tokens = {**tiny_tokenizer(tmp_path / "tokenizer"), "field": "txt"}
    assert run(chain(source, tokens))[0]["input_ids"] == [97, 98]


def test_a_hugging_face_struct_holds_bytes_or_a_path(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    photo(4, 2).save(tmp_path / "é 1.png")
    values = [{"bytes": saved(photo(4, 2)), "path": "gone.png"}, {"bytes": None, "path": "é 1.png"}]
    pq.write_table(pa.table({"image": values}), tmp_path / "a.parquet")
    rows = {"type": "parquet", "path": str(tmp_path / "a.parquet")}
    found = run(chain(rows, decode("image"), batch(2)))
    assert column(found, "image") == [pixels(photo(4, 2)).tolist()] * 2


def test_only_a_remote_manifest_leads_to_its_server(tmp_path, web):
    (web.folder / "a.wav").write_bytes(wav(np.ones((5, 1))))
    local = jsonl(tmp_path / "a.jsonl", [{"audio": f"{web.url}/a.wav"}])
    with pytest.raises(feedline.DataError, match="never opened"):
        run(chain(local, decode("audio")))
    assert not web.requests
    remote = {**jsonl(web.folder / "a.jsonl", [{"audio": "a.wav"}]), "path": f"{web.url}/a.jsonl"}
    assert len(run(chain(remote, decode("audio")))[0]["audio"]) == 5


def test_a_password_in_base_or_a_signature_in_a_path_is_not_shown(tmp_path, web):
    rows = jsonl(tmp_path / "a.jsonl", [{"audio": "absent.wav"}])
    base = web.url.replace("://", "://me:hunter2@")
    signed = jsonl(tmp_path / "b.jsonl", [{"audio": f"{base}/absent.wav?sig=hunter2"}])
    for source in rows, signed:
        with pytest.raises(feedline.DataError, match=r"absent\.wav.* does not exist") as caught:
            run(chain(source, decode("audio", base=base)))
        assert "hunter2" not in str(caught.value)


def test_a_servers_failure_is_not_cached_as_a_bad_sample(web):
    (web.folder / "a.wav").write_bytes(wav(np.ones((5, 1))))
    rows = jsonl(web.folder / "a.jsonl", [{"audio": "a.wav"}], storage_options={"retries": 0})
    stages = {**rows, "path": f"{web.url}/a.jsonl"}, decode("audio"), {"type": "cache"}
    spec = chain(*stages, runner={"on_error": "skip"})
    web.fault = lambda request: 503 if request.path.endswith(".wav") else None
    with pytest.raises(feedline.DataError, match="503"):
        feedline.load(spec)
    web.fault = lambda request: None
    assert len(run(spec)[0]["audio"]) == 5


def test_kaldi_segments_are_cut_from_their_recording(tmp_path):
    (tmp_path / "r.wav").write_bytes(wav(np.arange(80)[:, None], rate=10))
    (tmp_path / "wav.scp").write_text("r r.wav\n")
    (tmp_path / "segments").write_text("a r 0 0.2\nb r 3 3.3\n")
    found = feedline.load(chain({"type": "kaldi", "path": str(tmp_path)}, decode("audio")))
    assert [(each["audio"] * 32768).tolist() for each in found] == [[0, 1], [30, 31, 32]]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("http://127.0.0.1:9/a.wav?key=secret", "URL, and those in data are never opened"),
        ("touch ran |", "shell command"),
        ("absent.wav", "absent.wav does not exist in"),
        ("/dev/zero", "does not exist"),
        (None, "it is null"),
    ],
)
def test_a_path_that_is_no_file_is_refused(tmp_path, value, message):
    rows = jsonl(tmp_path / "a.jsonl", [{"audio": value}, {"audio": "x"}])
    with pytest.raises(feedline.DataError, match=f"row 0 of .*{message}") as caught:
        run(chain(rows, decode("audio")))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("jpg", b"<html>404</html>", "not an image.*<html>"),
        ("jpg", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        ("jpg", saved(photo(99, 99), "JPEG")[:-300], "damaged"),
        ("wav", wav(np.ones((99, 1)))[:-50], "cut short"),
        ("wav", b"RIFF", "cannot be decoded"),
        ("json", b"{", "not JSON"),
        ("json", b"[" * 100_000, "nested too deeply"),
        ("txt", b"\xff", "not UTF-8"),
        ("txt", gzip.compress(b"abc")[:-3], "gzip data is damaged"),
        ("npy", npy(np.array([{}])), "pickled objects"),
        ("npy", npy(np.ones(9))[:-1], "cut short"),
        ("npy", npy(np.ones(9)) * 2, "holds several"),
        ("npy", npy(np.ones(1)).replace(b"<f8", b"2f4"), "damaged NumPy header"),
        ("npy", npy(np.array(["a"]))[:-1] + b"\xff", "not Unicode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("full_stack")
def test_a_damaged_value_names_its_row_and_cause(tmp_path, name, value, message):
    with pytest.raises(feedline.DataError, match=f'row 0 of .*a.tar.*"{name}".*{message}'):
        one(tmp_path, name, value)


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(photo(24, 18), kind, exif=exif)


MUTATED = {
    "jpg": (turned("JPEG"), {}),
    "small.jpg": (turned("JPEG"), {"random_resized_crop": 4}),
    "png": (turned("PNG"), {"resize": 5, "channels": 1}),
    "tif": (turned("TIFF"), {"center_crop": 5}),
    "ppm": (b"P5 2 2 65535 " + bytes(range(8)), {}),
    "wav": (wav(np.ones((9, 2))), {"mono": False}),
    "json": ('{"a": [1, 2.5e3, {"b": "\\u00e9"}]}'.encode("utf-16"), {}),
    "txt.gz": (gzip.compress("n\u00e9".encode() * 9, mtime=0), {}),
    "npy": (npy(np.arange(6, dtype=">i2").reshape(2, 3)), {}),
    "text.npy": (npy(np.array(["a", "\u00e9b"])), {}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MUTATED)
def test_mutated_values_are_decoded_or_refused_with_a_cause(tmp_path, name):
    data, options = MUTATED[name]
    options = {**options, "max_pixels": 10**6} if name[-3:] in "jpg png tif ppm" else options
    values = [data, *mutations(data, int(os.environ.get("FEEDLINE_MUTATIONS", "150")))]
    spec = chain(tar(tmp_path, name, *values), decode(name, **options), runner={"workers": 0})
    refused = 0
    with feedline.load(spec) as loader:
        next(iter(loader))
        with capped():
            for at, value in enumerate(values):
                loader.seek(at)
                try:
                    plain(next(iter(loader)))
                except feedline.DataError as error:
                    # Anything else is an exception that the decoder did not foresee.
                    assert f'cannot decode "{name}"' in str(error), value
                    refused += 1
    assert 0 < refused < len(values)


def test_a_damaged_image_is_replaced_by_filler(tmp_path):
    source = tar(tmp_path, "png", b"no", saved(photo(5, 4)))
    (found,) = feedline.load(chain(source, decode("png"), batch(2), runner={"on_error": "skip"}))
    assert found["is_filler"].tolist() == [True, False] and found["png"].shape == (2, 3, 4, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field": "data"}, 'say what "data" holds'),
        ({"field": "jpg", "sample_rate": 8000}, "sample_rate is for as: audio"),
        ({"field": "jpg", "resize": 8, "random_resized_crop": 8}, "takes the place"),
        ({"field": "jpg", "as": "smell"}, "audio"),
        ({"field": "jpeg"}, 'did you mean "jpg"'),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises(feedline.SpecError, match=message):
        run(chain(tar(tmp_path, "jpg", b""), {"type": "decode", **options}))


@pytest.mark.slow
def test_values_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    def png(side):
        data = bytearray(saved(photo(1, 1)))
        data[16:24] = struct.pack(">II", side, side)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
        return bytes(data)

    cases = [
        ("png", png(12_000), {}, "max_pixels"),
        ("png", png(60_000), {}, "max_pixels"),
        ("png", saved(photo(60_000, 1)), {"resize": 256}, "max_pixels"),
        ("txt", gzip.compress(bytes(1 << 24), 9) * 200, {}, "unpacks to over 256 MiB"),
        ("wav", wav(np.ones((100_000, 1)), rate=1), {"sample_rate": 48_000}, "the limit"),
    ]
    specs = []
    for at, (name, value, options, _) in enumerate(cases):
        (folder := tmp_path / str(at)).mkdir()
        specs.append(
            chain(tar(folder, name, value), decode(name, **options), runner={"workers": 0})
        )
    code = f"""
import resource, feedline, torch
loaders = [feedline.load(spec) for spec in {specs!r}]
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1500 << 20),) * 2)
for loader in loaders:
    try:
        list(loader)
    except feedline.DataError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert [case[3] in line for case, line in zip(cases, lines, strict=True)] == [True] * 5, lines


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_an_orientation_tag_whose_values_are_missing_turns_nothing(tmp_path, kind):
    empty = b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, 0x0112, 3, 100, 5000, 0)
    values = [saved(photo(24, 18), kind, **tag) for tag in ({}, {"exif": empty})]
    measure = {"type": "measure", "field": "img"}
    clean, tagged = run(chain(tar(tmp_path, "img", *values), measure, decode("img")))
    assert (tagged["width"], tagged["height"], tagged["img"]) == (24, 18, clean["img"])
