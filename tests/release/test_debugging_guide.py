"""The guide's spec, commands and code, run as written."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from support.commands import as_json, invoke

import feedline

PAGE = (Path(__file__).parents[2] / "docs/guides/debugging.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)


def shell(block):
    """Return the result of each feedline command."""
    found = []
    for line in block.splitlines():
        if line.startswith("feedline "):
            found.append(as_json(*shlex.split(line)[1:]))
        else:
            subprocess.run(line, shell=True, check=True)
    return found


def documents(batches):
    text = bytes(
        min(token, 255) for each in batches for token in each["input_ids"].flatten().tolist()
    )
    return text.split(b"\xff")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_spike_is_traced_and_left_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert invoke("init", "demo").returncode == 0
    Path("pipeline.yaml").write_text(*blocks("yaml"))
    (tracing, excluding), (resuming, skipping) = blocks("sh"), blocks("python")

    peeked, places, long = shell(tracing)
    assert long["found"]
    (bad,) = [each for each in peeked["samples"] if each["row"] == places["found"][0]["row"]]
    assert {"step": 10, "rank": 1, **bad} == places["found"][0]
    assert sum(each["span"][0] == 0 for each in places["found"]) == 3

    with feedline.load("pipeline.yaml") as run:
        # Eight steps of two ranks.
        run.seek(16)
        dcp.save({"loader": run}, checkpoint_id="step-8")
        batches = list(run)
    start = batches[5]["input_ids"][bad["at"]][-bad["span"][1] :]
    before = documents(batches)
    (text,) = {each for each in before if each.startswith(bytes(start.tolist()))}

    assert [each["found"] for each in shell(excluding)] == [[]]
    script = {"feedline": feedline, "dcp": dcp}
    exec(resuming, script)
    with script["loader"] as loader:
        state, batches = loader.state_dict(), list(loader)
        # The ends differ, since tokens that fill no last row are dropped.
        kept = [each for each in before if each != text][:-20]
        assert before.count(text) == 3 and documents(batches)[: len(kept)] == kept
        loader.load_state_dict(state)
        exec(skipping, script)
        assert next(iter(loader))["input_ids"].equal(batches[5]["input_ids"])
