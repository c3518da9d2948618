import os
import random

import pytest
from support.graphs import RandomGraph, unpadded
from support.helpers import through_json
from support.reference import Node, tokens_in

import feedline

SEEDS = range(int(os.environ.get("FEEDLINE_SEEDS", 50)))


def loaded(graph, **options):
    """Return a loader and its first epoch. A graph that mixes an empty stream is passed over."""
    try:
        loader = feedline.load(graph.spec, **options)
        return loader, [unpadded(item) for item in loader]
    except feedline.FeedlineError as error:
        if "which is empty" not in str(error) and "has no steps" not in str(error):
            raise
        pytest.skip("this graph has an empty stream")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_agree_with_the_reference(tmp_path, seed):
    graph = RandomGraph(tmp_path, seed)
    loader, first = loaded(graph)
    assert first == list(Node(graph.spec, graph.output, graph.documents).start())
    second = list(Node(graph.spec, graph.output, graph.documents, epoch=1).start())
    assert len(loader) == len(second)
    if second:
        assert [unpadded(item) for item in loader] == second


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_that_keeps_changing_its_world_size_gives_the_same_sequence(tmp_path, seed):
    graph, pick = RandomGraph(tmp_path, 1000 + seed), random.Random(seed).randint
    _, expected = loaded(graph)
    worlds = {
        size: [feedline.load(graph.spec, rank=rank, world_size=size) for rank in range(size)]
        for size in (1, 2, 3)
    }
    seen, state = [], worlds[1][0].state_dict()
    while len(seen) < len(expected):
        ranks = worlds[pick(1, 3)]
        steps = min(pick(1, 2 + len(expected) // 6), (len(expected) - len(seen)) // len(ranks))
        for loader in ranks:
            loader.load_state_dict(through_json(state))
        iterators = [iter(loader) for loader in ranks]
        seen += [unpadded(next(each)) for _ in range(steps) for each in iterators]
        state = ranks[0].state_dict()
        assert all(loader.state_dict() == state for loader in ranks)
    assert seen == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_all_that_goes_in_comes_out_or_is_counted(tmp_path, seed):
    graph = RandomGraph(tmp_path, 2000 + seed, whole=True)
    graph.packing.pop("eos", None)
    for stage in graph.stages.values():
        stage.pop("eos", None), stage.pop("overlap", None)
    loader, items = loaded(graph)
    read = [
        doc for name in graph.documents for doc in Node(graph.spec, name, graph.documents).start()
    ]
    stats = loader.stats()
    assert stats["tokens"] == sum(map(tokens_in, items))
    assert stats["tokens"] + stats["dropped/tokens"] == sum(map(len, read))
    assert stats["samples"] + stats["dropped/samples"] == len(read)
    tokens = [
        t for item in items for row in (item if isinstance(item, tuple) else [item]) for t in row
    ]
    assert len(set(tokens)) == len(tokens)
