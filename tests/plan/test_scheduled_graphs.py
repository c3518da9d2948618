"""Random graphs with schedules, `copies` and `balance`."""

import copy
import os
import random
from collections import Counter
from itertools import islice

import pytest
from support.graphs import unpadded
from support.helpers import origin, through_json
from support.reference import Node
from support.scheduling import EditedGraph, ScheduledGraph, ScheduledLanes, ScheduledNode, schedule

import feedline

SEEDS = range(int(os.environ.get("FEEDLINE_SEEDS", 8)))

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")


def tokens(items):
    return [t for item in items for row in (item if type(item) is tuple else [item]) for t in row]


@pytest.mark.parametrize("kind", [ScheduledGraph, ScheduledLanes])
@pytest.mark.parametrize("seed", SEEDS)
def test_they_follow_the_reference_through_resumes_on_other_world_sizes(tmp_path, kind, seed):
    graph, pick = kind(tmp_path, seed), random.Random(seed).randint
    expected = list(ScheduledNode(graph.spec, graph.output, graph.documents).start())
    whole = feedline.load(graph.spec)
    states = [whole.state_dict()]
    for item, wanted in zip(whole, expected, strict=True):
        assert unpadded(item) == wanted
        states.append(whole.state_dict())
    at = 0
    while len(expected) - at >= 3:
        size = pick(1, 3)
        steps = min(pick(1, 3 + len(expected) // 8), (len(expected) - at) // size)
        loaders = [feedline.load(graph.spec, rank=rank, world_size=size) for rank in range(size)]
        given = []
        for loader in loaders:
            loader.load_state_dict(through_json(states[at]))
            given += map(unpadded, islice(loader, steps))
        assert sorted(given) == sorted(expected[at : at + steps * size])
        at += steps * size
        assert feedline.merge_states(each.state_dict() for each in loaders) == states[at]


def edit(graph, draw, removing):
    stages, pick = graph.stages, draw.choice
    packing = pick([{}, {"length": pick([3, 8, 13])}])
    packing |= pick([{}, {"schedule": schedule(draw, "length", [4, 9, 16], 40)}])
    for options in stages.values():
        options.pop("eos", None), options.pop("overlap", None)
        if options["type"] == "pack":
            options |= packing
        elif draw.random() < 0.6:
            continue
        elif options["type"] == "batch":
            options |= {"size": pick([1, 3]), "schedule": schedule(draw, "size", [2, 4, 5], 12)}
        elif options["type"] == "bucketize":
            options["schedule"] = schedule(draw, "budget", [8, 20, 50], 12)
        elif options["type"] == "balance":
            options |= {"run_length": pick([1, 2]), "window": pick([2, 6]), "token_cost": 3}
        elif options["type"] == "shuffle":
            options["window"] = pick([3, 20])
        elif removing and len(options.get("weights", ())) > 1:
            options["weights"].popitem()
    return copy.deepcopy({**graph.spec, "output": graph.output})


@pytest.mark.parametrize("removing", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_edits_of_lengths_and_schedules_repeat_and_lose_nothing(tmp_path, seed, removing):
    graph, draw = EditedGraph(tmp_path, 500 + seed, whole=True), random.Random(seed)
    state, seen = None, []
    for last in [False] * 5 + [True]:
        loader = feedline.load(spec := edit(graph, draw, removing and bool(state)))
        if state:
            loader.load_state_dict(through_json(state), allow_changes=True)
        edited, left = loader.state_dict(), len(loader) - len(seen)
        steps = left if last else min(draw.randint(0, 4), left)
        given = [unpadded(item) for item in islice(loader, None if last else steps)]
        assert len(given) == steps
        state, again = loader.state_dict(), feedline.load(spec)
        again.load_state_dict(through_json(edited))
        assert [unpadded(item) for item in islice(again, steps)] == given
        seen += given
    assert max(Counter(tokens(seen)).values()) == 1
    read = tokens(
        doc for name in loader.sources for doc in Node(spec, name, graph.documents).start()
    )
    kept = {origin(token)[0] for token in read}
    delivered = sum(origin(token)[0] in kept for token in tokens(seen))
    missing, dropped = len(read) - delivered, loader.stats()["dropped/tokens"]
    # What was drawn from a deleted source is counted too.
    assert missing == dropped if len(loader.sources) == len(graph.documents) else missing <= dropped
