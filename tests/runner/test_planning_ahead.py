"""One thread plans ahead, while the others fetch what is planned already."""

import gc
import sys
import threading
import weakref
from itertools import accumulate, islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import chain, corpus, json_lines, origin, run
from support.plugins import plugin

import feedline

ROWS, SIZE, WINDOW = 50, 2, 100


def watching(tmp_path, see):
    """Endless batches in the stored order. `see` is shown each window as it is planned."""

    def arrange(self, step, window, key, last):
        see(step, window)
        return window

    return chain(
        corpus(tmp_path, 1, [2] * ROWS),
        {"type": "repeat"},
        {"type": "batch", "size": SIZE},
        plugin(feedline.Windowed, window=WINDOW, arrange=arrange),
        runner={"workers": 2, "prefetch": 8},
    )


def test_batches_go_on_while_a_window_is_planned(tmp_path):
    planning, go_on, stall = threading.Event(), threading.Event(), 20 * WINDOW

    def see(step, window):
        if step.position == stall:
            planning.set()
            assert go_on.wait(60)

    rows = []
    with feedline.load(watching(tmp_path, see)) as loader:
        for step, batch in enumerate(islice(loader, stall + WINDOW)):
            rows.append(origin(batch["input_ids"][0, 0])[1])
            if stall - 3 * WINDOW < step < stall - WINDOW:
                planning.wait(0.05)
            if step == stall - WINDOW:
                assert planning.is_set()
                go_on.set()
    assert rows == [step * SIZE % ROWS for step in range(stall + WINDOW)]


def test_a_fault_ahead_is_met_only_a_few_times_and_in_its_place(tmp_path):
    tries, good = [], 8 * WINDOW

    def see(step, window):
        if step.position == good:
            tries.append(good)
            raise ValueError("a broken window")

    loader = feedline.load(watching(tmp_path, see))
    with pytest.raises(Exception, match="a broken window"):
        list(loader)
    assert loader.step == good
    assert len(tries) < 10


@pytest.mark.parametrize("fault", [False, True])
def test_windows_that_were_delivered_are_let_go(tmp_path, fault):
    windows, given, faults = {}, [], [ValueError("only once")] * fault

    def see(step, window):
        if faults and step.position > len(given) + WINDOW:
            raise faults.pop()
        windows[step.position] = weakref.ref(window.batches)

    with feedline.load(watching(tmp_path, see)) as loader:
        batches = iter(loader)
        for _ in islice(batches, 30 * WINDOW):
            given.append(None)
        gc.collect()
        assert (len(given), len(windows) >= 30, faults) == (30 * WINDOW, True, [])
        assert min(at for at, each in list(windows.items()) if each() is not None) >= 25 * WINDOW


def most_asked(tmp_path, *stages):
    """Return the most items that each of two stages is asked for: before these, and after."""
    (tmp_path / "own_rules.py").write_text("def same(sample):\n    return sample\n")
    (tmp_path / "a.jsonl").write_text(json_lines({"n": n} for n in range(6000)))
    most = [0, 0]

    def counting(at):
        def plan(self, step, count):
            most[at] = max(most[at], count)
            return step.input.read(count) or None

        return plugin(feedline.Stage, plan=plan)

    source = {"type": "jsonl", "path": str(tmp_path / "a.jsonl"), "stream": True}
    spec = chain(source, counting(0), *stages, counting(1), {"type": "batch", "size": 100})
    found = run({**spec, "root": str(tmp_path), "ignore": ["forced-transform"]})
    assert [n for batch in found for n in batch["n"]] == list(range(6000))
    return most


WHERE = {"type": "filter", "where": "n >= 0"}


def test_a_stream_of_small_rows_is_planned_thousands_at_a_time(tmp_path):
    assert min(most_asked(tmp_path, WHERE)) > 1000


@pytest.mark.parametrize(
    "stages",
    [
        [{"type": "map", "fn": "own_rules:same"}, WHERE],
        [{"type": "filter", "fn": "own_rules:same"}],
    ],
)
def test_code_that_runs_while_planning_holds_back_only_the_stages_after_it(tmp_path, stages):
    before, after = most_asked(tmp_path, *stages)
    assert after == 256 and before > 1000


def delivered_and_given(source, *stages):
    """Return the numbers that are delivered, and how many each call gave after these stages."""
    given = []

    def plan(self, step, count):
        given.append(len(chunk := step.input.read(count)))
        return chunk or None

    stages = *stages, plugin(feedline.Stage, plan=plan), {"type": "batch", "size": 50}
    found = run(chain({"type": "parquet", "stream": True, **source}, *stages))
    return [n for batch in found for n in batch["n"]], given


def test_less_is_planned_after_a_strict_filter_whose_rows_hold_many_blocks(tmp_path):
    pq.write_table(pa.table({"n": range(1_000_000)}), tmp_path / "a.parquet")
    rare = {"type": "filter", "where": "n % 200 == 0"}
    found, given = delivered_and_given({"path": str(tmp_path)}, rare)
    assert found == list(range(0, 1_000_000, 200))
    assert max(given) < 1000


def test_less_is_planned_at_once_where_rows_become_far_larger(tmp_path):
    small, large = 60_000, 8000
    for name, numbers, size in ("a", range(small), 0), ("b", range(small, small + large), 10_000):
        table = pa.table({"n": numbers, "text": ["x" * size] * len(numbers)})
        pq.write_table(table, tmp_path / f"{name}.parquet")
    found, given = delivered_and_given({"path": str(tmp_path)})
    assert found == list(range(small + large))
    ends = list(accumulate(given))
    assert max(given) > 10_000
    assert max(min(count, end - small) for count, end in zip(given, ends, strict=True)) < 1000


def test_a_filter_runs_no_more_code_for_the_first_sample_than_that_needs(tmp_path):
    (tmp_path / "noting.py").write_text(
        "seen = []\ndef note(s):\n    seen.append(0)\n    return s\n"
    )
    (tmp_path / "a.jsonl").write_text(json_lines({"n": n} for n in range(1000)))
    source = {"type": "jsonl", "path": str(tmp_path / "a.jsonl")}
    stages = {"type": "map", "fn": "noting:note"}, {"type": "shuffle"}, WHERE
    options = {"root": str(tmp_path), "ignore": ["forced-transform"], "runner": {"workers": 0}}
    with feedline.load(chain(source, *stages, **options)) as loader:
        next(iter(loader))
    assert len(sys.modules["noting"].seen) < 100
