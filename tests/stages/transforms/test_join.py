"""`join` against dictionaries of the same rows."""

from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.commands import as_json, saved
from support.helpers import json_lines, plain, run, through_json
from support.media import wav
from support.shards import tar_bytes

import feedline
from feedline.storage.cache import cache_folder
from feedline.testing import check_stage


def lines(folder, name, rows, **options):
    (folder / f"{name}.jsonl").write_text(json_lines(rows))
    return {"type": "jsonl", "path": str(folder / f"{name}.jsonl"), **options}


def joined(left, right, *later, **options):
    join = {"type": "join", "input": "left", "other": "right", "key": "id", **options}
    stages = {"left": left, "right": right, "s0": join}
    stages |= {f"s{at + 1}": {**each, "input": f"s{at}"} for at, each in enumerate(later)}
    return {"stages": stages}


def sides(folder, ids, others, key=lambda n: n, **options):
    left = lines(folder, "left", [{"id": key(n), "a": at} for at, n in enumerate(ids)], **options)
    return left, lines(folder, "right", [{"id": key(n), "b": 10 * n} for n in others])


def test_it_keeps_the_contract():
    check_stage("join")


@pytest.mark.parametrize("key", [lambda n: n - 3, "é{}".format])
@pytest.mark.parametrize("options", [{"shuffle": True}, {"stream": True}])
def test_samples_keep_their_order_and_gain_their_rows_fields(tmp_path, key, options):
    spec = joined(
        *sides(tmp_path, [5, 1, 1, 9, 0, 7], [7, 0, 5, 2, 1], key, **options), missing="drop"
    )
    values = {key(n): 10 * n for n in (7, 0, 5, 1)}
    expected = [
        {**row, "b": values[row["id"]]} for row in run(spec, output="left") if row["id"] in values
    ]
    assert run(spec) == expected and len(expected) == 5
    figures = as_json("plan", saved(tmp_path, spec))
    assert list(figures["sources"]) == ["left"] and figures["samples"] == 5
    assert [(each["reason"], each["samples"]) for each in figures["drops"]] == [("unmatched", 1)]


def test_null_keys_match_nothing(tmp_path):
    spec = joined(*sides(tmp_path, [1, 0, 2], [0, 2, 0], lambda n: n or None), missing="drop")
    assert run(spec) == [{"id": 2, "a": 2, "b": 20}]


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ([{"id": 1}], [{"id": "1"}], r"such as 1, is a whole number.*such as '1', is text"),
        ([{"id": "a"}], [{"id": "b"}], r"no \"id\", such as 'a', among.*such as 'b'"),
        ([{"id": 1}], [{"id": 1}, {"id": 2}, {"id": 1}], r"is 1 twice.*row 0.*row 2"),
        ([{"id": 1, "x": 1}], [{"id": 1, "x": 2}], r'"x" from both'),
        ([{"id": 1}], [{"ids": 1}], r"set other_key"),
        ([{"id": 1.5}], [{"id": 1.5}], r"holds 1.5"),
        (
            [{"id": 1}, {"id": 2}],
            [{"id": 1, "b": 1}],
            r"(?s)row 1.*key 2 matches no.*missing: drop",
        ),
        ([{"id": 1}, {"id": 2}], [{"id": 1}], r"key 2 matches no"),
    ],
)
def test_faults_show_examples(tmp_path, left, right, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        run(joined(lines(tmp_path, "left", left), lines(tmp_path, "right", right)))


def test_other_must_have_rows(tmp_path):
    left, right = sides(tmp_path, [1], [1])
    with pytest.raises(feedline.SpecError, match="needs-rows"):
        run(joined(left, {**right, "stream": True}))


def test_a_state_knows_other_only_where_it_decides_the_order(tmp_path):
    def resumed(*later):
        spec = joined(*sides(tmp_path, range(6), range(6)), *later)
        with feedline.load(spec) as loader:
            next(iter(loader))
            state = through_json(loader.state_dict())
        sides(tmp_path, range(6), range(7))
        with feedline.load(spec) as loader:
            loader.load_state_dict(state, allow_changes=True)
            return [plain(row)["b"] for row in loader]

    assert resumed({"type": "filter", "field": "a", "min": 1}) == [20, 30, 40, 50]
    with pytest.raises(feedline.StateError, match="other was"):
        resumed({"type": "filter", "field": "b", "min": 1})


def test_under_lanes_other_stays_whole_and_takes_no_number(tmp_path):
    later = {"type": "repeat"}, {"type": "batch", "size": 1}, {"type": "lanes", "count": 3}
    spec = joined(*sides(tmp_path, range(9), range(8, -1, -1)), *later)
    with feedline.load(spec, rank=1, world_size=3) as loader:
        assert loader.sources == ["left"]
        assert [int(batch["b"]) for batch in islice(loader, 3)] == [10, 40, 70]


def test_a_name_with_more_dots_is_not_taken_for_a_shorter_one(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("talk.wav", b"1"), ("talk.seg.png", b"2")]))
    names = ["talk.wav", "talk.part2.wav", "talk.seg.png", "talk-sub1.x.wav", "talk.flac", "talk"]
    left = lines(tmp_path, "left", [{"id": name} for name in names])
    right = {"type": "webdataset", "path": str(tmp_path / "a.tar")}
    found = run(joined(left, right, other_key="__key__", missing="drop"))
    assert [row["id"] for row in found] == ["talk.wav", "talk.seg.png", "talk.flac", "talk"]


def test_a_nemo_manifest_over_tars_is_measured_cut_and_cached(tmp_path):
    def write(frames):
        members = [
            ("_a.wav", wav(np.arange(frames, dtype="<i2")[:, None])),
            ("_b.wav", wav(np.ones((800, 1), "<i2"))),
        ]
        (tmp_path / "audio.tar").write_bytes(tar_bytes(members))

    names = {"_b.wav": 0, "_a.wav": 0, "_gone.wav": 0, "_a-sub1.wav": 0.25}
    left = lines(tmp_path, "left", [{"audio_filepath": n, "offset": at} for n, at in names.items()])
    spec = joined(
        *(left, {"type": "webdataset", "path": str(tmp_path / "audio.tar")}),
        {"type": "measure", "field": "wav"},
        {"type": "decode", "field": "wav", "to": "audio"},
        {"type": "cache"},
        key="audio_filepath", other_key="__key__", missing="drop",
    )  # fmt: skip
    for frames in (4000, 8000):
        write(frames)
        rows = run(spec)
        assert [row["duration"] * 8000 for row in rows] == [800, frames, frames - 2000]
        assert np.ravel(rows[2]["audio"]) * 32768 == pytest.approx(np.arange(2000, frames))


def test_a_filtered_list_downloads_only_its_rows_of_remote_shards(tmp_path, web):
    content = {f"{n:09}": bytes([n]) * 300_000 for n in range(40)}
    (web.folder / "0.tar").write_bytes(tar_bytes([(f"{k}.jpg", v) for k, v in content.items()]))
    pq.write_table(pa.table({"key": list(content), "score": range(40)}), tmp_path / "list.parquet")
    spec = joined(
        {"type": "parquet", "path": str(tmp_path / "list.parquet")},
        {"type": "webdataset", "path": f"{web.url}/0.tar"},
        {"type": "filter", "field": "score", "values": [3, 30]},
        key="key", other_key="__key__",
    )  # fmt: skip
    feedline.load(spec).close()
    indexes = {path: path.stat().st_ino for path in cache_folder().glob("indexes*/*/*")}
    web.forget()
    assert [row["jpg"] for row in run(spec)] == [content["000000003"], content["000000030"]]
    assert indexes == {path: path.stat().st_ino for path in cache_folder().glob("indexes*/*/*")}
    assert web.sent < 12_000_000 / 4


def test_tokens_are_counted_on_the_side_that_has_them(tmp_path):
    left = lines(tmp_path, "left", [{"name": n} for n in (3, 1, 7, 2)])
    right = lines(tmp_path, "right", [{"id": n, "input_ids": [n] * n} for n in range(1, 5)])
    spec = joined(
        left, right, {"type": "batch", "size": 2}, missing="drop", key="n", other_key="id"
    )
    spec["stages"]["named"] = {"type": "rename", "input": "left", "fields": {"name": "n"}}
    spec["stages"]["s0"]["input"] = "named"
    with feedline.load(spec) as loader:
        assert [plain(each["input_ids"]) for each in loader] == [[[3, 3, 3], [1, 0, 0]], [[2, 2]]]
        assert (loader.stats()["tokens"], loader.stats()["dropped/tokens"]) == (6, 0)
