"""A resume or an edit never repeats, loses or ignores anything in silence."""

import multiprocessing
import pickle
import threading
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from support.helpers import chain, corpus, plain, run, table, through_json

import feedline

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")

BANNED = set()
INSIDE, RELEASE = threading.Event(), threading.Event()


@feedline.register("_holds_back")
class HoldsBack(feedline.Windowed):
    """Gives each window's last item with the next, and keeps odd values in its state."""

    window = 3

    def arrange(self, step, window, key, last):
        seen = step.state.setdefault("seen", {})
        assert all(isinstance(key, int) and isinstance(each, tuple) for key, each in seen.items())
        seen[len(window)] = (float("inf"),)
        if last:
            return window
        step.state["carry"] = window[-1:]
        return window[:-1]


@feedline.register("_bans")
class Bans(feedline.Stage):
    def describe(self):
        return replace(self.inputs[0].stream, size=None)

    def plan(self, step, count):
        if not len(item := step.input.read(1)):
            return None
        return item[:0] if item.row[0] in BANNED else item


@feedline.register("_waits")
class Waits(feedline.Stage):
    def plan(self, step, count):
        if step.position and multiprocessing.parent_process() is None:
            INSIDE.set()
            RELEASE.wait(60)
        return super().plan(step, count)


@feedline.register("_miscounts")
class Miscounts(feedline.Source):
    class Config(feedline.Source.Config):
        gives: int

    def open(self):
        self.rows = 8

    def read_rows(self, rows, names):
        return {"n": list(range(self.config.gives))}


@feedline.register("_chooses")
class Chooses(feedline.Mixer):
    class Config(feedline.Mixer.Config):
        pick: int

    def choose(self, step, turns):
        return np.array([self.config.pick])


@feedline.register("_sized")
class Sized(feedline.Windowed):
    class Config(feedline.Windowed.Config):
        size: int

    window = 12
    editable = regroup = frozenset({"size"})

    def describe(self):
        return replace(super().describe(), level="batches", size=None)

    def arrange(self, step, window, key, last):
        return window.batched(np.append(np.arange(0, len(window), self.config.size), len(window)))


def state_after(spec, steps):
    with feedline.load(spec) as loader:
        list(islice(loader, steps))
        return through_json(loader.state_dict())


def resumed(spec, state, **options):
    (loader := feedline.load(spec)).load_state_dict(state, **options)
    return loader


@pytest.mark.parametrize("gives", [5, 100_000])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_plugin_source_that_gives_the_wrong_number_of_values_is_an_error(gives, on_error):
    stages = {"type": "_miscounts", "gives": gives}, {"type": "batch", "size": 8}
    with pytest.raises(feedline.DataError, match=f'gave {gives:,} values of "n" for'):
        run(chain(*stages, runner={"on_error": on_error}))


@pytest.mark.parametrize(("pick", "fault"), [(-1, "0 to 1"), (2, "0 to 1"), (0, "has run out")])
def test_a_plugin_mixer_that_chooses_an_input_it_cannot_is_an_error(tmp_path, pick, fault):
    stages = {name: corpus(tmp_path, at, [1] * 3) for at, name in enumerate("ab")}
    mix = {"type": "_chooses", "inputs": ["a", "b"], "pick": pick, "on_exhausted": "continue"}
    with pytest.raises(feedline.SpecError, match=fault):
        run({"stages": {**stages, "mix": mix}})


@pytest.mark.parametrize("grouping", [{"type": "pack", "length": 4}, {"type": "batch", "size": 2}])
def test_rows_and_batches_that_a_plugin_holds_back_resume_whole(tmp_path, grouping):
    spec = chain(corpus(tmp_path, 1, [3] * 20), grouping, {"type": "_holds_back"})
    expected = run(spec)
    for step in range(len(expected)):
        assert list(map(plain, resumed(spec, state_after(spec, step)))) == expected[step:]


@pytest.mark.parametrize("by", ["function", "plugin"])
def test_a_window_that_replays_differently_is_refused(tmp_path, by):
    (tmp_path / "banning.py").write_text(
        "BANNED = set()\ndef keep(sample):\n    return sample['id'] not in BANNED"
    )
    choose = {"type": "filter", "fn": "banning:keep"} if by == "function" else {"type": "_bans"}
    stages = table(tmp_path, "rows", text=["a"] * 300), choose, {"type": "shuffle", "window": 100}
    spec = chain(*stages, root=str(tmp_path))
    BANNED.clear()
    state, expected = state_after(spec, 50), run(spec)
    assert list(map(plain, resumed(spec, state))) == expected[50:]
    (BANNED if by == "plugin" else __import__("banning").BANNED).add(3)
    with pytest.raises(feedline.StateError, match=r'"s2".*some samples come twice'):
        resumed(spec, state)
    with pytest.warns(feedline.FeedlineWarning, match="replay-differs"):
        resumed(spec, state, allow_changes=True)


def test_a_source_that_is_renamed_or_comes_back_is_told_of(tmp_path):
    a, b = corpus(tmp_path, 1, [1] * 20), corpus(tmp_path, 2, [2] * 20)

    def mixed(**sources):
        mix = {"type": "blend", "weights": dict.fromkeys(sources, 1), "on_exhausted": "continue"}
        return {"stages": {**sources, "mix": mix}}

    state = state_after(mixed(a=a, b=b), 6)
    with pytest.warns(feedline.FeedlineWarning, match='source-restarts. stage "c"'):
        resumed(mixed(a=a, c=b), state, allow_changes=True)
    loader = resumed(mixed(a=a), state, allow_changes=True)
    list(islice(loader, 3))
    state = through_json(resumed(mixed(a=a), loader.state_dict()).state_dict())
    with pytest.warns(feedline.FeedlineWarning, match='source-restarts. stage "b"'):
        resumed(mixed(a=a, b=b), state, allow_changes=True)
    resumed(mixed(a=a, new=corpus(tmp_path, 3, [3] * 20)), state, allow_changes=True)


def test_weights_that_a_schedule_has_passed_are_not_ignored_in_silence(tmp_path):
    def mixed(first, later):
        stages = {name: corpus(tmp_path, at, [1] * 50) for at, name in enumerate("ab")}
        schedule = [{"at": 10, "weights": {"a": later, "b": 1}}]
        mix = {"type": "blend", "weights": {"a": first, "b": 1}, "schedule": schedule}
        return {"stages": {**stages, "mix": mix}}

    resumed(mixed(5, 2), state_after(mixed(1, 2), 4), allow_changes=True)
    resumed(mixed(1, 7), state := state_after(mixed(1, 2), 20), allow_changes=True)
    with pytest.warns(feedline.FeedlineWarning, match=r"ignored-edit[^$]*at: 20"):
        resumed(mixed(5, 2), state, allow_changes=True)


def test_iterating_again_after_an_error_says_how_to_go_on(tmp_path):
    (tmp_path / "fails_once.py").write_text(
        "def f(sample):\n    return {'n': 1 // (sample['id'] - 2)}"
    )
    stages = table(tmp_path, "rows", text=["a"] * 6), {"type": "map", "fn": "fails_once:f"}
    one, other = (feedline.load(chain(*stages, root=str(tmp_path))) for _ in range(2))
    for loader in (one, other):
        with pytest.raises(feedline.DataError) as raised:
            list(loader)
    assert (raised.value.stage, raised.value.transient) == ("s0", False)
    assert "row 2 of" in pickle.loads(pickle.dumps(raised.value)).where
    with pytest.warns(feedline.FeedlineWarning, match=r"abandoned-epoch[^$]*loader.step \+ 1"):
        next(iter(one))
    other.seek(other.step + 1)
    assert (len(list(other)), one.epoch) == (3, 1)


def test_a_process_forked_while_a_thread_plans_gets_the_next_batches(tmp_path):
    spec = chain(corpus(tmp_path, 1, [1] * 5), {"type": "_waits"}, runner={"workers": 1})
    context, loader = multiprocessing.get_context("fork"), feedline.load(spec)
    results = context.SimpleQueue()
    batches = iter(loader)
    next(batches)
    assert INSIDE.wait(30)

    def child():
        loader.seek(loader.step)
        results.put(len(list(loader)))

    (process := context.Process(target=child, daemon=True)).start()
    process.join(30)
    RELEASE.set()
    process.kill()
    assert not results.empty() and results.get() == len(list(batches)) == 4


def test_an_edit_of_a_plugin_groups_the_rest_of_its_window_again(tmp_path):
    rows = table(tmp_path, "rows", text=["a"] * 18)
    before, after = (chain(rows, {"type": "_sized", "size": size}) for size in (2, 5))
    loader = resumed(after, state_after(before, 2), allow_changes=True)
    expected = [[4, 5, 6, 7, 8], [9, 10, 11], [12, 13, 14, 15, 16], [17]]
    for at in range(len(expected)):
        state = through_json(loader.state_dict())
        assert [plain(each["id"]) for each in resumed(after, state)] == expected[at:]
        loader = resumed(after, state)
        next(iter(loader))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (["stages.inner.type=concat"], r'"inner" \(type round_robin\) is now of type concat'),
        (["stages.inner.inputs=[a]", "stages.top.inputs=[inner,b,c]"], 'moved from under "inner"'),
    ],
)
def test_a_stage_cannot_change_its_type_or_its_place(tmp_path, edit, message):
    stages = {name: corpus(tmp_path, at, [1] * 5) for at, name in enumerate("abc")}
    stages["inner"] = {"type": "round_robin", "inputs": ["a", "b"]}
    stages["top"] = {"type": "round_robin", "inputs": ["inner", "c"], "on_exhausted": "stop"}
    state = state_after({"stages": stages}, 3)
    with pytest.raises(feedline.StateError, match=message):
        feedline.load({"stages": stages}, edit).load_state_dict(state, allow_changes=True)
