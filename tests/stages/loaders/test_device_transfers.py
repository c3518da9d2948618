"""All that a batch holds reaches the device, and is safe to use there."""

import collections
import dataclasses
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from PIL import Image
from support.devices import arrays, on
from support.helpers import chain, table

import feedline
from feedline.stages.loaders import _device

BATCH = {"type": "batch", "size": 4}
HALF = {"mean": [0.5], "std": [0.25]}


@pytest.fixture(autouse=True)
def functions(monkeypatch):
    monkeypatch.setitem(sys.modules, "transfers", sys.modules[__name__])


@pytest.fixture(params=["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """The type of device that `device: auto` finds. `meta` shows what moves, with no values."""
    monkeypatch.setattr(_device, "find_device", lambda _: torch.empty(0).to(request.param).device)
    return request.param


def collated(folder, name, rows=4, **top):
    source = arrays(folder, image=np.full((rows, 1, 2, 2), 51, np.uint8))
    return chain(source, BATCH, {"type": "collate", "fn": f"transfers:{name}"}, **top)


def test_images_of_several_sizes_are_moved_and_normalized(tmp_path, device):
    pixels = [np.random.default_rng(n).integers(0, 256, (n, 5, 3), np.uint8) for n in range(2, 10)]
    for at, each in enumerate(pixels):
        Image.fromarray(each).save(tmp_path / f"{at}.png")
    source = table(tmp_path, "rows", image=[str(tmp_path / f"{at}.png") for at in range(8)])
    spec = chain(source, {"type": "decode", "field": "image", "as": "image"}, BATCH)
    loader = feedline.load(on("auto", spec, normalize=HALF))
    for given, stored in zip((i for batch in loader for i in batch["image"]), pixels, strict=True):
        expected = (torch.from_numpy(stored).permute(2, 0, 1) / 255 - 0.5) / 0.25
        assert (given.device.type, given.dtype) == (device, torch.float32)
        assert given.shape == expected.shape
        assert device == "meta" or torch.allclose(given.cpu(), expected, atol=1e-5)


class Graph:
    def __init__(self, nodes):
        self._nodes = nodes

    def to(self, device):
        return Graph(self._nodes.to(device))


class InPlace(Graph):
    def to(self, device):
        self._nodes = self._nodes.to(device)


Named = collections.namedtuple("Named", "image count")


def assorted(samples):
    images, row = torch.stack([each["image"] for each in samples]), torch.arange(3)
    plain = types.SimpleNamespace(parts=[row], name="text")
    plain.itself = plain
    return {
        "named": Named(images, 4),
        "expanded": row.expand(5, 3),
        "objects": [Graph(row), InPlace(row)],
        "plain": plain,
        "queue": collections.deque([row]),
        "sparse": torch.eye(2).to_sparse(),
    }


def test_whatever_a_collate_function_returns_is_moved(tmp_path, device):
    (batch,) = feedline.load(on("auto", collated(tmp_path, "assorted"), normalize=HALF))
    rows = [each._nodes for each in batch["objects"]]
    rows += [*batch["expanded"], batch["plain"].parts[0], batch["queue"][0]]
    image = batch["named"].image
    assert {each.device.type for each in (*rows, image, batch["sparse"])} == {device}
    assert (image.dtype, batch["plain"].name) == (torch.float32, "text")
    if device != "meta":
        assert [each.tolist() for each in rows] == [[0, 1, 2]] * 9
        assert torch.allclose(image.cpu(), torch.tensor(-1.2))


@dataclasses.dataclass
class Node:
    parent: object
    kids: list
    row: torch.Tensor


def trees(samples):
    found = {"image": samples[0]["image"]}
    for kind in (dict, Node):
        root = found[kind] = kind(parent=None, kids=(kids := []), row=torch.arange(3))
        kids += [kind(parent=root, kids=kids, row=torch.arange(n)) for n in range(30)]
    return {**found, "held": types.SimpleNamespace(tree=found[dict])}


def test_a_tree_whose_nodes_point_back_is_moved_with_its_shape(tmp_path, device):
    (batch,) = feedline.load(on("auto", collated(tmp_path, "trees"), normalize=HALF))
    for root, parts in ((batch[dict], dict), (batch[Node], vars), (batch["held"].tree, dict)):
        kids = parts(root)["kids"]
        assert [len(each["row"]) for each in map(parts, kids)] == list(range(30))
        assert all(each["parent"] is root and each["kids"] is kids for each in map(parts, kids))
        assert {parts(each)["row"].device.type for each in (root, *kids)} == {device}


def unnamed(samples):
    return torch.stack([each["image"] for each in samples]), 4


def test_images_that_normalize_cannot_find_are_warned_of(tmp_path):
    with pytest.warns(feedline.FeedlineWarning, match=r'not-normalized.*no tensor named "image"'):
        ((images, _),) = feedline.load(on("cpu", collated(tmp_path, "unnamed"), normalize=HALF))
    assert images.dtype == torch.uint8


@pytest.mark.parametrize(
    ("wanted", "chosen", "variables", "index"),
    [
        ("auto", None, {}, 0),
        ("auto", None, {"LOCAL_RANK": "1", "SLURM_LOCALID": "0"}, 1),
        ("auto", None, {"OMPI_COMM_WORLD_LOCAL_RANK": "3", "SLURM_LOCALID": "0"}, 3),
        ("cuda", None, {"SLURM_LOCALID": "6"}, 2),
        ("auto", 2, {"LOCAL_RANK": "1"}, 2),
        ("auto", 0, {"LOCAL_RANK": "1"}, 1),  # The exception in the manual, and its way out.
        ("cuda:0", 0, {"LOCAL_RANK": "1"}, 0),
    ],
)
def test_the_choice_among_four_pretended_gpus(monkeypatch, wanted, chosen, variables, index):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: chosen is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen)
    for name in _device._LOCAL_RANKS:
        monkeypatch.setenv(name, variables.get(name, ""))
    stage = types.SimpleNamespace(config=types.SimpleNamespace(device=wanted))
    assert _device.find_device(stage) == torch.device("cuda", index)


def made_slowly(samples):
    images = torch.zeros(4, 1, 2, 2, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(50_000_000)
    return {"image": images.fill_(51)}


@pytest.mark.cuda
def test_cuda_tensors_of_a_collate_function_are_finished_before_they_are_read(tmp_path):
    spec = on("cuda", collated(tmp_path, "made_slowly", 40), normalize=HALF)
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in feedline.load(spec):
            assert torch.allclose(batch["image"].cpu(), torch.tensor(-1.2))


def wide_rows(folder, **runner):
    source = arrays(folder, x=np.arange(4000)[:, None].repeat(4096, 1))
    return chain(source, {"type": "batch", "size": 40}, runner=runner)


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"resident": "all"}], ids=str)
@pytest.mark.parametrize("guarded", [True, False], ids=["as it is", "with no record_stream"])
def test_a_slow_consumer_never_sees_a_changed_batch(tmp_path, monkeypatch, options, guarded):
    spec = wide_rows(tmp_path, workers=1, prefetch=1)
    if not guarded:
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    sums, addresses, events = [], set(), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in feedline.load(on("cuda", spec, **options)):
            torch.cuda._sleep(50_000_000)
            sums.append(batch["x"].sum())
            addresses.add(batch["x"].data_ptr())
            events.append(torch.cuda.current_stream().record_event())
            # Far enough behind to be overtaken, yet near enough for memory to come free.
            if len(events) > 20:
                events[-20].synchronize()
    torch.cuda.synchronize()
    assert len(addresses) < len(sums) // 2, "no memory was used again, so this shows nothing"
    expected = [int(each["x"].sum()) for each in feedline.load(spec)]
    assert ([int(each) for each in sums] == expected) == guarded


@pytest.mark.cuda
@pytest.mark.parametrize(("workers", "mode"), [(4, "thread_local"), (0, "global")])
def test_a_graph_is_captured_in_the_middle_of_an_epoch(tmp_path, workers, mode):
    spec = wide_rows(tmp_path, workers=workers)
    static, graph, sums = torch.zeros(40, 4096, dtype=torch.int64, device="cuda"), None, []
    static.sum()
    for batch in feedline.load(on("cuda", spec)):
        if graph is None:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode=mode):
                total = static.sum()
        static.copy_(batch["x"])
        graph.replay()
        sums.append(int(total))
    assert sums == [int(each["x"].sum()) for each in feedline.load(spec)]


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"resident": "all"}], ids=str)
def test_batches_arrive_while_the_callers_kernels_still_run(tmp_path, options):
    loader = feedline.load(on("cuda", wide_rows(tmp_path, workers=2), **options))
    # First the allocators get their memory, and the kernels load, either of which may wait.
    kept = [list(loader) for _ in range(3)]
    kept.clear()
    torch.cuda._sleep(4_000_000_000)
    assert sum(1 for _ in loader) == 100
    assert not torch.cuda.current_stream().query(), "the loader waited for the caller's stream"
    torch.cuda.synchronize()


@pytest.mark.cuda
def test_a_model_compiled_with_cuda_graphs_needs_no_setting(tmp_path):
    spec = wide_rows(tmp_path, workers=4, prefetch=8)
    total = torch.compile(lambda x: (2 * x).sum(), mode="reduce-overhead")
    sums = [int(total(batch["x"])) for batch in feedline.load(on("cuda", spec))]
    assert sums == [2 * int(each["x"].sum()) for each in feedline.load(spec)]


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"resident": "all"}], ids=str)
def test_the_process_ends_cleanly_while_workers_copy(tmp_path, options):
    source, batches = wide_rows(tmp_path)["stages"].values()
    spec = on("cuda", chain(source, {"type": "repeat"}, batches), **options)
    program = f"import feedline\nheld = iter(feedline.load({spec!r}))\nnext(held)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
