"""`measure` gives what decoding would find, once, and the plan can use it."""

import json
import re
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import as_json, invoke
from support.commands import saved as saved_spec
from support.helpers import chain, plain, run
from support.media import decode, filmed, photo, recorded, saved, tar, wav, written
from support.transforming import batch, functions, jsonl, mapping

import feedline
from feedline.testing import check_stage

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")

NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, 12_345)


def measure(field, **options):
    return {"type": "measure", "field": field, **options}


def listed(folder, field, values, **columns):
    for at, value in enumerate(values):
        (folder / str(at)).write_bytes(value)
    rows = [
        {field: str(at), **{name: each[at] for name, each in columns.items()}}
        for at in range(len(values))
    ]
    return jsonl(folder / "a.jsonl", rows)


def test_it_keeps_the_contract():
    check_stage("measure")


def test_sizes_are_those_of_the_upright_image(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    late = b"eXIf" + exif.tobytes()[6:]
    kinds = ("JPEG", "PNG", "TIFF", "WEBP", "AVIF")
    values = [saved(photo(7, 5), kind, **tag) for kind in kinds for tag in ({}, {"exif": exif})]
    late = struct.pack(">I", len(late) - 4) + late + zlib.crc32(late).to_bytes(4)
    values += [
        values[2][:-12] + late + values[2][-12:],
        saved(photo(7, 5), icc_profile=bytes(2**21)),
    ]
    found = run(chain(listed(tmp_path, "image", values), measure("image"), decode("image")))
    assert [(each["height"], each["width"]) for each in found] == [(5, 7), (7, 5)] * 5 + [
        *((7, 5), (5, 7))
    ]
    assert all(np.shape(each["image"]) == (3, each["height"], each["width"]) for each in found)
    assert found[0].keys() == {"image", "height", "width"}


def test_durations_are_those_of_the_decoded_audio(tmp_path):
    open_wav = bytearray(written(NOISE, 8000, "WAV"))
    open_wav[40:44] = bytes(4)
    values = [
        *(written(NOISE, 8000, kind) for kind in ("WAV", "FLAC", "MP3", "OGG")),
        *(bytes(open_wav), written(NOISE, 8000, "OGG") * 2),
        recorded(NOISE, 8000, "mp3", "libmp3lame", write_xing="0"),
        *(recorded(NOISE, 8000, container, "aac") for container in ("ipod", "adts")),
        recorded(NOISE, 8000, "webm", "libopus", True),
    ]
    found = run(chain(tar(tmp_path, "audio", *values), measure("audio"), decode("audio")))
    assert "width" not in found[0]
    assert [each["duration"] for each in found] == [
        len(each["audio"]) / each["audio_sample_rate"] for each in found
    ]


def test_a_video_has_both(tmp_path):
    values = [
        filmed(10),
        filmed(10, setup=lambda track: track.set_display_rotation(90)),
        filmed(10, "webm", "libvpx", pipe=True),
        *(filmed(10, container) for container in ("mpegts", "avi", "h264")),
    ]
    found = run(chain(tar(tmp_path, "video", *values), measure("video")))
    assert [each["duration"] for each in found] == pytest.approx([0.4] * 6)
    assert [(each["height"], each["width"]) for each in found] == [
        *((32, 48), (48, 32), *[(32, 48)] * 4)
    ]


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        (lambda: saved(photo(3, 2)), {"width": 3, "height": 2}),
        (lambda: wav(np.ones((4000, 1))), {"duration": 0.5}),
        (lambda: filmed(5), {"duration": 0.2, "width": 48, "height": 32}),
    ],
)
def test_the_content_tells_what_the_name_does_not(tmp_path, value, wanted):
    source = listed(tmp_path, "file", [value()])
    assert run(chain(source, measure("file"))) == [{"file": "0", **wanted}]


def test_a_duration_counts_from_the_offset_and_no_field_is_replaced(tmp_path):
    values = [wav(np.ones((80, 1)), rate=10)] * 2
    source = listed(tmp_path, "audio", values, offset=[2.5, None])
    found = run(chain(source, measure("audio"), decode("audio")))
    assert [(each["duration"], len(each["audio"])) for each in found] == [(5.5, 55), (8, 80)]
    source = listed(tmp_path, "audio", values, duration=[1, 2])
    assert [each["duration"] for each in run(chain(source, measure("audio")))] == [1, 2]
    source = listed(tmp_path, "jpg", [saved(photo(3, 2))], width=[99])
    assert run(chain(source, measure("jpg"))) == [{"jpg": "0", "width": 99, "height": 2}]
    with pytest.raises(feedline.DataError, match=r"row 1 .*offset, 9.0, is not within its 8 s"):
        run(chain(listed(tmp_path, "audio", values, offset=[0.0, 9.0]), measure("audio")))


def test_the_fields_of_a_function_pass_through(tmp_path):
    module = functions(tmp_path, "def note(sample): return {**sample, 'width': 9, 'n': 1}")
    source = listed(tmp_path, "jpg", [saved(photo(3, 2))])
    found = run(chain(source, mapping(module, "note"), measure("jpg")))
    assert found == [{"jpg": "0", "width": 9, "n": 1, "height": 2}]


def test_batches_have_one_shape_that_their_images_and_masks_are_fitted_to(tmp_path):
    sizes = [(40, 20), (50, 20), (20, 22), (60, 66), (20, 40), (41, 19)]
    source = listed(tmp_path, "png", [saved(photo(*size)) for size in sizes], m=["m"] * 6)
    shapes = [[16, 32], [16, 16], [64, 64], [32, 16]]
    grouped = measure("png", shapes=shapes), {"type": "group_batch", "key": "shape", "size": 4}
    found = {
        b["shape"]: b for b in feedline.load(chain(source, *grouped, decode("png", fit="shape")))
    }
    assert {name: each["png"].shape for name, each in found.items()} == {
        "16x32": (3, 3, 16, 32),
        "16x16": (1, 3, 16, 16),
        "64x64": (1, 3, 64, 64),
        "32x16": (1, 3, 32, 16),
    }
    wide = np.asarray(photo(50, 20).resize((40, 16), Image.Resampling.BILINEAR))[:, 4:36]
    assert np.abs(found["16x32"]["png"][1].permute(1, 2, 0).numpy() - wide.astype(int)).max() <= 2

    photo(50, 20).getchannel(0).save(tmp_path / "m", "PNG")
    source = listed(tmp_path, "png", [saved(photo(50, 20))] * 2, m=["m"] * 2)
    (both,) = feedline.load(chain(source, *grouped, decode("png", fit="shape", masks=["m"])))
    assert (both["png"][:, 0] - both["m"]).abs().max() <= 4
    (clips,) = feedline.load(
        chain(
            tar(tmp_path, "mp4", filmed(3)),
            measure("mp4", shapes=[[8, 16], [16, 8]]),
            decode("mp4", fit="shape", frames=2),
            batch(1),
        )
    )
    assert clips["mp4"].shape == (1, 2, 3, 8, 16) and clips["mp4"].dtype == torch.uint8


def test_it_is_stored_and_then_planned_with_and_resumed_without_the_files(tmp_path):
    source = listed(tmp_path, "audio", [wav(np.ones((n, 1)), rate=1) for n in range(1, 31)])
    bucket = {"type": "bucketize", "length_field": "duration", "budget": 60, "window": 10}
    spec = chain({**source, "shuffle": True}, measure("audio"), bucket)
    path = saved_spec(tmp_path, spec)
    assert invoke("index", path).returncode == 0
    for at in range(30):
        (tmp_path / str(at)).unlink()
    wanted = run(spec)
    assert sorted(n for each in wanted for n in each["duration"]) == list(range(1, 31))
    assert max(max(each["duration"]) * len(each["duration"]) for each in wanted) <= 60
    with feedline.load(spec) as first, feedline.load(spec) as second:
        next(iter(first))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert plain(list(second)) == wanted[1:]
    with pytest.raises(feedline.DataError, match="does not exist"):
        run(spec, ["+stages.s1.version=2"])


@pytest.mark.parametrize("later", [[], [{"type": "collate", "keep": ["audio"]}]])
def test_plan_gives_the_hours_of_a_run_that_is_bucketed_by_seconds(tmp_path, later):
    source = listed(tmp_path, "audio", [wav(np.ones((n, 1)), rate=1) for n in (900, 1800, 2700)])
    bucket = {"type": "bucketize", "length_field": "duration", "budget": 4000}
    path = saved_spec(tmp_path, chain(source, measure("audio"), bucket, *later))
    assert as_json("plan", path)["hours"] == 1.5
    assert re.search(r"hours +1\.500", invoke("plan", path).stdout)
    path = saved_spec(tmp_path, chain(source, measure("audio"), batch(2)))
    assert "hours" not in as_json("plan", path)


def test_a_measured_source_can_leave_a_mix_while_a_window_holds_its_samples(tmp_path):
    stages = {}
    for name in "ab":
        (tmp_path / name).mkdir()
        values = [wav(np.ones((n, 1)), rate=1) for n in range(1, 13)]
        stages[name] = listed(tmp_path / name, "audio", values, of=[name] * 12)
        stages[f"{name}_sized"] = measure("audio", input=name)
    stages["mix"] = {"type": "blend", "weights": {"a_sized": 1, "b_sized": 1}}
    stages["out"] = {"type": "bucketize", "input": "mix", "length_field": "duration"}
    stages["out"] |= {"budget": 20, "window": 10}
    with feedline.load({"stages": stages}) as loader:
        seen = [plain(next(iter(loader)))]
        state = loader.state_dict()
    del stages["b"], stages["b_sized"], stages["mix"]["weights"]["b_sized"]
    with feedline.load({"stages": stages}) as loader:
        loader.load_state_dict(state, allow_changes=True)
        seen += plain(list(loader))
    found = [pair for each in seen for pair in zip(each["of"], each["duration"], strict=True)]
    assert sorted(n for name, n in found if name == "a") == list(range(1, 13))


def test_a_bad_file_is_named_or_dropped(tmp_path):
    source = tar(tmp_path, "wav", *[wav(np.ones((99, 1)))[:end] for end in (None, -50, None)])
    with pytest.raises(feedline.DataError, match=r'row 1 .*cannot measure "wav".*cut short'):
        run(chain(source, measure("wav")))
    found = run(chain(source, measure("wav"), runner={"on_error": "skip"}))
    assert [each["__key__"] for each in found] == ["0", "2"]


def test_of_a_remote_file_only_the_header_is_fetched_and_a_failure_is_not_stored(web):
    source = listed(web.folder, "audio", [wav(np.ones((4_000_000, 1)))])
    source |= {"path": f"{web.url}/a.jsonl", "storage_options": {"retries": 0}}
    spec = chain(source, measure("audio"), runner={"on_error": "skip"})
    web.fault = lambda request: 503 if request.path == "/0" and request.method == "GET" else None
    with pytest.raises(feedline.DataError, match="503"):
        feedline.load(spec)
    web.fault = lambda request: None
    assert run(spec)[0]["duration"] == 500
    assert web.sent < 2_000_000


@pytest.mark.parametrize(
    ("stages", "code", "message"),
    [
        ([measure("wav", shapes=[[1, 1]])], "bad-field", "which is audio"),
        ([decode("jpg", fit="shape")], "unknown-field", "measure stage with shapes"),
        ([decode("jpg", fit="shape", resize=4)], "bad-value", "takes the place"),
        ([measure("jpg", shapes=[[1, 1]])] * 2, "field-clash", "has already"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, stages, code, message):
    with pytest.raises(feedline.SpecError, match=f"(?s){code}.*{message}"):
        run(chain(tar(tmp_path, "jpg", saved(photo(1, 1))), *stages))


def test_a_stream_is_decoded_but_not_measured(tmp_path):
    source = {**listed(tmp_path, "png", [saved(photo(3, 2))]), "stream": True}
    assert np.shape(run(chain(source, decode("png")))[0]["png"]) == (3, 2, 3)
    with pytest.raises(feedline.SpecError, match=r"needs-rows.*type measure"):
        run(chain(source, measure("png")))


def test_a_source_that_is_read_in_order_is_refused(tmp_path):
    module = functions(tmp_path, "def rows(): yield {'jpg': b''}")
    with pytest.raises(feedline.SpecError, match="needs-rows"):
        run(chain({"type": "python", "target": f"{module.__name__}:rows"}, measure("jpg")))


def test_what_is_decoded_already_is_measured(tmp_path):
    np.savez(
        tmp_path / "a.npz", first=np.zeros((1, 3, 5, 7), "u1"), last=np.zeros((1, 5, 7, 3), "u1")
    )
    for name in "first", "last":
        (found,) = run(chain({"type": "arrays", "path": str(tmp_path / "a.npz")}, measure(name)))
        assert (found["height"], found["width"]) == (5, 7)
    stereo = {"array": [[0.5] * 6] * 2, "sampling_rate": 4}
    (found,) = run(chain(jsonl(tmp_path / "a.jsonl", [{"audio": stereo}]), measure("audio")))
    assert found["duration"] == 1.5
