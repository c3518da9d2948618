"""Objects that users' code shares between samples never make one sample change another."""

import pytest
import torch
from support.helpers import chain, plain, run, table
from support.plugins import plugin
from support.transforming import batch, column, functions, mapping, python

import feedline

CODE = """
import collections, threading, numpy as np, torch

HOLDERS = {
    "array": lambda: np.zeros(2, int),
    "tensor": lambda: torch.zeros(3, 2, dtype=int)[1],
    "list": lambda: [0, 0],
}
WRAPPERS = {
    "bare": lambda it: it,
    "tuple": lambda it: ("a", it),
    "dict": lambda it: {1: it},
    "ordered": lambda it: collections.OrderedDict({1: it}),
    "default": lambda it: collections.defaultdict(list, {1: it}),
}
KEPT, own = [], threading.local()

def kept(holder, wrapper):
    KEPT[:] = [{"v": WRAPPERS[wrapper](HOLDERS[holder]()), "bare": wrapper == "bare"}]
    return KEPT

def once(holder, wrapper):
    yield from kept(holder, wrapper)

def inner(sample):
    return sample["v"] if sample["bare"] else sample["v"][1]

def bump(sample):
    inner(sample)[0] += 1
    return {"n": int(inner(sample)[0])}

def is_first(sample):
    return bump(sample)["n"] == 1

def bump_all(samples):
    return [bump(each)["n"] for each in samples]

def refill(sample, holder):
    buffer = vars(own).setdefault(holder, HOLDERS[holder]())
    buffer[0] = sample["id"]
    return {"v": buffer, "id": sample["id"]}

def refill_all(samples):
    buffer = vars(own).setdefault("all", np.zeros((2, 1), int))
    buffer[:, 0] = samples["id"]
    return {"v": buffer}

class Refills:
    def __init__(self, holder):
        self.holder = holder
    def __len__(self):
        return 64
    def __getitem__(self, row):
        return refill({"id": row}, self.holder)

CONSTANT = np.array([1, np.nan])

def constant(sample):
    return {"v": CONSTANT, "id": sample["id"]}

def views(dtype, gradient):
    whole = torch.arange(8 << 20).reshape(4, -1).remainder(7).to(getattr(torch, dtype))
    return [{"v": row} for row in whole.requires_grad_(gradient)[:, ::2]]

def stored(sample):
    v = sample["v"]
    return {"held": v.untyped_storage().nbytes() / v.nbytes, "gradient": v.requires_grad}

class Attributes(dict):
    __getattr__ = dict.__getitem__

ODD = {
    "sparse": lambda: torch.eye(2).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "uneven": lambda: np.array([np.ones(2), np.ones(3)], object),
    "attributes": lambda: Attributes(a=[1]),
    "view": lambda: memoryview(b"ab"),
}

def odd(kind):
    return [{"v": ODD[kind]()} for _ in range(4)]

def adds(sample, kind):
    return {**sample, "n": 1, **({"v": ODD[kind]()} if kind else {})}

def trees():
    root = {"kids": []}
    root["kids"] += [{"parent": root} for _ in range(50)]
    return [{"root": root}] * 4

def prunes(sample):
    sample["root"]["kids"].pop()
    return {"left": len(sample["root"]["kids"][0]["parent"]["kids"])}

def stops(sample):
    return {"id": next(n for n in range(2) if n == sample["id"])}
"""
HOLDERS = ["array", "tensor", "list"]
WRAPPERS = ["bare", "tuple", "dict", "ordered", "default"]
THRICE = {"type": "repeat", "copies": 3}
REFILLED = 'changed the "v" of one sample while it made the next ones.*return a copy'


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return functions(tmp_path, CODE)


@pytest.fixture
def rows(tmp_path):
    return table(tmp_path, "rows", n=range(64))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("target", ["kept", "once"])
def test_a_change_in_place_reaches_no_other_sample(code, target, holder, wrapper):
    start = python(code, target, holder, wrapper), THRICE
    applies = plugin(feedline.Transform, apply=lambda _, sample: code.bump(sample))
    keeps = {"type": "filter", "fn": f"{code.__name__}:is_first"}
    collates = {"type": "collate", "fn": f"{code.__name__}:bump_all"}
    assert run(chain(*start, mapping(code, "bump"))) == [{"n": 1}] * 3
    assert run(chain(*start, applies)) == [{"n": 1}] * 3
    assert len(run(chain(*start, keeps))) == 3
    assert run(chain(*start, batch(3), collates)) == [[1, 1, 1]]
    assert list(code.inner(code.KEPT[0])) == [0, 0]


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("who", ["dataset", "map", "plugin"])
def test_a_buffer_that_is_filled_again_is_refused_and_not_skipped(code, rows, who, holder):
    stages = {
        "dataset": [python(code, "Refills", holder)],
        "map": [rows, mapping(code, "refill", args={"holder": holder})],
        "plugin": [rows, plugin(feedline.Transform, apply=lambda _, it: code.refill(it, holder))],
    }[who]
    with pytest.raises(feedline.FeedlineError, match=REFILLED):
        run(chain(*stages, batch(4), runner={"on_error": "skip"}))


def test_a_buffer_that_is_filled_again_in_a_process_is_refused(code, rows):
    refills = mapping(code, "refill", args={"holder": "array"}, processes=1)
    with pytest.raises(feedline.FeedlineError, match=REFILLED):
        run(chain(rows, refills, batch(4)))


def test_a_buffer_that_is_filled_again_for_each_batch_is_refused(code, rows):
    with pytest.raises(feedline.FeedlineError, match=REFILLED):
        run(chain(rows, batch(2), mapping(code, "refill_all", batched=True)))


def test_a_buffer_in_a_field_that_is_not_read_does_no_harm(code):
    source = python(code, "Refills", "array") | {"fields": ["id"]}
    assert column(run(chain(source, batch(4))), "id") == list(range(64))


def test_every_sample_may_hold_one_array_that_stays_the_same(code, rows):
    [found] = feedline.load(chain(rows, mapping(code, "constant"), batch(64)))
    assert found["v"].nan_to_num(2).tolist() == [[1, 2]] * 64


def test_a_plugin_may_fill_one_dict_again(rows):
    result = {}
    fills = plugin(feedline.Transform, apply=lambda _, it: result.update(id=it["id"]) or result)
    spec = chain(rows, fills, batch(4), runner={"workers": 0})
    assert column(run(spec), "id") == list(range(64))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_file_format_may_fill_its_buffers_again(code, tmp_path, holder, wrapper, stream):
    def samples(self, file):
        value = code.WRAPPERS[wrapper](buffer := code.HOLDERS[holder]())
        for buffer[0] in file.read():
            yield {"v": value, "bare": wrapper == "bare"}

    (path := tmp_path / "rows.bin").write_bytes(b"\1\2\3")
    source = plugin(feedline.FileSource, samples=samples, suffixes=(".bin",))
    found = feedline.load(chain(source | {"path": str(path), "stream": stream}))
    assert [plain(code.inner(each))[0] for each in found] == [1, 2, 3]


@pytest.mark.parametrize(
    ("dtype", "gradient"), [("int64", False), ("bfloat16", False), ("float64", True)]
)
def test_a_process_is_sent_a_view_without_the_rest_of_its_tensor(code, dtype, gradient):
    measures = mapping(code, "stored", processes=1, writes=["held", "gradient"])
    found = list(feedline.load(chain(python(code, "views", dtype, gradient), measures)))
    assert [(each["held"], each["gradient"]) for each in found] == [(1, gradient)] * 4
    for each, given in zip(found, code.views(dtype, False), strict=True):
        assert torch.equal(each["v"], given["v"])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("kind", ["sparse", "nested", "uneven", "attributes", "view"])
def test_a_value_that_cannot_be_compared_or_stacked_passes_a_map_with_writes(code, kind):
    adds = mapping(code, "adds", args={"kind": None}, writes=["n"])
    [found] = feedline.load(chain(python(code, "odd", kind), adds, batch(4)))
    assert found["n"].tolist() == [1] * 4
    assert [type(each) for each in found["v"]] == [type(code.ODD[kind]())] * 4


@pytest.mark.parametrize("kind", ["sparse", "uneven"])
def test_such_a_value_may_not_be_replaced_unless_it_is_in_writes(code, kind):
    adds = mapping(code, "adds", args={"kind": kind}, writes=["n"])
    with pytest.raises(feedline.DataError, match="row 0"):
        run(chain(python(code, "odd", kind), adds))


def test_a_tree_whose_nodes_point_to_their_parent_is_copied_as_one(code):
    assert run(chain(python(code, "trees"), mapping(code, "prunes"))) == [{"left": 49}] * 4


def test_stop_iteration_in_a_function_is_an_error_like_any_other(code, rows):
    with pytest.raises(feedline.DataError, match=r"row 2.*raised StopIteration"):
        run(chain(rows, mapping(code, "stops"), batch(4)))


def test_a_source_that_answers_in_ascending_order_is_still_shuffled():
    def source(order):
        made = plugin(feedline.Source, rows=20, read_rows=lambda _, at, names: {"n": order(at)})
        return chain(made | {"shuffle": True}, THRICE, batch(32))

    expected = run(source(list))
    assert column(expected, "n") != sorted(column(expected, "n"))
    assert run(source(lambda rows: sorted(set(rows)))) == expected
