"""`plan` goes through a long run a lane at a time, and must count what the run in order has."""

import os
import random
from collections import Counter

import pytest
from support.commands import as_json, saved
from support.graphs import RandomGraph
from support.helpers import chain, corpus, origin
from support.streams import LanedGraph

import feedline

pytestmark = pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")


class Indexed(LanedGraph):
    def _source(self):
        return self._add(type="repeat", input=RandomGraph._source(self))


@pytest.mark.parametrize("seed", range(int(os.environ.get("FEEDLINE_SEEDS", 8))))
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
