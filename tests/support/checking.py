"""Fixtures that write specs and run commands on them."""

import json
import re
import shlex
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from feedline.cli import main


class Done(NamedTuple):
    code: int
    out: str
    err: str


def workflow():
    """Return the commands of the manual's GitHub workflow."""
    page = (Path(__file__).parents[2] / "docs/guides/ci.md").read_text("utf-8")
    blocks = re.findall(r"(?ms)^```yaml\n(.*?)^```", page)
    [found] = [yaml.safe_load(block) for block in blocks if "jobs:" in block]
    return [shlex.split(step["run"]) for step in found["jobs"]["specs"]["steps"] if "run" in step]


@pytest.fixture
def repo():
    return Path(__file__).parents[2]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file under a fresh working folder, and return its relative path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)

    def write(text, name="spec.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(text, indent=1) if isinstance(text, dict) else text
        data = text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
        path.write_bytes(data)
        return name

    return write


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line in this process. A traceback fails the test."""

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["feedline", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return Done(stopped.value.code, *capsys.readouterr())

    return command


@pytest.fixture
def findings(command):
    """Validate, and return the diagnostics of the JSON report."""

    def findings(*arguments):
        done = command("validate", *arguments, "--format", "json")
        report = json.loads(done.out)
        assert done.code == (not report["ok"])
        return report["diagnostics"]

    return findings
