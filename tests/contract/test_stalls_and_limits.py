"""Code that never returns, sizes that never fit, and options that are paths."""

import warnings

import pytest
from support.commands import invoke, saved
from support.helpers import chain, run, table
from support.transforming import batch, functions, mapping

import feedline

# Stuck on one sample until the warning has been shown, which makes a file.
STUCK = """
import pathlib, time

def wait(sample):
    deadline = time.monotonic() + 15
    while sample["id"] == 5 and not pathlib.Path(__file__).with_name("told").exists():
        assert time.monotonic() < deadline, "nobody was told"
        time.sleep(0.01)
    return {"n": sample["id"]}

def gather(samples):
    return {"n": [wait(each)["n"] for each in samples]}

class Rows(list):
    def __getitem__(self, at):
        return wait({"id": at})

def rows():
    return Rows(range(8))

def slow(sample):
    time.sleep(0.01)
    return sample
"""

WAITS = """
import feedline

@feedline.register(__name__)
class Waits(feedline.Transform):
    def apply(self, sample):
        return wait(sample)
"""

OWN = """
import pathlib, feedline

@feedline.register(__name__ + "_window")
class Window(feedline.Windowed):
    class Config(feedline.Windowed.Config):
        window: int

    def describe(self):
        return self.inputs[0].stream

@feedline.register(__name__ + "_paths")
class Paths(feedline.Transform):
    class Config(feedline.Transform.Config):
        one: str
        many: list[str]

    def apply(self, sample):
        return {"paths": [self.path_of("one"), self.path_of("many", 0), self.path_of("many", 1)]}
"""


@pytest.mark.parametrize(
    "case",
    [
        "inline",
        "threads",
        "processes",
        "plugin",
        "planning",
        "filter",
        "cache",
        "collate",
        "source",
    ],
)
def test_code_that_does_not_return_is_named_with_its_sample(tmp_path, case):
    module = functions(tmp_path, STUCK + WAITS * (case == "plugin"))
    # Kernels are compiled here, and not in a call that is watched.
    run(chain(table(tmp_path, "in", n=range(8)), mapping(module, "slow"), batch(8)))
    wait = mapping(module, "wait")
    stages = {
        "processes": [{**wait, "processes": 2}],
        "plugin": [{"type": module.__name__}],
        "planning": [wait, {"type": "filter", "field": "n", "min": 0}],
        "filter": [{**wait, "type": "filter"}],
        "cache": [wait, {"type": "cache"}],
    }.get(case, [wait])
    runner = {"workers": 2 * (case == "threads"), "stall_seconds": 0.5}
    spec = chain(table(tmp_path, "in", n=range(8)), *stages, batch(8), runner=runner)
    stuck, sample = "s1", "row 5 of"
    if case == "collate":
        collate = {**mapping(module, "gather"), "type": "collate"}
        spec = chain(spec["stages"]["s0"], batch(8), collate, runner=runner)
        stuck, sample = "s2", "8 samples, starting with"
    elif case == "source":
        spec = chain(
            {"type": "python", "target": f"{module.__name__}:rows"}, batch(8), runner=runner
        )
        stuck, sample = "s0", "8 samples, starting with"
    told = []

    def show(message, *rest):
        if "[stalled]" in str(message):
            told.append(str(message))
            (tmp_path / "told").touch()

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        assert [each["n"] for each in run({**spec, "root": str(tmp_path)})] == [list(range(8))]
    (message,) = told
    assert f'] stage "{stuck}"' in message and sample in message and "stall_seconds" in message


@pytest.mark.filterwarnings("error")
def test_a_long_call_that_gets_from_sample_to_sample_is_no_stall(tmp_path):
    slow = mapping(functions(tmp_path, STUCK), "slow")
    spec = chain(table(tmp_path, "in", n=range(150)), slow, batch(150))
    with feedline.load({**spec, "runner": {"stall_seconds": 0.5}}) as loader:
        assert len(list(loader)) == 1 and not loader._graph.context.warnings


@pytest.mark.parametrize(
    "stage",
    [
        {"type": "batch", "size": 10**10},
        {"type": "shuffle", "window": 10**10},
        {"type": "stratify", "key": "n", "window": 10**10},
        {"type": "bucketize", "budget": 8, "window": 10**10},
        {"type": "pack", "length": 8, "method": "best_fit", "window": 10**10},
        {"type": "own", "window": 10**10},
    ],
    ids=lambda stage: stage["type"],
)
def test_a_size_that_no_memory_holds_is_refused_with_the_limit(tmp_path, stage):
    rows = table(tmp_path, "in", n=[0, 1], input_ids=[[1], [2, 3]])
    if stage["type"] == "own":
        stage = {**stage, "type": f"{functions(tmp_path, OWN).__name__}_window"}
    else:
        assert run(chain(rows, stage))
    done = invoke("validate", saved(tmp_path, chain(rows, {"type": "repeat"}, stage)))
    assert done.returncode == 1 and "the limit is 250,000,000" in done.stdout + done.stderr
    with pytest.raises(feedline.SpecError, match="the limit is 4,000,000,000"):
        feedline.load(chain(rows, {"type": "repeat"}, {"type": "take", "count": 10**11}, stage))


def test_too_many_workers_and_too_much_padding_are_refused_with_the_limit(tmp_path):
    rows = table(tmp_path, "in", input_ids=[[0]])
    with pytest.raises(feedline.SpecError, match="the limit is 10,000"):
        feedline.load(chain(rows, runner={"workers": 10**10}))
    with pytest.raises(feedline.SpecError, match="the limit of 67,108,864"):
        feedline.load(chain(rows, {"type": "bucketize", "budget": 1e11, "pad_to_multiple": 1e10}))


def test_a_plugins_paths_start_where_a_sources_do(tmp_path, monkeypatch):
    paths = {"one": "a.txt", "many": ["~/b.txt", "s3://bucket/c"]}
    stage = {"type": f"{functions(tmp_path, OWN).__name__}_paths", **paths}
    spec = saved(tmp_path, chain(table(tmp_path, "in", n=[0]), stage, root="data"))
    (launch := tmp_path / "launch").mkdir()
    monkeypatch.chdir(launch), monkeypatch.setenv("HOME", "/home/me")
    assert run(spec)[0]["paths"] == [f"{tmp_path}/data/a.txt", "/home/me/b.txt", "s3://bucket/c"]
    assert run(spec, ["stages.s1.one=d.txt"])[0]["paths"][0] == f"{launch}/d.txt"
