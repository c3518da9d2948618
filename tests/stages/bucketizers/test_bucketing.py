import itertools
import random
from collections import Counter

import numpy as np
import pytest
from support.helpers import chain, corpus, origin, run, table, write_megatron

import feedline


def batch(size):
    return {"type": "batch", "size": size}


def ragged_corpus(folder):
    lengths = np.random.default_rng(0).lognormal(np.log(60), 0.8, 60_000).clip(4, 512).astype(int)
    return write_megatron(folder / "ragged", [np.ones(n) for n in lengths], "uint8")


def test_bucketize_pads_little_by_default_and_keeps_its_budget(tmp_path):
    loader = feedline.load(chain(ragged_corpus(tmp_path), {"type": "bucketize", "budget": 8192}))
    masks = [each["attention_mask"] for each in loader]
    assert max(mask.numel() for mask in masks) <= 8192
    padding = 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)
    assert loader.stats()["padding"] == pytest.approx(padding)
    assert padding < 0.025


def test_best_fit_pads_next_to_nothing(tmp_path):
    pack = {"type": "pack", "length": 1024, "method": "best_fit"}
    masks = [
        each["attention_mask"]
        for each in feedline.load(chain(ragged_corpus(tmp_path), pack, batch(64)))
    ]
    assert {mask.shape[1] for mask in masks} == {1024}
    assert sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks) > 0.995


def test_the_budget_covers_the_padded_size(tmp_path):
    stage = {"type": "bucketize", "budget": 300, "window": 1, "pad_to_multiple": 8}
    batches = run(chain(corpus(tmp_path, 0, [90, 10, 60, 100, 97, 3]), stage))
    assert [np.shape(each["input_ids"]) for each in batches] == [(3, 96), (2, 104), (1, 8)]


@pytest.mark.parametrize(
    "stage",
    [
        {"type": "bucketize", "budget": 10, "window": 2},
        {"type": "pack", "length": 10, "method": "best_fit", "window": 2},
    ],
)
def test_too_long_is_one_policy_checked_before_the_first_batch(tmp_path, stage):
    source = corpus(tmp_path, 0, [5] * 50 + [14])
    with pytest.raises(feedline.DataError, match=r"length 14 .* row 50 of .*corpus0.bin.*too_long"):
        feedline.load(chain(source, stage))
    assert len(run(chain(source, {"type": "filter", "field": "input_ids", "max": 10}, stage))) == 25
    assert len(run(chain({**source, "slice": [0, 0.98]}, stage))) == 25
    for rule, dropped in [("drop", (1, 14)), ("truncate", (0, 4))]:
        loader = feedline.load(chain(source, {**stage, "too_long": rule}))
        assert sum(int(each["attention_mask"].sum()) for each in loader) == 264 - dropped[1]
        assert (loader.stats()["dropped/samples"], loader.stats()["dropped/tokens"]) == dropped


def test_seconds_of_audio_can_be_the_length(tmp_path):
    source = table(tmp_path, "rows", duration=[1.5, 9.0, 2.5, 2.25, 4.0, 30.0])
    stage = {"type": "bucketize", "length_field": "duration", "budget": 9.5, "too_long": "drop"}
    batches = run(chain(source, {**stage, "shuffle_batches": False}))
    assert [each["duration"] for each in batches] == [[1.5, 2.25, 2.5], [4.0], [9.0]]
    with pytest.raises(feedline.SpecError, match="cannot cut samples"):
        feedline.load(chain(source, {**stage, "too_long": "truncate"}))


def test_several_length_fields_are_padded_alone_and_their_costs_add(tmp_path):
    draw = random.Random(0)
    sides = {
        f"{side}_input_ids": [[7] * draw.randint(1, 30) for _ in range(200)]
        for side in ("chosen", "rejected")
    }
    stage = {"type": "bucketize", "length_field": list(sides), "budget": 48, "too_long": "truncate"}
    batches = run(chain(table(tmp_path, "pairs", **sides), stage))
    assert sorted(at for each in batches for at in each["id"]) == list(range(200))
    for each in batches:
        assert sum(np.size(each[name]) for name in sides) <= 48
        for row, at in enumerate(each["id"]):
            full = [len(rows[at]) for rows in sides.values()]
            cap = max(cap for cap in range(31) if sum(min(n, cap) for n in full) <= 48)
            given = [sum(each[f"{side}_attention_mask"][row]) for side in ("chosen", "rejected")]
            assert given == [min(n, cap) for n in full]


def chats(folder):
    ids = [[1, 2, 3], [4, 5], [6, 7, 8, 9, 10, 11, 12]]
    labels = [[-100, 2, 3], [4, 5], [-100, -100, 8, 9, 10, 11, 12]]
    return table(
        folder, "chats", input_ids=ids, labels=labels, weight=[[0.5] * len(each) for each in ids]
    )


def test_whatever_cuts_a_sequence_cuts_its_aligned_fields(tmp_path):
    (given,) = run(chain(chats(tmp_path), {"type": "bucketize", "budget": 7, "mode": "clipping"}))
    assert given["input_ids"] == [[4, 5], [1, 2], [6, 7]]
    assert given["labels"] == [[4, 5], [-100, 2], [-100, -100]]
    assert given["weight_length"] == [2, 3, 7]
    pack = {"type": "pack", "length": 5, "eos": 99, "aligned": ["labels", "weight"]}
    assert run(chain(chats(tmp_path), pack))[0] == {
        "input_ids": [1, 2, 3, 99, 4],
        "labels": [-100, 2, 3, 99, 4],
        "weight": [0.5, 0.5, 0.5, 0, 0.5],
    }


def test_aligned_fields_of_another_length_are_an_error(tmp_path):
    source = table(tmp_path, "rows", input_ids=[[1, 2], [3, 4]], labels=[[1, 2], [3]])
    with pytest.raises(feedline.DataError, match=r'row 1 of .*rows.jsonl.*"labels" to be as long'):
        run(chain(source, {"type": "pack", "length": 4}))


def test_a_last_token_that_fills_no_row_is_counted(tmp_path):
    loader = feedline.load(chain(corpus(tmp_path, 0, [4]), {"type": "pack", "length": 3}))
    assert [each["input_ids"].tolist() for each in loader] == [[1, 2, 3]]
    assert loader.stats()["dropped/tokens"] == 1


FITTED = {"type": "pack", "length": 7, "method": "best_fit"}


def test_row_boundaries_give_positions_and_segments_in_place_of_a_mask(tmp_path):
    assert run(chain(chats(tmp_path), {**FITTED, "boundaries": "rows"}, batch(2))) == [
        {
            "input_ids": [[1, 2, 3, 4, 5, 0, 0], [6, 7, 8, 9, 10, 11, 12]],
            "labels": [[-100, 2, 3, -100, 5, -100, -100], [-100, -100, 8, 9, 10, 11, 12]],
            "position_ids": [[0, 1, 2, 0, 1, 0, 0], [0, 1, 2, 3, 4, 5, 6]],
            "segment_ids": [[1, 1, 1, 2, 2, 0, 0], [1] * 7],
        }
    ]


def test_flat_boundaries_make_one_unpadded_row(tmp_path):
    spec = chain(
        chats(tmp_path),
        {"type": "repeat", "times": 3},
        {**FITTED, "boundaries": "flat", "window": 3},
        batch(2),
    )
    expected = {
        "input_ids": [list(range(1, 13))],
        "labels": [[-100, 2, 3, -100, 5, -100, -100, 8, 9, 10, 11, 12]],
        "position_ids": [[0, 1, 2, 0, 1, *range(7)]],
        **{f"cu_seq_lens_{side}": [0, 3, 5, 12] for side in "qk"},
        **{f"max_length_{side}": 7 for side in "qk"},
    }
    assert run(spec) == [expected] * 3
    first = next(iter(feedline.load(spec)))
    assert (str(first["cu_seq_lens_q"].dtype), type(first["max_length_q"])) == ("torch.int32", int)


def test_rows_of_different_lengths_cannot_share_a_batch(tmp_path):
    stages = {"a": corpus(tmp_path, 0, [9]), "b": corpus(tmp_path, 1, [9])}
    stages |= {
        "aa": {"type": "pack", "input": "a", "length": 3},
        "bb": {"type": "pack", "input": "b", "length": 4},
    }
    stages |= {
        "mix": {"type": "concat", "inputs": ["aa", "bb"]},
        "out": {**batch(2), "input": "mix"},
    }
    with pytest.raises(feedline.SpecError, match="differ in length: 3 and 4"):
        feedline.load({"stages": stages})


def tasks(folder, sizes, name="tasks"):
    groups = [group for group, size in sizes.items() for _ in range(size)]
    random.Random(0).shuffle(groups)
    return table(folder, name, task=groups, file=[name] * len(groups))


def test_group_batches_come_in_rounds_with_quotas(tmp_path):
    sizes = {"a": 21, "b": 64, "c": 130}
    batches = run(chain(tasks(tmp_path, sizes), {"type": "group_batch", "key": "task", "size": 4}))
    assert sorted(at for each in batches for at in each["id"]) == list(range(215))
    left, rest = dict(sizes), iter(batches)
    while left:
        quotas = {
            group: min(rows // min(left.values()), -(-rows // 4)) for group, rows in left.items()
        }
        for each in itertools.islice(rest, sum(quotas.values())):
            assert len(each["id"]) == min(4, left[each["task"]])
            quotas[each["task"]] -= 1
            left[each["task"]] -= len(each["id"])
        assert not any(quotas.values())
        left = {group: rows for group, rows in left.items() if rows}


def test_group_batches_stay_within_a_file_and_all_ranks_see_one_group(tmp_path):
    paths = [tasks(tmp_path, {"a": 13, "b": 30, "c": 7}, name)["path"] for name in "xyz"]
    stage = {"type": "group_batch", "key": "task", "size": 4, "within_file": True, "run_length": 4}
    spec = chain({"type": "jsonl", "path": paths, "shuffle": True}, stage)
    steps = list(zip(*(run(spec, rank=rank, world_size=4) for rank in range(4)), strict=True))
    assert all(len({each["task"] for each in step}) == 1 for step in steps)
    batches = [each for step in steps for each in step]
    assert all(len(set(each["file"])) == 1 and len(each["id"]) <= 4 for each in batches)
    seen = Counter((each["file"][0], at) for each in batches for at in each["id"])
    assert len(seen) == seen.total() == 150


def test_stages_that_cannot_follow_each_other_are_refused(tmp_path):
    source = corpus(tmp_path, 0, [3])
    assert origin(run(chain(source, batch(1)))[0]["input_ids"][0][0]) == (0, 0)
    for stages in [(batch(1), batch(1)), (batch(1), FITTED), (FITTED, FITTED)]:
        with pytest.raises(feedline.SpecError, match="wrong-level"):
            feedline.load(chain(source, *stages))


def test_a_size_beyond_all_data_gives_one_batch(tmp_path):
    (batch,) = run(chain(corpus(tmp_path, 0, [1] * 5), {"type": "batch", "size": 2**61}))
    assert len(batch["input_ids"]) == 5
