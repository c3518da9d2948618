import collections
import gc
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from support.devices import arrays, on
from support.graphs import RandomGraph
from support.helpers import chain, plain, table, write_megatron

import feedline

BATCH = {"type": "batch", "size": 4}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def described(batch):
    return {key: (getattr(each, "dtype", None), plain(each)) for key, each in batch.items()}


def assert_same_as_host(spec, device, **options):
    loader = feedline.load(on(device, spec, **options))
    given = list(loader)
    assert [described(each) for each in given] == [described(each) for each in feedline.load(spec)]
    tensors = [each for batch in given for each in batch.values() if torch.is_tensor(each)]
    assert {each.device.type for each in tensors} == {device}
    return loader


@pytest.mark.parametrize("seed", range(15))
def test_resident_data_gives_the_hosts_batches_on_random_graphs(tmp_path, device, seed):
    assert_same_as_host(RandomGraph(tmp_path, seed).spec, device, resident="all")


@pytest.mark.parametrize("options", [{}, {"resident": "all"}], ids=str)
def test_every_type_comes_through(tmp_path, device, options):
    draw = np.random.default_rng(0)
    kinds = [
        "bool",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "int64",
        "float16",
        "float64",
    ]
    columns = {
        kind: draw.integers(-(2**40), 2**40, (30, 3))
        .astype("int8" if "f" in kind else kind)
        .astype(kind)
        for kind in kinds
    }
    image = draw.integers(0, 256, (30, 3, 2, 2)).astype(np.uint8)
    spec = chain(arrays(tmp_path, **columns, image=image, one=draw.random(30)), BATCH)
    normalize = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3]}
    for host, given in zip(
        feedline.load(spec),
        feedline.load(on(device, spec, normalize=normalize, **options)),
        strict=True,
    ):
        mean, std = torch.tensor(list(normalize.values()))[..., None, None]
        assert torch.allclose(
            given.pop("image").cpu(), (host.pop("image") / 255 - mean) / std, atol=1e-5
        )
        assert described(given) == described(host)


@pytest.mark.parametrize(
    "stages",
    [
        [{"type": "pack", "length": 6, "eos": 70_000, "overlap": 1}, BATCH],
        [{"type": "pack", "length": 9, "method": "best_fit", "boundaries": "rows"}, BATCH],
        [{"type": "pack", "length": 9, "method": "best_fit", "boundaries": "flat"}, BATCH],
        [{"type": "bucketize", "budget": 20}],
    ],
    ids=range(4),
)
def test_narrow_ids_labels_and_masks_are_formed_on_the_device(tmp_path, device, stages):
    documents = [[65_535 - row] * (row % 7 + 1) for row in range(40)]
    paths = [
        write_megatron(tmp_path / kind, documents, kind)["path"] for kind in ("uint16", "int32")
    ]
    for path, side in [(paths[0], "left"), (paths, "right")]:
        collate = {"type": "collate", "labels": "shift", "source_ids": True, "side": side}
        assert_same_as_host(
            chain({"type": "megatron", "path": path}, *stages, collate), device, resident="all"
        )


def task_shards(folder):
    draw = np.random.default_rng(0)
    for group, files in [("tagger", 12), ("parser", 6)]:
        for first in range(0, 400 * files, 400):
            matrix = np.hstack([draw.random((400, 7)), draw.integers(0, 5, (400, 1))])
            np.save(folder / f"{group}_{first}-{first + 399}.npy", matrix.astype(np.float32))
    source = {"type": "tensor_shards", "path": str(folder), "shuffle": {"blocks": 1}}
    return chain(source, {"type": "group_batch", "key": "group", "size": 32, "within_file": True})


def test_the_multi_task_job_runs_from_a_few_files_at_a_time(tmp_path, device):
    spec = {**task_shards(tmp_path), "runner": {"prefetch": 4}}
    assert_same_as_host(spec, device, resident="all")
    assert_same_as_host(spec, device, resident="shard")
    assert_same_as_host(spec, device, resident="shard", memory_limit="70KB")


def test_resident_batches_no_longer_read_the_files(tmp_path, device):
    stage = write_megatron(tmp_path / "ids", [[7] * 5] * 8, "uint16")
    loader = feedline.load(on(device, chain(stage, BATCH), resident="all"))
    first = [plain(each) for each in loader]
    with (tmp_path / "ids.bin").open("r+b") as file:
        file.write(bytes(80))
    assert [plain(each) for each in loader] == first


@pytest.mark.parametrize(("resident", "limit"), [("all", 100_000), ("shard", 9_000)])
def test_data_that_does_not_fit_is_an_error_with_both_sizes(tmp_path, device, resident, limit):
    with pytest.raises(
        feedline.DataError, match=rf"needs [\d,]+ bytes on {device}.* room for {limit:,}"
    ):
        feedline.load(on(device, task_shards(tmp_path), resident=resident, memory_limit=limit))


def test_what_cannot_be_resident_is_a_spec_error(tmp_path):
    source = table(tmp_path, "rows", text=["a", "b"], x=[1, 2])
    numbers = {**source, "fields": ["x"]}
    for stages, resident, message in [
        ([source], "all", '"text" on the device'),
        (
            [numbers, {"type": "map", "fn": "builtins:dict", "writes": ["x"]}],
            "all",
            "computes at fetch",
        ),
        ([{**numbers, "shuffle": True}], "shard", "mixes all of them"),
    ]:
        with pytest.raises(feedline.SpecError, match=message):
            feedline.load(on("cpu", chain(*stages, BATCH), resident=resident))
    cached = numbers, {"type": "map", "fn": "builtins:dict"}, {"type": "cache"}, BATCH
    assert_same_as_host(chain(*cached), "cpu", resident="all")
    with pytest.raises(feedline.SpecError, match="must come last"):
        feedline.load(chain(numbers, {"type": "to_device"}, BATCH))


def test_asking_for_a_gpu_that_is_not_there_is_a_clear_error(tmp_path):
    wanted = f"cuda:{torch.cuda.device_count()}" if torch.cuda.is_available() else "cuda"
    with pytest.raises(feedline.SpecError, match=f"asks for {wanted}, but torch finds"):
        feedline.load(on(wanted, chain(table(tmp_path, "rows", x=[1]))))


Pair = collections.namedtuple("Pair", "left right")


def nested(samples):
    images = torch.stack([each["image"] for each in samples])
    return {"inputs": {"image": images}, "pair": Pair(images.sum(), ["text", 3])}


def test_nested_batches_keep_their_shape(tmp_path, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "nesting", sys.modules[__name__])
    source = arrays(tmp_path, image=np.full((4, 1, 2, 2), 51, np.uint8))
    spec = chain(source, BATCH, {"type": "collate", "fn": "nesting:nested"})
    (batch,) = feedline.load(on(device, spec, normalize={"mean": [0.1], "std": [0.5]}))
    assert torch.allclose(batch["inputs"]["image"].cpu(), torch.full((4, 1, 2, 2), 0.2))
    assert (batch["pair"].left.device.type, batch["pair"].right) == (device, ["text", 3])


@pytest.mark.cuda
def test_device_memory_stays_bounded_over_many_epochs(tmp_path):
    spec = chain(
        arrays(tmp_path, x=np.zeros((2000, 4096), np.float32)), {"type": "batch", "size": 100}
    )
    loader, reserved = feedline.load(on("cuda", spec)), []
    for _ in range(60):
        collections.deque(islice(loader, 15), 0)
        gc.collect()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= 1.5 * reserved[20]


def test_changing_one_batch_in_place_leaves_the_backward_of_others_alone(tmp_path, device):
    spec = chain(arrays(tmp_path, x=np.ones((400, 2), np.float32)), BATCH)
    weight = torch.ones((), device=device, requires_grad=True)
    loader = feedline.load(on(device, spec, resident="all"))
    sum((batch["x"].mul_(2) * weight).sum() for batch in loader).backward()
    assert weight.grad == 1600


def test_so_does_changing_one_of_many_batches_of_several_widths(tmp_path, device):
    documents = [[1] * (row % 9 + 1) for row in range(400)]
    spec = chain(write_megatron(tmp_path / "ids", documents), BATCH)
    weight = torch.ones((), device=device, requires_grad=True)
    loader = feedline.load(on(device, spec, resident="all"))
    sum((batch["input_ids"].mul_(2) * weight).sum() for batch in loader).backward()
    assert weight.grad == 2 * sum(map(len, documents))


@pytest.mark.parametrize("options", [{}, {"resident": "all"}], ids=str)
def test_images_that_are_not_in_batches_are_normalized(tmp_path, device, options):
    spec = chain(arrays(tmp_path, image=np.arange(480, dtype=np.uint8).reshape(40, 3, 2, 2)))
    normalize = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3]}
    given = [
        each["image"] for each in feedline.load(on(device, spec, normalize=normalize, **options))
    ]
    mean, std = torch.tensor(list(normalize.values()))[..., None, None]
    expected = [(each["image"] / 255 - mean) / std for each in feedline.load(spec)]
    assert torch.allclose(torch.stack(given).cpu(), torch.stack(expected), atol=1e-5)


def test_torchs_default_device_does_not_move_the_staging_memory(tmp_path, device):
    spec = chain(arrays(tmp_path, x=np.arange(8)), BATCH, runner={"workers": 0})
    with torch.device("meta"):
        given = list(feedline.load(on(device, spec, resident="all")))
    assert plain(given) == plain(list(feedline.load(spec)))


def packed_sequence(samples):
    return torch.nn.utils.rnn.pack_sequence([each["x"] for each in samples])


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(tmp_path, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "nesting", sys.modules[__name__])
    collate = {"type": "collate", "fn": "nesting:packed_sequence"}
    spec = chain(arrays(tmp_path, x=np.ones((4, 3))), BATCH, collate)
    (batch,) = feedline.load(on(device, spec, resident="all"))
    assert (batch.data.device.type, batch.batch_sizes.device.type) == (device, "cpu")
    assert batch.batch_sizes.tolist() == [4, 4, 4]


def current_device(samples):
    return torch.cuda.current_device()


@pytest.mark.cuda
def test_fetching_threads_work_on_the_loaders_gpu(tmp_path, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    monkeypatch.setitem(sys.modules, "nesting", sys.modules[__name__])
    collate = {"type": "collate", "fn": "nesting:current_device"}
    spec = chain(arrays(tmp_path, x=np.arange(40)), BATCH, collate, runner={"workers": 2})
    assert set(feedline.load(on("cuda:1", spec))) == {1}
