import json
from itertools import islice

import pytest
from support.commands import as_json, invoke, saved
from support.helpers import chain, corpus, numbered, origin, plain, run, table, through_json
from support.transforming import functions, mapping

import feedline

LENGTHS = [1 + row * 7 % 11 for row in range(120)]
TOKENS = [token for each in numbered(1, LENGTHS) for token in each]
FIT = {"type": "pack", "length": 12, "method": "best_fit", "window": 50}
WINDOWED = [
    ({"type": "bucketize", "budget": 22, "window": window}, "budget", 40) for window in (1, 30)
] + [(FIT, "length", 20), ({**FIT, "window": "all", "too_long": "split"}, "length", 5)]
SCHEDULED = [
    ({"type": "batch", "size": 2}, "size", 5),
    ({"type": "pack", "length": 6, "overlap": 1}, "length", 10),
    *WINDOWED,
]


@pytest.fixture
def source(tmp_path):
    return corpus(tmp_path, 1, LENGTHS)


def batch(size, **options):
    return {"type": "batch", "size": size, **options}


def shapes(batches):
    return [(len(each["input_ids"]), len(each["input_ids"][0])) for each in batches]


def edited(before, steps, after):
    """Return some steps of one spec, and a loader that goes on under another."""
    old, new = feedline.load(before), feedline.load(after)
    given = [plain(each) for each in islice(old, steps)]
    new.load_state_dict(through_json(old.state_dict()), allow_changes=True)
    return given, new


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_new_length_ends_the_later_window_and_batch(source, drop_last):
    pack = {"type": "pack", "length": 4, "schedule": [{"at": 7, "length": 9}]}
    spec = chain(source, pack, {"type": "shuffle", "window": 5}, batch(3, drop_last=drop_last))
    loader = feedline.load(spec)
    batches = [plain(each) for each in loader]
    assert shapes(batches)[:4] == [(3, 4), (3, 4), (3, 9) if drop_last else (1, 4), (3, 9)]
    given = [token for each in batches for row in each["input_ids"] for token in row]
    assert len(set(given)) == len(given) == len(TOKENS) - loader.stats()["dropped/tokens"]
    assert drop_last or sorted(given[:28]) == TOKENS[:28]


def test_padded_rows_have_the_length_of_their_phase(source):
    spec = chain(source, {**FIT, "schedule": [{"at": 4, "length": 30}]}, batch(2))
    found = shapes(batches := run(spec))
    assert [width for _, width in found] == [12, 12] + [30] * (len(found) - 2)
    assert sum(sum(row) for each in batches for row in each["attention_mask"]) == len(TOKENS)


@pytest.mark.parametrize(("stage", "option", "value"), SCHEDULED, ids=str)
def test_an_entry_gives_the_order_of_an_edit_at_that_point(source, stage, option, value):
    scheduled = chain(source, {**stage, "schedule": [{"at": 5, option: value}]})
    expected = run(scheduled)
    assert expected[:5] == run(chain(source, stage))[:5] and expected != run(chain(source, stage))
    for steps, after in [(5, chain(source, {**stage, option: value})), (2, scheduled)]:
        given, loader = edited(chain(source, stage), steps, after)
        assert given + [plain(each) for each in loader] == expected
    # An entry that is taken out in time leaves no trace but in its own window.
    given, loader = edited(scheduled, 2, chain(source, stage))
    later = [plain(each) for each in loader]
    assert later[:3] == expected[2:5] and later[3:] != expected[5:]


@pytest.mark.parametrize("late", [False, True])
def test_no_state_holds_the_rest_of_a_window_that_is_grouped_again(tmp_path, late):
    source, stage = corpus(tmp_path, 1, LENGTHS * 20), {**FIT, "window": "all"}
    spec = chain(source, {**stage, "schedule": [{"at": 5, "length": 24}]})
    _, loader = edited(chain(source, stage) if late else spec, 2, spec)
    sizes = [len(json.dumps(loader.state_dict())) for _ in islice(loader, 8)]
    assert max(sizes) < 2000


def test_a_schedule_counts_on_through_passes_and_starts_again_with_the_epoch(tmp_path):
    stage = batch(2, schedule=[{"at": 4, "size": 3}])
    loader = feedline.load(
        chain(corpus(tmp_path, 1, [1] * 6), stage, {"type": "repeat", "times": 3})
    )
    for _ in range(2):
        assert [len(each["input_ids"]) for each in loader] == [2, 2, 2, 2, 3, 1, 3, 3]


def test_a_new_length_on_resume_comes_after_the_rows_that_wait(source):
    def spec(length):
        pack = {"type": "pack", "length": length}
        return chain(source, pack, {"type": "shuffle", "window": 9}, batch(2))

    given, loader = edited(spec(4), 2, spec(10))
    given += map(plain, loader)
    assert shapes(given)[:6] == [(2, 4)] * 4 + [(1, 4), (2, 10)]
    tokens = sorted(token for each in given for row in each["input_ids"] for token in row)
    assert tokens == TOKENS[: len(TOKENS) - (len(TOKENS) - 36) % 10]
    with pytest.raises(feedline.StateError, match="length was 4, and is now 10"):
        feedline.load(spec(10)).load_state_dict(feedline.load(spec(4)).state_dict())


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_a_batch_of_filler_has_the_length_of_its_phase(tmp_path):
    code = "def check(row):\n    assert row['input_ids'][0] != 4\n    return row"
    spec = chain(
        table(tmp_path, "a", input_ids=[[at] * 8 for at in range(6)]),
        {"type": "pack", "length": 4, "boundaries": "rows", "schedule": [{"at": 4, "length": 8}]},
        mapping(functions(tmp_path, code), "check"),
        batch(1),
        {"type": "collate", "labels": "copy"},
    )
    batches = run({**spec, "root": str(tmp_path), "runner": {"on_error": "skip"}})
    assert shapes(batches) == [(1, 4)] * 4 + [(1, 8)] * 4
    assert batches[6]["is_filler"] == [True] and batches[6]["labels"] == [[-100] * 8]


def test_edits_that_cannot_do_what_they_say_are_warned_of(source):
    later = [{"at": 1, "size": 3}]
    with pytest.warns(feedline.FeedlineWarning, match="ignored-edit"):
        specs = [chain(source, batch(size, schedule=later)) for size in (2, 4)]
        assert len(next(iter(edited(specs[0], 3, specs[1])[1]))["input_ids"]) == 3
    with pytest.warns(feedline.FeedlineWarning, match="late-schedule"):
        specs = [chain(source, batch(60, schedule=s), {"type": "repeat"}) for s in ([], later)]
        next(iter(edited(specs[0], 3, specs[1])[1]))


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (batch(2, schedule=[{"at": 5, "size": 3}, {"at": 5, "size": 4}]), "greater `at`"),
        ({**FIT, "schedule": [{"at": 5, "length": 20}, {"at": 2, "length": 30}]}, "greater `at`"),
        (batch(2, schedule=[{"at": 5, "budget": 3}]), "budget"),
        (batch(2, schedule=[{"at": -1, "size": 3}]), r"schedule\.0\.at"),
        (batch(2, schedule=[{"at": 1, "size": 0}]), r"schedule\.0\.size"),
        (batch(2, schedule={"at": 1, "size": 3}), "list"),
        ({**FIT, "align": 4, "schedule": [{"at": 5, "length": 18}]}, "18 must be a multiple"),
        ({"type": "pack", "length": 8, "align": 2}, "align needs method: best_fit"),
        ({"type": "pack", "length": 8, "carry": ["id"]}, "carry needs method: best_fit"),
    ],
)
def test_a_faulty_option_is_an_error_before_any_data_is_read(stage, message):
    with pytest.raises(feedline.SpecError, match=message):
        feedline.load(chain({"type": "megatron", "path": "absent"}, stage))


def test_rows_that_end_at_different_lengths_cannot_share_batches(tmp_path):
    stages = {name: corpus(tmp_path, at, LENGTHS) for at, name in enumerate("ab")}
    stages["short"] = {"type": "pack", "input": "a", "length": 4}
    stages["long"] = {**stages["short"], "input": "b", "schedule": [{"at": 3, "length": 8}]}
    stages["mix"] = {"type": "round_robin", "inputs": ["short", "long"]}
    with pytest.raises(feedline.SpecError, match="last length: 4 and 8"):
        feedline.load({"stages": {**stages, "batches": batch(2, input="mix")}})


@pytest.mark.parametrize("lanes", [1, 2])
def test_plan_gives_the_mix_and_sizes_of_each_phase(tmp_path, lanes):
    mix = {"type": "blend", "weights": {"a": 1, "b": 0}, "on_exhausted": "repeat"}
    spec = chain(
        {**mix, "schedule": [{"at": 80, "weights": {"a": 1, "b": 3}}]},
        {"type": "pack", "length": 4, "schedule": [{"at": 8, "length": 8}]},
        batch(2, schedule=[{"at": 10, "size": 4}]),
        {"type": "lanes", "count": lanes},
        {"type": "take", "count": 24},
    )
    spec["stages"] |= {name: corpus(tmp_path, at, [4] * 50) for at, name in enumerate("ab")}
    path, batches = saved(tmp_path, spec), run(spec)
    phases = as_json("plan", path, "--world-size", 2)["phases"]
    assert [each["first_step"] for each in phases] == [0, 2, 5, 8]
    assert [each["settings"]["s1"]["length"] for each in phases] == [4, 8, 8, 8]
    assert [each["settings"]["s2"]["size"] for each in phases] == [2, 2, 4, 4]
    for each in phases:
        own = batches[2 * each["first_step"] :][: each["batches"]]
        found = [origin(token)[0] for one in own for row in one["input_ids"] for token in row]
        assert len(set(shapes(own))) == 1 and each["tokens"] == len(found)
        assert each["shares"]["b"] == pytest.approx(sum(found) / len(found))
    assert phases[2]["shares"]["b"] == 0 < phases[3]["shares"]["b"]
    assert sum(each["batches"] for each in phases) == 24
    done = invoke("plan", path, "--html", tmp_path / "plan.html")
    for text in (done.stdout, (tmp_path / "plan.html").read_text()):
        assert "s1.length=8" in text and "s2.size=4" in text and "s0.weights" in text

    loader = feedline.load(spec)
    loader.seek(12)
    state = saved(tmp_path, loader.state_dict(), "state.json")
    later = as_json("plan", path, "--state", state)["phases"]
    assert [(each["first_step"], each["batches"]) for each in later] == [(12, 4), (16, 8)]
