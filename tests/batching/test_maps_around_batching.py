"""A function that stands after pack, batching or collate gets, and gives, what it seems to."""

import re
import warnings

import pytest
from support.helpers import chain, run
from support.transforming import batch, column, functions, jsonl, mapping

import feedline

CODE = """
import numpy as np

sizes = []

def longer(row):
    return {**row, "input_ids": [*row["input_ids"], 7]}

def shorter(row):
    return {**row, "input_ids": row["input_ids"][:-2]}

def fewer_labels(row):
    return {**row, "labels": row["labels"][1:]}

def next_token(row):
    return {"input_ids": row["input_ids"][:-1], "labels": row["input_ids"][1:]}

def corrupted(row):
    return {"input_ids": row["input_ids"][:5], "labels": row["input_ids"][5:]}

def extra(row):
    ids = row["input_ids"]
    return {**row, "x": np.ones(1 + ids[0] % 3, int), "weight": ids * 0 + 1}

def whole(rows):
    sizes.append(len(rows["input_ids"]))
    assert rows["input_ids"][0][0]
    return {"input_ids": [ids[1:] for ids in rows["input_ids"]], "x": [1] * sizes[-1]}

def picky(sample):
    assert sample["n"] != 5
    return sample

def odd(sample):
    assert sample["n"] != 6
    return sample

def mixup(rows):
    sizes.append(len(rows["n"]))
    assert 99 not in rows["n"]
    return {**rows, "pair": [np.array(each) for each in zip(rows["n"], rows["n"][::-1])]}
"""
SKIP = {"on_error": "skip"}


@pytest.fixture
def code(tmp_path):
    return functions(tmp_path, CODE)


def documents(tmp_path, labels=False):
    rows = [{"input_ids": list(range(n, n + size))} for n, size in [(0, 8), (1, 6), (2, 8)]]
    rows = [row | {"labels": row["input_ids"]} for row in rows] if labels else rows
    return jsonl(tmp_path / "a.jsonl", rows)


def numbers(tmp_path, values=range(12)):
    return jsonl(tmp_path / "a.jsonl", [{"n": n} for n in values])


def pack(**options):
    return {"type": "pack", "length": 8, **options}


@pytest.mark.parametrize("method", ["concat", "best_fit"])
@pytest.mark.parametrize("name", ["longer", "shorter", "fewer_labels"])
def test_a_map_may_not_put_packed_ids_and_labels_out_of_step(tmp_path, code, name, method):
    stages = documents(tmp_path, labels=True), pack(method=method), mapping(code, name), batch(2)
    with pytest.raises(feedline.DataError, match=r'after pack changed the length.*"labels"'):
        run(chain(*stages, runner=SKIP))


def test_a_map_may_not_move_packed_tokens_from_their_positions(tmp_path, code):
    stages = documents(tmp_path), pack(boundaries="rows"), mapping(code, "longer"), batch(2)
    with pytest.raises(feedline.DataError, match='has 9 values, but "position_ids" has 8'):
        run(chain(*stages))


@pytest.mark.parametrize(("name", "widths"), [("next_token", [7, 7]), ("corrupted", [5, 3])])
def test_a_map_may_make_ids_and_labels_of_its_own_from_a_packed_row(tmp_path, code, name, widths):
    (found,) = run(chain(documents(tmp_path), pack(), mapping(code, name), batch(2)))
    assert [len(found[key][0]) for key in ("input_ids", "labels")] == widths


def test_a_short_field_of_a_packed_row_is_padded_to_its_own_longest(tmp_path, code):
    stages = documents(tmp_path), pack(method="best_fit"), mapping(code, "extra")
    (found,) = run(chain(*stages, batch(3)))
    assert (found["x"], found["x_length"]) == ([[1, 0, 0], [1, 1, 0], [1, 1, 1]], [1, 2, 3])
    assert run(chain(*stages, batch(1)))[1]["weight"] == [[1] * 6 + [0] * 2]
    shift = {"type": "collate", "labels": "shift"}
    stages = documents(tmp_path), pack(overlap=1), mapping(code, "extra"), batch(2), shift
    (found,) = run(chain(*stages))
    assert (found["x"], found["weight"]) == ([[1, 0], [1, 1]], [[1] * 8] * 2)


def test_a_map_after_collate_is_told_that_it_runs_first(tmp_path):
    stages, same = (documents(tmp_path), batch(3)), {"type": "map", "fn": "builtins:dict"}
    with pytest.warns(feedline.FeedlineWarning, match=r'map-after-collate.*"s3"'):
        found = run(chain(*stages, {"type": "collate", "labels": "copy"}, same))
    with warnings.catch_warnings(action="error"):
        assert found == run(chain(*stages, same, {"type": "collate", "labels": "copy"}))
        assert run(chain(*stages, {"type": "collate", "keep": ["input_ids"]}, same))


def test_a_batched_map_that_adds_an_array_is_given_whole_batches(tmp_path, code):
    found = run(chain(numbers(tmp_path), batch(4), mapping(code, "mixup", batched=True)))
    assert found[0]["pair"] == [[0, 3], [1, 2], [2, 1], [3, 0]]
    assert set(code.sizes) == {4}


@pytest.mark.parametrize("writes", [None, ["pair"]])
def test_bad_rows_before_and_after_a_batched_map_leave_its_batches_whole(tmp_path, code, writes):
    mixup = mapping(code, "mixup", batched=True, writes=writes)
    stages = numbers(tmp_path), mapping(code, "picky"), batch(4), mixup, mapping(code, "odd")
    with pytest.raises(feedline.DataError, match="row 5 "):
        run(chain(*stages))
    with feedline.load(chain(*stages, runner=SKIP)) as loader:
        found = list(loader)[1]
        assert loader.stats()["skipped"] == 2
    assert found["is_filler"].tolist() == [False, True, True, False]
    assert found["pair"].tolist() == [[4, 7], [0, 6], [0, 0], [7, 4]]
    assert set(code.sizes) == {4}


def test_a_batch_that_its_function_refuses_is_bad_as_a_whole(tmp_path, code):
    stages = numbers(tmp_path, [1, 99, 3, 4]), batch(2), mapping(code, "mixup", batched=True)
    with pytest.raises(feedline.DataError, match=r"batch that starts at .*row 0 .*AssertionError"):
        run(chain(*stages))
    with feedline.load(chain(*stages, runner=SKIP)) as loader:
        found = [{name: each.tolist() for name, each in batch.items()} for batch in loader]
        assert loader.stats()["skipped"] == 2
    assert column(found, "is_filler") == [True, True, False, False]
    assert column(found, "pair") == [[0, 0], [0, 0], [3, 4], [4, 3]]
    assert set(code.sizes) == {2}


def test_filler_for_packed_batches_is_shaped_without_calling_their_function(tmp_path, code):
    stages = documents(tmp_path), pack(length=5), batch(2), mapping(code, "whole", batched=True)
    found = run(chain(*stages, runner=SKIP))
    assert (found[0]["input_ids"], found[0]["is_filler"]) == ([[0] * 4] * 2, [True] * 2)
    assert found[1]["input_ids"] == [[4, 5, 6, 2], [4, 5, 6, 7]]
    assert set(code.sizes) == {2}


def test_a_batched_map_that_the_plan_needs_is_given_whole_batches(tmp_path, code):
    mixup, keep = mapping(code, "mixup", batched=True), {"type": "filter", "field": "n", "min": 7}
    with pytest.warns(feedline.FeedlineWarning, match="forced-transform"):
        found = run(chain(numbers(tmp_path), batch(4), mixup, keep))
    assert column(found, "n") == list(range(4, 12))
    assert set(code.sizes) == {4}


@pytest.mark.parametrize(
    "stage",
    [
        {"type": "bucketize", "length_field": "note", "budget": 99},
        {"type": "filter", "field": "note", "max": 99},
    ],
)
def test_the_length_of_a_path_or_of_a_struct_is_told_of(tmp_path, stage):
    (tmp_path / "a.txt").write_text("words")
    decode = {"type": "decode", "field": "note", "as": "text"}
    path = jsonl(tmp_path / "a.jsonl", [{"note": "a.txt"}])
    struct = jsonl(tmp_path / "b.jsonl", [{"note": {"bytes": None, "path": "a.txt"}}])
    same = {"type": "map", "fn": "builtins:dict"}
    for stages, what in [
        ([path, stage, decode], "characters"),
        ([path, same, stage, decode], "characters"),
        ([struct, stage], r"keys of .*\(bytes, path\)"),
    ]:
        with pytest.warns(feedline.FeedlineWarning) as caught:
            assert run(chain(*stages))
        assert [each for each in caught if "not-a-length" in str(each.message)]
        assert any(re.search(what, str(each.message)) for each in caught)
    with warnings.catch_warnings(action="error"):
        assert run(chain(path, stage))


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize(
    ("options", "writes", "last", "message"),
    [
        ({}, "input_ids", {"mask": "completion_mask"}, "no longer shows which labels to hide"),
        ({"method": "best_fit", "align": 2}, "input_ids", {}, "cannot be aligned"),
        ({"boundaries": "rows"}, "labels", {}, "documents are lost"),
    ],
)
def test_a_map_may_not_move_packed_tokens_from_what_marks_them(
    tmp_path, options, writes, last, message
):
    code = functions(tmp_path, f"def f(row): return {{'{writes}': row['input_ids'][1:]}}")
    rows = [{"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]}] * 2
    stages = jsonl(tmp_path / "rows.jsonl", rows), {"type": "pack", "length": 4, **options}
    stages += mapping(code, "f", writes=[writes]), {"type": "collate", "labels": "copy", **last}
    with pytest.raises(feedline.DataError, match=message):
        run(chain(*stages, root=str(tmp_path)))
