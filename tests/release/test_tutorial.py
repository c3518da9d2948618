"""The tutorial, followed from top to bottom in an empty folder."""

import re
import runpy
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from support.commands import invoke
from support.manual import blocks
from support.recipes import REPO


def test_the_tutorial_works_as_written(tmp_path, monkeypatch, capsys, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.chdir(tmp_path)
    runs = []
    for block in blocks(REPO / "docs/tutorial.md", "sh", "python", "yaml"):
        if block.language != "sh":
            Path(re.match(r"# (\S+)\n", block.text)[1]).write_text(block.text)
            continue
        for line in block.text.splitlines():
            # Feedline's commands and the script run in this process, which has torch already.
            match shlex.split(line):
                case ["pip", "install", "."]:
                    pass
                case ["feedline", *words]:
                    done = invoke(*words)
                    assert done.returncode == 0 and "warning" not in done.stdout + done.stderr, done
                case ["python", "train.py", steps]:
                    monkeypatch.setattr(sys, "argv", ["train.py", steps])
                    runpy.run_path("train.py")["loader"].close()
                    runs.append(re.findall(r"step (\d+): loss (\S+)", capsys.readouterr().out))
                case _:
                    line = re.sub("^python", shlex.quote(sys.executable), line)
                    subprocess.run(line, shell=True, check=True)

    first, resumed, unbroken = runs
    assert [int(step) for step, _ in resumed] == [125, 150, 175, 200]
    assert first + resumed == unbroken
    assert float(unbroken[-1][1]) < 0.8 * float(unbroken[0][1])
