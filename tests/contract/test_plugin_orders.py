"""Whatever positions, offsets and state a plugin gives, batches hold real samples or it is told."""

import itertools
import warnings
from dataclasses import replace

import numpy as np
import pytest
from support.helpers import chain, plain, run, table, through_json
from support.plugins import as_batches, plugin
from support.transforming import batch, column

import feedline


def unsized(stage):
    return replace(stage.inputs[0].stream, size=None)


def arranges(make, describe=unsized, **members):
    members["arrange"] = lambda _, step, window, key, last: make(window)
    return plugin(feedline.Windowed, describe=describe, **members)


@pytest.fixture
def rows(tmp_path):
    return table(tmp_path, "rows", input_ids=[[n, n] for n in range(6)])


@pytest.mark.parametrize("seed", range(4))
def test_offsets_give_each_sample_once_or_are_refused(rows, seed):
    rng, outcomes = np.random.default_rng(seed), set()
    for _ in range(25):
        bounds = rng.integers(-1, 9, rng.integers(0, 4)).tolist()
        bounds = [0, *bounds, 6] if rng.random() < 0.7 else bounds
        spec = chain(rows, arranges(lambda w, bounds=bounds: w.batched(bounds), as_batches))
        outcomes.add(valid := bounds == sorted(bounds) and bounds[:1] + bounds[-1:] == [0, 6])
        if valid:
            expected = [list(range(a, b)) for a, b in itertools.pairwise(bounds) if a < b]
            assert [each["id"] for each in run(spec)] == expected
        else:
            with pytest.raises(ValueError, match="rise from 0 to 6, the number of items"):
                run(spec)
    assert outcomes == {True, False}


def test_offsets_may_be_of_any_type_that_holds_them_exactly(rows):
    for bounds in np.linspace(0, 6, 3), np.array([0, 3, 6], np.uint8), range(0, 7, 3):
        spec = chain(rows, arranges(lambda w, bounds=bounds: w.batched(bounds), as_batches))
        assert [each["id"] for each in run(spec)] == [[0, 1, 2], [3, 4, 5]]
    for bounds in np.linspace(0, 6, 5), [[0, 3], [3, 6]]:
        with pytest.raises(ValueError, match="must be whole numbers"):
            run(chain(rows, arranges(lambda w, bounds=bounds: w.batched(bounds), as_batches)))


@pytest.mark.parametrize("before", [[], [batch(1)], [{"type": "pack", "length": 2}]])
@pytest.mark.parametrize(
    "chosen",
    [
        np.array([True, False, False, True, True, False]),
        np.array([-2, 0, -6, -1]),
        np.array([5, 1], np.uint8),
        [3, 2],
    ],
)
def test_take_chooses_as_numpy_would(rows, before, chosen):
    items = run(chain(rows, *before))
    found = run(chain(rows, *before, arranges(lambda window: window.take(chosen))))
    assert found == [items[at] for at in np.arange(6)[chosen]]


@pytest.mark.parametrize("before", [[], [batch(1)]])
@pytest.mark.parametrize("chosen", [[True, False], [6], [-7], [0.5], [[0, 1]]])
def test_take_refuses_what_names_no_items(rows, before, chosen):
    with pytest.raises((IndexError, ValueError)):
        run(chain(rows, *before, arranges(lambda window: window.take(chosen))))


def halves(window):
    return window.batched([0, 3, 6])


def carries_all(_, step, window, key, last):
    step.state["carry"] = window
    return window[:0]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([arranges(halves), batch(2)], "gives batches, but describes samples"),
        ([arranges(lambda w: w, as_batches)], "gives samples, but describes batches"),
        ([arranges(halves, lambda s: replace(unsized(s), level="batch"))], 'the level "batch"'),
        ([arranges(halves, lambda stage: None)], "describes None"),
        ([plugin(feedline.Stage, plan=lambda _, step, n: step.input.read(n))], "None from plan"),
        ([plugin(feedline.Windowed, arrange=carries_all, describe=unsized)], "carry nothing"),
    ],
)
def test_a_stage_that_would_lose_samples_or_hang_is_named(rows, stages, message):
    with pytest.raises(feedline.SpecError, match=rf'(?s)bad-plugin\] stage "s1".*{message}'):
        run(chain(rows, *stages))


def test_batches_are_not_batched_again(rows):
    with pytest.raises(ValueError, match="batches already"):
        run(chain(rows, batch(1), arranges(halves, as_batches)))


def test_a_window_that_holds_nothing_is_refused(rows):
    class Config(feedline.Windowed.Config):
        window: int = 0

    [found] = feedline.validate(chain(rows, arranges(lambda window: window, Config=Config)))
    assert "has a window of 0" in found.message
    means_all = property(lambda stage: stage.config.window or 1000)
    assert len(run(chain(rows, arranges(lambda it: it, Config=Config, window=means_all)))) == 6


@pytest.mark.parametrize(("stop", "told"), [(4, True), (6, False)])
def test_a_size_that_a_plugin_does_not_keep_is_told(rows, stop, told):
    cuts = arranges(lambda window: window[:stop], feedline.Windowed.describe)
    found = feedline.validate(chain(rows, cuts), data=True)
    assert [each.code for each in found] == ["wrong-size"] * told
    with warnings.catch_warnings(action="error"):
        assert len(run(chain(rows, arranges(lambda window: window[:stop])))) == stop


def test_lengths_that_a_plugin_changes_in_place_are_its_own(rows):
    def arrange(stage, step, window, key, last):
        stage.upstream.sizes(window, "input_ids")[:] = 1
        return window

    packs = [rows, {"type": "pack", "length": 4}]
    assert run(chain(*packs, plugin(feedline.Windowed, arrange=arrange))) == run(chain(*packs))


def test_one_name_in_asks_is_a_name(rows):
    derived = {"type": "map", "fn": "builtins:dict", "reads": ["id"], "writes": ["id"]}
    found = feedline.validate(chain(rows, derived, arranges(halves, asks=lambda _: "id")))
    assert [each.code for each in found] == ["forced-transform"]


def mix(rows, choose):
    mixer = plugin(feedline.Mixer, choose=lambda _, step, turns: choose(step.position))
    return {"stages": {"a": rows, "b": rows, "mix": {**mixer, "inputs": ["a", "b"]}}}


@pytest.mark.parametrize(
    "form", [int, float, bool, lambda at: [at], lambda at: np.array([at], object)]
)
def test_a_mixer_may_choose_in_any_plain_form_and_end_with_none(rows, form):
    found = run(mix(rows, lambda given: form(given % 2) if given < 5 else None))
    assert [each["id"] for each in found] == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("chosen", [[0.7], ["b"], [[0, 1]], [np.nan], [2]])
def test_a_choice_that_is_no_input_is_refused(rows, chosen):
    with pytest.raises(feedline.SpecError, match="chose an input that is not one of 0 to 1"):
        run(mix(rows, lambda given: chosen))


def holding(value, seen):
    def plan(_, step, count):
        seen.append(step.state["value"])
        return step.input.read(1) or None

    return plugin(feedline.Stage, start=lambda _, previous: {"value": value}, plan=plan)


@pytest.mark.parametrize(
    "value",
    [np.array(["ab", "c"], "U5"), np.zeros((0, 3), np.int32), {"$array": 1}, {"$tuple": [1]}],
    ids=repr,
)
def test_a_state_comes_back_as_it_was(rows, value):
    spec = chain(rows, holding(value, seen := []), batch(2), runner={"workers": 0})
    with feedline.load(spec) as loader, feedline.load(spec) as resumed:
        next(iter(loader))
        state = through_json(loader.state_dict())
        seen.clear()
        resumed.load_state_dict(state)
        assert column(map(plain, resumed), "id") == [2, 3, 4, 5]
    assert set(map(repr, seen)) == {repr(value)}


@pytest.mark.parametrize("lanes", [[], [{"type": "lanes", "count": 2}]])
def test_a_state_that_cannot_be_saved_names_its_stage(rows, lanes):
    with feedline.load(chain(rows, {"type": "repeat"}, holding({1}, []), batch(2), *lanes)) as it:
        next(iter(it))
        with pytest.raises(feedline.StateError, match=r'stage "s2" cannot be saved.* set '):
            it.state_dict()
