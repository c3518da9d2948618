"""The `configs/` tree, on the command line and inside a real Hydra program."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir
from support.checking import workflow
from support.helpers import corpus, run

import feedline
from feedline.spec.read import read

PROGRAM = """
import json, os, hydra, feedline
from hydra.core.hydra_config import HydraConfig

@hydra.main(config_path="conf", config_name="app", version_base="1.3")
def main(cfg):
    before = repr(cfg), repr(HydraConfig.get()), os.getcwd()
    with feedline.load(cfg.data) as loader:
        batches = [batch["input_ids"].tolist() for batch in loader]
    assert (repr(cfg), repr(HydraConfig.get()), os.getcwd()) == before
    json.dump([cfg.seed, cfg.size, batches], open("batches.json", "w"))

main()
"""

APP = """
seed: 0
size: 2
data:
  seed: ${seed}
  stages:
    web: {type: megatron, path: corpus0, shuffle: true}
    batches: {type: batch, input: web, size: "${size}"}
"""


@pytest.fixture
def configs(repo, write, tmp_path):
    shutil.copytree(repo / "configs", tmp_path / "configs")
    return Path("configs")


CONFIG = ("configs/config.yaml", "--key", "data")
# For each file: some of its text, and a mistake in its place.
PLANTED = {
    "config.yaml": ("rows: 16", "rows: 0"),
    "batching/best_fit.yaml": ("method: best_fit", "method: bestfit"),
    "batching/packed.yaml": ("overlap: 1", "overlapp: 1"),
    "cluster/laptop.yaml": ("workers: 2", "workers: two"),
    "cluster/slurm.yaml": ("world_size: 64", "wordl_size: 64"),
    "data/catalogue.yaml": ("{path: math}", "{path: []}"),
    "data/pretrain.yaml": ("<split.shuffle>", "<split.shufle>"),
    "experiment/anneal.yaml": ("linear: true", "linaer: true"),
    "experiment/long_context.yaml": ("context: 4096", "context: 4k"),
    "mixture/balanced.yaml": ("weight: 0.3", "weight: -0.3"),
    "mixture/code_only.yaml": ("code: {weight: 1}", "code: 1"),
    "mixture/full.yaml": ("weight: 0.6", "weight: 60%"),
    "model/small.yaml": ("context: 1024", "context: -1"),
    "model/tiny.yaml": ("context: 256", "context: ${widht}"),
}


def test_the_documented_command_passes_and_counts_the_choices(configs, command):
    assert PLANTED.keys() == {p.relative_to(configs).as_posix() for p in configs.rglob("*.yaml")}
    done = command(*workflow()[-1][1:])
    assert (done.code, done.out) == (0, "Checked 1 spec, 7 choices and 13 fragments: no faults.\n")


@pytest.mark.parametrize("name", PLANTED)
def test_the_documented_command_finds_a_fault_in_each_file_at_its_line(configs, command, name):
    text, (old, new) = (configs / name).read_text(), PLANTED[name]
    (configs / name).write_text(text.replace(old, new))
    done = command(*workflow()[-1][1:])
    line = text[: text.index(old)].count("\n") + 1
    places = [each.split(",col=")[0] for each in done.out.splitlines()[:-1]]
    assert (done.code, places) == (1, [f"::error file=configs/{name},line={line}"]), done.out


def test_the_program_learns_and_each_choice_runs_on_the_demo_data(configs, command, capsys):
    assert command("init", "demo").code == 0
    every = [*CONFIG, "cluster=laptop", "mixture=balanced", "--all-choices", "--strict"]
    done = command("validate", *every, "--data")
    assert done.code == 0, done.out
    program = runpy.run_path(str(configs / "train.py"))["main"]
    program(composed(configs, "mixture=code_only", "steps=8", "lr=0.05", "rows=64"))
    first, last, valid = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert max(last, valid) < first - 1


def composed(configs, *overrides):
    with initialize_config_dir(str(configs.absolute()), version_base="1.3"):
        return compose("config", [*overrides, "data.root=demo/data"])


@pytest.mark.parametrize(
    "overrides",
    [[], ["mixture=full", "model=small"], ["+experiment=anneal"], ["+experiment=long_context"]],
)
def test_hydra_composes_the_tree_as_feedline_does(configs, command, overrides):
    done = command("validate", *CONFIG, *overrides, "--show", "--format", "json")
    theirs = composed(configs, *overrides)
    assert (
        json.loads(done.out)["files"][0]["resolved"]["stages"] == read(theirs.data).data["stages"]
    )
    assert feedline.validate(theirs.data) == []


@pytest.mark.slow
def test_the_program_pipes_its_config_into_a_command(configs):
    script = f"{sys.executable} configs/train.py rows=3 --cfg job --resolve"
    piped = f"{script} | {sys.executable} -m feedline graph - --key data"
    assert "size: 3" in subprocess.check_output(piped, shell=True, text=True)


def test_the_manuals_walk_leads_from_an_empty_repo_to_that_ci(repo, write, command):
    page = (repo / "docs/guides/ci.md").read_text("utf-8")
    files = re.findall(r"(?ms)^```yaml\n(?:# @.*?\n)?# (configs/\S+)\n", page)
    for block in re.findall(r"(?ms)^```yaml\n(.*?)^```", page):
        if name := re.search(r"(?m)^# (configs/\S+)$", block):
            write(block, name[1])
    assert len(files) == 5
    done = command(*workflow()[-1][1:])
    assert (done.code, done.out) == (0, "Checked 1 spec, 2 choices and 4 fragments: no faults.\n")
    [test] = re.findall(r"(?ms)^```python\n(.*?)^```", page)
    write(f"import feedline, hydra\n{test}\ntest_the_data_config()", "check.py")
    subprocess.run([sys.executable, "check.py"], env={**os.environ, "CORPORA": "."}, check=True)


@pytest.mark.slow
def test_each_job_of_a_sweep_finds_the_data_from_its_own_folder(write, tmp_path):
    corpus(tmp_path, 0, [2] * 12)
    write(APP, "conf/app.yaml")
    sweep = ["--multirun", "seed=1,2", "size=3,4", "hydra.job.chdir=true", "hydra.sweep.dir=runs"]
    subprocess.run([sys.executable, write(PROGRAM, "app.py"), *sweep], check=True)
    jobs = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("runs/*/batches.json"))]
    assert [job[:2] for job in jobs] == [[1, 3], [1, 4], [2, 3], [2, 4]]
    assert jobs[0][2] != jobs[2][2]
    for seed, size, batches in jobs:
        source = {"type": "megatron", "path": "corpus0", "shuffle": True}
        stages = {"web": source, "batches": {"type": "batch", "input": "web", "size": size}}
        assert batches == [each["input_ids"] for each in run({"seed": seed, "stages": stages})]


@pytest.mark.slow
def test_a_child_started_after_chdir_finds_the_data(write, tmp_path):
    """Lightning starts the other ranks so: the script again, from the job's output folder."""
    corpus(tmp_path, 0, [2] * 4)
    write(APP, "conf/app.yaml")
    parent = PROGRAM.replace("os, hydra", "os, subprocess, sys, hydra").replace(
        "    before =",
        "    if 'CHILD' not in os.environ:\n"
        "        again = [sys.executable, __file__, 'hydra.run.dir=.', 'hydra.output_subdir=ddp']\n"
        "        return subprocess.run(again, env={**os.environ, 'CHILD': '1'}, check=True)\n"
        "    before =",
    )
    script = tmp_path / write(parent, "app.py")
    subprocess.run(
        [sys.executable, script, "hydra.job.chdir=true", "hydra.run.dir=run"], check=True
    )
    assert len(json.loads((tmp_path / "run/batches.json").read_text())[2]) == 2
