import contextlib
import os
import signal
import subprocess
import sys
import time
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import chain, corpus, numbered, plain, run, through_json
from support.transforming import batch, column, functions, jsonl, mapping

import feedline
from feedline.testing import check_stage

LENGTHS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]
SOURCE = """
    import os
    import numpy as np

    CALLS = []

    def total(sample, scale=1):
        CALLS.append(int(sample["input_ids"][0]) // 1000)
        return {**sample, "total": int(sample["input_ids"].sum()) * scale}

    def totals(samples):
        return {**samples, "total": np.array([ids.sum() for ids in samples["input_ids"]])}

    def draw(sample, rng):
        return {"draw": int(rng.integers(2**62)), "row": int(sample["input_ids"][0]) // 1000}

    def draws(samples, rng):
        rows = [int(ids[0]) // 1000 for ids in samples["input_ids"]]
        return {"draw": rng.integers(2**62, size=len(rows)), "row": rows}

    def twice(sample):
        CALLS.append(int(sample["input_ids"][0]) // 1000)
        return {"input_ids": np.tile(sample["input_ids"], 2)}

    def crop(sample, rng):
        return {"input_ids": sample["input_ids"][: rng.integers(1, 5)]}

    def replaces(sample):
        return {"input_ids": sample["input_ids"] + 1, "total": 0}

    def mutates(sample):
        sample["input_ids"][0] = 0
        return {"total": 0}

    def adds(sample):
        return {"total": 0, "other": 0}

    def forgets(sample):
        return {}

    def nothing(sample):
        pass

    def short(samples):
        return {"total": [0]}

    def fails(sample):
        if len(sample["input_ids"]) == 9:
            raise KeyError("nine")
        return sample

    def dies(sample):
        if len(sample["input_ids"]) == 9:
            os._exit(3)
        return sample

    def pid(sample):
        return {"pid": os.getpid()}

    def same(sample):
        return sample
"""

forced = pytest.mark.filterwarnings("ignore:(?s).*forced-transform")


@pytest.fixture
def code(tmp_path):
    return functions(tmp_path, SOURCE)


@pytest.fixture
def source(tmp_path):
    return corpus(tmp_path, 0, LENGTHS)


@pytest.mark.parametrize("name", ["map", "rename", "collate", "decode"])
def test_the_transform_keeps_the_stage_contract(name):
    check_stage(name)


def test_a_plugins_transform_needs_only_apply(tmp_path):
    @feedline.register("test_shout")
    class Shout(feedline.Transform):
        class Config(feedline.Transform.Config):
            field: str = "text"

        def reads(self):
            return [self.config.field]

        def writes(self):
            return [self.config.field]

        def apply(self, sample, rng):
            return {self.config.field: sample[self.config.field].upper() + "!" * rng.integers(1, 4)}

    rows = jsonl(tmp_path / "a.jsonl", [{"text": "ab", "n": n} for n in range(30)])
    found = run(chain(rows, {"type": "test_shout"}))
    assert {each["text"] for each in found} == {"AB!", "AB!!", "AB!!!"}
    assert [each["n"] for each in found] == list(range(30))
    with pytest.raises(feedline.SpecError, match='did you mean "text"'):
        run(chain(rows, {"type": "test_shout", "field": "txet"}))


@pytest.mark.parametrize("writes", [None, ["total"]])
@pytest.mark.parametrize("name", ["total", "totals"])
@pytest.mark.parametrize("after", [False, True])
def test_a_map_gives_the_same_before_or_after_batching(code, source, name, writes, after):
    stages = [mapping(code, name, batched=name == "totals", writes=writes), batch(4)]
    found = run(chain(source, *(stages[::-1] if after else stages)))
    assert column(found, "total") == [sum(each) for each in numbered(0, LENGTHS)]
    assert found[0]["input_ids"][0] == [1, 2, 3, 0]
    assert found[0]["attention_mask"][0] == [1, 1, 1, 0]


def test_a_map_after_pack_sees_packed_rows(code, source):
    found = run(chain(source, {"type": "pack", "length": 4}, mapping(code, "total"), batch(3)))
    assert column(found, "total") == [sum(row) for row in column(found, "input_ids")]
    assert len(column(found, "total")) == sum(LENGTHS) // 4


@pytest.mark.parametrize("writes", [None, ["pid"]])
def test_a_map_takes_mixed_batches_that_differ(tmp_path, code, source, writes):
    stages = {"a": source, "b": jsonl(tmp_path / "b.jsonl", [{"x": 1}])}
    stages |= {f"{name}2": {**batch(10), "input": name} for name in "ab"}
    stages["mix"] = {"type": "concat", "inputs": ["a2", "b2"]}
    stages["out"] = mapping(code, "pid" if writes else "same", input="mix", writes=writes)
    found = [each.keys() - {"pid"} for each in run({"stages": stages})]
    assert found == [{"input_ids", "attention_mask"}, {"x"}]


def test_args_reach_the_function(code, source):
    assert run(chain(source, mapping(code, "total", args={"scale": 10})))[0]["total"] == 60


def test_values_keep_their_types_through_a_map(tmp_path, code):
    arrays = {"x": np.ones((3, 2), "float16"), "y": np.ones(3, "float32"), "z": np.ones(3, bool)}
    np.savez(tmp_path / "a.npz", **arrays)
    rows = {"type": "arrays", "path": str(tmp_path / "a.npz")}
    (found,) = feedline.load(chain(rows, mapping(code, "same"), batch(3)))
    kinds = {name: value.dtype for name, value in found.items()}
    assert kinds == {"x": torch.float16, "y": torch.float32, "z": torch.bool}


def test_a_rank_runs_the_function_only_on_its_own_rows(code, source):
    stages = mapping(code, "total", writes=["total"]), {"type": "bucketize", "budget": 9}
    with warnings.catch_warnings(action="error"):
        loader = feedline.load(chain(source, *stages), rank=1, world_size=2)
    assert len(loader) and not code.CALLS
    rows = [ids[0] // 1000 for ids in column(map(plain, loader), "input_ids")]
    assert sorted(code.CALLS) == sorted(rows) and len(rows) < len(LENGTHS)


def test_a_field_that_is_not_kept_is_never_computed(code, source):
    keep = {"type": "collate", "keep": ["input_ids"]}
    assert len(run(chain(source, mapping(code, "total", writes=["total"]), keep))) == len(LENGTHS)
    assert not code.CALLS


@pytest.mark.parametrize("name", ["draw", "draws"])
def test_randomness_follows_seed_epoch_and_sample(code, source, name):
    def draws(*stages, epoch=0, shuffle=False, **top):
        stage = mapping(code, name, batched=name == "draws")
        with feedline.load(chain({**source, "shuffle": shuffle}, stage, *stages, **top)) as loader:
            loader.set_epoch(epoch)
            found = [plain(each) for each in loader]
        return dict(zip(column(found, "row"), column(found, "draw"), strict=True))

    before = np.random.get_state()[1].tolist()
    first = draws(batch(1), runner={"workers": 0})
    assert len(set(first.values())) == len(LENGTHS)
    assert draws(batch(4), shuffle=True, runner={"workers": 3}) == first
    assert not set(first.values()) & {*draws(batch(1), epoch=1).values()}
    assert not set(first.values()) & {*draws(batch(1), seed=1).values()}
    assert np.random.get_state()[1].tolist() == before


def test_each_pass_draws_anew(code, source):
    found = run(chain(source, mapping(code, "draw"), {"type": "repeat", "times": 2}))
    assert len({each["draw"] for each in found}) == 2 * len(LENGTHS)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("replaces", {"writes": ["total"]}, 'changed "input_ids", which is not listed in writes'),
        ("mutates", {"writes": ["total"]}, 'changed "input_ids", which is not listed in writes'),
        ("adds", {"writes": ["total"]}, '"other" was returned, but is not listed in writes'),
        ("forgets", {"writes": ["total"]}, '"total" is listed in writes, but was not returned'),
        ("nothing", {}, "returned None. A filter stage"),
        ("short", {"batched": True, "writes": ["total"]}, "1 values for 4 samples"),
    ],
)
def test_a_function_that_breaks_its_promise_is_named(code, source, name, options, message):
    with pytest.raises(feedline.DataError, match=message) as caught:
        run(chain(source, batch(4), mapping(code, name, **options)))
    assert 'stage "s2" (type map)' in str(caught.value)


@forced
@pytest.mark.parametrize("last", [batch(4), {"type": "pack", "length": 4}])
def test_a_failure_names_the_row_and_chains_the_cause(code, source, last):
    with pytest.raises(feedline.DataError, match=r'row 5 of .*"s1".*KeyError') as caught:
        run(chain(source, mapping(code, "fails"), last))
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_missing_function_is_a_fault_of_the_spec(code, source):
    with pytest.raises(feedline.SpecError, match="cannot import"):
        run(chain(source, mapping(code, "absent")))


def test_planning_with_a_computed_field_warns_and_is_right(code, source):
    with pytest.warns(feedline.FeedlineWarning, match=r"(?s)forced-transform.*cache"):
        found = run(chain(source, mapping(code, "twice"), {"type": "pack", "length": 5}))
    tokens = [token for each in numbered(0, LENGTHS) for token in each * 2]
    assert column(found, "input_ids") == tokens[: len(tokens) // 5 * 5]


@forced
def test_a_forced_transform_runs_once_a_row_to_plan(code, source):
    stages = mapping(code, "twice"), {"type": "bucketize", "budget": 20, "window": 3}
    assert len(feedline.load(chain(source, *stages))) > 1
    assert sorted(code.CALLS) == list(range(len(LENGTHS)))


@forced
def test_a_forced_random_transform_resumes_at_every_step(code, source):
    stages = mapping(code, "crop"), {"type": "pack", "length": 3}, batch(2)
    spec = chain({**source, "shuffle": True}, *stages)
    expected = run(spec)
    for stop in range(len(expected) + 1):
        with feedline.load(spec) as first, feedline.load(spec) as second:
            seen = list(map(plain, islice(first, stop)))
            second.load_state_dict(through_json(first.state_dict()))
            assert seen + list(map(plain, second)) == expected


@forced
def test_a_filter_can_test_what_was_computed_from_packed_rows(code, source):
    packed = source, {"type": "pack", "length": 4}, mapping(code, "total", writes=["total"])
    found = run(chain(*packed, {"type": "filter", "field": "total", "min": 20_000}))
    assert found and found == [row for row in run(chain(*packed)) if row["total"] >= 20_000]


@forced
def test_a_state_knows_the_function_only_if_the_order_depends_on_it(tmp_path, source):
    def spec(text, last):
        return chain(source, mapping(functions(tmp_path, text, "edited"), "twice"), last)

    for last, same in ((batch(2), True), ({"type": "pack", "length": 4}, False)):
        state = feedline.load(spec(SOURCE, last)).state_dict()
        feedline.load(spec(SOURCE.replace("], 2)}", "], 2)}  # why"), last)).load_state_dict(state)
        with contextlib.nullcontext() if same else pytest.raises(feedline.StateError, match="s1"):
            feedline.load(spec(SOURCE.replace("], 2)", "], 3)"), last)).load_state_dict(state)


def test_processes_give_what_threads_do_and_end_on_close(tmp_path, code, source):
    def spec(name, count):
        return chain(source, mapping(code, name, processes=count), batch(3), root=str(tmp_path))

    assert run(spec("draw", 2)) == run(spec("draw", 0))
    with feedline.load(spec("pid", 2)) as loader:
        pids = set(column(map(plain, loader), "pid"))
        assert len(pids) == 2 and os.getpid() not in pids and all(map(alive, pids))
    assert not any(map(alive, pids))


@pytest.mark.parametrize(("name", "message"), [("fails", "KeyError"), ("dies", "exit code 3")])
def test_a_failure_in_a_process_names_the_row(tmp_path, code, source, name, message):
    spec = chain(source, mapping(code, name, processes=1), batch(10), root=str(tmp_path))
    with pytest.raises(feedline.DataError, match=f"row 5 of .*{message}"):
        run(spec)


SCRIPT = """
import multiprocessing, os, sys, time
import feedline

def work(spec):
    loader = feedline.load(spec)
    pids = {pid for batch in loader for pid in batch["pid"].tolist()}
    print(os.getpid(), *pids, flush=True)
    time.sleep(100)

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    child = multiprocessing.Process(target=work, args=[%r], daemon=True)
    child.start()
    child.join()
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_run_under_any_start_method_and_die_with_a_killed_parent(
    tmp_path, code, source, method
):
    spec = chain(source, mapping(code, "pid", processes=2), batch(4), root=str(tmp_path))
    (tmp_path / "train.py").write_text(SCRIPT % spec)
    command = [sys.executable, tmp_path / "train.py", method]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        parent, *workers = map(int, process.stdout.readline().split())
        running = [alive(pid) for pid in workers]
        os.kill(parent, signal.SIGKILL)
    assert running == [True, True]
    while any(map(alive, workers)):
        time.sleep(0.05)


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.parametrize(
    ("edit", "same"),
    [
        ("pass", True),
        ("meta['grid'] = meta['grid'].tolist()", True),
        ("meta['grid'] = meta['grid'][:1]", False),
        ("meta['pair'][0].append(1)", False),
        ("meta['more'] = 1", False),
    ],
)
def test_a_change_deep_inside_a_field_that_is_not_in_writes_is_seen(tmp_path, edit, same):
    source = f"""
        import numpy as np
        class Rows:
            __len__ = lambda self: 1
            def __getitem__(self, row):
                return dict(meta=dict(grid=np.full(2, np.nan), pair=([], 0)))
        def edit(sample):
            meta = sample["meta"]
            {edit}
            return dict(total=1)
    """
    code = functions(tmp_path, source)
    rows = {"type": "python", "target": f"{code.__name__}:Rows"}
    spec = chain(rows, mapping(code, "edit", writes=["total"]))
    if same:
        assert run(spec)[0]["total"] == 1
    else:
        with pytest.raises(feedline.DataError, match='changed "meta"'):
            run(spec)
