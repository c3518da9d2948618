"""Rows whose length or class cannot be told, while the order is being planned."""

import datetime
import sys
from itertools import islice

import numpy as np
import pytest
from support.helpers import chain, plain, run, table, through_json

import feedline

BAD = (0, 4, 5, 11)
STAGES = [
    {"type": "bucketize", "budget": 9, "window": "all"},
    {"type": "bucketize", "budget": 9, "window": 1},
    {"type": "bucketize", "budget": 3, "window": "all", "too_long": "truncate"},
    {"type": "pack", "length": 4, "eos": 7},
    {"type": "pack", "length": 6, "method": "best_fit"},
    {"type": "stratify", "key": "label"},
    {"type": "group_batch", "key": "label", "size": 2},
    {"type": "filter", "field": "label", "min": 0},
    {"type": "blend", "unit": "tokens", "on_exhausted": "continue"},
]
READS = []


def sample(row):
    return {"input_ids": [row + 1] * (1 + row % 4), "label": row % 3}


ODD = {
    "date": datetime.date(2020, 1, 1),
    "nan": float("nan"),
    "minus": -1,
    "text": "a",
    "list": [1],
}


def picky(row):
    return 1 / int(row["input_ids"][0] - 3)


class Rows:
    def __init__(self, rows, bad=(), odd=None):
        self.rows, self.bad, self.odd = rows, bad, odd

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        READS.append(at)
        if at in self.bad:
            raise OSError("torn")
        odd = self.odd if self.odd and at == 2 else {}
        return sample(self.rows[at]) | {field: ODD[name] for field, name in odd.items()}


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setitem(sys.modules, "planned_rows", sys.modules[__name__])


def source(kind, folder, rows, bad=(), field="input_ids"):
    if kind == "python":
        args = {"rows": list(rows), "bad": list(bad)}
        return {"type": "python", "target": "planned_rows:Rows", "args": args}
    fields = list(sample(0))
    columns = {key: [sample(row)[key] for row in rows] for key in fields}
    columns[field] = [None if row in bad else sample(row)[field] for row in rows]
    return {**table(folder, f"rows{len(bad)}", **columns), "fields": fields}


def spec_of(first, stage, **runner):
    wiring = {"inputs": ["rows"]} if stage["type"] == "blend" else {"input": "rows"}
    return {"stages": {"rows": first, "last": {**stage, **wiring}}, "runner": runner}


@pytest.mark.parametrize("kind", ["python", "jsonl"])
@pytest.mark.parametrize("stage", STAGES, ids=str)
def test_they_are_dropped_and_counted_as_if_they_were_not_there(tmp_path, kind, stage):
    sound = source(kind, tmp_path, [row for row in range(12) if row not in BAD])
    expected = run(spec_of(sound, stage, on_error="skip"))
    field = stage.get("key") or stage.get("field") or "input_ids"
    spec = spec_of(source(kind, tmp_path, range(12), BAD, field), stage, on_error="skip")
    loader, other = feedline.load(spec), feedline.load(spec)
    assert len(loader) == len(expected)
    assert plain(list(loader)) == expected
    reason = "filtered" if (kind, stage["type"]) == ("jsonl", "filter") else "bad"
    assert loader.stats()[f"dropped/last/{reason}/samples"] == len(BAD)
    for step in range(len(expected)):
        loader.set_epoch(0)
        list(islice(loader, step))
        other.load_state_dict(through_json(loader.state_dict()))
        assert plain(list(other)) == expected[step:]


@pytest.mark.parametrize("stage", STAGES, ids=str)
@pytest.mark.parametrize(
    ("runner", "message"),
    [({}, "row 0: .* torn"), ({"on_error": "skip", "max_errors": 3}, "max_errors")],
)
def test_they_are_an_error_unless_skipped_and_few(tmp_path, stage, runner, message):
    with pytest.raises(feedline.DataError, match=message):
        run(spec_of(source("python", tmp_path, range(12), BAD), stage, **runner))


def test_a_dataset_is_read_once_to_plan_and_once_to_fetch(tmp_path):
    READS.clear()
    run(chain(source("python", tmp_path, range(12)), STAGES[0]))
    assert [READS.count(row) for row in range(1, 12)] == [2] * 11


def with_odd_row(folder, odd):
    rows = source("python", folder, range(6))
    return {**rows, "args": {**rows["args"], "odd": odd}}


BY_LABEL = {"type": "bucketize", "length_field": "label", "budget": 9, "window": "all"}


@pytest.mark.parametrize(
    ("odd", "stage", "message"),
    [
        ({}, {"type": "filter", "fn": "planned_rows:picky"}, "picky raised ZeroDivisionError"),
        ({"label": "date"}, STAGES[7], 'cannot compare "label" with bounds'),
        ({"label": "nan"}, BY_LABEL, "negative or not finite"),
        ({"label": "minus"}, BY_LABEL, "negative or not finite"),
        ({"label": "list"}, {"type": "blend_by", "key": "label"}, "blend_by needs its key to be"),
    ],
    ids=str,
)
def test_a_value_that_a_stage_cannot_use_makes_its_row_bad(tmp_path, odd, stage, message):
    rows = with_odd_row(tmp_path, odd)
    with pytest.raises(feedline.DataError, match=f"row 2: .*{message}"):
        run(spec_of(rows, stage))
    sound = source("python", tmp_path, [0, 1, 3, 4, 5])
    assert run(spec_of(rows, stage, on_error="skip")) == run(spec_of(sound, stage, on_error="skip"))


def test_classes_of_both_text_and_numbers_name_the_odd_row(tmp_path):
    with pytest.raises(feedline.DataError, match=r"text in all samples, or a number in all.*row 2"):
        run(spec_of(with_odd_row(tmp_path, {"label": "text"}), STAGES[5]))


@pytest.mark.parametrize("stage", STAGES[5:7], ids=str)
def test_a_window_of_only_bad_rows_does_not_end_the_pass(tmp_path, stage):
    rows = table(tmp_path, "rows", label=[None, None, 1, 1])
    given = run(chain(rows, {**stage, "window": 2}, runner={"on_error": "skip"}))
    assert sorted(np.ravel([each["id"] for each in given])) == [2, 3]
