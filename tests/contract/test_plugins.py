"""Stages from an installed package, and from `plugins:`. Each run is a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from support.helpers import cli, corpus

SPEC = """
stages:
  a: {type: squares, count: 6}
  b: {type: squares, count: 2}
  c: {type: squares, count: 3}
  turned: {type: backwards, input: a, window: 3}
  moved: {type: offset, input: b, by: 100}
  both: {type: last_first, inputs: [turned, moved], on_exhausted: continue}
  all: {type: leaning, inputs: [both, c], on_exhausted: continue}
  batches: {type: growing, input: all}
  out: {type: on_host, input: batches}
"""

PROGRAM = """
import json, feedline
from feedline.testing import check_stage

values = lambda loader: [batch["value"].tolist() for batch in loader]
whole = values(feedline.load("spec.yaml"))
for stop in range(len(whole) + 1):
    first, second = feedline.load("spec.yaml"), feedline.load("spec.yaml")
    seen = [batch["value"].tolist() for _, batch in zip(range(stop), first)]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert seen + values(second) == whole, stop
check_stage("squares", {"count": 9})
print(json.dumps(whole))
"""

LOCAL = """
import feedline
print("loading")

@feedline.register("{name}")
class Local(feedline.Stage):
    '''Passes items on.'''
    def describe(self):
        return {stream}
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process for which the example package is installed."""
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(Path(__file__).parent / "plugin_package", folder / "source")
    flags = ["--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    install = [sys.executable, "-m", "pip", "install", *flags, "--target", folder / "site"]
    subprocess.run([*install, folder / "source"], check=True)
    return lambda: {**os.environ, "PYTHONPATH": str(folder / "site")}


def report(*arguments, **options):
    found = json.loads(cli("validate", *arguments, "--format", "json", **options).stdout)
    return {each["specs"][0]: each for each in found["diagnostics"]}


def local(write, folder, name, stream="self.inputs[0].stream"):
    write(LOCAL.format(name=name, stream=stream), f"{folder}/my_stages.py")


def using(name, *plugins):
    stages = {"a": {"type": "megatron", "path": "a"}, "b": {"type": name, "input": "a"}}
    return {"plugins": plugins, "stages": stages}


def test_installed_stages_of_every_kind_run_and_resume(write, installed):
    write(SPEC)
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=installed())
    assert json.loads(output) == [[100], [101, 0], [4, 1, 1], [0, 25, 4, 16], [9]]


def test_they_are_validated_and_a_broken_one_breaks_only_its_users(write, installed):
    write(SPEC, "sound.yaml"), write(using("shuffle"), "built_in.yaml")
    write(SPEC.replace("window", "windw"), "option.yaml")
    write(SPEC.replace("type: growing", "type: groving"), "type.yaml")
    write(SPEC.replace("type: on_host", "type: growing"), "level.yaml")
    write(using("broken"), "broken.yaml")
    found = report(".", env=installed())
    assert {file: each["code"] for file, each in found.items()} == {
        "option.yaml": "unknown-option",
        "type.yaml": "unknown-type",
        "level.yaml": "wrong-level",
        "broken.yaml": "bad-plugin",
    }
    assert 'did you mean "growing"?' in found["type.yaml"]["help"]
    assert "a_library_that_is_not_installed" in found["broken.yaml"]["message"]


def test_they_are_in_the_reference_and_the_schema(write, installed):
    local(write, ".", "mine")
    page = cli("stages", "--format", "markdown", "--plugin", "my_stages", env=installed())
    assert page.stdout.startswith("# Stage reference")
    assert "### mine\n\nPasses items on." in page.stdout
    assert "| `window` | integer > 0 | `4` | Items reversed together. |" in page.stdout
    assert 'warning: the plugin for type "broken" is broken' in page.stderr

    schema = json.loads(cli("schema", "--plugin", "my_stages", env=installed()).stdout)
    validator = jsonschema.Draft7Validator(schema)
    validator.validate(yaml.safe_load(SPEC))
    validator.validate(json.loads(json.dumps(using("mine"))))
    assert not validator.is_valid(yaml.safe_load(SPEC.replace("count: 6", "count: 0")))


def test_one_specs_plugins_do_nothing_for_or_to_the_next(write):
    for folder, name in [("one", "first"), ("two", "second")]:
        local(write, folder, name)
        write(using(name, "my_stages"), f"{folder}/spec.yaml")
    write(using("first"), "z/forgot.yaml")
    write("import sys; sys.exit(3)", "exits/my_stages.py")
    write("import os; os._exit(0)", "dies/my_stages.py")
    write("def (", "syntax/my_stages.py")
    local(write, "taken", "batch"), local(write, "crash", "first", "1 / 0")
    for folder in ("exits", "dies", "syntax", "taken", "crash"):
        write(using("first", "my_stages"), f"{folder}/spec.yaml")
    messages = {file: each["message"] for file, each in report(".").items()}
    for file, words in {
        "z/forgot.yaml": 'unknown type "first"',
        "exits/spec.yaml": "SystemExit: 3",
        "dies/spec.yaml": "died",
        "syntax/spec.yaml": "SyntaxError",
        "taken/spec.yaml": '"batch" is already taken',
        "crash/spec.yaml": "failed in its own code: ZeroDivisionError",
    }.items():
        assert words in messages.pop(file)
    assert not messages


def test_a_plugin_that_fails_on_opening_is_a_finding_with_its_line(write, tmp_path):
    local(write, ".", "late", "self.inputs[0].stream\n    def open(self): {}['lost']")
    spec = using("late", "my_stages")
    spec["stages"]["a"] = corpus(tmp_path, 0, [1])
    found = report(write(spec), "--data")["spec.yaml"]
    assert (found["code"], found["key"]) == ("bad-plugin", "stages.b.type")
    assert found["help"].endswith("my_stages.py:9")
