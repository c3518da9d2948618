import math
import os
import random
from collections import Counter
from itertools import islice

import pytest
from support.graphs import unpadded
from support.helpers import chain, corpus, numbered, origin, run, through_json
from support.reference import Node
from support.streams import LanedGraph, cut, stream

import feedline

SEEDS = range(int(os.environ.get("FEEDLINE_SEEDS", 12)))
REPEAT, BATCH = {"type": "repeat"}, {"type": "batch", "size": 2}

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")


def lanes(count):
    return {"type": "lanes", "count": count}


def take(count):
    return {"type": "take", "count": count}


def ranks_of(spec, size, *overrides):
    return [feedline.load(spec, overrides, rank=rank, world_size=size) for rank in range(size)]


def steps(loaders, count, first=0):
    """Return the batches of some steps that start at batch `first`, in the global order."""
    each = [[unpadded(batch) for batch in islice(loader, count)] for loader in loaders]
    size = len(loaders)
    return [each[at % size][(at - first) // size] for at in range(first, first + count * size)]


def merged(loaders):
    return through_json(feedline.merge_states([loader.state_dict() for loader in loaders]))


def rows_in(batches):
    return [origin(row[0]) for batch in batches for row in batch]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_follow_the_reference_through_resumes_on_other_world_sizes(tmp_path, seed):
    graph, pick = LanedGraph(tmp_path, seed), random.Random(seed).randint
    expected = list(Node(graph.spec, graph.output, graph.documents).start())
    whole = feedline.load(graph.spec)
    states = [whole.state_dict()]
    for batch, wanted in zip(whole, expected, strict=True):
        assert unpadded(batch) == wanted
        states.append(whole.state_dict())
    assert list(map(unpadded, whole)) == list(
        Node(graph.spec, graph.output, graph.documents, 1).start()
    )
    at = 0
    while len(expected) - at >= 4:
        loaders = ranks_of(graph.spec, size := pick(1, 4))
        for loader in loaders:
            loader.load_state_dict(through_json(states[at]))
        count = min(pick(2, 9), (len(expected) - at) // size)
        assert steps(loaders, count, at) == expected[at : at + count * size]
        at += count * size
        assert merged(loaders) == states[at]


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_an_edit_gives_one_order_on_any_world_size_and_survives_later_resumes(tmp_path, seed):
    graph, pick = LanedGraph(tmp_path, 500 + seed), random.Random(seed)
    before = feedline.load(graph.spec)
    steps([before], at := pick.randint(1, 12))
    state = through_json(before.state_dict())
    for stage in graph.stages.values():
        for option, values in ("size", [1, 3]), ("budget", [20, 50]), ("window", [2, 6]):
            if option in stage:
                stage[option] = pick.choice(values)
        if "weights" in stage:
            stage["weights"] = {name: pick.choice([1, 5]) for name in stage["weights"]}
    graph.stages[graph.output]["count"] += 5
    [whole] = ranks_of(graph.spec, 1)
    with pytest.raises(feedline.StateError, match="allow_changes"):
        whole.load_state_dict(state)
    whole.load_state_dict(state, allow_changes=True)
    expected, seen = steps([whole], 18), []
    for size in (3, 2, 4):
        loaders = ranks_of(graph.spec, size)
        for loader in loaders:
            loader.load_state_dict(state, allow_changes=not seen)
        seen += steps(loaders, 2, at + len(seen))
        state = merged(loaders)
    assert seen == expected


@pytest.mark.parametrize("kind", [".jsonl", ".jsonl.gz", ".parquet", "indexed"])
@pytest.mark.parametrize(("sizes", "count"), [([30, 0, 1, 7], 4), ([2], 8), ([90], 5)])
def test_each_pass_is_shared_out_with_no_overlap_and_no_gap(tmp_path, kind, sizes, count):
    source = corpus(tmp_path, 1, [2] * sum(sizes), shuffle=True)
    if kind != "indexed":
        files = cut(numbered(1, [2] * sum(sizes)), sizes)
        source, _ = stream(tmp_path, "data", files, kind, group=1000, shuffle={"blocks": 2})
    # The other input takes over, and shows where each lane's three passes end.
    spec = chain(source, {**REPEAT, "times": 3})
    spec["stages"] |= {
        "more": corpus(tmp_path, 2, [2] * 999),
        "ever": {**REPEAT, "input": "more"},
        "both": {"type": "concat", "inputs": ["s1", "ever"]},
        "batches": {**BATCH, "input": "both", "size": 3 * sum(sizes)},
        "train": {**lanes(count), "input": "batches"},
    }
    given = Counter(rows_in(steps([feedline.load(spec)], count)))
    assert {row: n for (source, row), n in given.items() if source == 1} == dict.fromkeys(
        range(sum(sizes)), 3
    )


def test_one_lane_gives_the_order_of_none(tmp_path):
    stages = (
        corpus(tmp_path, 1, range(1, 40), shuffle=True),
        {"type": "shuffle", "window": 5},
        BATCH,
    )
    for rank in range(3):
        share = {"rank": rank, "world_size": 3}
        assert run(chain(*stages, lanes(1)), **share) == run(chain(*stages), **share)


def test_a_rank_runs_transforms_only_on_its_own_lanes(tmp_path):
    (tmp_path / "seen_by_lane.py").write_text(
        "SEEN = set()\ndef note(sample):\n"
        "    SEEN.add(int(sample['input_ids'][0]))\n    return sample"
    )
    note = {"type": "map", "fn": "seen_by_lane:note"}
    pack = {"type": "pack", "length": 4}
    spec = chain(
        corpus(tmp_path, 1, [4] * 9000), REPEAT, note, pack, BATCH, lanes(6), root=str(tmp_path)
    )
    # Reading ahead must not reach the second pass, in which a lane has other rows.
    loader = feedline.load(spec, ["runner.prefetch=4"], rank=1, world_size=3)
    steps([loader], 4)
    loader.close()
    seen = __import__("seen_by_lane").SEEN
    assert {origin(token)[1] % 6 for token in seen} == {1, 4}


@pytest.mark.parametrize(("count", "size"), [(6, 4), (4, 4), (2, 4), (5, 2)])
def test_a_state_has_just_the_lanes_that_its_rank_follows(tmp_path, count, size):
    loaders = ranks_of(chain(corpus(tmp_path, 1, [2] * 50), REPEAT, BATCH, lanes(count)), size)
    steps(loaders, 3)
    common = ["format", "version", "epoch", "position", "stages", "checksum"]
    for rank, loader in enumerate(loaders):
        state = loader.state_dict()
        own = sorted({at % count for at in range(rank, count * size, size)})
        assert list(state) == common + [f"lane_{lane}" for lane in own]
        assert len(own) == count // math.gcd(count, size) and state["version"] == 2
        assert all(state[key] == loaders[0].state_dict()[key] for key in common)


def test_states_that_do_not_make_a_whole_are_refused(tmp_path):
    spec = chain(corpus(tmp_path, 1, [2] * 50), REPEAT, BATCH, lanes(4))
    loaders = ranks_of(spec, 2)
    steps(loaders, 3)
    one, other = (loader.state_dict() for loader in loaders)
    steps(loaders, 1)
    later = loaders[1].state_dict()
    with pytest.raises(feedline.StateError, match="lack lane_1, lane_3"):
        feedline.merge_states([one, one])
    with pytest.raises(feedline.StateError, match="position: 6 and 8"):
        feedline.merge_states([one, later])
    loader = feedline.load(spec)
    for state, message in [
        (one, "lacks lane_1, lane_3.*merge_states.*missing_lanes: replay"),
        (other | one | {"lane_1": later["lane_1"]}, "its position is 8, not 6"),
        (other | one | {"lane_1": other["lane_3"]}, "its lane is 3, not 1"),
        (other | one | {"lane_1": other["lane_1"].replace("s0", "s9")}, "fails its checksum"),
        (other | one | {"lane_1": 5}, "fails its checksum"),
    ]:
        with pytest.raises(feedline.StateError, match=message):
            loader.load_state_dict(state)
    assert loader.step == 0
    for edited in (
        chain(*list(spec["stages"].values())[:3]),
        spec | {"stages": spec["stages"] | {"s3": {**lanes(2), "input": "s2"}}},
    ):
        with pytest.raises(feedline.StateError, match="another spec"):
            feedline.load(edited).load_state_dict(one | other, allow_changes=True)


def test_missing_lanes_are_replayed_on_request_but_never_across_an_edit(tmp_path):
    source = corpus(tmp_path, 1, [2] * 50, shuffle=True)
    spec = chain(source, REPEAT, BATCH, lanes(4), runner={"missing_lanes": "replay"})
    loaders = ranks_of(spec, 2)
    steps(loaders, 5)
    state, loader = loaders[0].state_dict(), feedline.load(spec)
    loader.load_state_dict(state)
    assert steps([loader], 8) == steps(loaders, 4)
    with pytest.raises(feedline.StateError, match="since the spec was edited"):
        feedline.load(spec, ["stages.s2.size=3"]).load_state_dict(state, allow_changes=True)


@pytest.mark.parametrize("uneven", ["drop", "pad", "keep"])
@pytest.mark.parametrize("first", [0, 1])
def test_the_last_step_follows_uneven(tmp_path, uneven, first):
    source = corpus(tmp_path, 1, [2] * 60)
    spec = chain(source, REPEAT, BATCH, lanes(6), take(11), runner={"uneven": uneven})
    whole = feedline.load(spec)
    expected = steps([whole], first)
    state = whole.state_dict()
    whole.load_state_dict(state)
    expected += map(unpadded, whole)
    end = first + (11 - first) // 3 * 3 if uneven == "drop" else 11
    for rank, loader in enumerate(ranks_of(spec, 3)):
        loader.load_state_dict(state)
        told, batches = len(loader), list(loader)
        real = [
            unpadded(each)
            for each in batches
            if "is_filler" not in each or not each["is_filler"].any()
        ]
        assert real == [expected[at] for at in range(first, end) if at % 3 == rank]
        assert told == len(batches) == (4 if uneven == "pad" else len(real))
        assert {row % 3 for _, row in rows_in(map(unpadded, batches))} == {rank}
        assert loader.epoch == 1


def test_seek_plans_only_the_ranks_lanes_to_the_same_place(tmp_path):
    spec = chain(corpus(tmp_path, 1, [2] * 50, shuffle=True), REPEAT, BATCH, lanes(4), take(90))
    walked, sought = (feedline.load(spec, rank=1, world_size=2) for _ in range(2))
    steps([walked], 17)
    sought.seek(17)
    assert (sought.step, sought.state_dict()) == (walked.step, walked.state_dict())


def test_a_schedule_counts_all_lanes_together_and_a_rare_source_is_spread(tmp_path):
    def sources(count, **mix):
        stages = {name: corpus(tmp_path, at, [2] * 500) for at, name in enumerate("ab", 1)}
        stages["mix"] = {"type": "blend", "on_exhausted": "repeat", **mix}
        stages["batches"] = {"type": "batch", "input": "mix", "size": 1}
        stages["train"] = {**lanes(count), "input": "batches"}
        return [
            source for source, _ in rows_in(steps([feedline.load({"stages": stages})], 40 * count))
        ]

    later = [{"at": 80, "weights": {"a": 0, "b": 1}}]
    assert sources(4, weights={"a": 1, "b": 0}, schedule=later) == [1] * 80 + [2] * 80
    found = sources(32, weights={"a": 19, "b": 1})
    assert sum(2 in found[at : at + 32] for at in range(0, len(found), 32)) > 20
    assert abs(found.count(2) - 64) <= 32


@pytest.mark.parametrize(
    ("stages", "code", "way_out"),
    [
        ([BATCH, lanes(2)], "finite-input", "put a repeat stage after the source"),
        ([{"type": "pack", "length": 4}, REPEAT, BATCH, lanes(2)], "finite-input", "repeat"),
        ([{"type": "shuffle"}, REPEAT, BATCH, lanes(2)], "finite-input", "a window"),
        ([REPEAT, BATCH, take(5), lanes(2)], "finite-input", 'after "s4"'),
        ([take(5), REPEAT, BATCH, lanes(2)], "finite-input", 'after "s4"'),
        ([REPEAT, lanes(2)], "wrong-level", "batching"),
        ([REPEAT, BATCH, lanes(2), {"type": "shuffle", "window": 2}], "wrong-level", "before it"),
        ([REPEAT, BATCH, lanes(2), lanes(2)], "wrong-level", "before it"),
    ],
)
def test_what_cannot_work_in_lanes_is_refused_with_the_way_out(tmp_path, stages, code, way_out):
    with pytest.raises(feedline.SpecError, match=way_out) as raised:
        feedline.load(chain(corpus(tmp_path, 1, [2] * 9), *stages))
    assert [each.code for each in raised.value.diagnostics] == [code]


def test_runs_of_batches_are_refused(tmp_path):
    spec = chain(corpus(tmp_path, 1, [2] * 9), REPEAT, BATCH)
    spec["stages"]["mix"] = {"type": "round_robin", "inputs": ["s2"], "run_length": 2}
    spec["stages"]["train"] = {**lanes(2), "input": "mix"}
    with pytest.raises(feedline.SpecError, match="leave run_length out"):
        feedline.load(spec)


def test_an_input_that_keeps_nothing_is_an_error_and_not_a_hang(tmp_path):
    nothing = {"type": "filter", "field": "input_ids", "min": 9}
    with pytest.raises(feedline.SpecError, match="gives nothing"):
        run(chain(corpus(tmp_path, 1, [2] * 5), nothing, REPEAT, BATCH, lanes(3)))


def test_an_iterable_is_shared_out_too(tmp_path):
    (tmp_path / "lane_rows.py").write_text("def rows():\n    return ({'n': n} for n in range(6))")
    source = {"type": "python", "target": "lane_rows:rows"}
    batches = run(chain(source, REPEAT, BATCH, lanes(3), take(6), root=str(tmp_path)))
    assert [each["n"] for each in batches] == [[0, 3], [1, 4], [2, 5], [2, 5], [0, 3], [1, 4]]


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
def test_a_world_size_that_costs_more_than_its_share_is_warned_of(tmp_path):
    stages = corpus(tmp_path, 1, [2] * 9), REPEAT, {"type": "map", "fn": "builtins:dict"}
    spec = chain(*stages, {"type": "pack", "length": 4}, BATCH, lanes(6))
    feedline.load(spec, rank=0, world_size=3)
    with pytest.warns(feedline.FeedlineWarning, match=r"uneven-lanes.*plan 3 of its 6"):
        feedline.load(spec, rank=0, world_size=4)
    with pytest.warns(feedline.FeedlineWarning, match=r"forced-transform[^$]*lanes"):
        feedline.load(chain(*stages, {"type": "pack", "length": 4}, BATCH))


@pytest.mark.parametrize("way_out", [None, "stop", "continue", "repeat"])
def test_a_mix_of_streams_that_would_leave_rows_unread_is_told_of(tmp_path, way_out):
    stages = {
        name: stream(tmp_path, name, cut(numbered(at, lengths), [4] * 4))[0]
        for at, (name, lengths) in enumerate([("a", [9] * 4 + [1] * 12), ("b", [2] * 16)], 1)
    }
    mix = {"type": "blend", "weights": {"a": 1, "b": 1}}
    stages["mix"] = {**mix, "on_exhausted": way_out} if way_out else mix
    stages["again"] = {**REPEAT, "input": "mix"}
    stages["batches"] = {**BATCH, "input": "again"}
    stages["train"] = {**lanes(4), "input": "batches"}
    codes = [each.code for each in feedline.validate({"stages": stages})]
    assert ("unread-data" in codes) == (way_out is None)
    seen = set(rows_in(steps([feedline.load({"stages": stages})], 400)))
    assert (len(seen) == 32) == (way_out in ("continue", "repeat"))
