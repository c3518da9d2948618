import collections
import os
import pickle
import pickletools
import struct

import numpy as np
import pytest
from support.damage import capped, read, refusal, survives
from support.helpers import chain, plain

import feedline
from feedline.formats.arrays import pickles
from feedline.testing import check_stage

PIXELS = np.arange(36, dtype=np.uint8).reshape(3, 12) * 7
BATCH = {
    "data": PIXELS,
    "turned": np.asfortranarray(PIXELS.astype(">f4")),
    "cube": np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
    "labels": [0, 2**40, -1],
    "scores": [np.float32(0.5), 1, 2.5],
    "flags": (True, False, True),
    "names": ["a", "é\n", None],
    "images": [b"\xff\xd8\0", b"", b"\n" * 300],
    "tokens": [[1, 2], [], [3]],
    "frames": [np.ones((2, 2)), np.ones((1, 2)), np.zeros((3, 2))],
    "words": np.array(["x", "yé", ""]),
    "notes": [{"box": [1, 2]}, None, ["a", 1]],
}


def dumped(path, value, protocol=pickle.HIGHEST_PROTOCOL):
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def old_text(data):
    """A `str` as Python 2 pickles it."""
    return b"T" + struct.pack("<i", len(data)) + data


def old_batch(**columns):
    body = b"".join(old_text(key.encode()) + value for key, value in columns.items())
    return b"\x80\x02}q\x01(" + body + b"u."


def old_list(items):
    return b"](" + b"".join(items) + b"e"


def old_array(array):
    return (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01"
        + b"K%cK%c\x86" % array.shape
        + b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff"
        + b"K\x00tb\x89"
        + old_text(array.tobytes())
        + b"tb"
    )


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_gives_what_python_would_load(tmp_path, protocol):
    dumped(tmp_path / "data_batch_1", collections.OrderedDict(BATCH, title="one"), protocol)
    expected = [{key: plain(each[at]) for key, each in BATCH.items()} for at in range(3)]
    assert read("pickle_batches", tmp_path) == [{**row, "title": "one"} for row in expected]


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_key_from_python_2_has_one_name_in_either_encoding(tmp_path, encoding):
    data = b"\x80\x02}" + old_text("café".encode(encoding)) + old_list([b"K\7"]) + b"s."
    (tmp_path / "a.pkl").write_bytes(data)
    assert read("pickle_batches", tmp_path) == [{"café": 7}]


def test_cifar_from_python_2_is_read_in_place(tmp_path, cache):
    pixels = np.random.default_rng(0).integers(0, 256, (100, 200), np.uint8)
    data = old_batch(
        batch_label=old_text(b"training batch 1 of 5"),
        labels=old_list(b"K%c" % (at % 10) for at in range(100)),
        data=old_array(pixels),
        filenames=old_list(old_text(b"cat_%d.png" % at) for at in range(100)),
    )
    assert (pickle.loads(data, encoding="latin1")["data"] == pixels).all()
    (tmp_path / "data_batch_1").write_bytes(data)
    dumped(tmp_path / "batches.meta", {"label_names": ["cat"]})
    (tmp_path / "readme.html").write_text("<meta>")
    assert read("pickle_batches", tmp_path, {"type": "batch", "size": 100}) == [
        {
            "batch_label": ["training batch 1 of 5"] * 100,
            "labels": [at % 10 for at in range(100)],
            "data": pixels.tolist(),
            "filenames": [f"cat_{at}.png" for at in range(100)],
        }
    ]
    assert sum(each.stat().st_size for each in cache.glob("indexes*/*/*")) < pixels.nbytes / 4


@pytest.mark.parametrize("prefix", ["data/cifar-out/batches/", "/gone/batches/", "./batches/", ""])
def test_a_paddle_list_finds_its_batches_wherever_they_were_made(tmp_path, prefix):
    (folder := tmp_path / "batches").mkdir()
    for at in range(2):
        images = old_list([old_text(b"\xff\xd8" + bytes([at]))])
        (folder / f"train_batch_00{at}").write_bytes(old_batch(images=images, labels=b"]K%ca" % at))
    dumped(folder / "labels.pkl", {"cat": 0})
    (folder / "train.list").write_text(f"{prefix}train_batch_001\n{prefix}train_batch_000")
    rows = [{"images": b"\xff\xd8" + bytes([at]), "labels": at} for at in range(2)]
    assert read("pickle_batches", folder / "train.list") == rows[::-1]
    assert read("pickle_batches", folder) == rows
    (folder / "train_batch_000").unlink()
    assert "train.list, line 2" in refusal("pickle_batches", folder / "train.list")


def test_a_folder_of_training_and_test_batches_warns(tmp_path):
    dumped(tmp_path / "data_batch_1", {"labels": [1, 2]})
    dumped(tmp_path / "test_batch", {"labels": [3]})
    with pytest.warns(feedline.FeedlineWarning, match="test_batch with training batches"):
        feedline.load(chain({"type": "pickle_batches", "path": str(tmp_path)}))
    check_stage("pickle_batches", {"path": [str(each) for each in sorted(tmp_path.iterdir())]})


@pytest.mark.parametrize(
    ("value", "rows"),
    [
        ({b"y": [1, 2]}, [{"y": 1}, {"y": 2}]),
        ([{"y": 1, "z": "a"}, {"y": 2}], [{"y": 1, "z": "a"}, {"y": 2, "z": None}]),
        ((["a"], np.array([4])), [{"item0": "a", "item1": 4}]),
        (np.array([4, 5]), [{"data": 4}, {"data": 5}]),
        ({"id": [2**70, 1]}, [{"id": 2**70}, {"id": 1}]),
        ({"id": [2**63 + 1, -1]}, [{"id": 2**63 + 1}, {"id": -1}]),
        ({"m": [[[1, 2]], [[3.5, 4]]]}, [{"m": [[1, 2]]}, {"m": [[3.5, 4]]}]),
        ({"id": [[2**60 + 1, 0.5]]}, [{"id": [2**60 + 1, 0.5]}]),
    ],
)
def test_other_shapes_of_pickle_lose_nothing(tmp_path, value, rows):
    assert read("pickle_batches", dumped(tmp_path / "a.pkl", value, 2)) == rows


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_code_is_never_run_and_other_keys_still_work(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = dumped(tmp_path / "a.pkl", {"labels": [1], "images": [Trap()]}, protocol)
    message = refusal("pickle_batches", path)
    assert "mkdir" in message and "runs no code" in message and '"images"' in message
    assert read("pickle_batches", path, fields=["labels"]) == [{"labels": 1}]
    np.save(tmp_path / "x.npy", np.array([Trap()]))
    assert "runs no code" in refusal("arrays", tmp_path / "x.npy")
    assert not (tmp_path / "ran").exists()


def test_pickles_that_stand_for_too_much_are_refused(tmp_path):
    doubled, endless, shared = [1], [], np.zeros(1 << 20, np.uint8)
    for _ in range(50):
        doubled = [doubled, doubled]
    endless.append(endless)
    cases = [
        (pickle.dumps({"a": doubled}), "64 times its size"),
        (pickle.dumps({"a": [shared] * 10_000}), "64 times its size"),
        (pickle.dumps({"a": [bytes(1 << 20)] * 10_000}), "64 times its size"),
        (pickle.dumps({"a": endless}), "nested over 64 deep"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**40), "cut short"),
        (b"\x80\x04\x8d" + struct.pack("<Q", 2**40), "cut short"),
        (b"\x80\x04]r\xff\xff\xff\x7fh\x01.", "not there"),
        (b"\x80\x04})" + b"\x85" * 100_000 + b"K\x01s.", "keys are not text"),
        (pickle.dumps({"a": [1]}) * 2, "goes on after"),
        (pickle.dumps({"a": [1], "b": [1, 2]}), "a has 1 rows, b has 2 rows"),
        (b"", "cut short"),
    ]
    with capped():
        for at, (data, told) in enumerate(cases):
            (path := tmp_path / f"{at}.pkl").write_bytes(data)
            assert told in refusal("pickle_batches", path)


@pytest.mark.slow
@pytest.mark.parametrize("twin", [1, b"1", np.int64(1)], ids=repr)
def test_keys_that_are_the_same_as_text_are_refused_and_not_merged(tmp_path, twin):
    for batch in {"1": [1], twin: [2]}, {"notes": [{"1": 1, twin: 2}]}:
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(batch))
        assert "the same as text" in refusal("pickle_batches", tmp_path)


@pytest.mark.parametrize("step", [b"(", b"K\1", b"X\1\0\0\0.", b"I1\n"])
def test_a_pickle_of_endless_instructions_is_refused_before_any_is_followed(tmp_path, step):
    # Following the second, which asks for what was never stored, would give another error.
    (tmp_path / "a.pkl").write_bytes(b"\x80\x04h\0" + step * 10_000_000 + b".")
    with capped():
        assert "10,000,000 instructions, which is the limit" in refusal("pickle_batches", tmp_path)


@pytest.mark.parametrize("protocol", range(6))
def test_the_limit_counts_instructions_as_python_does(tmp_path, monkeypatch, protocol):
    data = pickle.dumps({**BATCH, "huge": [2**3000] * 3, "long": ["." * 70_000] * 3}, protocol)
    count = len(list(pickletools.genops(data)))
    (tmp_path / "a.pkl").write_bytes(data)
    monkeypatch.setattr(pickles, "MOST_STEPS", count - 1)
    assert "instructions, which is the limit" in refusal("pickle_batches", tmp_path)
    monkeypatch.setattr(pickles, "MOST_STEPS", count)
    assert len(read("pickle_batches", tmp_path)) == 3


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_mutated_pickles_are_read_or_refused(tmp_path, protocol):
    survives("pickle_batches", tmp_path, tmp_path / "a.pkl", pickle.dumps(BATCH, protocol))


def test_the_public_samples_give_their_known_answers(samples):
    (row,) = read("pickle_batches", samples / "cifar")
    assert list(row) == ["filenames", "labels", "data", "batch_label"]
    assert (row["labels"], row["data"]) == (0, [1] * 3072)
    names = [row["label_names"] for row in read("pickle_batches", samples / "cifar/batches.meta")]
    assert names == ["airplane", "automobile", "bird", "cat"]
    (meta,) = read("pickle_batches", samples / "tokens/shakespeare_char/meta.pkl")
    assert list(meta) == ["vocab_size", "itos", "stoi"]
    assert meta["vocab_size"] == len(meta["stoi"]) == 65


def test_python_2s_text_protocol_is_read_unless_its_line_ends_were_changed(tmp_path):
    data = b"(dS'images'\n(lS'\\xff\\n\\''\naS\"it's\"\nasS'labels'\n(lI1\naL2L\nas."
    (path := tmp_path / "batch").write_bytes(data)
    expected = [{"images": b"\xff\n'", "labels": 1}, {"images": b"it's", "labels": 2}]
    assert read("pickle_batches", path) == expected
    path.write_bytes(data.replace(b"\n", b"\r\n"))
    assert "Were line ends changed?" in refusal("pickle_batches", path)


@pytest.mark.parametrize(
    ("value", "told"),
    [
        ({1, 2}, "builtins.set"),
        (frozenset({1, 2}), "builtins.set"),
        ([b"x", 1], "holds bytes among"),
    ],
)
def test_a_column_that_is_not_read_can_be_left_out(tmp_path, value, told):
    path = dumped(tmp_path / "batch", {"odd": value, "n": [1, 2]})
    assert told in refusal("pickle_batches", path)
    assert read("pickle_batches", path, fields=["n"]) == [{"n": 1}, {"n": 2}]
