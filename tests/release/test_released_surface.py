"""Programs, specs and command lines that were written against a release keep working."""

import json

import pytest
from release import surface
from release.replay import RELEASED
from support.helpers import chain, cli, corpus

import feedline

RECORD = "record them with tests/release/record.py"


def released(name):
    return set((RELEASED / name).read_text().splitlines())


@pytest.fixture(scope="module")
def facts():
    return surface.facts()


def test_every_released_name_option_flag_and_code_is_unchanged(facts):
    assert sorted(released("surface.txt") - facts) == []


def test_nothing_is_public_without_being_recorded(facts):
    assert sorted(facts - released("surface.txt")) == [], RECORD


@pytest.mark.slow
def test_the_trainers_take_their_released_arguments():
    assert set(surface.names(surface.TRAINERS)) == released("trainers.txt")


def test_the_keys_of_a_plan_and_of_stats_stay(tmp_path):
    spec = chain(corpus(tmp_path, 0, [3] * 4), {"type": "batch", "size": 2})
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    plan = json.loads(cli("plan", tmp_path / "spec.yaml", "--format", "json").stdout)
    assert plan.keys() >= {
        *("format", "version", "output", "world_size", "epoch", "first_step", "steps"),
        *("epoch_ends", "batches", "filler_batches", "samples", "tokens", "padding", "dropped"),
        *("drops", "share_of", "sources", "expect"),
    }
    assert plan["sources"]["s0"].keys() >= {"samples", "tokens", "share", "passes", "runs_out"}
    assert feedline.load(spec).stats().keys() >= {
        *("batches", "samples", "tokens", "padding", "skipped", "wait_seconds", "collate_seconds"),
        *("dropped/samples", "dropped/tokens", "sources/s0/samples", "sources/s0/tokens"),
        "stages/s1/seconds",
    }
