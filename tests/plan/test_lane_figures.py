"""`plan` goes through a long run a lane at a time, and must count what the run in order has."""

import json
import os
import random
import signal
from collections import Counter

import pytest
from support.commands import as_json, invoke, saved
from support.graphs import RandomGraph
from support.helpers import chain, corpus, origin
from support.streams import LanedGraph

import feedline
from feedline.runner import by_lane

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
SEEDS = range(int(os.environ.get("FEEDLINE_SEEDS", 8)))
PLUGIN = """
import os
import feedline

@feedline.register("lane_probe")
class Probe(feedline.Stage):
    "Passes batches on, and acts up in the middle of lane 2."

    kind = "permuter"
    accepts = ("batches",)

    def plan(self, step, count):
        with open(os.environ["PROBE_LOG"], "a") as log:
            print(os.getpid(), file=log)
        if step.lane == 2 and step.position == 20:
            self.warn("odd-lane", "saw lane 2")
            if os.environ["PROBE"] == "raise":
                raise feedline.DataError("lane 2 is broken")
            if os.environ["PROBE"].isdigit() and os.getpid() != int(os.environ["PROBE_PARENT"]):
                os.kill(os.getpid(), int(os.environ["PROBE"]))
        return step.inputs[0].read(1)
"""


@pytest.fixture(autouse=True)
def three_processes(monkeypatch):
    """Even for runs as short as these, and on any machine."""
    monkeypatch.setattr(by_lane, "_LEAST_IN_FORK", 1)
    monkeypatch.setattr(by_lane, "most_forks", lambda: 3)


class Indexed(LanedGraph):
    def _source(self):
        return self._add(type="repeat", input=RandomGraph._source(self))


@pytest.mark.parametrize("seed", SEEDS)
def test_plan_gives_the_figures_of_run(tmp_path, seed):
    graph, pick = Indexed(tmp_path, seed), random.Random(seed)
    graph.stages[graph.output]["count"] = total = pick.randint(250, 300)
    spec = saved(tmp_path, {**graph.spec, "runner": {"uneven": pick.choice(["drop", "pad"])}})
    size = pick.randint(1, 5)
    flags = "--world-size", size, "--steps", total // size + pick.choice([-3, 0, 1, 50])
    planned, ran = (as_json(command, spec, *flags) for command in ("plan", "run"))
    del ran["run"]
    assert {key: planned[key] for key in ran} == ran


@pytest.mark.parametrize(("resumed", "size"), [(0, 1), (0, 4), (7, 1), (7, 3)])
def test_a_source_runs_out_in_the_step_with_the_last_row_of_its_first_pass(tmp_path, resumed, size):
    count, rows = 5, 403
    spec = chain(
        corpus(tmp_path, 1, [2] * rows),
        {"type": "repeat"},
        {"type": "batch", "size": 2},
        {"type": "lanes", "count": count},
        {"type": "take", "count": 307},
    )
    loader, state = feedline.load(spec), tmp_path / "state.json"
    batches = [[origin(row[0])[1] for row in batch["input_ids"].tolist()] for batch in loader]
    # In the first pass, lane l has the rows l, l + 5, and so on.
    in_lane = Counter(row % count for row in range(rows))
    last = max(lane + count * ((own - 1) // 2) for lane, own in in_lane.items())
    assert {row for batch in batches[: last + 1] for row in batch} == set(range(rows))
    loader.set_epoch(0)
    loader.seek(resumed)
    saved(tmp_path, loader.state_dict(), state.name)
    found = as_json("plan", saved(tmp_path, spec), "--world-size", size, "--state", state)
    [source] = found["sources"].values()
    assert source["samples"] == 2 * size * ((307 - resumed) // size)
    assert source["runs_out"] == resumed // size + (last - resumed) // size


@pytest.mark.parametrize("seed", SEEDS)
def test_schedules_lists_and_edits_give_the_figures_of_a_plan_in_order(tmp_path, seed):
    pick, state = random.Random(seed), tmp_path / "state.json"
    (tmp_path / "bad.txt").write_text("".join(f"corpus1.bin:{row}\n" for row in range(0, 300, 7)))

    def schedule(last, option, values):
        points = sorted(pick.sample(range(1, last), pick.randint(0, len(values))))
        return {"schedule": [{"at": at, option: v} for at, v in zip(points, values, strict=False)]}

    sizes = [[pick.randint(1, 40) for _ in range(300)] for _ in "ab"]
    stages = {
        name: corpus(tmp_path, at + 1, sizes[at], shuffle=True) for at, name in enumerate("ab")
    }
    stages |= {
        "good": {"type": "filter", "input": "a", "exclude": str(tmp_path / "bad.txt")},
        "mix": {"type": "blend", "weights": {"good": 1, "b": 2}, "on_exhausted": "repeat"}
        | schedule(9000, "weights", [{"good": 5, "b": 1}]),
        "mixed": {"type": "shuffle", "input": "mix", "window": pick.choice([5, 400])},
        "rows": {"type": "pack", "input": "mixed", "length": 16}
        | schedule(6000, "length", [8, 64]),
        "batches": {"type": "batch", "input": "rows", "size": 3} | schedule(2500, "size", [2]),
        "lanes": {"type": "lanes", "input": "batches", "count": 4},
    }
    spec = saved(tmp_path, {"stages": stages})
    flags = ["--world-size", pick.choice([1, 2, 4]), "--steps", 1500]
    if seed % 2:
        loader = feedline.load(spec)
        loader.seek(pick.randint(1, 50))
        saved(tmp_path, loader.state_dict(), state.name)
        flags += ["--state", state, "stages.mix.weights.b=7", "stages.mixed.window=9"]
    in_order = as_json("plan", spec, *flags, "--html", tmp_path / "plan.html")
    assert as_json("plan", spec, *flags) == in_order


@pytest.mark.parametrize("act", ["warn", "raise", str(int(signal.SIGKILL))])
def test_what_happens_in_another_process_is_not_lost(tmp_path, monkeypatch, act):
    (tmp_path / "lane_probe.py").write_text(PLUGIN)
    log = tmp_path / "log"
    for name, value in {"PROBE": act, "PROBE_LOG": log, "PROBE_PARENT": os.getpid()}.items():
        monkeypatch.setenv(name, str(value))
    spec = chain(
        corpus(tmp_path, 1, [2] * 50),
        *({"type": "repeat"}, {"type": "batch", "size": 2}, {"type": "lane_probe"}),
        {"type": "lanes", "count": 4},
        plugins=["lane_probe"],
    )
    done = invoke("plan", saved(tmp_path, spec), "--steps", 400, "--format", "json")
    forks = set(map(int, log.read_text().split())) - {os.getpid()}
    assert len(forks) == 2
    for each in forks:
        with pytest.raises(ProcessLookupError):
            os.kill(each, 0)
    if act == "raise":
        assert done.returncode == 1 and "lane 2 is broken" in done.stderr
    else:
        assert json.loads(done.stdout)["tokens"] == 400 * 2 * 2
        assert done.stderr.count("saw lane 2") == 1
