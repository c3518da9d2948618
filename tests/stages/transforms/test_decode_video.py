"""A clip has the very frames that it should, upright, whatever the container and its key frames."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
import torch
from support.damage import mutations
from support.helpers import chain, run
from support.media import decode, distance, filmed, numbered_frame, numbers, one, recorded, tar
from support.transforming import batch, jsonl

import feedline
from feedline.formats.media import video
from feedline.stages.transforms._decode_options import DecodeConfig

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")

FORMS = {
    "mp4": {},
    "open groups": {"x264-params": "open-gop=1"},
    "one key frame": {"g": "999"},
    "mkv": {"container": "matroska"},
    "live webm": {"container": "webm", "codec": "libvpx", "pipe": True},
    "ts": {"container": "mpegts"},
    "avi": {"container": "avi", "codec": "mpeg4", "bf": "0", "sc_threshold": "1000000000"},
    "avi out of order": {"container": "avi"},
    "bare h264": {"container": "h264"},
    "vp9": {"codec": "libvpx-vp9", "deadline": "realtime"},
}


@cache
def made(name="mp4"):
    return filmed(60, **FORMS[name])


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Of a large file, only the packets around the clip are read."""
    if request.param == "large":
        monkeypatch.setattr(video, "_SMALL", 0)


def clips(folder, data, count=1, **options):
    source = tar(folder, "mp4", *[data] * count)
    (found,) = feedline.load(chain(source, decode("mp4", **options), batch(count)))
    return found


def whole(data):
    with av.open(io.BytesIO(data)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


@pytest.mark.parametrize("name", FORMS)
def test_clips_are_those_frames_of_a_decode_from_the_start(tmp_path, any_size, name):
    wanted = whole(made(name))
    middle = clips(tmp_path, made(name), frames=8)
    assert middle["mp4"].shape == (1, 8, 3, 32, 48) and middle["mp4"].dtype == torch.uint8
    assert torch.equal(middle["mp4"][0], wanted[26:34]) and middle["mp4_length"].tolist() == [8]
    for step, options in ((1, {}), (5, {"fps": 5}), (25, {"fps": 1})):
        found = clips(tmp_path, made(name), 8, frames=3, clip="random", **options)
        starts = [numbers(frames)[0] for frames in found["mp4"]]
        assert len(set(starts)) > 3 and found["mp4_length"].tolist() == [3] * 8
        for start, frames in zip(starts, found["mp4"], strict=True):
            assert torch.equal(frames, wanted[start::step][:3])


def parts(folder, name, rows, **options):
    (folder / "a.video").write_bytes(made(name))
    source = jsonl(folder / "a.jsonl", [{"video": "a.video", **row} for row in rows])
    found = feedline.load(chain(source, decode("video", **options)))
    return [numbers(each["video"])[: int(each["video_length"])] for each in found]


@pytest.mark.parametrize("name", FORMS)
def test_a_clip_lies_within_the_samples_segment(tmp_path, any_size, name):
    spans = [(0, 9), (13, 30), (24, 27), (37, 38), (50, 99), (59, 99)]
    rows = [{"offset": first / 25, "duration": (stop - first) / 25} for first, stop in spans]
    frames = [list(range(first, min(stop, 60))) for first, stop in spans]
    assert parts(tmp_path, name, rows, frames=20) == frames
    assert parts(tmp_path, name, rows, frames=20, fps=5) == [each[::5] for each in frames]
    middles = [each[max(len(each) - 5, 0) // 2 :][:5] for each in frames]
    assert parts(tmp_path, name, rows, frames=5) == middles
    drawn = parts(tmp_path, name, rows[2:3] * 20, frames=2, clip="random")
    assert set(map(tuple, drawn)) == {(24, 25), (25, 26)}
    rows = [{"offset": 2.2}, {"offset": 0.05, "duration": 0.04}, {"duration": 0.1}]
    assert parts(tmp_path, name, rows, frames=60) == [[55, 56, 57, 58, 59], [1, 2], [*range(60)]]


@pytest.mark.parametrize(
    ("offset", "message"),
    [(2.4, "past the video's end, 2.4 s"), (1e9, "past the video's end"), (-1, "number of sec")],
)
def test_an_offset_outside_the_video_makes_a_bad_sample(tmp_path, any_size, offset, message):
    with pytest.raises(feedline.DataError, match=message):
        parts(tmp_path, "mp4", [{"offset": offset}])


def test_a_source_whose_fields_leave_out_the_segment_is_told_of(tmp_path):
    source = jsonl(tmp_path / "a.jsonl", [{"video": "a.mp4", "offset": 1}], fields=["video"])
    with pytest.warns(feedline.FeedlineWarning, match="uncut-segments"):
        feedline.load(chain(source, decode("video")))


def test_random_clips_reach_both_ends_and_follow_the_sample_and_the_epoch(tmp_path, any_size):
    source, stage = tar(tmp_path, "mp4", *[filmed(6)] * 24), decode("mp4", frames=4, clip="random")
    with feedline.load(chain(source, stage, batch(24))) as loader:
        (first,), (second,) = loader, loader
    assert {numbers(frames)[0] for frames in first["mp4"]} == {0, 1, 2}
    assert not torch.equal(first["mp4"], second["mp4"])
    other = feedline.load(chain({**source, "shuffle": True}, stage))
    assert all(torch.equal(each["mp4"], first["mp4"][int(each["__key__"])]) for each in other)
    with pytest.raises(feedline.SpecError, match="random draws"):
        run(chain(source, stage, {"type": "cache"}))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_with_a_variable_rate_each_frame_is_the_one_shown_at_its_time(
    tmp_path, any_size, container
):
    times = np.cumsum([0, *np.random.default_rng(0).choice([10, 40, 330], 39)]).tolist()
    data = filmed(40, container, times=times)
    for frames in clips(tmp_path, data, 10, frames=6, fps=8, clip="random")["mp4"]:
        found = numbers(frames)
        shown = [
            max(n for n in range(40) if times[n] <= times[found[0]] + 125 * k) for k in range(6)
        ]
        assert found == shown
    for frames in clips(tmp_path, data, 10, frames=30, clip="random")["mp4"]:
        assert np.diff(numbers(frames)).tolist() == [1] * 29


@pytest.mark.parametrize(
    ("options", "wanted", "length"),
    [
        ({}, [0, 1, 2, 3, 4, 4, 4], 5),
        ({"fps": 12.5}, [0, 2, 4, 4, 4, 4, 4], 3),
        ({"fps": 50, "frames": 11}, [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 4], 10),
    ],
)
def test_a_short_video_repeats_its_last_frame(tmp_path, any_size, options, wanted, length):
    found = clips(tmp_path, filmed(5), **{"frames": 7, **options})
    assert (numbers(found["mp4"][0]), found["mp4_length"].tolist()) == (wanted, [length])


@pytest.mark.parametrize("name", FORMS)
def test_a_clip_longer_than_the_video_has_all_of_it(tmp_path, any_size, name):
    found = clips(tmp_path, made(name), frames=61)
    assert numbers(found["mp4"][0]) == [*range(60), 59]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_turned_upright(tmp_path, degrees, mirrored):
    data = filmed(3, setup=lambda track: track.set_display_rotation(degrees, hflip=mirrored))
    wanted = whole(data).rot90(degrees // 90, (2, 3))
    assert torch.equal(one(tmp_path, "mp4", data, frames=3), wanted.flip(3) if mirrored else wanted)


def test_pixels_that_are_not_square_are_made_so(tmp_path):
    def widen(track):
        track.codec_context.sample_aspect_ratio = Fraction(2)

    found = one(tmp_path, "mp4", filmed(3, setup=widen), frames=3)
    assert found.shape == (3, 3, 32, 96) and numbers(found) == [0, 1, 2]


def test_image_options_act_on_all_frames_alike(tmp_path):
    options = {"fps": 1000, "frames": 3, "random_resized_crop": 8, "flip": True}
    found = clips(tmp_path, made(), 8, **options)["mp4"]
    assert found.shape == (8, 3, 3, 8, 8) and (found == found[:, :1]).all()
    assert len(found.unique(dim=0)) > 4
    small = one(tmp_path, "mp4", made(), frames=2, resize=16, channels=4)
    assert small.shape == (2, 4, 16, 24) and numbers(small) == [29, 30]
    assert numbers(one(tmp_path, "mp4", made(), frames=2, channels=1)) == [29, 30]


def test_large_frames_are_resized_nearly_as_images_are(tmp_path):
    def enlarge(track):
        track.codec_context.width, track.codec_context.height = 360, 240
        track.set_display_rotation(90)

    data = filmed(2, setup=enlarge)
    full = one(tmp_path, "mp4", data, frames=2)
    assert torch.equal(full, whole(data).rot90(1, (2, 3)))
    wanted = torch.nn.functional.interpolate(full, (150, 100), mode="bilinear", antialias=True)
    assert distance(one(tmp_path, "mp4", data, frames=2, resize=100), wanted).mean() < 3


def spoilt(data, number):
    with av.open(io.BytesIO(data)) as file:
        packet = [packet for packet in file.demux(video=0) if packet.size][number]
    start, end = packet.pos + packet.size - 12, packet.pos + packet.size
    return data[:start] + b"\x55" * 12 + data[end:]


def test_damage_is_a_bad_sample_where_the_clip_needs_those_frames(tmp_path, any_size):
    assert numbers(one(tmp_path, "mp4", spoilt(made(), 12), frames=2)) == [29, 30]
    with pytest.raises(feedline.DataError, match=r'cannot decode "mp4": the video'):
        one(tmp_path, "mp4", spoilt(made(), 24), frames=2)


def test_of_a_large_file_little_but_the_clip_is_read():
    class Counted(io.BytesIO):
        total = 0

        def read(self, size):
            self.total += len(data := super().read(size))
            return data

    out = io.BytesIO()
    with av.open(out, "w", format="mov") as file:
        track = file.add_stream("rawvideo", rate=25, width=128, height=128, pix_fmt="rgb24")
        for number in range(200):
            file.mux(track.encode(av.VideoFrame.from_ndarray(numbered_frame(number, (128, 128)))))
    stream, recipe = Counted(out.getvalue()), DecodeConfig(input="", field="mp4").recipe()
    assert numbers(video.decode(stream, video.Clip(2, None, False), recipe, None)[0]) == [99, 100]
    assert stream.total < len(out.getvalue()) / 6


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (lambda: made()[:-200], {}, "cut short"),
        (lambda: made("mkv")[:-200], {}, "cut short"),
        (lambda: made("live webm")[:-3], {}, "cut short"),
        (lambda: made("avi")[:-2000], {}, "cut short"),
        (lambda: made("ts")[:-100], {}, "cut short"),
        (lambda: b"<html>", {}, "cannot be decoded"),
        (lambda: recorded(np.zeros(999), 8000, "ipod", "aac"), {}, "has no video"),
        (made, {"max_pixels": 1000}, "max_pixels"),
        (made, {"frames": 4096, "resize": 1000}, "the limit"),
    ],
)
def test_a_video_that_is_not_whole_or_too_large_is_refused(tmp_path, data, options, message):
    with pytest.raises(feedline.DataError, match=f"row 0 .*{message}"):
        one(tmp_path, "mp4", data(), **options)


def test_a_playlist_is_no_video(tmp_path, web, monkeypatch):
    monkeypatch.chdir(web.folder)
    (web.folder / "a.ts").write_bytes(made("ts"))
    head = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:3,\n"
    for text in ("ffconcat version 1.0\nfile a.ts\n", f"{head}{web.url}/a.ts\n#EXT-X-ENDLIST\n"):
        with pytest.raises(feedline.DataError, match="cannot be decoded"):
            one(tmp_path, "mp4", text.encode())
    assert not web.requests


@pytest.mark.parametrize("name", ["mp4", "ts"])
def test_mutated_videos_are_decoded_or_refused_with_a_cause(tmp_path, any_size, name):
    source = tar(tmp_path, "mp4", *mutations(made(name), 12))
    stage = decode("mp4", frames=3, fps=9, max_pixels=10**5)
    with feedline.load(chain(source, stage, runner={"workers": 0})) as loader:
        refusals = []
        for at in range(len(loader)):
            loader.seek(at)
            try:
                next(iter(loader))
            except feedline.DataError as error:
                refusals.append(str(error))
    assert refusals and not [each for each in refusals if " raised " in each]
