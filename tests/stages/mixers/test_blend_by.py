"""`blend_by` against a `blend` of filtered copies."""

import random
from collections import Counter
from itertools import islice

import pytest
from support.commands import as_json, invoke, saved
from support.helpers import chain, run, table, through_json

import feedline
from feedline.testing import check_stage

LANGS = random.Random(1).choices(["de", "en", "fr"], [2, 6, 1], k=60)
WEIGHTS = {"fr": 2, "en": 3, "de": 1}
LATER = [{"at": 11, "weights": {"fr": 0, "en": 1, "de": 4}}]
REPEAT = {"on_exhausted": "repeat", "max_passes": {"de": 1.5, "en": 1, "fr": 3}}
LONG = {"type": "filter", "field": "input_ids", "min": 2}


@pytest.fixture
def source(tmp_path):
    return table(tmp_path, "docs", lang=LANGS, input_ids=[[1] * (n % 5 + 1) for n in range(60)])


def by(source, *later, **options):
    return chain(source, LONG, {"type": "blend_by", "key": "lang", **options}, *later)


def copies(source, **options):
    stages = {
        "s2": {
            "type": "blend",
            **({} if "weights" in options else {"inputs": sorted(WEIGHTS)}),
            **options,
        }
    }
    for name in WEIGHTS:
        stages[f"all_{name}"], stages[f"long_{name}"] = source, {**LONG, "input": f"all_{name}"}
        stages[name] = {
            "type": "filter",
            "input": f"long_{name}",
            "field": "lang",
            "values": [name],
        }
    return {"stages": stages}


def ids(items):
    return [int(each["id"]) for each in items]


def test_it_keeps_the_contract():
    check_stage("blend_by", {"key": "label", "on_exhausted": "repeat", "max_passes": 1.5})


@pytest.mark.parametrize(
    "options",
    [
        {"on_exhausted": "stop"},
        {"weights": WEIGHTS, "on_exhausted": "continue", "run_length": 3},
        {"temperature": 2, **REPEAT},
        {"temperature": 3, "unit": "tokens", **REPEAT},
        {"weights": WEIGHTS, "schedule": LATER, "linear": True, **REPEAT},
    ],
)
def test_it_gives_the_order_of_a_blend_of_filtered_copies(source, options):
    assert run(by(source, **options)) == run(copies(source, **options)) != []


@pytest.mark.parametrize("steer", [False, True])
def test_new_weights_act_as_they_do_on_a_blend(source, steer):
    def walk(make):
        new = {"fr": 1, "en": 0, "de": 5}
        with feedline.load(make(source, weights=WEIGHTS, **REPEAT)) as loader:
            seen = ids(islice(loader, 13))
            entry = steer and loader.set_weights("s2", new)
            state = through_json(loader.state_dict())
        with feedline.load(make(source, weights=WEIGHTS if steer else new, **REPEAT)) as loader:
            loader.load_state_dict(state, allow_changes=not steer)
            return entry, seen + ids(loader)

    assert walk(by) == walk(copies)


@pytest.mark.parametrize("shuffle", [True, {"blocks": 1}])
@pytest.mark.parametrize("lanes", [1, 6])
def test_each_pass_of_a_value_is_whole_and_shuffled_anew(source, shuffle, lanes):
    later = {"type": "batch", "size": 1}, {"type": "lanes", "count": lanes}
    spec = by(
        {**source, "shuffle": shuffle},
        *later,
        weights={"de": 1},
        others="drop",
        on_exhausted="repeat",
    )
    rows = [n for n in range(60) if LANGS[n] == "de" and n % 5]
    with feedline.load(spec) as loader:
        found = ids(islice(loader, 12 * len(rows)))
    assert Counter(found) == dict.fromkeys(rows, 12)
    assert rows != found[: len(rows)] != found[len(rows) : 2 * len(rows)]


def test_plan_reports_each_value_and_all_that_is_left_out(source, tmp_path):
    spec = by(source, weights={"de": 1, "fr": 1}, others="drop", on_exhausted="continue")
    figures, rows = as_json("plan", saved(tmp_path, spec)), run(spec)
    for name, each in figures["values"]["s2"].items():
        own = [len(row["input_ids"]) for row in rows if row["lang"] == name]
        assert (each["samples"], each["tokens"], each["passes"]) == (
            len(own),
            sum(own),
            name != "en",
        )
    drops = {each["reason"]: each["samples"] for each in figures["drops"]}
    assert drops == {"filtered": 12, "unweighted": 48 - len(rows)}
    assert "value in s2" in invoke("plan", saved(tmp_path, spec)).stdout


def test_a_thousand_joined_values_of_two_sources(tmp_path):
    stages = {name: table(tmp_path, name, key=range(at, 3000, 2)) for at, name in enumerate("ab")}
    stages |= {
        "labels": {
            **table(tmp_path, "labels", key=range(3000), y=[n % 1000 for n in range(3000)]),
            "fields": ["key", "y"],
        },
        "both": {"type": "concat", "inputs": ["a", "b"]},
        "joined": {"type": "join", "input": "both", "other": "labels", "key": "key"},
        "mix": {"type": "blend_by", "input": "joined", "key": "y"},
        "all": {"type": "batch", "input": "mix", "size": 3000},
    }
    assert run({"stages": stages})[0]["key"] == list(range(3000))


def test_weights_match_numbers_and_null_by_their_text(tmp_path):
    source = table(tmp_path, "t", y=[7, None, 10, 7])
    (tmp_path / "spec.yaml").write_text(
        f"stages:\n  t: {source}\n  mix: {{type: blend_by, input: t, key: y, "
        "on_exhausted: continue, weights: {10: 1, 'null': 1, 7: 0}}"
    )
    assert ids(run(tmp_path / "spec.yaml")) == [2, 1]


def test_faults_name_their_cause(source):
    mix = {"type": "blend_by", "key": "lang"}
    for spec, message in [
        (by(source, weights={"de": 1, "en": 1}), r'(?s)"fr".*others: drop'),
        (by(source, weights={**WEIGHTS, "enn": 1}), r'(?s)unknown-value.*"en"'),
        (by(source, max_passes=2), "max_passes needs on_exhausted"),
        (by({**source, "stream": True}), "needs-rows"),
        (chain(source, {"type": "repeat"}, mix), "needs-rows"),
    ]:
        with pytest.raises(feedline.SpecError, match=message):
            feedline.load(spec)


def test_an_edit_that_would_repeat_rows_is_refused(source):
    stages = by(source, {"type": "batch", "size": 2}, weights=WEIGHTS, **REPEAT)["stages"]
    plain = {"s0": source, "s1": stages["s1"], "s3": {**stages["s3"], "input": "s1"}}
    unfiltered = {"s0": source, "s2": {**stages["s2"], "input": "s0"}, "s3": stages["s3"]}
    for old, new in [(stages, plain), (plain, stages), (unfiltered, stages)]:
        with feedline.load({"stages": old}) as loader:
            next(iter(loader))
            state = loader.state_dict()
        with feedline.load({"stages": new}) as loader, pytest.raises(feedline.StateError):
            loader.load_state_dict(state, allow_changes=True)
