"""The `configs/` tree, on the command line and inside a real Hydra program."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.helpers import corpus, run

import feedline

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


def choices(configs):
    groups = ("data", "mixture", "batching")
    options = [[f"{g}={file.stem}" for file in sorted((configs / g).iterdir())] for g in groups]
    return list(itertools.product(*options))


def test_every_choice_and_experiment_runs_on_the_demo_data(configs, command):
    assert command("init", "demo").code == 0
    assert len(choices(configs)) == 27
    for choice in choices(configs):
        assert command("validate", configs / "train.yaml", *choice, "--strict").code == 0, choice
    # Between them, these three hold every option of every group.
    for choice in choices(configs)[::13]:
        with feedline.load(configs / "train.yaml", [*choice, "vars.steps=2"]) as loader:
            assert [batch["input_ids"].ndim for batch in loader] == [2, 2], choice
            assert len(loader.sources) == 1 + ("data=both" in choice)
    for experiment in (configs / "experiment").iterdir():
        done = command("validate", experiment, "--data", "--strict")
        assert done.code == 0, done.out


def test_hydra_composes_the_tree_as_feedline_does(configs, command):
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    names = [f"experiment/{file.stem}" for file in (configs / "experiment").iterdir()]
    for name, overrides in [("train", choices(configs)[-1]), *((name, ()) for name in names)]:
        done = command("validate", f"configs/{name}.yaml", *overrides, "--show", "--format", "json")
        with initialize_config_dir(str(configs.absolute()), version_base="1.3"):
            theirs = compose(name, list(overrides))
        ours = json.loads(done.out)["files"][0]["resolved"]
        assert ours["stages"] == OmegaConf.to_container(theirs.stages, resolve=True)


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
