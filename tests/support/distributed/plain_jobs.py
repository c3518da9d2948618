"""What the ranks of `test_real_ranks.py` run."""

import copy
import os
import pickle
import random
import warnings

import torch
import torch._dynamo  # DDP imports it; here that is done once, and not in every rank.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.distributed.launcher import specs_in
from support.distributed.pipelines import Probe, ids
from support.helpers import plain

import feedline
from feedline.integrations import check_ranks, gather_state


def steps(spec, group=None):
    """Train one epoch. DDP would hang or fail unless all ranks took the same number of steps."""
    model = torch.nn.parallel.DistributedDataParallel(Probe(), process_group=group)
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), []
    with feedline.load(spec, group=group) as loader:
        check_ranks(loader, group)
        length = len(loader)
        for batch in loader:
            optimizer.zero_grad()
            model(batch["input_ids"]).backward()
            optimizer.step()
            batches.append(plain(batch))
        stats, state = loader.stats(), loader.state_dict()
    weights = model.module.weight.tolist()
    return {
        "batches": batches,
        "length": length,
        "weights": weights,
        "stats": stats,
        "state": state,
    }


def complaint(loader, group=None):
    try:
        with loader:
            check_ranks(loader, group)
    except feedline.StateError as error:
        return str(error)
    return None


def disagreements(specs):
    spec, odd = specs["bucketed"], dist.get_rank() == 1
    other, moved = copy.deepcopy(spec), feedline.load(spec)
    mix = {"type": "blend", "weights": {"s0": 1}}
    steered = feedline.load({"stages": {"s0": spec["stages"]["s0"], "mix": mix}})
    if odd:
        steered.set_weights("mix", {"s0": 2})
        other["stages"]["s0"] = specs["five"]["stages"]["s0"] | {"shuffle": True}
        moved.seek(2)
    return {
        "steered": complaint(steered),
        "options": complaint(feedline.load(spec, ["seed=5", "stages.s2.budget=50"] * odd)),
        "transform": complaint(
            feedline.load(specs["skipped"], ["stages.s1.fn=builtins:dict"] * odd)
        ),
        "data": complaint(feedline.load(other)),
        "position": complaint(moved),
        "shares": complaint(feedline.load(spec, rank=0, world_size=1)),
        "workers": complaint(feedline.load(spec, [f"runner.workers={dist.get_rank()}"])),
    }


class Noisy(list):
    def __getitem__(self, row):
        return {**super().__getitem__(row), "noise": random.SystemRandom().random()}


SPLITTING = ("list", "noisy", "iterable")
ONCE = iter([{"n": n} for n in range(24)])


def own_data(kind, split):
    share = range(24)[dist.get_rank() :: dist.get_world_size()] if split else range(24)
    samples = [{"n": n, "kind": kind} for n in share]
    return {"list": samples, "noisy": Noisy(samples), "iterable": iter(samples), "once": ONCE}[kind]


def own_splits(kind, split):
    source = {"type": "python", "target": f"{__name__}:own_data", "args": [kind, split]}
    with feedline.load({"stages": {"own": source}}) as loader:
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            check_ranks(loader)
        return {"told": [str(each.message) for each in told], "rows": [s["n"] for s in loader]}


def lanes_loop(folder, start=None):
    """Two epochs with twelve batches in an update, saved after the first unless it resumes."""
    model, trained, each = Probe(), [], 12 // dist.get_world_size()
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), feedline.load(laned_in(folder))
    if start == "one file":
        saved = torch.load(folder / "lanes.pt")
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    elif start:
        dcp.load({"model": model, "loader": loader}, checkpoint_id=folder / "lanes")
    check_ranks(loader)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(loader.epoch, 2):
        for batch in loader:
            trained.append(ids(batch))
            (parallel(batch["input_ids"]) / each).backward()
            if len(trained) % each == 0:
                optimizer.step()
                optimizer.zero_grad()
            if len(trained) == each and not start:
                dcp.save({"model": model, "loader": loader}, checkpoint_id=folder / "lanes")
                saved = {"model": model.state_dict(), "loader": gather_state(loader)}
                if loader.rank == 0:
                    torch.save(saved, folder / "lanes.pt")
    return {"trained": trained, "weights": model.weight.tolist()}


def laned_in(folder):
    return specs_in(folder)["lanes"]


def lanes(folder):
    if dist.get_world_size() == 2:
        return {"unbroken": lanes_loop(folder)}
    spec, rank = laned_in(folder), dist.get_rank()
    with feedline.load(spec) as loader:
        loader.seek(rank == 1)
        try:
            found = {"apart": gather_state(loader)}
        except feedline.StateError as error:
            found = {"apart": str(error)}
    # The same edit at another step leaves all equal but the lanes.
    with feedline.load(spec, rank=0, world_size=1) as before:
        before.seek(12 if rank == 0 else 6)
        with feedline.load(spec, ["stages.s4.size=3"], rank=0, world_size=1) as edited:
            edited.load_state_dict(before.state_dict(), allow_changes=True)
            edited.seek(24)
            loader = feedline.load(spec, ["stages.s4.size=3"])
            loader.load_state_dict(edited.state_dict())
    found["diverged"] = complaint(loader)
    if dist.get_world_size() == 3:
        found |= {start: lanes_loop(folder, start) for start in ("one file", "distributed")}
    return found


def made_early(spec):
    """Return loaders as other launchers would have them made, before there is a group."""
    rank, size = os.environ["RANK"], os.environ["WORLD_SIZE"]
    launchers = {
        "spawn": {},
        "srun": {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": size},
        "srun, then spawn": {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "5"},
    }
    loaders = {}
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    for name, variables in launchers.items():
        os.environ.update(variables)
        loaders[name] = feedline.load(spec)
        for each in variables:
            del os.environ[each]
    loaders["sent to the ranks"] = pickle.loads(pickle.dumps(loaders["spawn"]))
    loaders["begun"] = iter(feedline.load(spec))
    next(loaders["begun"])
    loaders["alone"] = feedline.load(spec, rank=0, world_size=1)
    os.environ.update(RANK=rank, WORLD_SIZE=size)
    return loaders


def outcome(loader):
    try:
        return list(map(plain, loader))
    except RuntimeError as error:
        return str(error)


def epoch(folder):
    early = made_early(specs_in(folder)["bucketed"])
    dist.init_process_group("gloo")
    found = {name: steps(spec) for name, spec in specs_in(folder).items() if name != "lanes"}
    found["lanes"] = lanes(folder)
    found["early"] = {name: outcome(loader) for name, loader in early.items()}
    found["disagreements"] = disagreements(specs_in(folder))
    found["whole"] = {kind: own_splits(kind, False) for kind in (*SPLITTING, "once")}
    found["split"] = {kind: own_splits(kind, True) for kind in SPLITTING}
    if dist.get_world_size() == 4:
        from torch.distributed.device_mesh import init_device_mesh

        # Ranks 0 and 1 are one copy of a model, so those that share data are not neighbours.
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))["data"]
        found["subgroup"] = steps(specs_in(folder)["bucketed"], mesh.get_group())
        with feedline.load(specs_in(folder)["bucketed"], group=mesh) as loader:
            check_ranks(loader, mesh)
            found["mesh"] = list(map(plain, loader))
        with feedline.load(specs_in(folder)["lanes"], group=mesh) as loader:
            loader.seek(5)
            found["lanes"]["mesh"] = gather_state(loader, mesh)
    checkpoints = resume if (folder / "saved").exists() else save
    return {**found, "checkpoints": checkpoints(folder)}


def loop(folder, start=None, saving=False):
    """Two epochs of a plain loop, which may save at every point or start from one."""
    model = Probe()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader, batches = feedline.load(specs_in(folder)["padded"]), []
    if start and start.suffix:
        saved = torch.load(start)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
    elif start:
        dcp.load({"model": model, "loader": loader}, checkpoint_id=start)
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    def checkpoint(name):
        if saving:
            dcp.save({"model": model, "loader": loader}, checkpoint_id=folder / "saved" / name)
        if saving and dist.get_rank() == 0:
            state = {"model": model.state_dict(), "loader": loader.state_dict()}
            torch.save(state, folder / "saved" / f"{name}.pt")

    for number in range(loader.epoch, 2):
        loader.set_epoch(number)
        for step, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            parallel(batch["input_ids"]).backward()
            optimizer.step()
            batches.append(None if batch["is_filler"].all() else ids(batch))
            if step in (3, len(loader)):
                checkpoint(f"{number}-{'middle' if step == 3 else 'last'}")
        checkpoint(f"{number}-end")
    return {"batches": batches, "weights": model.weight.tolist()}


def save(folder):
    dist.barrier()
    unbroken = loop(folder, saving=True)
    dist.barrier()
    return {"unbroken": unbroken, **resume(folder)}


def resume(folder):
    return {each.name: loop(folder, each) for each in sorted((folder / "saved").iterdir())}
