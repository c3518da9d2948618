"""Outputs of the programs whose orders these stages follow."""

import json
from itertools import islice
from pathlib import Path

import pytest
from support.helpers import chain, corpus, origin, run, table

import feedline


def cases(name):
    return json.loads((Path(__file__).parents[1] / "vectors" / f"{name}.json").read_text())


@pytest.mark.parametrize("case", cases("round_robin"))
def test_round_robin_alternates_as_webdataset_does(tmp_path, case):
    stages = {f"in{at}": corpus(tmp_path, at, [1] * size) for at, size in enumerate(case["sizes"])}
    stages["mix"] = {
        "type": "round_robin",
        "inputs": list(stages),
        "on_exhausted": case["on_exhausted"],
    }
    assert [list(origin(each["input_ids"][0])) for each in run({"stages": stages})] == case[
        "input_and_row"
    ]


@pytest.mark.parametrize("case", cases("blend"))
def test_blend_is_megatrons_order(tmp_path, case):
    weights = {f"in{at}": weight for at, weight in enumerate(case["weights"])}
    stages = {name: corpus(tmp_path, at, [1] * 5) for at, name in enumerate(weights)}
    stages["mix"] = {"type": "blend", "weights": weights, "on_exhausted": "repeat"}
    given = islice(feedline.load({"stages": stages}), len(case["input"]))
    assert [origin(each["input_ids"][0])[0] for each in given] == case["input"]


@pytest.mark.parametrize("case", cases("bucketize"))
def test_bucketize_batches_as_funasr_does(tmp_path, case):
    options = {key: case[key] for key in ("budget", "mode", "window")}
    stage = {"type": "bucketize", **options, "too_long": "drop", "shuffle_batches": False}
    batches = run(chain(corpus(tmp_path, 0, case["lengths"]), stage))
    assert [[origin(row[0])[1] for row in batch["input_ids"]] for batch in batches] == case[
        "batches"
    ]


@pytest.mark.parametrize("case", cases("stratify_equal"))
def test_equal_strata_take_rounds_as_paddle_does(tmp_path, case):
    labels = [label for label, size in enumerate(case["class_sizes"]) for _ in range(size)]
    stage = {"type": "stratify", "key": "label", "mode": "equal", "batch_size": case["batch_size"]}
    samples = run(chain(table(tmp_path, "rows", label=labels[::-1]), stage))
    assert [each["label"] for each in samples] == case["labels"]
    assert sorted(each["id"] for each in samples) == list(range(len(labels)))
