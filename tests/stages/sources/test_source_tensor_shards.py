import os
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.damage import read, refusal, survives
from support.helpers import chain

import feedline
from feedline.testing import check_stage

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


def as_cpp(tensor, path):
    """C++'s `torch::save` writes a TorchScript module with the tensor as its attribute 0."""
    module = torch.nn.Module()
    module.register_parameter("0", torch.nn.Parameter(tensor, requires_grad=False))
    torch.jit.save(torch.jit.script(module), path)


WRITERS = {
    ".npy": lambda tensor, path: np.save(path, tensor.numpy()),
    ".safetensors": lambda tensor, path: save_file({"any": tensor.contiguous()}, path),
    ".pt": torch.save,
    ".tensor": as_cpp,
}


def matrix(first, last, dtype=torch.int64):
    return (torch.arange(first, last + 1)[:, None] * 4 + torch.arange(4)).to(dtype)


def expected(group, tensor):
    return [{"features": row[:-1], "label": row[-1], "group": group} for row in tensor.tolist()]


def one_batch(path):
    spec = chain({"type": "tensor_shards", "path": str(path)}, {"type": "batch", "size": 100})
    with feedline.load(spec) as loader:
        return next(iter(loader))


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.float32, torch.float16], ids=str)
def test_shards_give_features_an_int64_label_and_their_group(tmp_path, suffix, dtype):
    shards = [("parser", 0, 1), ("parser", 2, 9), ("parser", 10, 10), ("pos_tagger", 0, 2)]
    for group, first, last in shards:
        WRITERS[suffix](matrix(first, last, dtype), tmp_path / f"{group}_{first}-{last}{suffix}")
    (tmp_path / "extracted").touch()
    (tmp_path / f"._parser_0-1{suffix}").write_bytes(b"\0\5\26\7")
    rows = [row for group, *ends in shards for row in expected(group, matrix(*ends, dtype))]
    assert read("tensor_shards", tmp_path) == rows
    batch = one_batch(tmp_path)
    assert (batch["features"].dtype, batch["label"].dtype) == (dtype, torch.int64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_fractional_label_keeps_all_labels_as_they_are_stored(tmp_path, dtype):
    torch.save(matrix(0, 1, dtype), tmp_path / "a_0-1.pt")
    assert one_batch(tmp_path)["label"].tolist() == [3, 7]
    torch.save(matrix(2, 3, dtype) + 0.5, tmp_path / "a_2-3.pt")
    label = one_batch(tmp_path)["label"]
    assert (label.dtype, label.tolist()) == (dtype, [3, 7, 11.5, 15.5])


def test_features_are_read_in_place(tmp_path, cache):
    as_cpp(values := torch.arange(100_000.0).reshape(100, 1000), tmp_path / "a_0-99.tensor")
    assert torch.equal(one_batch(tmp_path)["features"], values[:, :-1])
    assert sum(each.stat().st_size for each in cache.glob("indexes*/*/*")) < 3000


def test_a_column_major_matrix_reads_the_same(tmp_path):
    torch.save(matrix(0, 4).t().contiguous().t(), tmp_path / "a_0-4.pt")
    assert read("tensor_shards", tmp_path) == expected("a", matrix(0, 4))


def test_batches_keep_to_one_group_and_file(tmp_path):
    for group, first, last in [("a", 0, 4), ("a", 5, 7), ("b", 0, 3)]:
        torch.save(matrix(first, last), tmp_path / f"{group}_{first}-{last}.pt")
    batches = {"type": "group_batch", "key": "group", "size": 4, "within_file": True}
    found = sorted((b["group"], b["label"]) for b in read("tensor_shards", tmp_path, batches))
    assert found == [("a", [3, 7, 11, 15]), ("a", [19]), ("a", [23, 27, 31]), ("b", [3, 7, 11, 15])]
    check_stage("tensor_shards", {"path": str(tmp_path), "shuffle": {"blocks": 2}})


@pytest.mark.parametrize(
    ("name", "value", "told"),
    [
        ("a_0-3.pt", matrix(0, 2), "has 3 rows, but its name says 4"),
        ("a_0-2.pt", torch.zeros(3), "must hold one matrix"),
        ("a_0-2.pt", {"x": matrix(0, 2), "y": matrix(0, 2)}, "must hold one matrix"),
        ("shard.pt", matrix(0, 2), "is not named GROUP_FIRST-LAST"),
    ],
)
def test_a_file_that_is_not_a_shard_is_refused(tmp_path, name, value, told):
    torch.save(value, tmp_path / name)
    assert told in refusal("tensor_shards", tmp_path / name)


def test_the_same_rows_in_two_formats_are_refused(tmp_path):
    torch.save(matrix(0, 2), tmp_path / "a_0-2.pt")
    np.save(tmp_path / "a_0-2.npy", matrix(0, 2).numpy())
    assert "name the same rows" in refusal("tensor_shards", tmp_path)


def test_code_in_a_torch_file_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for at, zipped in enumerate([True, False]):
        path = tmp_path / f"a_{at}-{at}.pt"
        torch.save(Trap(), path, _use_new_zipfile_serialization=zipped)
        message = refusal("tensor_shards", path)
        assert "mkdir" in message and "runs no code" in message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", [".pt", ".tensor"])
def test_a_mutated_pickle_in_a_sound_archive_is_read_or_refused(tmp_path, suffix):
    WRITERS[suffix](matrix(0, 2), path := tmp_path / f"a_0-2{suffix}")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (pickle,) = (name for name in members if name.endswith("/data.pkl"))

    def save(path, data):
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in {**members, pickle: data}.items():
                archive.writestr(name, content)

    survives("tensor_shards", tmp_path, path, members[pickle], save=save)
