import os
import shutil
import subprocess
import sys
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from support.helpers import chain, corpus, origin, plain, run, through_json
from support.transforming import batch, column, functions, jsonl, mapping, tiny_tokenizer

import feedline
from feedline.testing import check_stage

CACHE = {"type": "cache"}
SOURCE = """
    import os, signal
    import numpy as np
    import torch

    CALLS = []
    STEP = 1

    def size(n):
        return 1 + n % 5

    def ids(sample, first=0):
        CALLS.append(sample["n"])
        return {"input_ids": np.arange(size(sample["n"])) * STEP + first + sample["n"]}

    def noisy(sample, rng):
        return sample

    def picky(sample):
        return {"input_ids": [10 // sample["n"]]}

    def twice(sample):
        return {"input_ids": np.tile(sample["input_ids"], 2)}

    def many(sample):
        n = sample["n"]
        return {
            "number": n * 2**40,
            "fixed": np.full((2, 3), n, "float32"),
            "half": torch.full((2,), n / 4, dtype=torch.bfloat16),
            "ragged": [n] * size(n),
            "late": [70_000 if n > 30 else -100],
            "sizes": np.full((1, 2, 1 + n // 16), n, "int64"),
            "text": "é" * n,
            "bytes": bytes(n),
            "maybe": None if n % 3 else n,
            "nested": {1: (b"\\0", np.arange(n, dtype="uint8")), "t": [torch.ones(1), 2**70]},
        }

    def opaque(sample):
        return {"thing": object()}

    def dataset():
        CALLS.append("made")
        return Squares()

    class Squares:
        def __len__(self):
            return 5

        def __getitem__(self, at):
            CALLS.append(at)
            return {"n": at * at}
"""


@pytest.fixture
def code(tmp_path):
    return functions(tmp_path, SOURCE)


def counting(tmp_path, rows=40, name="a.jsonl", **options):
    return jsonl(tmp_path / name, [{"n": n} for n in range(rows)], **options)


def ids(code, **options):
    return mapping(code, "ids", writes=["input_ids"], **options)


def test_cache_keeps_the_stage_contract():
    check_stage("cache")


def test_values_are_computed_once_whatever_the_order(tmp_path, code):
    def spec(*middle, **options):
        pack = {"type": "pack", "length": 4}
        return chain(counting(tmp_path, **options), *middle[:-1], ids(code), *middle[-1:], pack)

    cases = [
        ([], {}),
        ([], {"shuffle": True}),
        ([], {"slice": [0.5, 1], "slice_seed": 1}),
        ([{"type": "filter", "field": "n", "min": 30}], {}),
    ]
    with warnings.catch_warnings(action="error"):
        found = [run(spec(*before, CACHE, **options)) for before, options in cases]
    assert sorted(code.CALLS) == list(range(40))
    with warnings.catch_warnings(action="ignore"):
        same = {"type": "collate"}
        assert found == [run(spec(*before, same, **options)) for before, options in cases]


def test_a_shuffle_before_the_cache_acts_in_every_epoch(tmp_path, code):
    with feedline.load(chain(counting(tmp_path, shuffle=True), ids(code), CACHE)) as loader:
        one, other = ([(s["n"], int(s["input_ids"][0])) for s in loader] for _ in range(2))
    assert one != other and sorted(one) == sorted(other) == [(n, n) for n in range(40)]


@pytest.mark.parametrize(
    ("old", "new", "again"),
    [
        ("STEP = 1", "STEP = 2", True),
        ("n % 5", "n % 4", True),
        ("+ first", "- first", True),
        ("STEP = 1", "STEP = (1)  # a remark", False),
        ("10 //", "20 //", False),
    ],
)
def test_an_edit_of_the_code_that_is_used_computes_again(tmp_path, old, new, again):
    for text in (SOURCE, SOURCE.replace(old, new)):
        code = functions(tmp_path, text, "cached_code")
        feedline.load(chain(counting(tmp_path), ids(code), CACHE))
    assert bool(code.CALLS) == again


@pytest.mark.parametrize("use", ["import lent; f = lambda: lent.f()", "from lent import f"])
def test_an_edit_of_a_neighbouring_module_computes_again(tmp_path, use):
    for value in (1, 2):
        functions(tmp_path, f"def f():\n return {value}", "lent")
        code = functions(tmp_path, f"{use}\ndef g(sample):\n return {{'x': f()}}", "borrows")
        assert run(chain(counting(tmp_path, 1), mapping(code, "g"), CACHE)) == [{"x": value}]


def test_options_version_and_data_are_in_the_key_but_names_and_paths_are_not(tmp_path, code):
    def computes(*stages):
        code.CALLS.clear()
        feedline.load(chain(*stages))
        return len(code.CALLS)

    rows = counting(tmp_path)
    assert computes(rows, ids(code), CACHE) == 40
    moved = counting(tmp_path, name="moved.jsonl")
    assert computes(moved, {"type": "shuffle"}, ids(code), CACHE) == 0
    assert computes(rows, ids(code, args={"first": 1}), CACHE) == 40
    assert computes(rows, ids(code), {**CACHE, "version": 2}) == 40
    more = [counting(tmp_path, 7, "b.jsonl")["path"], rows["path"]]
    assert computes({**rows, "path": more}, ids(code), CACHE) == 7


def test_shards_that_differ_only_in_their_tokens_are_not_confused(tmp_path, code):
    paths = [corpus(tmp_path, source, [1, 1])["path"] for source in range(3)]
    found = run(chain({"type": "megatron", "path": paths}, mapping(code, "twice"), CACHE))
    assert [origin(each["input_ids"][0])[0] for each in found] == [0, 0, 1, 1, 2, 2]


def test_values_of_every_kind_come_back_as_they_were(tmp_path, code):
    def described(value):
        if isinstance(value, dict):
            return {key: described(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value), [described(each) for each in value]
        return type(value), getattr(value, "dtype", None), plain(value)

    stages = counting(tmp_path, shuffle=True), mapping(code, "many")
    for last in ([], [batch(1)], [batch(7)]):
        wanted = described(list(feedline.load(chain(*stages, *last))))
        assert described(list(feedline.load(chain(*stages, CACHE, *last)))) == wanted


@pytest.mark.parametrize(("first", "width"), [(0, 2), (65_000, 2), (65_500, 4)])
def test_ids_are_stored_narrow_and_never_wrap(tmp_path, cache, first, width):
    rows = jsonl(tmp_path / "a.jsonl", [{"text": "z" * 1000}] * 50)
    feedline.load(chain(rows))
    before = set(cache.rglob("*"))
    found = run(chain(rows, tiny_tokenizer(tmp_path / "t", first), CACHE, batch(50)))
    assert np.unique(found[0]["input_ids"]).tolist() == [first + ord("z")]
    size = sum(path.stat().st_size for path in set(cache.rglob("*")) - before if path.is_file())
    assert round(size / 50_000) == width


def test_a_python_dataset_is_read_once(code):
    spec = chain({"type": "python", "target": f"{code.__name__}:dataset"}, CACHE, batch(5))
    assert run(spec) == [{"n": [0, 1, 4, 9, 16]}]
    code.CALLS.clear()
    assert run(spec) == [{"n": [0, 1, 4, 9, 16]}] and code.CALLS == ["made"]


def test_what_cannot_be_cached_is_refused(tmp_path, code):
    with pytest.raises(feedline.SpecError, match='random draws of stage "s1"'):
        run(chain(counting(tmp_path), mapping(code, "noisy"), {"type": "shuffle"}, CACHE))
    with pytest.raises(feedline.DataError, match='cannot store "thing"'):
        run(chain(counting(tmp_path), mapping(code, "opaque"), CACHE))
    with pytest.warns(feedline.FeedlineWarning, match="nothing to store"):
        assert len(run(chain(counting(tmp_path), CACHE))) == 40


def test_a_bad_row_matters_only_if_it_is_used(tmp_path, code):
    picky = mapping(code, "picky", writes=["input_ids"])
    with pytest.raises(feedline.DataError, match=r"row 0 of .*ZeroDivisionError") as caught:
        feedline.load(chain(counting(tmp_path), picky, CACHE))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    found = run(chain(counting(tmp_path), {"type": "filter", "field": "n", "min": 1}, picky, CACHE))
    assert column(found, "input_ids") == [10 // n for n in range(1, 40)]
    with pytest.raises(feedline.DataError, match=r"row 0 of .*ZeroDivisionError"):
        feedline.load(chain(counting(tmp_path, slice=[0, 0.5]), picky, CACHE))


def test_a_failure_that_is_no_samples_fault_is_not_stored(tmp_path):
    text = "UP = []\ndef f(sample):\n if not UP: raise ConnectionError\n return sample"
    code = functions(tmp_path, text)
    spec = chain(counting(tmp_path), mapping(code, "f"), CACHE, runner={"on_error": "skip"})
    with pytest.raises(feedline.DataError, match="ConnectionError"):
        run(spec)
    code.UP.append(True)
    assert len(run(spec)) == 40


def test_a_copied_cache_is_used_without_writing_to_it(tmp_path, cache, code, monkeypatch):
    spec = chain(counting(tmp_path, 3000), ids(code), CACHE, batch(500))
    wanted = run(spec)
    shutil.copytree(cache, copy := tmp_path / "copy", copy_function=shutil.copyfile)
    files = sorted(copy.rglob("*"))
    subprocess.run(["chmod", "-R", "a-w", copy], check=True)
    monkeypatch.setenv("FEEDLINE_CACHE", str(copy))
    code.CALLS.clear()
    assert run(spec) == wanted and not code.CALLS and sorted(copy.rglob("*")) == files
    subprocess.run(["chmod", "-R", "u+w", copy], check=True)


def test_a_damaged_part_is_computed_again(tmp_path, cache, code):
    feedline.load(chain(rows := counting(tmp_path, 2048)))
    before = set(cache.glob("indexes*/*/*"))
    wanted = run(spec := chain(rows, ids(code), CACHE, batch(500)))
    part = min(path for path in set(cache.glob("indexes*/*/*")) - before if not path.suffix)
    part.write_bytes(part.read_bytes()[:-100])
    code.CALLS.clear()
    assert run(spec) == wanted and len(code.CALLS) == 1024


@pytest.mark.parametrize("shared", [False, True])
def test_a_cached_source_can_leave_the_spec_at_a_resume(tmp_path, code, shared):
    def spec(*names):
        stages = {}
        for name in names:
            stages[name] = corpus(tmp_path, "ab".index(name), [1 + n % 4 for n in range(30)])
        for name in ["mix"] if shared else names:
            stages[f"{name}2"] = mapping(code, "twice", input=name)
            stages[f"{name}3"] = {**CACHE, "input": f"{name}2"}
        weights = {name if shared else f"{name}3": 1 for name in names}
        stages["mix"] = {"type": "blend", "weights": weights, "on_exhausted": "continue"}
        top = "mix3" if shared else "mix"
        stages["out"] = {"type": "bucketize", "input": top, "budget": 16, "window": 25}
        return {"stages": stages}

    with feedline.load(spec("a", "b")) as first, feedline.load(spec("a")) as second:
        seen = [plain(each) for each in islice(first, 3)]
        second.load_state_dict(through_json(first.state_dict()), allow_changes=True)
        rest = [plain(each) for each in second]
    rows = Counter(origin(row[0]) for row in column(seen + rest, "input_ids"))
    assert [rows[0, row] for row in range(30)] == [1] * 30
    assert {origin(row[0])[0] for row in column(rest, "input_ids")} == {0}


LOGGED = """
    import os, signal

    def ids(sample):
        if sample["n"] == int(os.environ.get("DIE_AT", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        with open(os.environ["LOG"], "a") as log:
            log.write(f"{sample['n']}\\n")
        return {"input_ids": [sample["n"]]}
"""


@pytest.mark.slow
def test_a_killed_build_is_resumed_and_ranks_build_each_part_once(tmp_path):
    code, log = functions(tmp_path, LOGGED), tmp_path / "log"
    rows = 1024 * (os.cpu_count() + 3)
    files = [jsonl(tmp_path / f"{at}.jsonl", [{"n": at + n} for n in range(1024)])["path"]
             for at in range(0, rows, 1024)]  # fmt: skip
    spec = chain({"type": "jsonl", "path": files}, ids(code), CACHE, root=str(tmp_path))
    command = [sys.executable, "-c", f"import feedline; feedline.load({spec!r})"]
    env = {**os.environ, "LOG": str(log)}
    assert subprocess.call(command, env={**env, "DIE_AT": str(rows - 1)}) == -9
    log.unlink()
    ranks = [subprocess.Popen(command, env=env) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    calls = log.read_text().split()
    assert 1024 <= len(calls) == len(set(calls)) < rows
    found = torch.cat([each["input_ids"] for each in feedline.load(spec)])
    assert found.tolist() == list(range(rows))


def test_numpys_times_are_not_stored_as_bare_counts(tmp_path):
    source = """
        import numpy as np
        TIMES = {"at": np.datetime64(1001, "ns"), "span": np.timedelta64(-5, "ns")}
        def timed(sample):
            return TIMES
    """
    code = functions(tmp_path, source)
    found = next(iter(feedline.load(chain(counting(tmp_path), mapping(code, "timed"), CACHE))))
    assert repr(found) == repr(code.TIMES)
