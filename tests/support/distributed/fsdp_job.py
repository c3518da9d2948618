"""Train under FSDP, with batches on the device; then again from a checkpoint inside the epoch."""

import os
import sys
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import feedline
from feedline.integrations import check_ranks, gather_state

device, folder = sys.argv[1], Path(sys.argv[2])
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))


def started():
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(4, 2), mesh=mesh)
    return model, feedline.load(folder / "spec.json")


def trained(model, batches):
    optimizer, rows = torch.optim.SGD(model.parameters(), 1e-4), []
    for batch in batches:
        assert batch["x"].device.type == device
        model(batch["x"]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        rows += batch["x"][:, 0].tolist()
    return rows


model, loader = started()
batches = iter(loader)
before = trained(model, islice(batches, 3))
state = gather_state(loader)
dcp.save({"model": model, "loader": loader}, checkpoint_id=folder / "step")
after = trained(model, batches)

resumed, loader = started()
dcp.load({"model": resumed, "loader": loader}, checkpoint_id=folder / "step")
check_ranks(loader)
assert gather_state(loader) == state
assert trained(resumed, loader) == after
assert torch.equal(resumed.weight.full_tensor(), model.weight.full_tensor())
(folder / f"rows-{dist.get_rank()}").write_text(repr(before + after))
# Kept, or gloo's thread frees its tensors while Python ends, which aborts the process.
last = dist.barrier(async_op=True)
last.wait()
dist.destroy_process_group()
