"""A sample is what users' code gave, whatever that code does with its objects afterwards."""

import numpy as np
import pytest
import torch
from support.helpers import chain, run, table
from support.transforming import batch, column, functions, mapping, python

import feedline

CODE = """
import datetime, numpy as np, torch
from decimal import Decimal
from zoneinfo import ZoneInfo

KEPT = [{"chat": [{"tags": ["user"]}]}]

def kept():
    return KEPT

def once():
    yield {"chat": [{"tags": ["user"]}]}

def append(sample):
    sample["chat"][0]["tags"].append("seen")
    return sample

def append_all(samples):
    return {"chat": [append({"chat": each})["chat"] for each in samples["chat"]]}

def refilled():
    ids, array, tensor = [], np.zeros(2, int), torch.zeros(1)
    for n in range(3):
        ids[:], array[:], tensor[:] = [n], n, n
        yield {"ids": ids, "view": array[:1], "inner": {"tensor": tensor}}

def tagged(value):
    return [{"tags": [value] * (n > 2)} for n in range(4)]

def picture(kind):
    pixels = torch.ones(3, 4, 5)
    return [{"image": pixels.bfloat16() if kind == "half" else pixels.requires_grad_()}]

def sound():
    return [{"audio": {"array": torch.zeros(40).bfloat16(), "sampling_rate": 20}}]

def given(text):
    return [{"v": eval(text)}] * 2

def each(text):
    return [{"v": v} for v in eval(text)]

def ones(dtype):
    return [{"v": torch.ones((), dtype=getattr(torch, dtype))}] * 40

def named():
    return [{"n": n, "v": "text"} for n in range(3)]

async def later(sample):
    return False

def yields(sample):
    yield False
"""
SEEN = [{"tags": ["user", "seen"]}]


@pytest.fixture
def code(tmp_path):
    return functions(tmp_path, CODE)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("target", ["kept", "once"])
def test_a_map_that_appends_in_place_changes_only_its_own_sample(code, target, batched):
    appends = mapping(code, "append_all" if batched else "append", batched=batched)
    spec = chain(python(code, target), {"type": "repeat", "copies": 3}, appends)
    assert run(spec) == [{"chat": SEEN}] * 3
    assert code.kept() == [{"chat": [{"tags": ["user"]}]}]


def test_an_iterable_may_fill_its_buffers_again(code):
    expected = [{"ids": [n], "view": [n], "inner": {"tensor": [n]}} for n in range(3)]
    assert run(chain(python(code, "refilled"))) == expected


def test_empty_lists_are_typed_as_the_first_samples_are(code):
    texts = list(feedline.load(chain(python(code, "tagged", "a"), batch(2))))
    assert texts == [{"tags": [[], []]}, {"tags": [[], ["a"]]}]
    numbers = feedline.load(chain(python(code, "tagged", 5), batch(2)))
    assert [each["tags"].shape for each in numbers] == [(2, 0), (2, 1)]


@pytest.mark.parametrize("kind", ["half", "gradient"])
def test_a_tensor_that_numpy_cannot_take_gets_the_usual_error(code, kind):
    with pytest.raises(feedline.DataError, match=r"shape \(3, 4, 5\) is not an image"):
        run(chain(python(code, "picture", kind), {"type": "measure", "field": "image"}))


def test_a_recording_may_be_a_tensor_of_bfloat16(code):
    [found] = run(chain(python(code, "sound"), {"type": "measure", "field": "audio"}))
    assert found["duration"] == 2


@pytest.mark.parametrize(("name", "kind"), [("later", "coroutine"), ("yields", "generator")])
def test_a_filter_that_gives_no_answer_does_not_keep_everything(code, tmp_path, name, kind):
    keeps = {"type": "filter", "fn": f"{code.__name__}:{name}"}
    with pytest.raises(feedline.SpecError, match=f"got a {kind} from"):
        run(chain(table(tmp_path, "rows", n=[1]), keeps, runner={"on_error": "skip"}))


@pytest.mark.parametrize(
    "value", [[2**63 + 1, 5], [2**63 + 1, -1], [2**53 + 1, 0.5], [float("inf"), 2**62 + 1]], ids=str
)
def test_large_integers_in_a_list_keep_their_digits(code, value):
    source = python(code, "given", repr(value).replace("inf", "np.inf"))
    assert column(run(chain(source, batch(2))), "v") == [value] * 2


@pytest.mark.parametrize("change", ["to_sparse()", "to(torch.float8_e4m3fn)"])
def test_tensors_that_cannot_be_stacked_stay_a_list(code, change):
    [found] = feedline.load(chain(python(code, "given", f"torch.ones(2).{change}"), batch(2)))
    assert [each.to_dense().float().tolist() for each in found["v"]] == [[1, 1]] * 2


@pytest.mark.parametrize("mixer", ["concat", "random_mix"])
@pytest.mark.parametrize(
    ("stored", "given"), [("float32", "float32"), ("float16", "float16"), ("uint8", "int64")]
)
def test_stored_numbers_have_one_type_beside_a_python_source(tmp_path, code, mixer, stored, given):
    np.savez(tmp_path / "a.npz", v=np.ones(40, stored))
    stages = {
        "a": {"type": "arrays", "path": str(tmp_path / "a.npz")},
        "b": python(code, "ones", given),
        "mix": {"type": mixer, "inputs": ["a", "b"]},
        "out": {**batch(3), "input": "mix"},
    }
    with feedline.load({"stages": stages}) as loader:
        assert {each["v"].dtype for each in loader} == {getattr(torch, given)}


@pytest.mark.parametrize(
    ("one", "other", "wanted"), [("int16", "int32", "int64"), ("float16", "float32", "float32")]
)
def test_a_cache_gives_the_inputs_of_a_mix_one_type(code, one, other, wanted):
    stages = {
        "a": python(code, "ones", one),
        "b": python(code, "ones", other),
        "mix": {"type": "concat", "inputs": ["a", "b"]},
        "kept": {"type": "cache", "input": "mix"},
        "out": {**batch(3), "input": "kept"},
    }
    with feedline.load({"stages": stages}) as loader:
        assert {each["v"].dtype for each in loader} == {getattr(torch, wanted)}


def stored(folder, dtype, shape):
    np.savez(folder / f"{dtype}.npz", v=np.ones(shape, dtype))
    return {"type": "arrays", "path": str(folder / f"{dtype}.npz")}


def mixed(*inputs, then):
    stages = {f"in{at}": each for at, each in enumerate(inputs)}
    stages["mix"] = {"type": "concat", "inputs": list(stages)}
    for at, each in enumerate(then):
        stages[f"then{at}"] = {**each, "input": list(stages)[-1]}
    return {"stages": stages}


def test_a_batch_is_not_widened_by_those_fetched_with_it(tmp_path, code):
    narrow, wide = stored(tmp_path, "float16", (62, 2)), stored(tmp_path, "float64", (200, 2))
    spec = mixed(narrow, wide, python(code, "given", "[1.0, 1.0]"), then=[batch(2)])
    with feedline.load(spec) as loader:
        assert [each["v"].dtype for each in loader] == [torch.float16] * 31 + [torch.float64] * 101


def test_a_field_that_clashed_in_one_mix_is_not_lost_to_another_spec(tmp_path, code):
    own, then = python(code, "named"), [{"type": "cache"}, batch(3)]
    texts = {"type": "jsonl", "path": str(tmp_path / "a.jsonl")}
    (tmp_path / "a.jsonl").write_text('{"v": "text"}\n')
    clashing = mixed(texts, stored(tmp_path, "int8", (2,)), own, then=then)
    with pytest.raises(feedline.SpecError, match="field-clash"):
        feedline.load(clashing)
    with feedline.load(chain(own, *then)) as loader:
        assert [each.get("v") for each in loader] == [["text"] * 3]


@pytest.mark.parametrize("order", [("float32", "float64"), ("float64", "float32")])
def test_a_cache_gives_the_type_of_the_present_mix(tmp_path, code, order):
    own = stored(tmp_path, "float16", (4,))
    for dtype in order:
        spec = mixed(own, python(code, "ones", dtype), then=[{"type": "cache"}, batch(2)])
        stages = spec["stages"]
        stages["kept"] = {"type": "cache", "input": "in1"}
        stages["mix"]["inputs"][1] = "kept"
        with feedline.load(spec) as loader:
            assert {each["v"].dtype for each in loader} == {getattr(torch, dtype)}


@pytest.mark.parametrize("make", ["torch.ones", "np.ones"])
@pytest.mark.parametrize("lengths", [(2, 2), (2, 3)])
def test_only_the_batches_that_lack_an_optional_array_are_lists(code, make, lengths):
    values = f"[None, {make}((2, 4)), *({make}((n, 4)) for n in {lengths})]"
    lacking, whole = feedline.load(chain(python(code, "each", values), batch(2)))
    assert lacking["v"][0] is None and lacking["v"][1].tolist() == [[1] * 4] * 2
    assert whole["v"].shape == (2, max(lengths), 4) and whole["v"].sum() == 4 * sum(lengths)
    assert ("v_length" in whole) == (lengths == (2, 3))


@pytest.mark.parametrize("dtype", ["bfloat16", "int16"])
def test_dtypes_reaches_arrays_that_stay_a_list(code, dtype):
    source = python(code, "each", "[torch.ones(1, 2), None, np.full((2, 1), 3)]")
    [found] = feedline.load(chain(source, batch(3), {"type": "collate", "dtypes": {"v": dtype}}))
    first, lacking, last = found["v"]
    assert (first.tolist(), lacking, last.tolist()) == ([[1, 1]], None, [[3], [3]])
    assert first.dtype == last.dtype == getattr(torch, dtype)


def test_dtypes_changes_no_value_in_a_list(code):
    source = python(code, "each", "[None, np.array([300])]")
    with pytest.raises(feedline.DataError, match="does not fit in uint8"):
        run(chain(source, batch(2), {"type": "collate", "dtypes": {"v": "uint8"}}))


def test_a_cache_keeps_nested_values_and_their_bytes(code):
    values = r"""[
        {"dict": [["a", 1]], "bytes": [0, 1]}, {(1, b"key"): (b"", [b"\0\xff", {"tuple": ()}])},
        [b""], [{"a": np.arange(4, dtype="u1").reshape(2, 2)}, b"after", np.zeros((0, 2))],
        {None: "\0\ud800", 2**70: [True, -0.0, float("nan")]}, [], {}, None,
    ]"""
    with feedline.load(chain(python(code, "each", values), {"type": "cache"})) as loader:
        assert repr(list(loader)) == repr(code.each(values))


def test_a_cache_keeps_times_and_decimals(code):
    values = """[
        datetime.datetime(2024, 10, 27, 2, 30, 0, 7),
        datetime.datetime(2024, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1),
        datetime.datetime(2024, 1, 2, tzinfo=datetime.timezone(datetime.timedelta(hours=-3))),
        datetime.date(1, 2, 3), datetime.time(4, 5), datetime.timedelta(-1, 2, 3),
        {"price": [Decimal("1.50"), Decimal("12345678901234567890.1")]},
    ]"""
    found = run(chain(python(code, "each", values), {"type": "cache"}))
    assert repr(found) == repr(code.each(values))
    with pytest.raises(feedline.DataError, match="holds an array of type <U1"):
        run(chain(python(code, "each", "[np.array(['a'])]"), {"type": "cache"}))
