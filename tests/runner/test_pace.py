"""How many threads fetch, and how many batches each takes at a time, on sixteen processors."""

import os
import time

import pytest
from support.helpers import chain, plain, run, table, threads

import feedline
from feedline.util import cpus

CALLS = []


@feedline.register("_delayed")
class Delayed(feedline.Transform):
    class Config(feedline.Transform.Config):
        each_call: float = 0
        each_row: float = 0

    def writes(self):
        return ()

    def compute(self, table, chunk):
        CALLS.append(len(chunk))
        time.sleep(self.config.each_call + self.config.each_row * len(table["x"]))
        return {}


@pytest.fixture(autouse=True)
def processors(monkeypatch):
    monkeypatch.setattr(cpus, "usable_cpus", lambda: 16)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    CALLS.clear()


def delayed(folder, rows, runner=None, **delays):
    source = {**table(folder, "rows", x=list(range(rows))), "shuffle": True}
    stage = {"type": "_delayed", **delays}
    return chain(source, stage, {"type": "batch", "size": 1}, runner=runner or {})


def test_a_loop_that_waits_gets_a_thread_for_each_processor_and_keeps_them(tmp_path):
    expected = run(delayed(tmp_path, 200, {"workers": 0}))
    with feedline.load(delayed(tmp_path, 200, each_row=0.06)) as loader:
        seen = [(plain(batch), len(threads())) for batch in loader]
        assert [batch for batch, _ in seen] == expected
        assert (seen[0][1], max(count for _, count in seen)) == (1, 16)
        next(held := iter(loader))
        assert len(threads()) == 16
        held.close()


def test_a_loop_that_never_waits_keeps_two_threads_unless_it_asks_for_more(tmp_path):
    for runner, expected in ({}, 2), ({"workers": 1}, 1), ({"workers": 5}, 5):
        with feedline.load(delayed(tmp_path, 100_000, runner)) as loader:
            batches = iter(loader)
            for _ in range(4):
                next(batches)
                time.sleep(0.1)
            assert len(threads()) == expected


def test_blocks_grow_though_many_threads_make_each_one_wait(tmp_path):
    assert len(run(delayed(tmp_path, 3000, {"workers": 16}, each_call=0.04))) == 3000
    assert len(CALLS) < 300
