"""Each task of the steering guide, with the page's own specs and code."""

import re
from itertools import islice

import numpy as np
import pytest
import yaml
from support.commands import as_json, invoke
from support.helpers import plain, run
from support.recipes import REPO

import feedline

PAGE = (REPO / "docs/guides/steering.md").read_text("utf-8")
FIRST, GROWING, BALANCED, SHUFFLED = map(yaml.safe_load, re.findall(r"(?s)```yaml\n(.*?)```", PAGE))
RESUME, REWEIGHT = re.findall(r"(?s)```python\n(.*?)```", PAGE)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering") / "demo"
    assert invoke("init", folder).returncode == 0
    return folder


@pytest.fixture
def spec(demo, tmp_path, monkeypatch):
    """Write the page's spec, with some stages replaced."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").symlink_to(demo)

    def write(**stages):
        path = tmp_path / "pipeline.yaml"
        path.write_text(yaml.safe_dump({"stages": FIRST["stages"] | stages}, sort_keys=False))
        return path

    return write


def test_the_context_grows_on_schedule_or_on_resume(spec):
    batches = [each["input_ids"] for each in feedline.load(spec())]
    assert [each.shape for each in batches] == [(8, 256)] * 40 + [(8, 1024)] * 60
    exec(RESUME, names := {})
    assert names["batch"]["input_ids"].tolist() == np.reshape(batches[10:12], (8, 512)).tolist()


def test_the_batch_size_grows_at_the_steps_that_plan_lists(spec):
    loader = feedline.load(path := spec(**GROWING), rank=3, world_size=4)
    assert [len(each["input_ids"]) for each in loader] == [2] * 5 + [4] * 10 + [8] * 10
    phases = as_json("plan", path, "--world-size", 4)["phases"]
    sizes = [(each["first_step"], each["settings"]["batches"]["size"]) for each in phases]
    assert sizes[:3] == [(0, 2), (5, 4), (15, 8)]


def test_a_reweighted_run_replays_from_yaml(spec):
    unsteered, names = run(spec()), {"seen": [], "plain": plain}
    exec(REWEIGHT + "    seen.append(plain(batch))", names)
    mix = {**FIRST["stages"]["mix"], "schedule": list(names["schedule"].values())}
    assert run(spec(mix=mix)) == names["seen"] != unsteered


def test_balance_brings_the_slowest_rank_nearer_to_the_mean(spec):
    def costs(path):
        lengths = [each["cu_seq_lens_q"].diff() for each in islice(feedline.load(path), 96)]
        return np.reshape(
            [sum(n * (n + 24_576) for n in each.tolist()) for each in lengths], (-1, 4)
        )

    before, after = costs(spec(rows=BALANCED["rows"])), costs(spec(**BALANCED))
    assert sorted(before.ravel()) == sorted(after.ravel())
    assert np.ptp(after, axis=1).mean() < np.ptp(before, axis=1).mean() / 4


def test_a_shuffle_smears_new_weights_over_a_window_but_not_a_new_length(spec):
    mix = {**FIRST["stages"]["mix"], "weights": {"code": 1, "prose": 0}}
    mix["schedule"] = [{"at": 20, "weights": {"code": 0, "prose": 1}}]
    named = {"type": "collate", "input": "train", "source_ids": True}

    def rows(**stages):
        batches = feedline.load(spec(mix=mix, named=named, **stages))
        return [row for each in batches for row in each["source_id"].tolist()]

    sharp, smeared = rows(), rows(**SHUFFLED)
    old = [[at for at, row in enumerate(each) if 0 in row] for each in (sharp, smeared)]
    assert old[0] == list(range(len(old[1]))) and len(old[0]) < 100 < max(old[1]) < 200
    assert list(map(len, smeared)) == [256] * 320 + [1024] * 480
