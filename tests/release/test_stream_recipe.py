"""pipelines/stream.yaml trains from a server, through a kill and a change of ranks."""

import runpy
import shutil
from itertools import islice

import pytest
import torch
from support.distributed import launcher
from support.recipes import prepared

import feedline

KILLED = """
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)
register_optimizer_step_post_hook(
    lambda *_: next(steps) == 5 and os.kill(os.getpid(), signal.SIGKILL)
)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_killed_on_two_ranks_it_goes_on_with_three_to_the_unbroken_runs_model(
    tmp_path_factory, tmp_path, web
):
    folder, checkpoint = prepared(tmp_path_factory), tmp_path / "run.pt"
    shutil.copytree(folder / "data/crawl", web.folder / "crawl")
    (tmp_path / "killed.py").write_text(KILLED)
    script = [folder / "pretrain.py", f"--spec={folder}/stream.yaml", f"vars.base={web.url}/crawl"]
    script += [f"--checkpoint={checkpoint}", "--steps=7", "--every=2"]

    with pytest.raises(AssertionError, match="SIGKILL"):
        launcher.torchrun(2, tmp_path, tmp_path / "killed.py", *script)
    assert "Resuming after step 4" in launcher.torchrun(3, tmp_path, *script)
    assert any("train-" in each.path for each in web.gets)

    # One process, from the disk, with the same batches in each step.
    parts = runpy.run_path(str(folder / "pretrain.py"))
    torch.manual_seed(0)
    model = parts["Model"](260)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with feedline.load(folder / "stream.yaml", output="lanes") as loader:
        batches = iter(loader)
        for ranks in [2] * 4 + [3] * 3:
            for batch in islice(batches, ranks):
                (parts["token_losses"](model, batch).mean() / ranks).backward()
            optimizer.step()
            optimizer.zero_grad()
    saved = torch.load(checkpoint, weights_only=True)
    assert saved["loader"]["position"] == 17
    torch.testing.assert_close(saved["model"], model.state_dict(), atol=2e-4, rtol=0)
