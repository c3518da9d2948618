"""The benchmarks at a tiny scale, so that they keep working. Nothing here depends on a time."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def script(tmp_path):
    def run(name, *args, **env):
        line = [sys.executable, FOLDER / name, *args]
        env = {**os.environ, "BENCH_DATA": str(tmp_path / "data"), **env}
        return subprocess.run(line, env=env, capture_output=True, text=True, check=False)

    return run


@pytest.fixture
def trial(script, tmp_path):
    def run(name, *args):
        done = script(
            name, *args, "--scale=0.008", "--pairs=1", "--json", tmp_path / "results.json"
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads((tmp_path / "results.json").read_text())["sections"]

    return run


def test_each_workload_runs_beside_its_baseline_and_is_drawn(trial, script, tmp_path):
    drawn = ["tokens", "ragged", "rows", "tar", "images"]
    rows = trial("run.py", *drawn, "blend", "resume", "plan")["cpu"]["rows"]
    blends, resumes = ["blend 8", "blend 128", "blend 1024"], ["resume tokens", "resume ragged"]
    assert list(rows) == ["tokens", "tokens, limit", *drawn[1:], *blends, *resumes, "plan"]
    for row in rows.values():
        assert row["ratio"] == pytest.approx(row["feedline"] / row["baseline"])
        # Padding, the size of a state, the order of a blend, and what a plan reads.
        assert [check["text"] for check in row["checks"] if not check["met"]] == []

    done = script("chart.py", tmp_path / "results.json", tmp_path / "chart.svg")
    assert done.returncode == 0, done.stderr
    svg = ElementTree.parse(tmp_path / "chart.svg")
    ours, others = (
        [float(bar.get("width")) for bar in svg.iterfind(f".//*[@class='{kind}']")]
        for kind in ("ours", "other")
    )
    for name, a, b in zip(drawn, ours, others, strict=True):
        ratio = rows[name]["ratio"]
        # To scale, but for the least width that keeps a bar visible.
        assert (a, b) == pytest.approx((330 * min(ratio, 1), 330 * min(1 / ratio, 1)), abs=1.6)
    assert "a trial at scale 0.008" in "".join(svg.getroot().itertext())


@pytest.mark.slow
def test_the_other_commands_add_to_the_same_results(trial):
    trial("run.py", "--growth", "rows", "ranks", "files")
    trial("run.py", "busy", "many_ranks", "balance", "dataset", "chats", "cleaning")
    sections = trial("gpu.py", "--device=cpu", "arrays", "rows", "training")
    balanced = ["without balance", "balance", "balance in lanes"]
    datasets = ["dataset of arrays", "dataset of tensors"]
    texts = [
        "chats",
        "chats after gc.freeze()",
        "cleaning, min",
        "cleaning, fn",
        "cleaning, messages",
    ]
    assert {name: list(section["rows"]) for name, section in sections.items()} == {
        "growth": ["rows x10", "one rank of 256", "16 files"],
        "cpu": ["busy tokens", "busy rows", "many ranks", *balanced, *datasets, *texts],
        "gpu-logic-on-cpu": ["GPU arrays", "GPU rows", "GPU training"],
    }


@pytest.mark.slow
def test_the_gpu_command_measures_nothing_without_a_gpu(script, tmp_path):
    done = script("gpu.py", "--json", tmp_path / "results.json", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "finds no CUDA device" in done.stderr
    assert not (tmp_path / "results.json").exists()
