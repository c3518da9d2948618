import json
import pickle
import random
from itertools import islice

import numpy as np
import pytest
from support.helpers import corpus, origin, plain, run, through_json

import feedline

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")

PACKED = [{"type": "pack", "length": 5}, {"type": "shuffle", "window": 7}]
LANES = [{"type": "lanes", "count": 4}]


def mixed(folder, before=(), after=(), **mix):
    stages = {
        name: corpus(folder, at, [1 + row * at % 6 for row in range(size)], shuffle=True)
        for at, (name, size) in enumerate({"a": 90, "b": 60, "c": 9}.items(), 1)
    }
    weights = {"a": 3, "b": 2, "c": 1}
    stages["mix"] = {"type": "blend", "weights": weights, "on_exhausted": "repeat", **mix}
    last = "mix"
    for stage in (*before, {"type": "batch", "size": 2}, *after):
        stages[stage["type"]], last = {**stage, "input": last}, stage["type"]
    return {"stages": stages}


def some(loader, steps):
    return [plain(batch) for batch in islice(loader, steps)]


@pytest.mark.parametrize("seed", range(12))
def test_a_steered_run_resumes_and_replays_from_its_entries(tmp_path, seed):
    pick = random.Random(seed)
    options = pick.choice([{}, {"unit": "tokens"}, {"type": "random_mix"}, {"temperature": 2}])
    options |= {
        "run_length": pick.choice([1, 3]),
        "on_exhausted": pick.choice(["repeat", "continue"]),
    }
    spec = mixed(tmp_path, pick.choice([[], PACKED]), **options)
    loader, seen, entries = feedline.load(spec), [], {}

    def steer():
        weights = {name: pick.choice([0.1, 1, 4]) for name in "cab"}
        entry = loader.set_weights("mix", weights)
        entries[entry["at"]] = through_json(entry)

    if seed % 3 == 0:
        steer()
    for _ in range(3):
        for batch in islice(loader, 8):
            seen.append(plain(batch))
            assert loader.step == len(seen)
            for _ in range(pick.choice([0, 0, 1, 2])):
                steer()
        state, loader = through_json(loader.state_dict()), feedline.load(spec)
        loader.load_state_dict(state)
    spec["stages"]["mix"]["schedule"] = list(entries.values())
    assert len(seen) == 24 and entries
    assert some(feedline.load(spec), 24) == seen


@pytest.mark.parametrize("after", [[], LANES], ids=["plain", "lanes"])
def test_it_does_what_an_edit_on_resume_does_on_any_ranks(tmp_path, after):
    spec, weights = mixed(tmp_path, PACKED, after), {"a": 0, "b": 1, "c": np.float32(5)}
    loader = feedline.load(spec)
    some(loader, 6)
    edited = feedline.load(spec, [f"stages.mix.weights.{name}={n}" for name, n in weights.items()])
    edited.load_state_dict(loader.state_dict(), allow_changes=True)
    expected = some(edited, 40)
    for rank in range(2):
        loader = feedline.load(spec, rank=rank, world_size=2)
        batches = iter(loader)
        some(batches, 3)
        assert (loader.set_weights("mix", weights) is None) == bool(after)
        assert some(batches, 9) == expected[rank:18:2]
        assert some(pickle.loads(pickle.dumps(loader)), 11) == expected[18 + rank :: 2]


def test_the_weights_outlast_the_epoch_and_the_schedule_but_not_an_edit_or_another_state(tmp_path):
    later = [{"at": 20, "weights": {"a": 1, "b": 0, "c": 0}}]
    spec = mixed(tmp_path, on_exhausted="continue", schedule=later)
    loader = feedline.load(spec)
    start = loader.state_dict()

    def sources(batches):
        return [origin(row[0])[0] for batch in batches for row in batch["input_ids"]]

    loader.set_weights("mix", {"a": 0, "b": 1, "c": 0})
    for _ in range(2):
        assert len(loader) == 30 and sources(loader) == [2] * 60
    some(loader, 2)
    edited = feedline.load(spec, ["stages.mix.weights.c=99"])
    with pytest.raises(feedline.StateError, match="set_weights"):
        edited.load_state_dict(loader.state_dict())
    edited.load_state_dict(loader.state_dict(), allow_changes=True)
    assert sources(some(edited, 2)).count(3) >= 3
    loader.load_state_dict(start)
    assert list(map(plain, loader)) == run(spec)


def test_many_calls_leave_the_state_no_larger(tmp_path):
    spec = mixed(tmp_path, [{"type": "shuffle", "window": 80}]) | {"runner": {"workers": 0}}
    loader, sizes = feedline.load(spec), []
    for _ in islice(loader, 150):
        loader.set_weights("mix", {"a": 1 + loader.step % 7, "b": 1, "c": 1})
        sizes.append(len(json.dumps(loader.state_dict())))
    assert max(sizes) < 1.2 * sizes[1]


@pytest.mark.parametrize(
    ("stage", "weights", "message"),
    [
        ("mx", {}, 'did you mean "mix"'),
        ("batch", {}, "has weights"),
        ("mix", [1, 2, 3], "must be a dict"),
        ("mix", {"a": 1, "b": 1, "c": 1, "bb": 1}, 'no input "bb"'),
        ("mix", {"a": 1, "b": 1}, '"c", but that is missing'),
        *[("mix", {"a": 1, "b": 1, "c": n}, 'more for "c"') for n in ("1", -1, float("nan"), True)],
        ("mix", {"a": 0, "b": 0, "c": 0}, "some weight above 0"),
    ],
)
def test_bad_weights_are_an_error_and_change_nothing(tmp_path, stage, weights, message):
    batches = iter(loader := feedline.load(spec := mixed(tmp_path)))
    seen, state = some(batches, 2), loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.set_weights(stage, weights)
    assert loader.state_dict() == state
    assert seen + some(batches, 2) == some(feedline.load(spec), 4)


def test_an_iterator_is_still_stale_after_a_seek(tmp_path):
    batches = iter(loader := feedline.load(mixed(tmp_path)))
    next(batches)
    loader.set_weights("mix", {"a": 1, "b": 1, "c": 1})
    loader.seek(loader.step + 2)
    with pytest.raises(RuntimeError, match="stale"):
        next(batches)
    assert loader.step == 3


def test_a_renamed_mixer_says_that_it_loses_its_weights(tmp_path):
    spec = mixed(tmp_path)
    with feedline.load(spec) as loader:
        some(loader, 2)
        loader.set_weights("mix", {"a": 9, "b": 1, "c": 1})
        state = loader.state_dict()
    spec["stages"]["other"] = spec["stages"].pop("mix")
    spec["stages"]["batch"]["input"] = "other"
    with (
        feedline.load(spec) as loader,
        pytest.warns(feedline.FeedlineWarning, match="weights-reset"),
    ):
        loader.load_state_dict(state, allow_changes=True)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"type": "batch", "size": 2}, "whether the output ever ends"),
        ({"type": "shuffle"}, "not fit"),
    ],
)
def test_weights_cannot_make_a_mix_endless(tmp_path, last, message):
    stages = {name: corpus(tmp_path, at, [1] * 5) for at, name in enumerate("ab")}
    stages["ever"] = {"type": "repeat", "input": "b"}
    stages["mix"] = {"type": "blend", "weights": {"a": 1, "ever": 0}, "on_exhausted": "continue"}
    loader = feedline.load(spec := {"stages": {**stages, "last": {**last, "input": "mix"}}})
    with pytest.raises(ValueError, match=message):
        loader.set_weights("mix", {"a": 1, "ever": 1})
    assert some(loader, 9) == run(spec)
