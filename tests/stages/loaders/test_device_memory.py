"""Memory stays within its budgets, measured on the CPU, where the same tensors are made."""

import sys
import weakref

import numpy as np
import pytest
import torch
from support.devices import arrays, on
from support.helpers import chain, plain, run, write_megatron
from torch.utils._python_dispatch import TorchDispatchMode

import feedline
from feedline.batching.delivery import Delivery
from feedline.runner import prefetch
from feedline.stages.loaders import _resident

FILE = 400 * (8 * 4 + 8)  # The matrix, and its last column as labels.


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made on this thread held at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {each.untyped_storage() for each in args if torch.is_tensor(each)}
        if torch.is_tensor(result) and (storage := result.untyped_storage()) not in given:
            self.alive[storage] = storage.nbytes()
            self.most = max(self.most, sum(self.alive.values()))
        return result


@pytest.fixture
def mirrors(monkeypatch):
    """For each set of files that is put on the device: how many it has, and how many are new."""
    seen, make = [], _resident._Mirror.__init__

    def noted(self, runs, held, old, device):
        make(self, runs, held, old, device)
        new = held & (old.places < 0) if old else held
        seen.append((self.bytes / FILE, runs.bytes[new].sum() / FILE))

    monkeypatch.setattr(_resident._Mirror, "__init__", noted)
    return seen


def shards(folder, groups, blocks, *stages, **runner):
    for group in groups:
        for first in range(0, 400 * 16, 400):
            matrix = np.random.default_rng(first).integers(0, 99, (400, 8)).astype(np.float32)
            np.save(folder / f"{group}_{first}-{first + 399}.npy", matrix)
    source = {"type": "tensor_shards", "path": str(folder), "shuffle": {"blocks": blocks}}
    return chain(source, *stages, runner={"workers": 0, **runner})


GROUPED = {"type": "group_batch", "key": "group", "size": 100, "within_file": True}


@pytest.mark.parametrize(
    ("groups", "blocks", "stages", "most"),
    [
        ("a", 1, [GROUPED], 2),
        ("a", 4, [GROUPED], 8),
        ("abc", 1, [GROUPED], 6),
        ("a", 1, [GROUPED, {"type": "shuffle", "window": 12}], 5),
    ],
    ids=["one file", "four files", "three groups", "a window"],
)
def test_shards_keep_only_the_open_files_in_every_epoch(
    tmp_path, mirrors, groups, blocks, stages, most
):
    spec = shards(tmp_path, groups, blocks, *stages)
    with feedline.load(on("cpu", spec, resident="shard")) as loader, feedline.load(spec) as host:
        for _ in range(2):
            assert plain(list(loader)) == plain(list(host))
    assert max(held for held, _ in mirrors) <= most
    assert sum(new for _, new in mirrors) <= 1.5 * 2 * 16 * len(groups), "files are sent too often"


def test_batches_that_need_more_files_than_fit_are_copied(tmp_path, mirrors):
    spec = shards(tmp_path, "a", 1, {"type": "group_batch", "key": "group", "size": 64})
    assert run(on("cpu", spec, resident="shard", memory_limit=FILE)) == run(spec)
    assert {round(held) for held, _ in mirrors} == {1}


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_forming_a_padded_batch_takes_about_as_much_again(tmp_path, dtype):
    documents = [np.arange(30_000 + 50 * row) % 251 for row in range(64)]
    collate = {"type": "collate", "dtypes": {"input_ids": dtype, "attention_mask": dtype}}
    source = write_megatron(tmp_path / "ids", documents, "uint8")
    spec = chain(source, {"type": "batch", "size": 32}, collate, runner={"workers": 0})
    batches = iter(feedline.load(on("cpu", spec, resident="all"), ["runner.prefetch=1"]))
    next(batches)
    with Peak() as peak:
        batch = next(batches)
    size = sum(each.nbytes for each in batch.values())
    assert size <= peak.most <= 2 * size
    expected = list(feedline.load(spec))[1]
    assert all(torch.equal(batch[key], expected[key]) for key in expected)


def enlarged(samples):
    return {"image": torch.stack([each["image"] for each in samples]).float()}


@pytest.mark.parametrize("way", ["normalize", "function", "function, on a device"])
def test_a_block_is_sized_by_its_finished_batches(tmp_path, monkeypatch, way):
    monkeypatch.setitem(sys.modules, "budgets", sys.modules[__name__])
    budget, blocks, learn = 8 * 4 * 4096 * 4, [], prefetch.Pace.learn
    monkeypatch.setattr(Delivery, "block_bytes", budget)

    def noted(self, fetched, seconds, size):
        blocks.append(len(fetched.batches))
        learn(self, fetched, 0, size)  # As on a machine so quick that only memory limits it.

    monkeypatch.setattr(prefetch.Pace, "learn", noted)
    source = arrays(tmp_path, image=np.zeros((400, 1, 64, 64), np.uint8))
    stages = [source, {"type": "batch", "size": 4}, {"type": "collate", "fn": "budgets:enlarged"}]
    spec = chain(*stages[: 2 if way == "normalize" else 3], runner={"workers": 0})
    if way == "normalize":
        spec = on("cpu", spec, normalize={"mean": [0.5], "std": [0.5]})
    elif way != "function":
        spec = on("cpu", spec, resident="all")
    assert {batch["image"].nbytes for batch in feedline.load(spec)} == {budget // 8}
    assert max(blocks) in (7, 8)
