"""FSDP and its checkpoints: with gloo on the CPU, and with NCCL on up to two GPUs."""

import json

import numpy as np
import pytest
import torch
from support.devices import arrays, on
from support.distributed import launcher
from support.helpers import chain


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_resumed_job_ends_with_the_same_weights_and_sees_each_row_once(tmp_path, device):
    source = arrays(tmp_path, x=np.arange(48, dtype=np.float32)[:, None].repeat(4, 1))
    spec = on(device, chain(source, {"type": "batch", "size": 3}))
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    ranks = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    launcher.python(
        *("-m", "torch.distributed.run", *launcher.options(ranks, tmp_path)),
        *("-m", "support.distributed.fsdp_job", device, tmp_path),
        CUDA_VISIBLE_DEVICES=",".join(map(str, range(ranks * (device == "cuda")))),
        NCCL_SOCKET_IFNAME="lo",
    )
    shares = [json.loads((tmp_path / f"rows-{rank}").read_text()) for rank in range(ranks)]
    assert sorted(row for share in shares for row in share) == list(range(48))
