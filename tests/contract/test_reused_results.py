"""Lists, arrays and tensors made for the plan are reused, the same as if they were made again."""

import numpy as np
import pytest
import torch
from support.helpers import chain, run, table
from support.plugins import plugin
from support.transforming import batch, column, functions, mapping

import feedline

pytestmark = pytest.mark.filterwarnings("ignore:.*forced-transform")

CODE = """
import collections, types, numpy as np, torch

PLAIN = {
    "ids": lambda n: list(range(n % 5)),
    "messages": lambda n: [{"role": "user", "content": "\\ud800é" * n}] * (n % 5),
    "array": lambda n: np.arange(n % 5, dtype=">i2"),
    "bytes": lambda n: np.frombuffer(bytes(n % 5), np.uint8),
    "columns": lambda n: np.arange(n % 5 * 3.0).reshape(3, -1).T,
    "tensor": lambda n: torch.arange(20, dtype=torch.float16)[: n % 5 * 2 : 2],
    "nested": lambda n: ({n}, np.array(n), torch.tensor(True), bytearray(n))[: n % 5],
    "some null": lambda n: [n] * (n % 5) if n > 150 else None,
}
ODD = {
    "object": lambda n: [types.SimpleNamespace(n=n)] * (n % 5),
    "ordered": lambda n: [collections.OrderedDict(n=n)] * (n % 5),
    "bfloat16": lambda n: [torch.ones(2, dtype=torch.bfloat16)] * (n % 5),
    "masked": lambda n: [np.ma.masked_equal([n, 0], 0)] * (n % 5),
    "large": lambda n: [np.full(1 << 15, n)] * (n % 5),
    "late": lambda n: [n if n < 150 else np.float32(n)] * (n % 5),
}
CALLS, SEEN = [], []

def make(sample, kind):
    CALLS.append(n := sample["n"])
    return {"n": n, "v": (PLAIN | ODD)[kind](n)}

def is_long(sample):
    return sample["v"] is not None and len(sample["v"]) >= 2

def empties(sample):
    long = is_long(sample)
    sample["v"].clear()
    return long

def read_only(buffer):
    return np.broadcast_to(buffer, buffer.shape)

BUFFERS = {
    "list": ([0], lambda it: it),
    "array": (np.zeros(1, int), lambda it: it[:]),
    "tensor": (torch.zeros(1, dtype=int), lambda it: it),
    "read-only": (np.zeros(1, int), read_only),
    "user list": (collections.UserList([0]), lambda it: it),
    "large": (np.zeros(5 << 20, np.uint8), lambda it: it),
}

def refill(sample, kind):
    buffer, view = BUFFERS[kind]
    buffer[0] = sample["n"]
    return {"n": sample["n"], "v": view(buffer)}

def is_third(sample):
    return int(sample["v"][0]) % 3 == 1

def returns(sample):
    return refill({"n": int(0 < sample["n"] % 32 < 31)}, "array") | {"n": sample["n"]}

def scores_late(sample):
    return refill(sample, "read-only") | ({"score": 1} if sample["n"] >= 96 else {})

def is_late(sample):
    SEEN.append((sample["n"], int(sample["v"][0])))
    return sample["n"] >= 96

def is_set(sample):
    return sample["v"][0]
"""
PLAIN = ["ids", "messages", "array", "bytes", "columns", "tensor", "nested", "some null"]
ODD = ["object", "ordered", "bfloat16", "masked", "large", "late"]
BUFFERS = ["list", "array", "tensor", "read-only", "user list", "large"]


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return functions(tmp_path, CODE)


@pytest.fixture
def rows(tmp_path):
    return table(tmp_path, "rows", n=range(200))


def keeping(code, name):
    return {"type": "filter", "fn": f"{code.__name__}:{name}"}


def described(value):
    if isinstance(value, list | tuple):
        return type(value), [described(each) for each in value]
    if isinstance(value, np.ndarray | torch.Tensor):
        return type(value), value.dtype, tuple(value.shape), value.tolist()
    return type(value), value


@pytest.mark.parametrize("by", ["min", "fn"])
@pytest.mark.parametrize("kind", PLAIN + ODD)
def test_each_kind_of_value_comes_through_as_it_was_made(code, rows, kind, by):
    seen = []
    test = keeping(code, "is_long") if by == "fn" else {"type": "filter", "field": "v", "min": 2}
    notes = plugin(feedline.Transform, apply=lambda _, it: seen.append(it) or {"n": it["n"]})
    makes = mapping(code, "make", args={"kind": kind})
    found = run(chain(rows, makes, test, notes, batch(50), runner={"workers": 0}))
    calls = len(code.CALLS)
    expected = [it for n in range(200) if code.is_long(it := code.make({"n": n}, kind))]
    assert column(found, "n") == [each["n"] for each in expected]
    assert [described(it["v"]) for it in seen] == [described(it["v"]) for it in expected]
    # A few are tested twice, where one call of the plan ends and the next begins.
    assert kind in ODD or calls < 220


def test_a_change_to_a_sample_does_not_reach_what_is_kept(code, rows):
    makes = mapping(code, "make", args={"kind": "messages"})
    stages = makes, keeping(code, "empties"), {"type": "repeat", "copies": 2}, batch(1)
    found = []
    for each in feedline.load(chain(rows, *stages, runner={"workers": 0, "prefetch": 1})):
        [messages] = each["v"]
        found.append([len(it["content"]) for it in messages])
        messages[0].clear()
    assert found == [[2 * n] * (n % 5) for n in range(200) if n % 5 >= 2 for _ in range(2)]


@pytest.mark.parametrize("by", ["min", "fn"])
@pytest.mark.parametrize("who", ["map", "process", "plugin"])
@pytest.mark.parametrize("kind", ["list", "array", "tensor"])
def test_a_refilled_buffer_is_refused_since_threads_would_race_for_it(code, rows, kind, who, by):
    refills = mapping(code, "refill", args={"kind": kind}, processes=int(who == "process"))
    if who == "plugin":
        refills = plugin(feedline.Transform, apply=lambda _, it: code.refill(it, kind))
    test = keeping(code, "is_third") if by == "fn" else {"type": "filter", "field": "v", "min": 1}
    with pytest.raises(feedline.FeedlineError, match="fills the same array, list or dict again"):
        run(chain(rows, refills, test, batch(8), runner={"workers": 4}))


def test_a_buffer_that_ends_each_run_as_it_began_gives_each_filling(code, rows):
    stages = mapping(code, "returns"), keeping(code, "is_set"), batch(1)
    loader = feedline.load(chain(rows, *stages, runner={"workers": 0, "prefetch": 1}))
    assert [int(it["n"][0]) for it in loader] == [n for n in range(200) if 0 < n % 32 < 31]


@pytest.mark.parametrize(("kind", "processes"), [*((kind, 0) for kind in BUFFERS), ("array", 1)])
def test_a_filter_function_sees_each_filling_of_a_buffer(code, rows, kind, processes):
    refills = mapping(code, "refill", args={"kind": kind}, processes=processes)
    stages = refills, keeping(code, "is_third")
    loader = feedline.load(chain(rows, *stages, batch(1), runner={"workers": 0, "prefetch": 1}))
    assert [int(each["n"][0]) for each in loader] == list(range(1, 200, 3))


def test_each_filling_is_seen_in_samples_that_lack_what_a_later_stage_asks_for(code, rows):
    scored = {"type": "filter", "field": "score", "min": 1}
    stages = mapping(code, "scores_late"), keeping(code, "is_late"), scored, batch(1)
    loader = feedline.load(chain(rows, *stages, runner={"workers": 0, "prefetch": 1}))
    assert [int(each["n"][0]) for each in loader] == list(range(96, 200))
    assert set(code.SEEN) == {(n, n) for n in range(200)}
