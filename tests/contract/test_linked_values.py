"""A sample's value may be a tree of any depth, or a graph that leads back to itself."""

import collections
import random
import sys

import numpy as np
import pytest
from support.helpers import chain, run
from support.transforming import batch

import feedline

SHAPES = ["tree", "linked", "deep", "clique", "doubled"]


@pytest.fixture(autouse=True)
def functions(monkeypatch):
    monkeypatch.setitem(sys.modules, "linked", sys.modules[__name__])


def made(shape):
    """Return dicts and lists, of which the last to be reached holds a count."""
    root = last = {}
    if shape in ("tree", "clique"):
        root["to"] = kids = [{"parent": root} for _ in range(40)]
        for last in kids:
            last["to"] = kids[:] if shape == "clique" else []
    elif shape == "doubled":
        for _ in range(60):
            root = (root, root)
    else:
        for _ in range(1500):
            last["to"] = [{"back": last} if shape == "linked" else {}]
            (last,) = last["to"]
    last["count"] = np.zeros(1, int)
    return root


def reached(root):
    """Return each container once, and what it holds, with containers as their numbers."""
    found, numbers, held = [root], {id(root): 0}, []
    for node in found:
        held.append([type(node)])
        for each in node.values() if isinstance(node, dict) else node:
            if isinstance(each, dict | list | tuple):
                if numbers.setdefault(id(each), len(found)) == len(found):
                    found.append(each)
                each = f"node {numbers[id(each)]}"
            held[-1].append(str(each))
    return found, held


def count(root):
    return next(it["count"] for it in reached(root)[0] if isinstance(it, dict) and "count" in it)


def shared(shape):
    return [{"v": made(shape)}] * 4


def yielded(shape):
    yield from shared(shape)


def bumps(sample):
    count(sample["v"])[0] += 1
    return {"n": int(count(sample["v"])[0])}


def looks(sample):
    return {"n": int(count(sample["v"])[0])}


class Refills:
    def __init__(self, shape):
        self.root = made(shape)

    def __len__(self):
        return 4

    def __getitem__(self, row):
        count(self.root)[0] += 1
        return {"v": self.root}


def source(name, *args):
    return {"type": "python", "target": f"linked:{name}", "args": list(args)}


def calls(name, **options):
    return {"type": "map", "fn": f"linked:{name}", **options}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_change_at_any_depth_reaches_no_other_sample(shape):
    assert run(chain(source("shared", shape), calls("bumps"))) == [{"n": 1}] * 4


@pytest.mark.parametrize("shape", SHAPES[:-1])
@pytest.mark.usefixtures("full_stack")
def test_nor_does_it_from_an_iterable(shape):
    assert run(chain(source("yielded", shape), calls("bumps"))) == [{"n": 1}] * 4


@pytest.mark.parametrize("shape", SHAPES)
def test_it_passes_a_map_with_writes_unless_it_is_changed(shape):
    spec = chain(source("shared", shape), calls("looks", writes=["n"]), batch(4))
    [found] = feedline.load(spec)
    assert found["n"].tolist() == [0] * 4
    assert [reached(each)[1] for each in found["v"]] == [reached(made(shape))[1]] * 4
    with pytest.raises(feedline.DataError, match='changed "v", which is not listed in writes'):
        list(feedline.load(chain(source("shared", shape), calls("bumps", writes=["n"]))))


@pytest.mark.parametrize("shape", SHAPES)
def test_one_that_is_filled_again_is_refused(shape):
    with pytest.raises(feedline.FeedlineError, match='changed the "v" of one sample'):
        list(feedline.load(chain(source("Refills", shape), batch(4))))


@pytest.mark.parametrize("shape", SHAPES[:-1])
@pytest.mark.usefixtures("full_stack")
def test_a_cache_says_why_it_cannot_store_one(shape):
    cause = "nested too deeply" if shape == "deep" else "a dict that leads back to itself"
    with pytest.raises(feedline.DataError, match=f'cannot store "v", which holds .*{cause}'):
        run(chain(source("shared", shape), {"type": "cache"}))


def twice():
    part = {"ids": [1, (2, "x")]}
    return [{"v": [part, part]}]


def test_a_cache_stores_what_is_only_held_twice():
    [found] = feedline.load(chain(source("twice"), {"type": "cache"}))
    assert found == twice()[0]


def graph(seed):
    rng = random.Random(seed)
    kinds = [list, dict, collections.OrderedDict, collections.defaultdict]
    mutable = [rng.choice(kinds)() for _ in range(rng.randint(1, 40))]
    nodes = mutable[:]
    for _ in range(rng.randint(0, 20)):
        nodes.append((rng.random(), *rng.choices(nodes, k=2)))
    for node in mutable:
        items = [rng.random(), *rng.choices(nodes, k=rng.randint(1, 3))]
        node.extend(items) if type(node) is list else node.update(enumerate(items))
    return {"root": rng.choice(nodes)}


GRAPHS = [{"v": graph(seed)} for seed in range(200)]


def graphs():
    return GRAPHS


def test_a_copy_of_any_graph_has_its_shape_and_none_of_its_parts():
    spec = chain(source("graphs"), {"type": "map", "fn": "builtins:dict"})
    for sample, original in zip(feedline.load(spec), GRAPHS, strict=True):
        (parts, shape), (own, expected) = reached(sample["v"]), reached(original["v"])
        assert shape == expected
        assert not set(map(id, parts)) & set(map(id, own))
