"""The manual's shell blocks, which a real shell runs as they are written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.commands import invoke
from support.distributed import launcher
from support.exporting import export
from support.helpers import chain, corpus, json_lines
from support.manual import PAGES, blocks, specs
from support.recipes import REPO, prepared
from support.servers import tool

PAGE = {page.stem: page for page in PAGES}
# Each page with a shell block, and the file in tests/ that runs it.
HERE = "release/test_example_commands.py"
RUN_IN = {
    **dict.fromkeys(["README", "ci", "contributing", "fine-tuning", "recipes", "specs"], HERE),
    "storage": HERE,
    "debugging": "release/test_debugging_guide.py",
    "migrating": "integrations/test_megatron_loop.py",
    "planning": "release/test_docs.py",
    "preparing": "release/test_guides.py",
    "tutorial": "release/test_tutorial.py",
}
# torchrun takes its options from these too. They keep it on loopback, and on a free port.
ON_LOOPBACK = {"RDZV_BACKEND": "c10d", "RDZV_ENDPOINT": "127.0.0.1:0", "LOCAL_ADDR": "127.0.0.1"}


def scripts(name):
    return [block.text for block in blocks(PAGE[name], "sh", "bash", "console")]


def shell(script, code=0, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = launcher.environment() | {f"PET_{name}": each for name, each in ON_LOOPBACK.items()}
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        env=env | {"PATH": path, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_page_with_a_shell_block_names_its_test():
    assert {name for name in PAGE if scripts(name)} == RUN_IN.keys()
    for name, file in RUN_IN.items():
        source = (REPO / "tests" / file).read_text("utf-8")
        assert re.search(rf'scripts\("{name}"\)' if file == HERE else rf'["/]{name}\b', source)


@pytest.mark.slow
def test_the_readme_gets_to_batches():
    [script] = scripts("README")
    # .ci/wheel tries the install.
    assert "tokens" in shell(script.removeprefix("pip install .\n"))


@pytest.mark.slow
def test_the_recipes_train_alone_and_under_torchrun_each_from_where_the_last_stopped(hub):
    shutil.copytree(REPO / "pipelines", "pipelines", ignore=shutil.ignore_patterns("data"))
    trying, pretraining, streaming, tokenizing, sharing = scripts("recipes")
    shell(trying)
    # A 25th of the steps shows as much.
    fewer = [
        re.sub(r"(?<=--steps )\d+", lambda steps: str(int(steps[0]) // 25), each)
        for each in (pretraining, streaming)
    ]
    assert re.findall(r"Resuming after step (\d+)", shell("".join(fewer))) == ["4", "8", "4"]
    saved = [torch.load(f"outputs/{name}.pt") for name in ("pretrain", "stream")]
    assert [each["loader"]["position"] for each in saved] == [4 + 2 * 4 + 2, 2 * 4 + 3 * 4]
    hub.publish(Path("pipelines/data/tokenizer"), "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "dropped" in shell(tokenizing, HF_HUB_OFFLINE="0", HF_HOME=str(Path("hub").absolute()))
    assert hub.asked("resolve")
    assert "label" in shell(sharing)


@pytest.mark.slow
def test_the_hydra_tree_trains_plans_and_is_piped_into_validate():
    shutil.copytree(REPO / "configs", "configs")
    [tree], [pipe] = scripts("specs"), scripts("ci")
    assert "loss" in shell(tree)
    assert "Checked 1 spec" in shell(f"cd configs; {pipe}")


@pytest.mark.slow
def test_a_fine_tuning_spec_is_checked_and_shown(tmp_path_factory):
    page, tokenizer = PAGE["fine-tuning"], prepared(tmp_path_factory) / "data/tokenizer"
    spec = re.sub(r"(?<=tokenizer: )[\w./-]+", str(tokenizer), specs(page)[0].text)
    Path("pipeline.yaml").write_text(spec)
    chat = {"messages": [{"role": role, "content": "Lima."} for role in ("user", "assistant")]}
    Path(re.search(r"path: ([\w./]+)", spec)[1]).write_text(json_lines([chat] * 9))
    assert re.search(r"(?s)no faults.*\nlabels +int64 +\[8, 14\]", shell(*scripts("fine-tuning")))


def test_the_cache_is_shown_and_pruned(tmp_path):
    export(tmp_path, chain(corpus(tmp_path, 0, [3] * 5)), "parquet")
    assert "indexes" in shell(*scripts("storage"))


@pytest.mark.slow
def test_jq_finds_the_one_damaged_file_in_a_copy_of_an_export(tmp_path):
    [script] = [each for each in scripts("preparing") if each.startswith("jq ")]
    script = f"cd out; {script.replace('jq', tool('jq'), 1)}"
    export(tmp_path, chain(corpus(tmp_path, 0, [3] * 5)), "megatron", "--rows-per-file", 2)
    assert shell(script).count(": OK") == 6
    damaged = max(Path("out").glob("*.bin"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    assert re.findall(r"(.*): FAILED", shell(script, code=1)) == [damaged.name]


def test_the_bounds_of_the_planning_guide_are_judged():
    assert invoke("init", "demo").returncode == 0
    [expect] = blocks(PAGE["planning"], "yaml")
    spec = Path("demo/pipeline.yaml")
    spec.write_text(spec.read_text().partition("\nexpect:")[0] + f"\n{expect.text}")
    assert invoke("plan", spec).returncode == 0
    done = invoke("plan", spec, "stages.mix.weights.code=9")
    assert done.returncode == 1 and "share" in done.stderr


@pytest.mark.slow
def test_recording_finds_nothing_to_add():
    pytest.importorskip("lightning")
    for name in ("tests", "docs", "src"):
        shutil.copytree(REPO / name, name)
    shell(scripts("contributing")[0].replace(".venv/bin/", ""))
    shell(f"diff -r -x __pycache__ tests/release/released '{REPO}/tests/release/released'")
