"""The plan's figures are those of real loaders on all ranks."""

import random
import subprocess
import sys
import tracemalloc
from collections import Counter
from itertools import islice

import pytest
import torch
from support.commands import as_json, invoke, saved
from support.graphs import RandomGraph
from support.helpers import chain, corpus, origin, table, write_megatron

import feedline
from feedline.builder import build
from feedline.reports.figures import figures_of
from feedline.reports.outline import Outline

BATCHINGS = [
    [{"type": "batch", "size": 3}],
    [{"type": "shuffle", "window": 9}, {"type": "batch", "size": 4, "drop_last": True}],
    [{"type": "bucketize", "budget": 16, "window": 11, "too_long": "drop", "pad_to_multiple": 2}],
    [{"type": "bucketize", "budget": 12, "window": "all", "too_long": "truncate"}],
    [{"type": "pack", "length": 7}, {"type": "batch", "size": 2}],
    [
        {"type": "pack", "length": 12, "method": "best_fit", "window": 8, "too_long": "split"},
        {"type": "batch", "size": 2},
    ],
]


def delivered(spec, world_size, steps):
    """Return each rank's batches, and rank 0's counts of drops."""
    ranks = []
    for rank in reversed(range(world_size)):
        with feedline.load(spec, rank=rank, world_size=world_size) as loader:
            ranks.insert(0, list(islice(loader, steps)))
            stats = loader.stats()
    return ranks, {"samples": stats["dropped/samples"], "tokens": stats["dropped/tokens"]}


def real_rows(batch):
    rows = batch["input_ids"].tolist()
    filler = batch["is_filler"].tolist() if "is_filler" in batch else [False] * len(rows)
    return [row for row, fake in zip(rows, filler, strict=True) if not fake]


@pytest.mark.parametrize("uneven", ["drop", "pad", "keep"])
@pytest.mark.parametrize("seed", range(12))
def test_the_figures_are_what_the_batches_of_all_ranks_hold(tmp_path, seed, uneven):
    draw = random.Random(f"{seed}{uneven}")
    lengths = {n: [draw.randint(1, 19) for _ in range(draw.randint(25, 45))] for n in (1, 2, 3)}
    stages = {f"c{n}": corpus(tmp_path, n, each, shuffle=True) for n, each in lengths.items()}
    whole = seed < len(BATCHINGS)
    rule = {"on_exhausted": "continue"} if whole else {"on_exhausted": "repeat", "max_passes": 2.5}
    stages["s"] = {
        "type": "blend",
        "weights": {name: draw.randint(1, 5) for name in stages},
        **rule,
    }
    for stage in BATCHINGS[seed % len(BATCHINGS)]:
        stages[f"s{len(stages)}"] = {**stage, "input": list(stages)[-1]}
    spec = {"seed": seed, "stages": stages, "runner": {"uneven": uneven, "workers": 0}}
    size, steps = draw.choice([2, 3, 5]), None if whole else draw.choice([None, 4, 11])
    flags = ["--world-size", size, *(["--steps", steps] if steps else [])]
    figures = as_json("plan", saved(tmp_path, spec), *flags)

    assert figures["steps"] == steps or figures["epoch_ends"]
    ranks, dropped = delivered(spec, size, None if figures["epoch_ends"] else steps)
    assert len(ranks[0]) <= (steps or 10**6)
    samples, tokens, last, room = Counter(), Counter(), {}, 0
    for batches in ranks:
        for step, batch in enumerate(batches):
            for row in real_rows(batch):
                room += len(row)
                for token in filter(None, row):
                    source = origin(token)[0]
                    tokens[source] += 1
                    samples[source] += token % 1000 == 1
                    last[source] = max(last.get(source, 0), step)
    everything = [batch for batches in ranks for batch in batches]
    assert (figures["steps"], figures["batches"]) == (len(ranks[0]), len(everything))
    assert figures["filler_batches"] == sum(not real_rows(batch) for batch in everything)
    assert (figures["samples"], figures["tokens"]) == (samples.total(), tokens.total())
    assert figures["padding"] == 1 - tokens.total() / room
    assert figures["dropped"] == dropped
    for n, each in lengths.items():
        found = figures["sources"][f"c{n}"]
        assert (found["samples"], found["tokens"]) == (samples[n], tokens[n])
        assert (found["share"], found["passes"]) == (
            tokens[n] / tokens.total(),
            samples[n] / len(each),
        )
        assert not whole or found["runs_out"] == last[n]
    if whole:
        assert tokens.total() + dropped["tokens"] == sum(map(sum, lengths.values()))


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize("seed", range(24))
def test_plan_and_run_and_the_loaders_agree_on_any_graph(tmp_path, seed):
    spec, draw = RandomGraph(tmp_path, seed).spec, random.Random(seed)
    spec["runner"]["uneven"] = ["drop", "pad", "keep"][seed % 3]
    size, steps = draw.choice([1, 2, 3]), draw.choice([None, None, 3])
    flags = [saved(tmp_path, spec), "--world-size", size, *(["--steps", steps] if steps else [])]
    try:
        ranks, dropped = delivered(spec, size, steps)
    except feedline.FeedlineError:
        assert invoke("plan", *flags).returncode == invoke("run", *flags).returncode == 1
        return
    plan, run = as_json("plan", *flags, "--html", tmp_path / "p.html"), as_json("run", *flags)
    del plan["expect"], run["run"]
    assert plan == run
    batches = [batch for each in ranks for batch in each]
    real = [each for each in batches if not torch.as_tensor(each.get("is_filler", False)).all()]
    assert plan["batches"] == len(batches)
    assert plan["tokens"] == sum(int(each["input_ids"].count_nonzero()) for each in real)
    # A loader that is stopped at its last batch has not yet met the end of the epoch.
    assert plan["dropped"] == (delivered(spec, size, None)[1] if plan["epoch_ends"] else dropped)


@pytest.mark.parametrize(
    "stages",
    [
        *BATCHINGS,
        [
            {"type": "pack", "length": 7, "overlap": 1},
            *BATCHINGS[0],
            {"type": "collate", "labels": "shift"},
        ],
        [{**BATCHINGS[5][0], "boundaries": "flat"}, *BATCHINGS[0]],
    ],
)
def test_the_charts_count_the_real_shapes_and_the_real_mix(tmp_path, stages):
    spec = chain(corpus(tmp_path, 1, [n * 7 % 19 + 1 for n in range(900)]), *stages)
    graph = build(spec)
    graph.open()
    outline = Outline(graph, 1)
    figures_of(graph, watch=outline.add)
    (batches,), _ = delivered(spec, 1, None)
    assert outline.shapes == Counter(tuple(each["input_ids"].shape) for each in batches)
    begun = [int((each["input_ids"] % 1000 == 1).sum()) for each in batches]
    periods = [sum(begun[at : at + outline.period]) for at in range(0, len(begun), outline.period)]
    assert outline.period > 1
    assert "overlap" in stages[0] or outline.mix("samples")[:, 0].tolist() == periods


def test_a_source_runs_out_with_its_last_sample_and_not_when_a_window_draws_it(tmp_path):
    stages = {"a": corpus(tmp_path, 1, [1] * 6), "b": corpus(tmp_path, 2, [1] * 500)}
    stages["mix"] = {"type": "round_robin", "inputs": ["a", "b"], "on_exhausted": "repeat"}
    stages["out"] = {"type": "shuffle", "input": "mix", "window": 12}
    (batches,), _ = delivered({"stages": stages}, 1, 12)
    last = max(step for step, each in enumerate(batches) if origin(each["input_ids"][0])[0] == 1)
    path = saved(tmp_path, {"stages": stages})
    for steps, expected in (last, None), (last + 1, last), (100, last):
        sources = as_json("plan", path, "--steps", steps)["sources"]
        assert (sources["a"]["runs_out"], sources["b"]["runs_out"]) == (expected, None)


def test_a_filter_does_not_hide_that_a_source_is_repeated(tmp_path):
    keep = {"type": "filter", "field": "input_ids", "min": 5}
    spec = chain(corpus(tmp_path, 1, [1, 1, 1, 9] * 5), keep, {"type": "repeat", "times": 3})
    assert as_json("plan", saved(tmp_path, spec))["sources"]["s0"]["passes"] == 3


def test_lengths_that_are_computed_at_fetch_are_unknown_and_not_zero(tmp_path):
    (tmp_path / "planned_never.py").write_text("def ids(sample):\n    raise ValueError\n")
    compute = {"type": "map", "fn": "planned_never:ids", "writes": ["input_ids"]}
    source = table(tmp_path, "a", text=["a", "bcd", "ef"])
    path = saved(tmp_path, chain(source, compute, {"type": "batch", "size": 2}))
    figures = as_json("plan", path)
    assert (figures["samples"], figures["tokens"], figures["padding"]) == (3, None, None)
    assert figures["share_of"] == "samples" and figures["sources"]["s0"]["tokens"] is None
    assert as_json("plan", path, "stages.s2.drop_last=true")["dropped"] == {
        "samples": 1,
        "tokens": None,
    }
    assert "tokens   unknown" in invoke("plan", path).stdout
    done = invoke("plan", path, "+expect.padding.max=0.5")
    assert done.returncode == 1 and "error[expect-unknown]" in done.stderr


def test_a_cache_makes_computed_lengths_known(tmp_path):
    code = "def ids(sample):\n    return {'input_ids': list(sample['text'].encode())}\n"
    (tmp_path / "planned_bytes.py").write_text(code)
    compute = {"type": "map", "fn": "planned_bytes:ids", "writes": ["input_ids"]}
    source = table(tmp_path, "a", text=["a", "bcd", "ef"])
    spec = chain(source, compute, {"type": "cache"}, {"type": "batch", "size": 2})
    figures = as_json("plan", saved(tmp_path, spec))
    assert (figures["tokens"], figures["padding"]) == (6, 0.25)


def test_data_with_no_tokens_is_shared_out_by_samples(tmp_path):
    stages = {"a": table(tmp_path, "a", x=[1.5] * 3), "b": table(tmp_path, "b", x=[2.5])}
    stages["mix"] = {"type": "concat", "inputs": ["a", "b"]}
    stages["out"] = {"type": "batch", "input": "mix", "size": 2}
    figures = as_json("plan", saved(tmp_path, {"stages": stages}))
    assert (figures["tokens"], figures["padding"], figures["share_of"]) == (0, 0, "samples")
    assert [each["share"] for each in figures["sources"].values()] == [0.75, 0.25]


def test_padding_by_duration_is_the_same_in_plan_and_run(tmp_path):
    source = table(tmp_path, "a", seconds=[0.1 * (n % 13 + 1) for n in range(1000)])
    spec = chain(
        source, {"type": "bucketize", "budget": 8, "length_field": "seconds", "window": 50}
    )
    seconds = [each["seconds"] for each in delivered(spec, 1, None)[0][0]]
    padding = 1 - sum(each.sum() for each in seconds) / sum(
        each.max() * len(each) for each in seconds
    )
    plan, run = (as_json(name, saved(tmp_path, spec))["padding"] for name in ("plan", "run"))
    assert plan == run == pytest.approx(float(padding))


def test_plan_opens_no_bin_file_and_imports_no_torch(tmp_path):
    path = saved(tmp_path, chain(corpus(tmp_path, 1, [5] * 40), *BATCHINGS[4]))
    script = """
import atexit, sys
from feedline.cli import main
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
def report():
    ends = {name[-4:] for name in opened if "corpus1" in name}
    print(ends, "torch" in sys.modules, file=sys.stderr)
atexit.register(report)
main()
"""
    command = [sys.executable, "-c", script, "plan", path, "--html", tmp_path / "plan.html"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.splitlines()[-1] == "{'.idx'} False"


def test_memory_does_not_grow_with_the_steps(tmp_path):
    source = write_megatron(tmp_path / "a", [[1]] * 2000, "uint8")
    graph = build(chain(source, {"type": "repeat", "times": 10**6}, {"type": "batch", "size": 100}))
    graph.open()
    peaks = []
    for steps in 10, 3000, 20_000:
        tracemalloc.start()
        figures_of(graph, steps=steps, watch=Outline(graph, 1).add)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
