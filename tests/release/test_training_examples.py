"""The manual's examples that need a model, run as written around a tiny one."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.helpers import write_megatron

DOCS = Path(__file__).parents[2] / "docs"
SPEC = """
stages:
  code: {type: megatron, path: corpus, slice: [0, 0.5], shuffle: true}
  prose: {type: megatron, path: corpus, slice: [0.5, 0.75]}
  mix: {type: blend, weights: {code: 2, prose: 1}, on_exhausted: continue}
  batches: {type: batch, input: mix, size: 4}
  train: {type: collate, input: batches, labels: copy}
  held: {type: megatron, path: corpus, slice: [0.75, 1]}
  checked: {type: batch, input: held, size: 4}
  val: {type: collate, input: checked, labels: copy}
output: train
runner: {outputs: {val: {uneven: pad}}}
"""
ON_DEVICE = re.sub(
    r"(?m)^  (train|val): (.*)$", r"  \1_host: \2\n  \1: {type: to_device, input: \1_host}", SPEC
)
START = """
import os, hydra, lightning, torch, transformers, feedline
config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
model = transformers.GPT2LMHeadModel(config).to(os.environ["DEVICE"])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
state = feedline.load("pipeline.yaml").state_dict()
checkpoint = {"loader": state}

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, batch):
        return self.model(**batch).loss
    def validation_step(self, batch):
        pass
    def configure_optimizers(self):
        return optimizer

module = Module()
"""
LEAVE_GROUP = """
torch.distributed.destroy_process_group()
for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
    del os.environ[name]
"""


def blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```$", next(DOCS.rglob(f"{page}.md")).read_text())


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_examples_for_trainers_ranks_and_hydra_run(tmp_path, device):
    write_megatron(tmp_path / "corpus", [[row % 15 + 1] * 5 for row in range(32)])
    (tmp_path / "pipeline.yaml").write_text(SPEC if device == "cpu" else ON_DEVICE)
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf" / "config.yaml").write_text("data:" + SPEC.replace("\n", "\n  "))
    plain, saving, editing, module, accelerated, trainer, flat = blocks("trainers")
    parts = [
        *(START, plain, "assert loader.epoch == 3", saving, editing),
        *(*blocks("distributed"), "assert count == 8", LEAVE_GROUP),
        *(module, "assert trainer.global_step == 18"),
        *(accelerated, "assert loader.epoch == 3"),
        *(trainer, "assert trainer.state.global_step == 18"),
        *("batch = next(iter(loader))", flat, "assert loss > 0"),
        *(*blocks("specs"), "main()"),
    ]
    (tmp_path / "examples.py").write_text("\n".join(parts))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    group = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    quiet = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    chosen = {"DEVICE": device, "CUDA_VISIBLE_DEVICES": "" if device == "cpu" else "0"}
    done = subprocess.run(
        [sys.executable, "examples.py"],
        cwd=tmp_path,
        env={**os.environ, **group, **quiet, **chosen},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
