import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from support.helpers import corpus, origin, run, table
from support.reference import Node

import feedline
from feedline.testing import check_stage

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")


def mixing(folder, lengths, **mixer):
    stages = {name: corpus(folder, at, each) for at, (name, each) in enumerate(lengths.items())}
    return {"stages": {**stages, "mix": {"type": "blend", **mixer}}}


def sources(spec, count=None, tokens=False):
    """Return the source of each sample, and with `tokens` its length."""
    batches = {"type": "batch", "input": list(spec["stages"])[-1], "size": min(count or 500, 500)}
    loader = feedline.load({**spec, "stages": {**spec["stages"], "batches": batches}})
    found = list(islice(loader, count and -(-count // 500)))
    picks = torch.cat([each["input_ids"][:, 0] // 10**8 for each in found])[:count].numpy()
    lengths = torch.cat([each["attention_mask"].sum(1) for each in found])[:count].numpy()
    return (picks, lengths) if tokens else picks


def megatrons(weights, count):
    weights, taken, picks = np.array(weights) / np.sum(weights), np.zeros(len(weights)), []
    for t in range(count):
        picks.append(int(np.argmax(weights * max(t, 1) - taken)))
        taken[picks[-1]] += 1
    return picks


def running(picks, inputs, amounts=1):
    return np.cumsum((picks[:, None] == np.arange(inputs)) * np.reshape(amounts, (-1, 1)), axis=0)


@pytest.mark.parametrize(("inputs", "skew"), [(13, 1), (40, 0), (300, 4), (2000, 1)])
def test_many_inputs_keep_megatrons_order(tmp_path, inputs, skew):
    draw, source = random.Random(inputs), corpus(tmp_path, 0, [1] * 30)
    weights = {f"in{at}": draw.random() ** skew + 1e-9 for at in range(inputs)}
    stages = dict.fromkeys(weights, source)
    stages["mix"] = {"type": "blend", "weights": weights, "on_exhausted": "repeat"}
    stages["batches"] = {"type": "batch", "input": "mix", "size": 3000}
    stages["out"] = {"type": "collate", "input": "batches", "source_ids": True}
    given = torch.cat(
        [batch["source_id"] for batch in islice(feedline.load({"stages": stages}), 2)]
    )
    assert given.tolist() == megatrons(list(weights.values()), 6000)


def test_one_in_a_million_comes_once_in_a_million(tmp_path):
    spec = mixing(
        tmp_path, {"a": [1] * 50_000, "b": [1]}, weights={"a": 1, "b": 1e-6}, on_exhausted="repeat"
    )
    spec["stages"]["batches"] = {"type": "batch", "input": "mix", "size": 100_000}
    loader = feedline.load(spec)
    assert sum(int((each["input_ids"] >= 10**8).sum()) for each in islice(loader, 25)) == 3


@pytest.mark.parametrize("unit", ["items", "tokens"])
@pytest.mark.parametrize("seed", range(4))
def test_a_blend_is_on_target_at_every_prefix(tmp_path, seed, unit):
    draw = random.Random(seed)
    lengths = {
        name: [draw.randint(1, most) for _ in range(40)]
        for name, most in zip("abcd", (3, 9, 30, 5), strict=True)
    }
    weights = {name: draw.random() + 0.05 for name in lengths}
    spec = mixing(tmp_path, lengths, weights=weights, unit=unit, on_exhausted="repeat")
    picks, sizes = sources(spec, 3000, tokens=True)
    counts = running(picks, 4, sizes if unit == "tokens" else 1)
    shares = np.array(list(weights.values())) / sum(weights.values())
    assert np.abs(counts - counts.sum(axis=1, keepdims=True) * shares).max() <= (
        30 if unit == "tokens" else 1.5
    )


def test_weights_state_their_unit_and_the_achieved_mix_is_reported(tmp_path):
    for unit, ratio in [("items", 10), ("tokens", 1)]:
        lengths = {"short": [40] * 20, "long": [400] * 20}
        loader = feedline.load(
            mixing(tmp_path, lengths, inputs=list(lengths), unit=unit, on_exhausted="repeat")
        )
        assert len(list(islice(loader, 1100))) == 1100
        stats = loader.stats()
        assert stats["sources/long/tokens"] / stats["sources/short/tokens"] == pytest.approx(
            ratio, rel=0.02
        )


def test_a_number_field_can_be_the_unit(tmp_path):
    stages = {
        "a": table(tmp_path, "a", seconds=[0.5] * 9),
        "b": table(tmp_path, "b", seconds=[2.0] * 9),
    }
    options = {"unit": "tokens", "length_field": "seconds", "on_exhausted": "repeat"}
    stages["mix"] = {"type": "blend", "inputs": ["a", "b"], **options}
    assert Counter(each["seconds"] for each in islice(feedline.load({"stages": stages}), 100)) == {
        0.5: 80,
        2: 20,
    }


@pytest.mark.parametrize("unit", ["items", "tokens"])
@pytest.mark.parametrize("linear", [False, True])
def test_a_schedule_is_followed_with_no_burst(tmp_path, linear, unit):
    points, lines = [0, 300, 900], np.array([[1, 0, 0], [0.2, 0.8, 0], [0.1, 0.3, 0.6]])
    schedule = [
        {"at": at, "weights": dict(zip("abc", (5 * line).tolist(), strict=True))}
        for at, line in zip(points, lines, strict=True)
    ]
    lengths = {"a": [1, 2, 3], "b": [2], "c": [3, 1]}
    spec = mixing(
        tmp_path, lengths, schedule=schedule, linear=linear, unit=unit, on_exhausted="repeat"
    )
    picks, sizes = sources(spec, 1500, tokens=True)
    counts = running(picks, 3, sizes if unit == "tokens" else 1)
    middles = np.arange(counts[-1].sum()) + 0.5
    stepwise = lines[np.searchsorted(points, middles) - 1]
    shares = (
        np.stack([np.interp(middles, points, line) for line in lines.T], 1) if linear else stepwise
    )
    targets = np.cumsum(shares, axis=0)[counts.sum(axis=1) - 1]
    assert np.abs(counts - targets).max() <= (3.5 if unit == "tokens" else 1.5)


@pytest.mark.parametrize("linear", [False, True])
def test_random_draws_follow_a_schedule(tmp_path, linear):
    options = {"weights": {"a": 1, "b": 0}, "schedule": [{"at": 4000, "weights": {"a": 1, "b": 3}}]}
    spec = mixing(
        tmp_path,
        {"a": [1] * 99, "b": [1] * 99},
        type="random_mix",
        on_exhausted="repeat",
        linear=linear,
        **options,
    )
    shares = sources(spec, 8000).reshape(4, -1).mean(axis=1)
    assert shares == pytest.approx(
        [0.1875, 0.5625, 0.75, 0.75] if linear else [0, 0, 0.75, 0.75], abs=0.04
    )


@pytest.mark.parametrize("kind", ["blend", "random_mix"])
@pytest.mark.parametrize("linear", [False, True])
def test_schedules_keep_the_contract(kind, linear):
    weights = [{f"in{at}": each for at, each in enumerate(line)} for line in ([0, 1, 3], [2, 0, 1])]
    schedule = [{"at": 7, "weights": weights[0]}, {"at": 20, "weights": weights[1]}]
    options = {"on_exhausted": "continue", "run_length": 2}
    check_stage(kind, {"schedule": schedule, "linear": linear, **options})


@pytest.mark.parametrize("inputs", [1, 2, 79, 80, 81, 82, 330])
def test_random_draws_follow_the_plain_rule_for_any_number_of_inputs(tmp_path, inputs):
    weights = {f"in{at}": (at + 1) % 5 for at in range(inputs)}
    lengths = {name: [1] for name in weights}
    spec = mixing(tmp_path, lengths, type="random_mix", weights=weights, on_exhausted="repeat")
    documents = {name: [at] for at, name in enumerate(weights)}
    expected = list(islice(Node(spec, "mix", documents).start(), 500))
    assert sources(spec, 500).tolist() == expected


def test_a_schedule_counts_through_the_passes_of_its_mixer(tmp_path):
    options = {"weights": {"a": 1, "b": 0}, "schedule": [{"at": 10, "weights": {"a": 0, "b": 1}}]}
    spec = mixing(tmp_path, {"a": [1] * 4, "b": [1] * 4}, **options)
    spec["stages"]["again"] = {"type": "repeat", "input": "mix", "times": 4}
    assert sources(spec).tolist() == [0] * 10 + [1] * 8


def test_temperature_flattens_weights_or_sizes(tmp_path):
    lengths = {"a": [1] * 90, "b": [81] * 10}
    for options, share in [
        ({"weights": {"a": 16, "b": 1}}, 1 / 5),
        ({"inputs": ["a", "b"]}, 1 / 4),
        ({"inputs": ["a", "b"], "unit": "tokens"}, 3 / 4),
    ]:
        spec = mixing(tmp_path, lengths, temperature=2, on_exhausted="repeat", **options)
        picks, sizes = sources(spec, 5000, tokens=True)
        amounts = sizes if "unit" in options else np.ones(len(picks))
        assert amounts[picks == 1].sum() / amounts.sum() == pytest.approx(share, abs=0.005)


def test_max_passes_may_be_a_map_of_fractions(tmp_path):
    options = {"inputs": ["a", "b"], "on_exhausted": "repeat", "max_passes": {"a": 2.5, "b": 0.3}}
    given = Counter(
        origin(each["input_ids"][0])
        for each in run(mixing(tmp_path, {"a": [1] * 4, "b": [1] * 10}, **options))
    )
    assert given == {(0, 0): 3, (0, 1): 3, (0, 2): 2, (0, 3): 2, (1, 0): 1, (1, 1): 1, (1, 2): 1}


@pytest.mark.parametrize("kind", ["blend", "random_mix"])
@pytest.mark.parametrize("rule", ["stop", "continue", "repeat"])
def test_an_empty_input_with_a_weight_is_named(tmp_path, kind, rule):
    spec = mixing(
        tmp_path, {"a": [1] * 5, "hollow": [], "c": [1] * 5}, type=kind, on_exhausted=rule
    )
    spec["stages"]["mix"]["weights"] = {"a": 1, "hollow": 1e-9, "c": 1}
    with pytest.raises(feedline.FeedlineError, match='"hollow", which is empty'):
        feedline.load(spec)
    spec["stages"]["mix"]["weights"]["hollow"] = 0
    assert set(sources(spec, 5).tolist()) == {0, 2}


def test_the_default_stop_warns_of_much_unread_data(tmp_path):
    lengths = {"small": [10] * 10, "large": [1] * 100}
    with pytest.warns(feedline.FeedlineWarning, match='"small" runs out, leaving about 82%'):
        feedline.load(mixing(tmp_path, lengths, inputs=list(lengths)))
    feedline.load(mixing(tmp_path, lengths, inputs=list(lengths), unit="tokens"))
    feedline.load(mixing(tmp_path, lengths, inputs=list(lengths), on_exhausted="stop"))


def test_mixed_samples_must_agree_on_fields_but_mixed_batches_need_not(tmp_path):
    stages = {
        "a": table(tmp_path, "a", x=[1, 2]),
        "b": table(tmp_path, "b", x=["p", "q"], y=[3, 4]),
    }
    with pytest.raises(
        feedline.SpecError, match=r'(?s)"x" is int64 in "a", but text in "b".*`fields`.*`keep`'
    ):
        feedline.load({"stages": {**stages, "mix": {"type": "concat", "inputs": ["a", "b"]}}})
    for name in "ab":
        stages[name * 2] = {"type": "batch", "input": name, "size": 2}
    stages["mix"] = {"type": "round_robin", "inputs": ["aa", "bb"]}
    assert run({"stages": stages}) == [
        {"x": [1, 2], "id": [0, 1]},
        {"x": ["p", "q"], "y": [3, 4], "id": [0, 1]},
    ]


@feedline.register("_longest_first")
class LongestFirst(feedline.Mixer):
    """A whole plugin: each turn goes to the input whose next sample is longest."""

    def asks(self):
        return ["input_ids"]

    def choose(self, step, turns):
        def length(at):
            return self.upstream.sizes(step.inputs[at].peek(1), "input_ids").sum()

        return np.array([max(step.state["active"].nonzero()[0], key=length)])


def test_a_short_mixer_gets_resume_and_ranks_for_free():
    check_stage(LongestFirst, {"on_exhausted": "continue"})


def test_mixed_widths_give_one_type_whichever_inputs_a_batch_holds(tmp_path):
    stages = {}
    for name, whole, real in [("a", "int8", "float16"), ("b", "int32", "float32")]:
        np.savez(tmp_path / name, n=np.arange(-2, 2).astype(whole), x=np.ones(4, real))
        stages[name] = {"type": "arrays", "path": str(tmp_path / f"{name}.npz")}
    stages["mix"] = {"type": "concat", "inputs": ["a", "b"]}
    stages["batches"] = {"type": "batch", "input": "mix", "size": 3}
    batches = list(feedline.load({"stages": stages, "runner": {"prefetch": 1}}))
    assert {(each["n"].dtype, each["x"].dtype) for each in batches} == {
        (torch.int64, torch.float32)
    }
    assert torch.cat([each["n"] for each in batches]).tolist() == [-2, -1, 0, 1] * 2


@pytest.mark.parametrize("kind", ["blend", "random_mix"])
def test_len_is_exact_when_a_mix_ends_before_its_schedule_does(tmp_path, kind):
    stages = {"a": corpus(tmp_path, 0, [2] * 5), "b": corpus(tmp_path, 1, [2] * 9)}
    schedule = [{"at": 0, "weights": {"a": 1, "b": 0}}, {"at": 8, "weights": {"a": 1, "b": 1}}]
    stages["mix"] = {"type": kind, "schedule": schedule, "on_exhausted": "continue"}
    loader = feedline.load({"stages": stages})
    assert len(loader) == len(list(loader)) == 5


def test_round_robin_warns_of_much_unread_data_too(tmp_path):
    stages = {"small": corpus(tmp_path, 0, [1] * 10), "large": corpus(tmp_path, 1, [1] * 100)}
    stages["mix"] = {"type": "round_robin", "inputs": list(stages)}
    with pytest.warns(feedline.FeedlineWarning, match='"small" runs out, leaving about 82%'):
        feedline.load({"stages": stages})


def test_a_sample_too_long_is_no_error_in_an_input_of_weight_zero(tmp_path):
    stages = {"short": corpus(tmp_path, 0, [2] * 4), "long": corpus(tmp_path, 1, [99])}
    stages["mix"] = {"type": "blend", "weights": {"short": 1, "long": 0}}
    stages["batches"] = {"type": "bucketize", "input": "mix", "budget": 4}
    assert len(run({"stages": stages})) == 2
    with pytest.raises(feedline.DataError, match="length 99"):
        feedline.load({"stages": stages}, ["stages.mix.weights.long=1e-6"])


NONE = {"type": "filter", "field": "input_ids", "min": 9}
AGAIN = {"type": "round_robin", "on_exhausted": "repeat"}


@pytest.mark.parametrize(
    ("before", "mixer", "message"),
    [
        (NONE, AGAIN, 'mixes "c", which is empty'),
        (NONE, {"temperature": 1}, 'mixes "c", which is empty'),
        ({"type": "batch", "size": 2}, {}, 'the samples of "a" with the batches of "c"'),
        ({"type": "shuffle"}, {**AGAIN, "max_passes": {"cc": 1}}, '(?s)not mix.*you mean "c"'),
    ],
)
def test_inputs_that_cannot_be_mixed_are_named(tmp_path, before, mixer, message):
    spec = mixing(tmp_path, {"a": [1] * 5, "b": [1] * 5}, inputs=["a", "c"], **mixer)
    spec["stages"]["c"] = {**before, "input": "b"}
    with pytest.raises(feedline.SpecError, match=message):
        list(islice(feedline.load(spec), 5))


def test_packed_rows_are_weighed_by_their_tokens(tmp_path):
    spec = mixing(tmp_path, {"a": [3] * 8, "b": [3] * 8}, weights={"p": 1, "q": 1}, unit="tokens")
    for name, source, length in [("p", "a", 2), ("q", "b", 6)]:
        spec["stages"][name] = {"type": "pack", "input": source, "length": length}
    widths = [len(each["input_ids"]) for each in run(spec)]
    assert [sorted(widths[at : at + 4]) for at in range(0, 16, 4)] == [[2, 2, 2, 6]] * 4


def test_concat_names_a_misspelt_input_of_max_passes():
    stages = {name: {"type": "jsonl", "path": name} for name in ("web", "code")}
    options = {"on_exhausted": "repeat", "max_passes": {"wbe": 2, "code": 1}}
    stages["all"] = {"type": "concat", "inputs": ["web", "code"], **options}
    assert [each.code for each in feedline.validate({"stages": stages})] == ["unknown-input"]
