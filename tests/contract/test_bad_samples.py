import numpy as np
import pytest
import torch
from support.helpers import (
    chain,
    corpus,
    numbered,
    origin,
    plain,
    run,
    through_json,
    write_megatron,
)
from support.transforming import batch, column, functions, jsonl, mapping

import feedline

SKIP = {"on_error": "skip"}
LENGTHS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]
SOURCE = """
    import numpy as np, torch

    KINDS = {
        "float32": np.float32(1),
        "uint8": np.uint8(1),
        "no axes": np.array(1, "int16"),
        "half": torch.tensor(1).half(),
        "bfloat16": torch.tensor(1).bfloat16(),
        "bfloat16 row": torch.ones(3).bfloat16(),
    }

    def typed(sample, bad, kind):
        return check(sample, bad) | {"x": KINDS[kind]}

    def tags(sample, bad):
        return check(sample, bad) | {"x": ["a"] * (sample["n"] // 9)}

    def check(sample, bad):
        if sample["n"] in bad:
            raise ValueError("no good")
        return {"x": np.full((2, 2), sample["n"], "float32")}

    def uneven(sample, bad):
        return check(sample, bad) | {"x": np.ones(sample["n"] + 1)}

    def logged(samples, log):
        with open(log, "a") as out:
            out.write(".")
        return samples

    def same(sample, bad):
        if sample["input_ids"][0] // 1000 in bad:
            raise ValueError("no good")
        return {"input_ids": sample["input_ids"]}
"""


@pytest.fixture
def code(tmp_path):
    return functions(tmp_path, SOURCE)


@pytest.fixture
def rows(tmp_path):
    found = [
        {"n": n, "label": n % 2, "g": "ab"[n % 2], "input_ids": ids, "labels": ids}
        for n, ids in enumerate(numbered(0, LENGTHS))
    ]
    return jsonl(tmp_path / "a.jsonl", found, shuffle=True)


def checking(code, *bad):
    return mapping(code, "check", args={"bad": list(bad)}, writes=["x"])


@pytest.mark.parametrize(
    "batching",
    [
        batch(1),
        batch(4),
        {"type": "bucketize", "budget": 12},
        {"type": "bucketize", "budget": 12, "mode": "clipping"},
        {"type": "group_batch", "key": "g", "size": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("bad", [(5,), (0, 2, 4, 6, 8, 9)])
def test_filler_takes_a_bad_samples_place_and_nothing_else_moves(code, rows, batching, bad):
    sound = run(chain(rows, checking(code), batching, runner=SKIP))
    with feedline.load(chain(rows, checking(code, *bad), batching, runner=SKIP)) as loader:
        found = [plain(each) for each in loader]
        assert loader.stats()["skipped"] == len(bad)
    for got, wanted in zip(found, sound, strict=True):
        assert got.keys() == wanted.keys() and got["attention_mask"] == wanted["attention_mask"]
        assert got["is_filler"] == [n in bad for n in wanted["n"]]
        if batching["type"] == "group_batch":
            assert got["g"] == wanted["g"]
        for at, is_filler in enumerate(got["is_filler"]):
            if is_filler:
                assert set(got["labels"][at]) == {got["label"][at]} == {-100}
                assert not np.any(got["x"][at]) and not np.any(got["input_ids"][at])
            else:
                names = ("n", "x", "label", "labels", "input_ids")
                assert [got[name][at] for name in names] == [wanted[name][at] for name in names]


@pytest.mark.parametrize("seed", range(8))
def test_only_the_bad_rows_of_a_large_batch_are_replaced(tmp_path, code, seed):
    rng = np.random.default_rng(seed)
    size, bad = int(rng.integers(9, 70)), rng.choice(150, 2**seed, replace=False).tolist()
    source = jsonl(tmp_path / "a.jsonl", [{"n": n, "text": str(n)} for n in range(150)])
    runner = {**SKIP, "max_errors": len(bad)}
    found = run(chain(source, checking(code, *bad), batch(size), runner=runner))
    assert column(found, "is_filler") == [n in bad for n in range(150)]
    assert column(found, "text") == ["" if n in bad else str(n) for n in range(150)]
    assert column(found, "x") == [[[0 if n in bad else n] * 2] * 2 for n in range(150)]


def test_one_bad_row_does_not_cost_a_call_for_each_of_the_others(tmp_path, code):
    source, log = jsonl(tmp_path / "a.jsonl", [{"n": n} for n in range(400)]), tmp_path / "calls"
    logged = mapping(code, "logged", args={"log": str(log)}, batched=True)
    run(chain(source, logged, checking(code), batch(400), runner=SKIP))
    sound = len(log.read_text())
    [found] = run(chain(source, logged, checking(code, 77), batch(400), runner=SKIP))
    assert found["is_filler"].index(True) == 77 and len(log.read_text()) - 2 * sound < 50


@pytest.mark.parametrize("size", [3, 5, 10])
def test_a_field_is_padded_though_every_full_batch_before_a_batched_map_is_spoiled(
    code, rows, size
):
    def stages(*bad):
        uneven = mapping(code, "uneven", args={"bad": list(bad)}, writes=["x"])
        whole = {"type": "map", "fn": "builtins:dict", "batched": True}
        return chain({**rows, "shuffle": False}, uneven, batch(size), whole, runner=SKIP)

    found = run(stages(0, 3, 6))
    assert [each.keys() for each in found] == [each.keys() for each in run(stages())]
    assert list(map(sum, column(found, "x"))) == [0 if n in (0, 3, 6) else n + 1 for n in range(10)]


def test_single_samples_are_replaced_too(code, rows):
    found = run(chain(rows, checking(code, 3), runner=SKIP))
    assert [each["is_filler"] for each in found].count(True) == 1 and len(found) == len(LENGTHS)


def test_types_do_not_depend_on_whether_a_batch_has_filler(tmp_path, code):
    np.savez(tmp_path / "a.npz", n=np.arange(4), label=np.ones(4, "uint8"))
    rows = {"type": "arrays", "path": str(tmp_path / "a.npz")}
    one, other = feedline.load(chain(rows, checking(code, 3), batch(2), runner=SKIP))
    assert {k: v.dtype for k, v in one.items()} == {k: v.dtype for k, v in other.items()}
    assert other["label"].tolist() == [1, -100] and other["is_filler"].dtype == torch.bool


@pytest.mark.parametrize("bad", [[1], [0, 1, 2]])
@pytest.mark.parametrize(
    "kind", ["float32", "uint8", "no axes", "half", "bfloat16", "bfloat16 row"]
)
def test_filler_keeps_the_type_of_what_a_function_returns(code, rows, kind, bad):
    typed = mapping(code, "typed", args={"bad": bad, "kind": kind}, writes=["x"])
    one = torch.as_tensor(code.KINDS[kind])
    for each in feedline.load(chain({**rows, "shuffle": False}, typed, batch(3), runner=SKIP)):
        wanted = torch.stack([one * (not filler) for filler in each["is_filler"]])
        torch.testing.assert_close(each["x"], wanted, rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 3])
def test_filler_beside_an_empty_list_of_text_is_an_empty_list(code, rows, size):
    tags = mapping(code, "tags", args={"bad": [1]}, writes=["x"])
    found = list(feedline.load(chain({**rows, "shuffle": False}, tags, batch(size), runner=SKIP)))
    assert all(each.keys() == found[-1].keys() for each in found)
    assert repr([value for each in found for value in each["x"]]) == repr([[]] * 9 + [["a"]])


def test_ranks_stay_in_step_and_each_counts_its_own(code, rows):
    spec = chain(rows, checking(code, 1, 2, 3), batch(1), runner=SKIP)
    whole = run(spec)
    for rank in range(2):
        with feedline.load(spec, rank=rank, world_size=2) as loader:
            assert [plain(each) for each in loader] == whole[rank::2]
            assert loader.stats()["skipped"] == sum(column(whole[rank::2], "is_filler"))


def test_raising_comes_after_the_sound_batches(code, rows):
    seen = []
    with pytest.raises(feedline.DataError, match=r"row 5 of .*a\.jsonl.*no good"):
        for each in feedline.load(chain({**rows, "shuffle": False}, checking(code, 5), batch(2))):
            seen += each["n"].tolist()
    assert seen == [0, 1, 2, 3]


def test_max_errors_counts_each_bad_sample_once(code, rows, caplog):
    spec = chain(rows, checking(code, 1, 2), batch(3), runner={**SKIP, "max_errors": 2})
    with feedline.load(spec) as loader:
        assert [len(list(loader)) for _ in range(3)] == [4, 4, 4]
    assert [" row 1 of " in each for each in caplog.messages].count(True) == 1
    with pytest.raises(feedline.DataError, match=r"(?s)no good.*max_errors \(1\)"):
        run(spec, ["runner.max_errors=1"])


def test_data_with_no_sound_sample_is_an_error(code, rows):
    with pytest.raises(feedline.DataError, match="a valid sample, and none was found"):
        run(chain(rows, checking(code, *range(10)), batch(2), runner=SKIP))


@pytest.mark.parametrize("boundaries", [None, "rows", "flat"])
@pytest.mark.parametrize("labels", ["copy", "shift"])
def test_in_a_pack_only_the_bad_span_is_filler(tmp_path, boundaries, labels):
    documents = numbered(0, LENGTHS)
    documents[5][4] = 99_999

    def packed(vocab_size):
        return run(
            chain(
                write_megatron(tmp_path / "a", documents),
                {"type": "collate", "vocab_size": vocab_size, "labels": labels},
                {"type": "pack", "length": 4, "boundaries": boundaries},
                batch(3),
                runner={**SKIP, "max_errors": 1},
            )
        )

    sound, found = packed(100_000), packed(10_000)
    ids, targets, got_ids, got_targets = (
        np.concatenate([np.reshape(each[name], (-1, 4)) for each in batches])
        for batches in (sound, found)
        for name in ("input_ids", "labels")
    )
    bad, bad_target = np.isin(ids, documents[5]), np.isin(targets, documents[5])
    assert bad.sum() == 9 and bad.all(axis=1).any()
    assert (got_ids == np.where(bad, 0, ids)).all()
    assert (got_targets == np.where(bad | bad_target, -100, targets)).all()
    assert column(found, "is_filler") == bad.any(axis=1).tolist()


def test_a_packed_row_that_a_later_transform_refuses_is_filler_as_a_whole(tmp_path):
    text = "def f(row):\n assert row['input_ids'][0] != 1\n return {'n': 1}"
    stages = {"type": "pack", "length": 5}, mapping(functions(tmp_path, text), "f", writes=["n"])
    labels = {"type": "collate", "labels": "copy"}
    (found, *_) = run(chain(corpus(tmp_path, 0, LENGTHS), *stages, batch(2), labels, runner=SKIP))
    assert found["is_filler"] == [True, False]
    assert found["labels"][1] == found["input_ids"][1] and found["labels"][0][:3] == [-100] * 3


@pytest.mark.filterwarnings("ignore:(?s).*forced-transform")
@pytest.mark.parametrize("cached", [[], [{"type": "cache"}]])
def test_a_row_found_bad_while_planning_is_dropped_on_all_ranks(tmp_path, code, cached):
    spec = chain(
        corpus(tmp_path, 0, LENGTHS, shuffle=True),
        mapping(code, "same", args={"bad": [0, 5]}),
        *cached,
        {"type": "pack", "length": 3},
        runner={**SKIP, "uneven": "keep"},
    )
    whole = run(spec)
    assert {origin(token)[1] for token in column(whole, "input_ids")} == {1, 2, 3, 4, 6, 7, 8, 9}
    assert not any(each["is_filler"] for each in whole)
    for rank in range(2):
        with feedline.load(spec, rank=rank, world_size=2) as loader:
            assert len(loader) == len(whole[rank::2])
            assert [plain(each) for each in loader] == whole[rank::2]
            assert loader.stats()["dropped/samples"] == 2
    with feedline.load(spec) as first, feedline.load(spec) as second:
        for step, _ in enumerate(first, 1):
            second.load_state_dict(through_json(first.state_dict()))
            assert [plain(each) for each in second] == whole[step:]
    with pytest.raises(feedline.DataError, match=r"max_errors \(1\)"):
        run(spec, ["runner.max_errors=1"])
    with pytest.raises(feedline.DataError, match=r"row [05] of .*no good"):
        run(spec, ["runner.on_error=raise"])


def test_repeats_that_even_out_the_ranks_are_filler(rows):
    found = run(chain(rows, batch(4), runner={"uneven": "pad"}), rank=1, world_size=2)
    assert [set(each["is_filler"]) for each in found] == [{False}, {True}]
    assert set(np.ravel(found[1]["labels"])) == set(found[1]["label"]) == {-100}
