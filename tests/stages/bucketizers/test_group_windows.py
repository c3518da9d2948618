"""`group_batch` in windows, and whole windows that are mapped from a file."""

import random
from itertools import islice

import pytest
from support.helpers import chain, plain, run, table, through_json

import feedline
from feedline.contract import spilling
from feedline.testing import check_stage

TASKS = random.Random(2).choices("abc", [9, 3, 1], k=50)
GROUPS = {"type": "group_batch", "key": "task", "size": 4}


def test_a_window_keeps_the_contract():
    check_stage("group_batch", {"key": "label", "size": 3, "window": 5, "drop_last": True})


@pytest.mark.parametrize("window", [3, 10, 25, "all"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_window_changes_only_when_each_groups_batches_come(tmp_path, window, drop_last):
    source = {**table(tmp_path, "t", task=TASKS), "stream": True}
    found = run(chain(source, {**GROUPS, "window": window, "drop_last": drop_last}))
    for task in "abc":
        rows = [n for n in range(50) if TASKS[n] == task]
        cut = [rows[at : at + 4] for at in range(0, len(rows) - 3 * drop_last, 4)]
        assert [batch["id"] for batch in found if batch["task"] == task] == cut


def test_an_endless_input_in_lanes_gives_only_full_batches(tmp_path):
    later = {"type": "repeat"}, {**GROUPS, "window": 7}, {"type": "lanes", "count": 2}
    with feedline.load(chain(table(tmp_path, "t", task=TASKS), *later)) as loader:
        batches = list(islice(loader, 60))
    assert all([TASKS[n] for n in batch["id"]] == [batch["task"]] * 4 for batch in batches)
    assert {int(n) for batch in batches for n in batch["id"]} == set(range(50))


def test_rows_of_a_file_that_has_ended_do_not_wait_for_ever(tmp_path):
    paths = [table(tmp_path, f"t{n}", task="aaaaa", file=[n] * 5)["path"] for n in range(4)]
    found = run(
        chain({"type": "jsonl", "path": paths}, {**GROUPS, "window": 5, "within_file": True})
    )
    assert [batch["file"] for batch in found] == [[n] * size for n in range(4) for size in (4, 1)]


@pytest.mark.parametrize("stage", [GROUPS, {"type": "stratify", "key": "task"}])
def test_a_window_in_a_file_gives_the_same_order_and_states(tmp_path, monkeypatch, stage):
    source = {**table(tmp_path, "t", task=TASKS), "shuffle": True}
    spec = chain(
        source, {"type": "filter", "field": "id", "min": 3}, stage, {"type": "repeat", "times": 2}
    )

    def walk():
        with feedline.load(spec) as loader:
            steps = [(plain(each), through_json(loader.state_dict())) for each in loader]
            loader.load_state_dict(steps[5][1])
            return steps, [plain(each) for each in loader]

    expected = walk()
    monkeypatch.setattr(spilling, "LARGE", 1)
    assert walk() == expected
