import io
import struct
import wave
from pathlib import Path

import numpy as np
import pytest
from support.damage import capped, read, refusal, survives
from support.helpers import chain

import feedline
from feedline.testing import check_stage

LISTS = {
    "wav.scp": "a /audio/a.wav\nb /audio/my b.wav\n",
    "text": "b\na héllo  world\n",
    "utt2spk": "a ann\nb 007\n",
    "utt2dur": "a 1.5\nb 2\n",
}
ROWS = [
    {
        "key": "a",
        "audio": "/audio/a.wav",
        "text": "héllo  world",
        "speaker": "ann",
        "duration": 1.5,
    },
    {"key": "b", "audio": "/audio/my b.wav", "text": "", "speaker": "007", "duration": 2},
]
SKIP = {"on_error": "skip"}


def folder(path, lists=LISTS):
    path.mkdir(parents=True, exist_ok=True)
    for name, content in lists.items():
        (path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def sound(frames):
    with wave.open(stream := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, 8000, 0, "NONE", ""))
        out.writeframes(np.arange(frames, dtype="<i2").tobytes())
    return stream.getvalue()


def encoded(kind, rows, columns, seed=0):
    """Return a matrix as Kaldi stores it, and what it stands for, worked out value by value."""
    rng, low, width = np.random.default_rng(seed), -3.0, 10.0
    head = b"\0B" + kind.encode() + b" "
    if kind in ("FM", "DM"):
        values = rng.random((rows, columns)).astype("<f4" if kind == "FM" else "<f8")
        return head + struct.pack("<bibi", 4, rows, 4, columns) + values.tobytes(), values
    head += struct.pack("<2f2i", low, width, rows, columns)
    if kind != "CM":
        top, dtype = (65535, "<u2") if kind == "CM2" else (255, "u1")
        codes = rng.integers(0, top + 1, (rows, columns)).astype(dtype)
        return head + codes.tobytes(), low + width * (codes / top)
    marks = np.sort(rng.integers(0, 65536, (columns, 4))).astype("<u2")
    codes = rng.integers(0, 256, (columns, rows)).astype("u1")
    values = [
        np.interp(own, [0, 64, 192, 255], low + width * (points / 65535))
        for own, points in zip(codes, marks, strict=True)
    ]
    return head + marks.tobytes() + codes.tobytes(), np.array(values).T


def archive(items):
    """Return the files for some values in one archive."""
    data, lines = b"", ""
    for at, item in enumerate(items):
        data += f"u{at} ".encode()
        lines += f"u{at} feats.ark:{len(data)}\n"
        data += item
    return {"feats.ark": data, "feats.scp": lines}


def test_lists_are_joined_by_utterance_and_split_copies_are_left_alone(tmp_path):
    folder(tmp_path, {**LISTS, "spk2utt": "ann a\n", "orig_text": "a x\n"})
    folder(tmp_path / "split2/1")
    assert read("kaldi", tmp_path) == ROWS
    assert read("kaldi", [tmp_path / name for name in reversed(LISTS)]) == ROWS
    check_stage("kaldi", {"path": str(tmp_path), "shuffle": True})


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.strip().encode("utf-16"),
        lambda text: "".join(f"\n {line}  \n" for line in text.splitlines()).encode(),
        lambda text: "".join(
            line.replace(" ", "\t ", 1) for line in text.splitlines(True)
        ).encode(),
    ],
)
def test_lists_read_the_same_however_they_were_saved(tmp_path, save):
    lists = {f"Train_{name.upper()}": save(text) for name, text in LISTS.items()}
    assert read("kaldi", folder(tmp_path / "mes données", lists)) == ROWS


def test_another_encoding_must_be_named(tmp_path):
    folder(tmp_path, {name: text.encode("cp1252") for name, text in LISTS.items()})
    assert "text line 2: not UTF-8" in refusal("kaldi", tmp_path)
    assert read("kaldi", tmp_path, encoding="cp1252") == ROWS


def test_several_folders_follow_each_other_and_need_the_same_lists(tmp_path):
    folder(tmp_path / "set10", {**LISTS, "utt2spk": "a x\nb y\n"})
    folder(tmp_path / "set2")
    for path in ["set*", "set*/*"]:
        assert [row["speaker"] for row in read("kaldi", tmp_path / path)] == [
            "ann",
            "007",
            "x",
            "y",
        ]
    (tmp_path / "set2/utt2spk").unlink()
    assert 'set2 has no list that gives "speaker"' in refusal("kaldi", tmp_path / "set*")
    assert len(read("kaldi", tmp_path / "set*", fields=["text"])) == 4
    assert "none of Kaldi's lists" in refusal("kaldi", tmp_path)


def test_lists_that_are_named_give_fields_of_their_names(tmp_path):
    lists = {"train.scp": "a /a.wav", "utt2emotion": "a calm", "speech_shape": "a 120,80"}
    assert read("kaldi", folder(tmp_path, lists) / "*") == [
        {"key": "a", "audio": "/a.wav", "emotion": "calm", "speech_size": 120}
    ]


def test_a_folder_with_lists_of_two_splits_is_refused(tmp_path):
    folder(tmp_path, {"train_wav.scp": "a /a.wav", "val_wav.scp": "b /b.wav"})
    assert "lists for train, val" in refusal("kaldi", tmp_path)
    assert read("kaldi", tmp_path / "val*") == [{"key": "b", "audio": "/b.wav"}]


def test_segments_give_the_recordings_path_with_an_offset_and_a_duration(tmp_path):
    lists = {
        "wav.scp": "r1 /r1.wav\nr2 /r2.wav\nunused /r3.wav\n",
        "segments": "u1 r2 0.1 0.3\nu2 r1 1 2.5\nu3 r2 4 -1\n",
        "reco2dur": "r2 10\n",
        "text": "u1 one\nu2 two\nu3 three\n",
    }
    names = ["key", "recording", "audio", "offset", "duration", "text"]
    assert read("kaldi", folder(tmp_path, lists)) == [
        dict(zip(names, row, strict=True))
        for row in [
            ("u1", "r2", "/r2.wav", 0.1, 0.2, "one"),
            ("u2", "r1", "/r1.wav", 1, 1.5, "two"),
            ("u3", "r2", "/r2.wav", 4, 6, "three"),
        ]
    ]
    (tmp_path / "reco2dur").unlink()
    assert "segments line 3" in refusal("kaldi", tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "told", "kept"),
    [
        ("text", "a one\n", 'wav.scp line 2: "b" is not in text', ["a"]),
        ("text", "a 1\nb 2\nc 3\n", 'text line 3: "c" is not in wav.scp', ["a", "b"]),
        ("text", "a 1\n\nb 2\na 3\n", 'text line 4: "a" is also on line 1', ["a", "b"]),
        ("utt2dur", "a 1,5\nb 2\n", 'utt2dur line 1: "a" must be followed by a number', ["b"]),
        ("wav.scp", "a /a.wav\nb\n", 'wav.scp line 2: "b" must be followed by a path', ["a"]),
        ("segments", "a a 0 1\nb b 2 1\n", 'segments line 2: "b" must end after', ["a"]),
        ("segments", "a a 0 1\nb r 0 1\n", 'segments line 2: "r" is not in wav.scp', ["a"]),
    ],
)
def test_a_line_that_does_not_fit_is_refused_or_counted_once(tmp_path, name, text, told, kept):
    folder(tmp_path, {**LISTS, name: text})
    message = refusal("kaldi", tmp_path)
    assert told in message and "has 1 bad row" in message
    assert [row["key"] for row in read("kaldi", tmp_path, runner=SKIP)] == kept


def test_a_pipe_is_refused_when_it_is_read_and_never_run(tmp_path):
    command = f"touch {tmp_path}/ran --password=s3cret |"
    folder(
        tmp_path, {**LISTS, "wav.scp": f"a /a.wav\nb {command}", "feats.scp": f"a {command}\nb -"}
    )
    for field, row in [("audio", 1), ("feats", 0)]:
        message = refusal("kaldi", tmp_path, fields=[field])
        assert f"row {row}" in message and "runs no code" in message and "s3cret" not in message
    assert read("kaldi", tmp_path, fields=["duration"]) == [{"duration": 1.5}, {"duration": 2}]
    assert not (tmp_path / "ran").exists()


def test_relative_paths_start_in_the_recipes_folder_or_at_base(tmp_path):
    data = folder(tmp_path / "data/train", {"wav.scp": "a wavs/a.wav"})
    folder(tmp_path / "wavs", {"a.wav": sound(1)})
    assert read("kaldi", data)[0]["audio"] == f"{tmp_path}/wavs/a.wav"
    assert read("kaldi", data, base="/other")[0]["audio"] == "/other/wavs/a.wav"


def test_durations_are_measured_where_the_plan_needs_them(tmp_path):
    sounds = {f"{name}.wav": sound(size) for name, size in [("a", 8000), ("b", 800), ("c", 1600)]}
    folder(tmp_path, {**sounds, "wav.scp": "a a.wav\nb b.wav\nc c.wav"})
    assert list(read("kaldi", tmp_path)[0]) == ["key", "audio"]
    buckets = {"type": "bucketize", "length_field": "duration", "budget": 1}
    found = sorted((batch["key"], batch["duration"]) for batch in read("kaldi", tmp_path, buckets))
    assert found == [(["a"], [1]), (["b", "c"], [0.1, 0.2])]


def test_sounds_in_an_archive_come_as_bytes(tmp_path):
    files = archive(sounds := [sound(8), sound(80)])
    folder(tmp_path, {"feats.ark": files["feats.ark"], "wav.scp": files["feats.scp"]})
    assert [row["audio"] for row in read("kaldi", tmp_path)] == sounds


@pytest.mark.parametrize("kind", ["FM", "DM", "CM", "CM2", "CM3"])
def test_matrices_of_every_kind_give_their_values(tmp_path, kind):
    stored, values = zip(*[encoded(kind, rows, 5, rows) for rows in (300, 1, 7)], strict=True)
    found = read("kaldi", folder(tmp_path, archive(stored)))
    for row, expected in zip(found, values, strict=True):
        np.testing.assert_allclose(row["feats"], expected, 0, 1e-5 if "C" in kind else 0)


def test_ranges_cut_a_matrix_and_vectors_are_read(tmp_path):
    stored, values = encoded("CM", 10, 4)
    scp = "a feats.ark:3[2:4,1:2]\nb feats.ark:3[8:11,0:1]\nc feats.ark:3[:,2:3]\n"
    found = read("kaldi", folder(tmp_path, {**archive([stored]), "feats.scp": scp}))
    for row, cut in zip(found, [values[2:5, 1:3], values[8:, :2], values[:, 2:]], strict=True):
        np.testing.assert_allclose(row["feats"], cut, 0, 1e-5)
    folder(tmp_path, {"feats.scp": "a feats.ark:3[5:20]"})
    assert "range is outside" in refusal("kaldi", tmp_path)
    folder(tmp_path, archive([b"\0BFV " + struct.pack("<bi2f", 4, 2, 0.5, 2)]))
    assert read("kaldi", tmp_path) == [{"key": "u0", "feats": [0.5, 2]}]


def test_bucketing_takes_lengths_from_the_index(tmp_path):
    folder(tmp_path, archive([encoded("CM", rows, 3)[0] for rows in (9, 2, 10, 3)]))
    buckets = {"type": "bucketize", "length_field": "feats", "budget": 20, "shuffle_batches": False}
    found = read("kaldi", tmp_path, buckets)
    assert [batch["feats_length"] for batch in found] == [[2, 3], [9, 10]]
    assert np.shape(found[0]["feats"]) == (2, 3, 3)
    loader = feedline.load(chain({"type": "kaldi", "path": str(tmp_path)}, buckets))
    (tmp_path / "feats.ark").unlink()
    assert len(loader) == 2


def test_a_damaged_matrix_is_one_bad_sample(tmp_path):
    huge = b"\0BFM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 2**31 - 1)
    items = [encoded("FM", 2, 3)[0], huge, encoded("FM", 2, 4)[0], b" [ 1 2 3 ]\n"]
    folder(tmp_path, archive(items))
    with capped():
        message = refusal("kaldi", tmp_path)
    assert "row 1" in message and "feats.ark, byte 45" in message and "cut short" in message
    found = read("kaldi", tmp_path, runner=SKIP)
    assert [row["is_filler"] for row in found] == [False, True, True, True]
    (tmp_path / "feats.ark").unlink()
    assert "feats.ark is missing" in refusal("kaldi", tmp_path)
    assert len(read("kaldi", tmp_path, fields=["key"])) == 4


@pytest.mark.parametrize("name", ["feats.ark", "feats.scp", "segments", "utt2num_frames"])
def test_mutated_files_are_read_or_refused(tmp_path, name):
    lists = archive([encoded(kind, 2, 2)[0] for kind in ("CM", "FM", "CM2")])
    lists["feats.scp"] = lists["feats.scp"].replace("\n", "[0:1,0:1]\n", 1)
    lists["segments"] = "u0 r 0 1.5\nu1 r 2 3e0\nu2 r .5 1\n"
    lists["utt2num_frames"] = "u0 2\nu1 2\nu2 2\n"
    folder(tmp_path, lists)
    survives("kaldi", tmp_path, tmp_path / name, (tmp_path / name).read_bytes(), 40)


def test_the_public_samples_give_their_known_answers(samples):
    mini = samples / "kaldi/mini_librispeech2"
    assert "runs no code" in refusal("kaldi", mini)
    names = ["key", "text", "speaker", "offset", "duration", "num_frames", "feats"]
    rows = read("kaldi", mini, fields=names)
    assert [np.shape(row["feats"]) for row in rows] == [(1987, 13), (693, 13), (969, 13)]
    assert [rows[0][name] for name in ("key", "speaker", "offset", "duration")] == [
        *("lbi-3536-23268-0000", "lbi-3536-23268", 1, 19.89)
    ]
    assert rows[0]["text"].startswith("SIR EDWARD NOT WHOLLY DISCOURAGED")
    assert sum(row["duration"] for row in rows) == pytest.approx(36.55)
    assert sum(row["num_frames"] for row in rows) == 3649

    rows = read("kaldi", samples / "kaldi/wenet", fields=["audio", "text", "duration"])
    assert [row["duration"] for row in rows] == [4.281, 8.73]
    assert Path(rows[0]["audio"]) == samples / "kaldi/wenet/aishell-BAC009S0724W0121.wav"
    assert rows[0]["text"] == "广州市房地产中介协会分析"
    assert "type: jsonl" in refusal("kaldi", samples / "kaldi/wenet/data.list")

    rows = read("kaldi", samples / "kaldi/funasr")
    assert len(rows) == 4 and rows[0]["audio"].endswith("/BAC009S0764W0121.wav")
    assert (rows[0]["key"], rows[0]["text"]) == ("BAC009S0764W0121", "甚至出现交易几乎停滞的情况")


def test_a_file_beside_sounds_in_an_archive_comes_as_bytes_too(tmp_path):
    ark = archive([sound(8)])
    scp = ark["feats.scp"] + "v b.wav\n"
    folder(tmp_path, {"feats.ark": ark["feats.ark"], "b.wav": sound(80), "wav.scp": scp})
    found = read("kaldi", tmp_path, fields=["audio", "duration"])
    assert found == [{"audio": sound(n), "duration": n / 8000} for n in (8, 80)]


def test_without_segments_a_recordings_duration_is_its_utterances(tmp_path):
    folder(tmp_path, {"wav.scp": LISTS["wav.scp"], "reco2dur": "b 2\na 1.5\n"})
    assert [row["duration"] for row in read("kaldi", tmp_path)] == [1.5, 2]


def test_a_sound_that_cannot_be_measured_is_named(tmp_path):
    folder(tmp_path, {"a.wav": sound(8), "b.wav": b"junk", "wav.scp": "a a.wav\nb b.wav\n"})
    told = refusal("kaldi", tmp_path, fields=["key", "duration"])
    assert "row 1" in told and '"audio" is damaged' in told
