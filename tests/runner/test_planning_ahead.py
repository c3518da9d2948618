"""One thread plans ahead, while the others fetch what is planned already."""

import gc
import threading
import weakref
from itertools import islice

import pytest
from support.helpers import chain, corpus, origin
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
