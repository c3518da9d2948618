import copy
import itertools
import json
import os
import random
import shutil
from collections import Counter
from itertools import islice

import pytest
from support.graphs import RandomGraph, unpadded
from support.helpers import corpus, origin, table, through_json
from support.reference import Node

import feedline


def tokens(items):
    return [
        t for item in items for row in (item if isinstance(item, tuple) else [item]) for t in row
    ]


def under(stages, name):
    options = stages[name]
    inputs = options.get("inputs") or options.get("weights") or filter(None, [options.get("input")])
    return [name, *(each for one in inputs for each in under(stages, one))]


def level(stages, name):
    kinds = {stages[each]["type"] for each in under(stages, name)}
    return "batches" if kinds & {"batch", "bucketize"} else "rows" if "pack" in kinds else "samples"


def edit(graph, draw, removing):
    """Make a random edit, in place."""
    stages, pick = graph.stages, draw.choice
    for name in under(stages, graph.output):
        if name not in under(stages, graph.output) or draw.random() < 0.5:
            continue
        options = stages[name]
        if options["type"] == "batch":
            options["size"] = pick([1, 3, 4])
        elif options["type"] == "bucketize":
            options.update(budget=pick([9, 16, 40]), window=pick([1, 4, 11]))
        elif options["type"] == "shuffle":
            options["window"] = pick([3, 20])
        elif "input" not in options and "path" not in options:
            names = list(options.get("weights") or options["inputs"])
            if removing and len(names) > 1 and draw.random() < 0.4:
                names.remove(pick(names))
            elif draw.random() < 0.3 and len(graph.documents) < 9:
                names.insert(pick([0, len(names)]), graph.make(level(stages, name), 1))
            if "weights" in options:
                options["weights"] = {each: pick([1, 2, 9]) for each in names}
            else:
                options["inputs"] = names
            options["run_length"] = pick([1, 2])
    for stage in stages.values():
        stage.pop("eos", None), stage.pop("overlap", None)
    kept = {name: stages[name] for name in under(stages, graph.output)}
    return copy.deepcopy({**graph.spec, "stages": kept})


@pytest.mark.parametrize("removing", [False, True])
@pytest.mark.parametrize(
    "seed", {*range(int(os.environ.get("FEEDLINE_SEEDS", 20))), 30, 139, 142, 205, 308}
)
def test_edits_again_and_again_repeat_and_lose_nothing(tmp_path, seed, removing):
    graph, draw = RandomGraph(tmp_path, seed, whole=True), random.Random(seed)
    state, seen, sources = None, [], {}
    for last in [False] * 6 + [True]:
        spec = edit(graph, draw, removing)
        loader = feedline.load(spec)
        sources |= {
            name: list(Node(spec, name, graph.documents).start()) for name in loader.sources
        }
        if state:
            loader.load_state_dict(through_json(state), allow_changes=True)
        edited = loader.state_dict()
        left = len(loader) - len(seen)
        steps = left if last else min(draw.randint(0, 3), left)
        given = [unpadded(item) for item in islice(loader, None if last else steps)]
        state = loader.state_dict()
        assert len(given) == steps
        assert {origin(t)[0] for t in tokens(given)} <= {
            origin(t)[0] for name in loader.sources for t in tokens(sources[name])
        }
        again = feedline.load(spec)
        again.load_state_dict(through_json(edited))
        assert [unpadded(item) for item in islice(again, steps)] == given
        seen += given
    assert max(Counter(tokens(seen)).values()) == 1
    total = len(tokens(seen)) + loader.stats()["dropped/tokens"]
    total -= sum(len(tokens(sources[name])) for name in loader.sources)
    prefixes = [
        {0, *itertools.accumulate(map(len, documents))}
        for name, documents in sources.items()
        if name not in loader.sources
    ]
    possible = {0}
    for each in prefixes:
        possible = {a + b for a in possible for b in each}
    assert total in possible


def pretraining(folder, weights, **batching):
    stages = {
        name: corpus(
            folder, "abc".index(name), [3 + row % 9 for row in range(200 + ord(name))], shuffle=True
        )
        for name in weights
    }
    stages["mix"] = {"type": "blend", "weights": weights, "on_exhausted": "repeat"}
    stages["batches"] = {
        "type": "bucketize",
        "input": "mix",
        "budget": 40,
        "window": 50,
        **batching,
    }
    return {"stages": stages}


def resumed(spec, state):
    loader = feedline.load(spec)
    loader.load_state_dict(through_json(state), allow_changes=True)
    return loader


def take(loader, steps):
    return [origin(row[0]) for batch in islice(loader, steps) for row in batch["input_ids"]]


def test_without_the_flag_the_error_lists_what_differs(tmp_path):
    loader = feedline.load(pretraining(tmp_path, {"a": 1, "b": 1}))
    take(loader, 3)
    other = feedline.load(pretraining(tmp_path, {"a": 3, "c": 1}, budget=64))
    with pytest.raises(feedline.StateError) as caught:
        other.load_state_dict(loader.state_dict())
    for part in [
        "budget was 40.0, and is now 64.0",
        'weights was {"a": 1.0, "b": 1.0}, and is now {"a": 3.0, "c": 1.0}',
        '"b" (type megatron) was removed',
        '"c" (type megatron) is new',
        "allow_changes=True",
    ]:
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed was 0"),
        ("stages.a.shuffle=false", "shuffle was true"),
        ("stages.batches.mode=clipping", "mode"),
    ],
)
def test_some_changes_are_never_allowed(tmp_path, override, message):
    spec = pretraining(tmp_path, {"a": 1, "b": 1})
    with pytest.raises(feedline.StateError, match=message):
        feedline.load(spec, [override]).load_state_dict(
            feedline.load(spec).state_dict(), allow_changes=True
        )


def test_new_weights_hold_from_the_edit_with_no_burst(tmp_path):
    def spec(weights):
        found = pretraining(tmp_path, weights)
        found["stages"]["batches"] = {"type": "batch", "input": "mix", "size": 10}
        return found

    loader = feedline.load(spec({"a": 9, "b": 1}))
    take(loader, 20)
    later = take(resumed(spec({"a": 1, "b": 2, "c": 2}), loader.state_dict()), 5)
    for start in range(0, 50, 10):
        assert Counter(source for source, _ in later[start : start + 10]) == {0: 2, 1: 4, 2: 4}


def test_a_smaller_budget_holds_at_once_even_inside_a_window(tmp_path):
    loader = feedline.load(pretraining(tmp_path, {"a": 1}))
    take(loader, 2)
    smaller = resumed(pretraining(tmp_path, {"a": 1}, budget=12), loader.state_dict())
    assert max(batch["input_ids"].numel() for batch in islice(smaller, 60)) <= 12


def test_weight_zero_delivers_what_was_drawn_and_deleting_counts_it(tmp_path):
    loader = feedline.load(pretraining(tmp_path, {"a": 1, "b": 1}))
    before = sum(source == 1 for source, _ in take(loader, 2))
    zeroed = take(resumed(pretraining(tmp_path, {"a": 1, "b": 0}), loader.state_dict()), 80)
    assert before + sum(source == 1 for source, _ in zeroed) == 25
    (tmp_path / "corpus1.bin").unlink()
    deleted = resumed(pretraining(tmp_path, {"a": 1}), loader.state_dict())
    assert {source for source, _ in take(deleted, 80)} == {0}
    assert deleted.stats()["dropped/samples"] == 25 - before


def test_deleting_a_source_whose_index_is_gone_advises_weight_zero(tmp_path, cache):
    loader = feedline.load(pretraining(tmp_path, {"a": 1, "b": 1}))
    take(loader, 2)
    shutil.rmtree(cache)
    with pytest.raises(feedline.StateError, match=r'"b".*weight 0'):
        resumed(pretraining(tmp_path, {"a": 1}), loader.state_dict())


def test_the_state_grows_only_while_the_windows_of_edits_are_open(tmp_path):
    loader = feedline.load(pretraining(tmp_path, {"a": 1, "b": 1}))
    take(loader, 30)
    plain = len(json.dumps(loader.state_dict()))
    for weight in range(2, 30):
        loader = resumed(
            pretraining(tmp_path, {"a": 1, "b": weight}, budget=40 + weight), loader.state_dict()
        )
        take(loader, 1)
        assert len(json.dumps(loader.state_dict())) < 4 * plain
    take(loader, 30)
    assert len(json.dumps(loader.state_dict())) < 1.2 * plain


@pytest.mark.parametrize("overlap", [0, 1])
def test_a_source_can_be_added_in_the_middle_of_a_packed_document(tmp_path, overlap):
    stages = {"a": corpus(tmp_path, 0, [100] * 3)}
    stages["rows"] = {"type": "pack", "input": "a", "length": 8, "overlap": overlap}
    loader = feedline.load({"stages": stages})
    rows = [each["input_ids"].tolist() for each in islice(loader, 3)]
    stages["b"] = corpus(tmp_path, 1, [10] * 2)
    stages["mix"] = {"type": "round_robin", "inputs": ["b", "a"], "on_exhausted": "continue"}
    stages["rows"] = {**stages["rows"], "input": "mix"}
    rows += [
        each["input_ids"].tolist() for each in resumed({"stages": stages}, loader.state_dict())
    ]
    order = [(0, 0, 100), (1, 0, 10), (0, 1, 100), (1, 1, 10), (0, 2, 100)]
    stream = [source * 10**8 + row * 1000 + at + 1 for source, row, n in order for at in range(n)]
    assert rows == [stream[at : at + 8 + overlap] for at in range(0, 320 - 8 * overlap, 8)]


def test_deleting_a_source_leaves_shuffled_rows_full(tmp_path):
    def spec(weights):
        found = pretraining(tmp_path, weights)
        found["stages"]["rows"] = {"type": "pack", "input": "mix", "length": 16}
        found["stages"]["mixed"] = {"type": "shuffle", "input": "rows", "window": 40}
        found["stages"]["batches"] = {"type": "batch", "input": "mixed", "size": 2}
        return found

    loader = feedline.load(spec({"a": 1, "b": 1}))
    before = [t for each in islice(loader, 3) for t in each["input_ids"].flatten().tolist()]
    after = list(islice(resumed(spec({"a": 1}), loader.state_dict()), 30))
    assert {tuple(each["input_ids"].shape) for each in after} == {(2, 16)}
    later = [t for each in after for t in each["input_ids"].flatten().tolist()]
    assert {origin(t)[0] for t in later} == {0}
    assert len(set(before + later)) == len(before + later)


def test_a_source_with_null_tokens_can_be_deleted(tmp_path):
    stages = {name: table(tmp_path, name, input_ids=[[1], None, [2]]) for name in "ab"}
    stages["mix"] = {"type": "concat", "inputs": ["a", "b"]}
    stages["mixed"] = {"type": "shuffle", "input": "mix"}
    loader = feedline.load({"stages": stages})
    next(iter(loader))
    other = feedline.load({"stages": stages}, ["~stages.b", "stages.mix.inputs=[a]"])
    other.load_state_dict(loader.state_dict(), allow_changes=True)
    assert len(list(other)) + other.stats()["dropped/samples"] == 5


@pytest.mark.parametrize("weight", [0.2, 5])
@pytest.mark.parametrize(
    "again",
    [
        {"type": "repeat", "input": "mix", "times": 1.5},
        {"type": "concat", "inputs": ["mix"], "on_exhausted": "repeat", "max_passes": 1.5},
    ],
    ids=["repeat", "max_passes"],
)
def test_an_edit_under_a_fraction_of_a_pass_leaves_an_open_window_as_it_was(
    tmp_path, again, weight
):
    stages = {"a": corpus(tmp_path, 0, [1] * 20), "b": corpus(tmp_path, 1, [1] * 40)}
    stages["mix"] = {"type": "blend", "weights": {"a": 1, "b": 1}, "on_exhausted": "stop"}
    stages["again"] = again
    stages["mixed"] = {"type": "shuffle", "input": "again"}
    stages["batches"] = {"type": "batch", "input": "mixed", "size": 1}
    window, loader = (
        take(feedline.load({"stages": stages}), None),
        feedline.load({"stages": stages}),
    )
    given = take(loader, 7)
    stages["mix"] = {**stages["mix"], "weights": {"a": 1, "b": weight}}
    for steps in (5, len(window) - 12):
        loader = resumed({"stages": stages}, loader.state_dict())
        given += take(loader, steps)
    assert given == window


def test_a_second_edit_of_a_mix_by_size_leaves_an_open_window_as_it_was(tmp_path):
    sizes = {"a": 50, "b": 30, "c": 400, "d": 9}

    def spec(names):
        stages = {name: corpus(tmp_path, "abcd".index(name), [1] * sizes[name]) for name in names}
        mix = {"inputs": list(names), "temperature": 1, "on_exhausted": "continue"}
        stages["mix"] = {"type": "blend", **mix}
        stages["inner"] = {"type": "shuffle", "input": "mix", "window": 7}
        stages["outer"] = {"type": "shuffle", "input": "inner", "window": 20}
        stages["batches"] = {"type": "batch", "input": "outer", "size": 1}
        return {"stages": stages}

    loader = feedline.load(spec("ab"))
    take(loader, 3)
    loader = resumed(spec("abc"), loader.state_dict())
    take(loader, 22)
    state = loader.state_dict()
    assert take(resumed(spec("abcd"), state), 15) == take(resumed(spec("abc"), state), 15)
