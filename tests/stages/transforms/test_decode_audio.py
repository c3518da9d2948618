"""A whole recording is read whole, whatever its header says, and one that is cut short is bad."""

import io
import struct
from functools import cache

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from support.damage import mutations
from support.helpers import chain, run
from support.media import decode, one, recorded, tar, wav, written
from support.transforming import functions, jsonl

import feedline

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")

RATE = 16_000
TIME = np.arange(3 * RATE) / RATE
VOICE = np.sin(2000 * TIME**2) / 4 + np.random.default_rng(0).uniform(-0.1, 0.1, len(TIME))
TAG = b"ID3\3\0\0\0\1\0\0" + bytes(1 << 14)


def patched(data, at, value):
    return data[:at] + value + data[at + len(value) :]


def with_notes(data):
    """Put many chunks before a WAV file's samples, more than libsndfile's log can list."""
    notes = b"".join(b"n%03d\4\0\0\0text" % n for n in range(300))
    return patched(data[:36] + notes + data[36:], 4, struct.pack("<I", len(data) + len(notes) - 8))


def without_xing(data):
    """Drop the first frame, of an MPEG-1 file at 44.1 kHz."""
    return data[data.index(b"\xff\xfb", data.index(b"Xing")) :]


def flac_claiming(count):
    return patched(written(VOICE, RATE, "FLAC"), 22, count.to_bytes(4))


def mp3_claiming(frames):
    data = recorded(VOICE, RATE, "mp3", "libmp3lame")
    return patched(data, data.index(b"Info") + 8, frames.to_bytes(4))


PLAIN = {
    **{
        name: lambda name=name: written(VOICE, RATE, name)
        for name in ("WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC", "MP3")
    },
    "gsm": lambda: written(VOICE, RATE, "WAV", "GSM610"),
    "vorbis": lambda: written(VOICE, RATE, "OGG"),
    "opus": lambda: written(VOICE, RATE, "OGG", "OPUS"),
    "notes": lambda: with_notes(written(VOICE, RATE, "WAV")),
    "thin mp3": lambda: recorded(VOICE, RATE, "mp3", "libmp3lame", bit_rate=8000),
    "bare mp3": lambda: recorded(VOICE, RATE, "mp3", "libmp3lame", write_xing="0"),
    "mp3 in wav": lambda: recorded(VOICE, RATE, "wav", "libmp3lame"),
    "tagged mp3": lambda: TAG + recorded(VOICE, RATE, "mp3", "libmp3lame") + b"TAG" + bytes(125),
}
OTHERS = {
    "m4a": lambda: recorded(VOICE, RATE, "ipod", "aac"),
    "m4a in fragments": lambda: recorded(VOICE, RATE, "mp4", "aac", True, movflags="empty_moov"),
    "aac": lambda: recorded(VOICE, RATE, "adts", "aac"),
    "webm": lambda: recorded(VOICE, RATE, "webm", "libopus"),
    "live webm": lambda: recorded(VOICE, RATE, "webm", "libopus", True),
    "flac in ogg": lambda: recorded(VOICE, RATE, "ogg", "flac"),
    "flac of no length": lambda: flac_claiming(0),
    "flac that claims less": lambda: flac_claiming(5000),
    "wav of no length": lambda: patched(written(VOICE, RATE, "WAV"), 40, bytes(4)),
}


@cache
def made(name):
    return (PLAIN | OTHERS)[name]()


def sound(folder, data, **options):
    return one(folder, "audio", data, **options).numpy()


def by_ffmpeg(data):
    with av.open(io.BytesIO(data)) as file:
        frames = [frame.to_ndarray()[0] for frame in file.decode(audio=0)]
    return np.concatenate(frames) / (32768 if frames[0].dtype == np.int16 else 1)


def assert_segments_are_parts(folder, data):
    (folder / "a").write_bytes(data)
    cuts = [(0, 0.5), (0.7, 0.25), (1.313, 1), (2.2, 0.1), (2.9, 99), (2.99, None)]
    rows = [{"audio": "a", "offset": at, "duration": size} for at, size in [(None, None), *cuts]]
    whole, *parts = feedline.load(chain(jsonl(folder / "a.jsonl", rows), decode("audio")))
    rate = whole["audio_sample_rate"]
    for (at, size), part in zip(cuts, parts, strict=True):
        wanted = whole["audio"][round(at * rate) :][: round((size or 99) * rate)]
        np.testing.assert_allclose(part["audio"], wanted, rtol=0, atol=1e-6, err_msg=str(at))


@pytest.mark.parametrize("name", PLAIN)
def test_a_file_that_libsndfile_reads_whole_keeps_its_samples(tmp_path, name):
    with soundfile.SoundFile(io.BytesIO(made(name))) as file:
        wanted = file.read(file.frames, "float32")
    assert len(wanted) >= len(VOICE) and np.array_equal(sound(tmp_path, made(name)), wanted)


@pytest.mark.parametrize("name", OTHERS)
def test_other_files_are_read_as_ffmpeg_reads_them(tmp_path, name):
    wanted = by_ffmpeg(made(name))[: len(VOICE) if name == "m4a" else None]
    assert len(wanted) >= len(VOICE) and np.array_equal(sound(tmp_path, made(name)), wanted)


@pytest.mark.parametrize("name", PLAIN | OTHERS)
def test_a_segment_is_that_part_of_the_whole(tmp_path, name):
    assert_segments_are_parts(tmp_path, made(name))


@pytest.mark.parametrize("name", [name for name in PLAIN | OTHERS if name != "wav of no length"])
def test_a_file_that_is_cut_short_is_a_bad_sample(tmp_path, name):
    data = made(name)
    with pytest.raises(feedline.DataError, match=r'cannot decode "audio": .*(cut|be decoded)'):
        sound(tmp_path, data[: len(data) * 5 // 6 + 5])


def test_a_variable_rate_mp3_with_no_header_is_read_to_its_end(tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 22_050)
    data = without_xing(written(np.append(noise, np.zeros(220_500)), 44_100, "MP3"))
    assert soundfile.info(io.BytesIO(data)).frames < 100_000
    found = sound(tmp_path, data)
    assert len(found) >= 242_550 and np.array_equal(found, by_ffmpeg(data))
    assert_segments_are_parts(tmp_path, data)
    (tmp_path / "wav.scp").write_text("a a\n")
    source = {"type": "kaldi", "path": str(tmp_path / "wav.scp"), "fields": ["duration"]}
    assert run(chain(source)) == [{"duration": len(found) / 44_100}]


@pytest.mark.parametrize("frames", [10, 5000])
def test_an_mp3_is_read_whole_whatever_count_its_header_gives(tmp_path, frames):
    assert 0 <= len(sound(tmp_path, mp3_claiming(frames))) - len(VOICE) < 2000


@pytest.mark.parametrize("name", ["vorbis", "opus", "tagged mp3"])
def test_files_joined_end_to_end_are_all_read(tmp_path, name):
    once, twice = (sound(tmp_path, made(name) * times) for times in (1, 2))
    extra = len(twice) - 2 * len(once)
    assert 0 <= extra <= (4000 if "mp3" in name else 0)
    np.testing.assert_allclose(twice[: len(once)], once, atol=1e-4)
    assert_segments_are_parts(tmp_path, made(name) * 2)


def test_a_long_ogg_file_is_judged_by_its_last_pages(tmp_path):
    data = written(
        np.random.default_rng(0).uniform(-1, 1, (48_000 * 3, 6)), 48_000, "OGG", compression_level=0
    )
    assert len(data) > 1 << 18
    assert_segments_are_parts(tmp_path, data)
    (tmp_path / "a").write_bytes(data[:-100])
    rows = jsonl(tmp_path / "a.jsonl", [{"audio": "a", "offset": 0, "duration": 1}])
    with pytest.raises(feedline.DataError, match="cut short"):
        run(chain(rows, decode("audio")))


def test_an_ogg_file_that_ends_between_pages_is_read_and_told_of(tmp_path):
    data = made("opus")
    with pytest.warns(feedline.FeedlineWarning, match="unfinished-audio.*row 0"):
        assert 0 < len(sound(tmp_path, data[: data.rindex(b"OggS")])) < len(VOICE)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_from_a_pipe_gives_all_its_samples(tmp_path, size):
    frames = np.arange(400).reshape(-1, 2)
    data = patched(patched(wav(frames), 40, struct.pack("<I", size)), 4, struct.pack("<I", size))
    assert (sound(tmp_path, data, mono=False) * 32768).tolist() == frames.tolist()


def test_a_tag_that_is_not_utf8_does_no_harm(tmp_path):
    data = recorded(VOICE, RATE, "matroska", "pcm_s16le")
    odd = data.replace(b"Lavf", b"L\xe4vf")
    assert odd != data
    assert sound(tmp_path, odd).tolist() == sound(tmp_path, data).tolist()


def test_the_tags_of_an_empty_wav_are_not_samples(tmp_path):
    assert not len(sound(tmp_path, wav(np.zeros((0, 1))) + b"LIST\4\0\0\0INFO"))


@pytest.mark.parametrize("kind", ["concat", "hls"])
def test_a_playlist_opens_no_other_file_or_address(tmp_path, web, monkeypatch, kind):
    monkeypatch.chdir(web.folder)
    (web.folder / "a.aac").write_bytes(made("aac"))
    head = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:3,\n"
    lists = {"concat": "ffconcat version 1.0\nfile %s\n", "hls": head + "%s\n#EXT-X-ENDLIST\n"}
    for place in ("a.aac", f"{web.url}/a.aac"):
        with pytest.raises(feedline.DataError, match="cannot be decoded"):
            sound(tmp_path, (lists[kind] % place).encode())
    assert not web.requests


@pytest.mark.parametrize("name", ["thin mp3", "opus", "live webm", "m4a", "FLAC"])
def test_mutated_recordings_are_decoded_or_refused_with_a_cause(tmp_path, name):
    source = tar(tmp_path, "audio", *mutations(made(name), 20))
    with feedline.load(chain(source, decode("audio"), runner={"workers": 0})) as loader:
        refusals = []
        for at in range(len(loader)):
            loader.seek(at)
            try:
                next(iter(loader))
            except (feedline.DataError, feedline.FeedlineWarning) as error:
                refusals.append(str(error))
    assert refusals and not [each for each in refusals if " raised " in each]


def test_an_array_with_its_rate_is_those_samples(tmp_path):
    values = [{"array": [0.5, -0.25, 0.125, 1.0], "sampling_rate": 2, "path": "gone.wav"}]
    pq.write_table(pa.table({"audio": values * 2, "offset": [None, 1.0]}), tmp_path / "a.parquet")
    rows = {"type": "parquet", "path": str(tmp_path / "a.parquet")}
    found = run(chain(rows, decode("audio")))
    assert [(each["audio"], each["audio_sample_rate"]) for each in found] == [
        ([0.5, -0.25, 0.125, 1.0], 2),
        ([0.125, 1.0], 2),
    ]
    stereo = {"array": [[0.0, 0.5, 1.0], [1.0, 0.5, 0.25]], "sampling_rate": 8}
    rows = jsonl(tmp_path / "a.jsonl", [{"audio": stereo}])
    assert run(chain(rows, decode("audio", mono=False)))[0]["audio"] == [
        *([0, 1], [0.5, 0.5], [1, 0.25])
    ]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"array": [0.5]}, "sampling_rate must be"),
        ({"array": [9000, -3], "sampling_rate": 8}, "integers of unknown scale"),
        ({"array": [-(2**63), 0], "sampling_rate": 8}, "integers of unknown scale"),
        ({"array": [[0.5], [0.5, 1]], "sampling_rate": 8}, "several of equal length"),
        ({"array": ["a"], "sampling_rate": 8}, "must hold numbers"),
    ],
)
def test_an_array_that_is_not_sound_is_refused(tmp_path, value, message):
    with pytest.raises(feedline.DataError, match=message):
        run(chain(jsonl(tmp_path / "a.jsonl", [{"audio": value}]), decode("audio")))


def test_a_cache_of_audio_from_before_these_corrections_is_told_of(tmp_path, monkeypatch):
    stages = tar(tmp_path, "wav", wav(np.ones((3, 1)))), decode("wav"), {"type": "cache"}
    with monkeypatch.context() as patch:
        patch.setattr("feedline.stages.transforms._stored.CACHE_REVISION", 0)
        with pytest.warns(feedline.FeedlineWarning, match="stale-cache.*part of some recordings"):
            assert len(run(chain(*stages))[0]["wav"]) == 3
    assert run(chain(*stages[:2], {"type": "cache", "version": 1}))


def kaldi(folder, segments, **options):
    folder.mkdir(exist_ok=True)
    (folder / "r.wav").write_bytes(wav(np.arange(80)[:, None] * [1, 3], rate=10))
    (folder / "wav.scp").write_text("r r.wav\n")
    (folder / "segments").write_text(segments)
    return {"type": "kaldi", "path": str(folder), **options}


def levels(spec):
    return [(each["audio"] * 32768).tolist() for each in feedline.load(spec)]


def test_a_kaldi_segment_may_name_its_channel(tmp_path):
    named = kaldi(tmp_path / "a", "a r 1 1.2 0\nb r 1 1.2 1\nc r 1 1.2\n")
    both = {**named, "path": [named["path"], kaldi(tmp_path / "b", "d r 2 2.1\n")["path"]]}
    assert levels(chain(both, decode("audio"))) == [[10, 11], [30, 33], [20, 22], [40]]
    with pytest.raises(feedline.DataError, match="no channel 2, but 2"):
        levels(chain(kaldi(tmp_path / "c", "a r 1 1.2 2\n"), decode("audio")))


def test_a_null_option_is_the_default_as_in_the_first_release(tmp_path):
    kaldi(tmp_path, "")
    source = jsonl(tmp_path / "a.jsonl", [{"audio": "r.wav", "offset": 1, "duration": 0.1}])
    assert levels(chain(source, decode("audio", offset=None, duration=None))) == [[20]]


def test_a_field_named_channel_means_nothing_elsewhere(tmp_path):
    kaldi(tmp_path, "")
    row = {"audio": "r.wav", "offset": 1, "duration": 0.1, "channel": 1}
    assert levels(chain(jsonl(tmp_path / "a.jsonl", [row]), decode("audio"))) == [[20]]


@pytest.mark.parametrize("nemo", [{}, {"stream": False}, {"stream": True}])
@pytest.mark.parametrize(
    ("kept", "lost", "size"), [("duration", "offset", 80), ("offset", "duration", 70)]
)
def test_segments_that_fields_leave_uncut_are_told_of(tmp_path, nemo, kept, lost, size):
    source = kaldi(tmp_path, "a r 1 1.2\n")
    if nemo:
        source = jsonl(
            tmp_path / "a.jsonl", [{"audio": "r.wav", "offset": 1, "duration": 0.2}], **nemo
        )
    source["fields"] = ["audio", kept]
    with pytest.warns(feedline.FeedlineWarning, match=f"(?s)uncut-segments.*add {lost} to"):
        assert len(levels(chain(source, decode("audio")))[0]) == size
    assert len(levels(chain(source, decode("audio", **{lost: None})))[0]) == size


@pytest.mark.parametrize("bits", [16, 32])
def test_an_array_of_pcm_integers_is_scaled_by_their_type(tmp_path, bits):
    array = f"np.array([-2, 1], 'int{bits}') << {bits - 2}"
    sample = f"dict(audio=dict(array={array}, sampling_rate=8))"
    module = functions(tmp_path, f"import numpy as np\nrows = lambda: [{sample}]")
    source = {"type": "python", "target": f"{module.__name__}:rows"}
    assert run(chain(source, decode("audio"), root=str(tmp_path)))[0]["audio"] == [-1, 0.5]
