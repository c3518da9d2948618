"""Validation works with only the packages that the hook and the workflow install."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import yaml
from support.checking import workflow
from support.helpers import corpus
from support.manual import blocks

from feedline.contract import registry

REPO = Path(__file__).parents[2]
[HOOK] = yaml.safe_load((REPO / ".pre-commit-hooks.yaml").read_text())

# An import that is tried and does without is allowed, so the others are made to look absent.
WITHOUT = """
import sys
absent = set(sys.argv.pop(1).split())

class Absent:
    def find_spec(self, name, path=None, target=None):
        if name in absent:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Absent())
from feedline.cli import main
main()
"""

# A value for each required option of a type that has no example of its own.
REQUIRED = {"path": "data", "target": "my:data", "fn": "my:function", "field": "text"}
REQUIRED |= {"tokenizer": "tokenizer.json", "other": "notes"}


def canonical(requirement):
    return re.split(r"[=<>]", requirement)[0].lower().replace("_", "-")


def spec_of_every_stage():
    stages = {}
    for name in registry.names():
        stage = registry.lookup(name)
        if not stage.__module__.startswith("feedline.stages."):
            continue
        fields = stage.Config.model_fields
        for at, example in enumerate(stage.examples):
            own = {k: v for k, v in REQUIRED.items() if k in fields and fields[k].is_required()}
            own |= {"inputs": ["rows"]} if "inputs" in fields else {}
            own |= {"input": "rows"} if "input" in fields else {}
            if "input" in fields and "samples" not in stage.accepts:
                own["input"] = "batches"
            stages[f"{name}{at}"] = {"type": name, **own, **example}
    stages["batches"] = {"type": "batch", "input": "rows", "size": 2}
    stages["notes"] = {"type": "jsonl", "path": "notes"}
    return {"stages": {"rows": {"type": "jsonl", "path": "rows"}, **stages}}


def check_everything(feedline, write):
    spec = write(spec_of_every_stage())
    done = subprocess.run(
        [*feedline, "validate", spec, REPO / "pipelines", "+vars.x=[1]", "--format", "json"],
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    report = json.loads(done.stdout)
    assert [each for each in report["diagnostics"] if each["severity"] == "error"] == []
    assert len(report["files"][0]["outputs"]) > 30
    subprocess.run([*feedline, *workflow()[-1][1:]], cwd=REPO, check=True)


def test_no_built_in_stage_needs_more_than_the_hooks_packages_to_be_validated(write):
    allowed = {"feedline", *map(canonical, HOOK["additional_dependencies"])}
    owners = packages_distributions()
    absent = [name for name in owners if allowed.isdisjoint(map(canonical, owners[name]))]
    assert {"torch", "numba", "pyarrow", "PIL", "fsspec"} <= set(absent)
    light = [sys.executable, "-c", WITHOUT, " ".join(absent)]
    check_everything(light, write)
    subprocess.run([*light, "schema"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([*light, "--help"], check=True, stdout=subprocess.DEVNULL)
    corpus(Path.cwd(), 0, [3] * 4)
    spec = write("stages: {web: {type: megatron, path: corpus0, shuffle: true}}")
    for words in (["run"], ["plan"], ["validate", "--data"]):
        done = subprocess.run([*light, *words, spec], capture_output=True, text=True)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
        assert "pip install feedline" in done.stderr


def test_the_hook_and_the_workflow_run_commands_that_fail_on_a_fault(write, command):
    for line in ([*shlex.split(HOOK["entry"]), *HOOK["args"]], workflow()[-1]):
        assert line[0] == "feedline"
        under = "data:\n  " * ("--key" in line)
        write(under + "stages: {web: {type: megatron, path: web}}", "configs/spec.yaml")
        assert command(*line[1:]).code == 0
        write(under + "stages: {web: {type: megatron}}", "configs/spec.yaml")
        assert command(*line[1:]).code == 1


def by_workflow(folder, write):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    for line in workflow()[:-1]:
        words = ["." if "git+" in word else word for word in line[1:]]
        subprocess.run([*pip, *words, "--quiet", "--no-compile"], cwd=REPO, check=True)
    return folder


def by_hook(folder, write):
    """Follow the manual in a user's repository, where git then refuses a faulty spec."""
    pytest.importorskip("pre_commit")
    ours, theirs = folder / "feedline", Path("theirs")
    env = {name: each for name, each in os.environ.items() if not name.startswith("GIT_")}
    env |= {"PRE_COMMIT_HOME": str(folder / "hooks"), "GIT_CONFIG_GLOBAL": os.devnull}

    def commit(at):
        git = ["git", "-C", at, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-m", "Test"]):
            done = subprocess.run([*git, *words], env=env, capture_output=True, text=True)
        return done

    shutil.copytree(REPO / "src", ours / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".pre-commit-hooks.yaml"):
        shutil.copy(REPO / name, ours)
    assert commit(ours).returncode == 0
    revision = subprocess.check_output(["git", "-C", ours, "rev-parse", "HEAD"], env=env, text=True)
    [config] = [b.text for b in blocks(REPO / "docs/guides/ci.md", "yaml") if "repos:" in b.text]
    config = config.replace("https://github.com/OWNER/feedline", str(ours))
    shutil.copytree(REPO / "configs", theirs / "configs")
    assert commit(theirs).returncode == 0
    write(config.replace("COMMIT", revision.strip()), "theirs/.pre-commit-config.yaml")
    subprocess.run([sys.executable, "-m", "pre_commit", "install"], cwd=theirs, env=env, check=True)
    assert re.search(r"feedline validate\.+Passed", (done := commit(theirs)).stderr), done.stderr
    write("# @package data.stages.mix\nweights: {cdoe: 1}", "theirs/configs/mixture/typo.yaml")
    assert (done := commit(theirs)).returncode == 1 and "mixture/typo.yaml:2" in done.stderr
    [installed] = folder.glob("hooks/repo*/py_env-*")
    return installed


@pytest.mark.slow
@pytest.mark.parametrize("install", [by_hook, by_workflow])
def test_the_install_works_in_a_new_environment_and_leaves_torch_out(install, write, tmp_path):
    folder = install(tmp_path / "env", write)
    assert not [*folder.glob("lib/*/site-packages/torch*"), *folder.glob("lib/*/*/numba*")]
    check_everything([folder / "bin/feedline"], write)
