import ast
import gc
import io
import json
import os
import resource
import struct
import sys
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.damage import capped, read, refusal, survives
from support.helpers import chain

import feedline
from feedline.testing import check_stage

X = np.arange(60, dtype=np.int32).reshape(10, 2, 3)
Y = np.linspace(0, 1, 10)
WRITERS = {
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "packed.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "a.safetensors": lambda path, arrays: save_file(tensors(arrays), path),
    "a.pt": lambda path, arrays: torch.save(tensors(arrays), path),
    "old.pt": lambda path, arrays: torch.save(
        tensors(arrays), path, _use_new_zipfile_serialization=False
    ),
}


def tensors(arrays):
    return {name: torch.from_numpy(each.copy()) for name, each in arrays.items()}


def rows(**arrays):
    listed = {name: np.asarray(each).tolist() for name, each in arrays.items()}
    return [dict(zip(listed, row, strict=True)) for row in zip(*listed.values(), strict=True)]


def first_batch(path, size=10):
    spec = chain({"type": "arrays", "path": str(path)}, {"type": "batch", "size": size})
    with feedline.load(spec) as loader:
        return next(iter(loader))


def index_bytes(cache):
    return sum(each.stat().st_size for each in cache.glob("indexes*/*/*"))


def npy_with(header, data=b""):
    header = repr(header).encode() + b"\n"
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + data


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_gives_its_arrays_row_by_row_in_their_own_types(tmp_path, name):
    kinds = ["bool", "uint8", "int8", "int16", "int64", "float16", "float32"]
    arrays = {"x": X, "y": Y, **{kind: (X[:, 0] % 3).astype(kind) for kind in kinds}}
    WRITERS[name](tmp_path / name, arrays)
    assert read("arrays", tmp_path / name) == rows(**arrays)
    found = {key: each.numpy().dtype for key, each in first_batch(tmp_path / name).items()}
    assert found == {key: each.dtype for key, each in arrays.items()}


@pytest.mark.parametrize("name", WRITERS)
def test_only_compressed_values_are_copied_into_the_cache(tmp_path, cache, name):
    big = np.random.default_rng(0).random((500, 100))
    WRITERS[name](tmp_path / name, {"x": big})
    assert first_batch(tmp_path / name, 500)["x"].tolist() == big.tolist()
    assert (index_bytes(cache) > big.nbytes) if "packed" in name else (index_bytes(cache) < 2000)


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_bfloat16_arrives_bit_for_bit(tmp_path, name):
    values = torch.randn(10, 4, generator=torch.Generator().manual_seed(0)).bfloat16()
    saved = {"x": values, "y": values[:, 0].clone()}
    if name == "a.pt":
        torch.save(saved := {**saved, "turned": values.t().contiguous().t()}, tmp_path / name)
    else:
        save_file(saved, tmp_path / name)
    batch = first_batch(tmp_path / name)
    for key, each in saved.items():
        assert batch[key].dtype == torch.bfloat16 and torch.equal(batch[key], each)


def test_views_of_tensors_give_the_values_that_they_show(tmp_path):
    base = torch.arange(200.0).reshape(20, 10)
    views = {
        "late": base[10:],
        "skipping": base[::2, 3:7],
        "column": base[:10, 4],
        "turned": base.t(),
        "spaced": base[:10, ::3],
        "repeated": base[0].expand(10, 10),
        "parameter": torch.nn.Parameter(base[:10].clone()),
        "wide": torch.arange(10).to(torch.uint16),
    }
    torch.save(views, tmp_path / "a.pt")
    assert read("arrays", tmp_path) == rows(**{k: v.detach().numpy() for k, v in views.items()})


@pytest.mark.parametrize("change", [np.asfortranarray, lambda each: each.astype(">i4")])
def test_column_major_and_big_endian_files_read_the_same(tmp_path, change):
    np.save(tmp_path / "x.npy", change(X))
    assert read("arrays", tmp_path) == rows(x=X)


def test_records_text_and_single_values_are_fields(tmp_path):
    records = np.zeros(10, [("größe名", "<f4"), ("pair", ">i2", (2,)), ("tag", "U3")])
    records["größe名"], records["pair"], records["tag"] = Y, X[:, 0, :2], [*"abcdéfghi", ""]
    with pytest.warns(UserWarning, match="format 3.0"):
        np.save(tmp_path / "r.npy", records)
    expected = rows(**{name: records[name] for name in records.dtype.names})
    assert read("arrays", tmp_path / "r.npy") == expected
    np.savez(tmp_path / "a.npz", raw=np.array([b"a", b"\xff\1"]), rate=16000, title="é")
    assert read("arrays", tmp_path / "a.npz") == [
        {"raw": raw, "rate": 16000, "title": "é"} for raw in (b"a", b"\xff\1")
    ]


def test_an_object_array_of_sequences_is_padded(tmp_path):
    np.save(tmp_path / "input_ids.npy", np.array([np.array([5, 6]), np.array([7])], object))
    assert read("arrays", tmp_path, {"type": "batch", "size": 2}) == [
        {"input_ids": [[5, 6], [7, 0]], "attention_mask": [[1, 1], [1, 0]]}
    ]


def test_npy_files_of_different_names_are_fields_and_numbered_ones_are_shards(tmp_path):
    for number, part in [(1, slice(0, 3)), (2, slice(3, 3)), (10, slice(3, 10))]:
        np.save(tmp_path / f"x-{number}.npy", X[part])
        np.save(tmp_path / f"my y_{number:05}-of-00010.npy", Y[part])
    assert read("arrays", tmp_path) == rows(**{"x": X, "my y": Y})
    assert read("arrays", tmp_path / "x-*") == rows(x=X)
    (tmp_path / "x-2.npy").unlink()
    assert "same shard numbers" in refusal("arrays", tmp_path)
    assert read("arrays", tmp_path, fields=["x"]) == rows(x=X)


def test_name_reads_any_npy_files_as_one_field(tmp_path):
    np.save(tmp_path / "january.npy", X[:4])
    np.save(tmp_path / "march.npy", X[4:])
    assert "january has 4 rows, march has 6 rows" in refusal("arrays", tmp_path)
    assert read("arrays", tmp_path, name="x") == rows(x=X)


def test_fields_picks_the_arrays_that_belong_together(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X, y_train=Y, x_test=X[:3], z=np.zeros(10, complex))
    assert "x_test has 3 rows" in refusal("arrays", tmp_path)
    assert "complex128" in refusal("arrays", tmp_path, fields=["z"])
    assert read("arrays", tmp_path, fields=["x_train", "y_train"]) == rows(x_train=X, y_train=Y)
    assert read("arrays", tmp_path, fields=["x_test"]) == rows(x_test=X[:3])
    with pytest.raises(feedline.SpecError, match='did you mean "x_train"'):
        read("arrays", tmp_path, fields=["x_trian"])


def test_files_that_disagree_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    np.savez(tmp_path / "b.npz", x=X)
    assert 'b.npz has no "y"' in refusal("arrays", tmp_path)
    np.savez(tmp_path / "b.npz", x=X[:, :, :2], y=Y)
    assert f"int32[2, 2] in {tmp_path}/b.npz" in refusal("arrays", tmp_path)
    np.savez(tmp_path / "b.npz", x=X.astype(np.int64) << 33, y=Y)
    assert read("arrays", tmp_path) == rows(x=X, y=Y) + rows(x=X.astype(np.int64) << 33, y=Y)


def test_a_state_follows_moved_files_but_not_changed_ones(tmp_path):
    for folder, values in [("a", X), ("moved", X), ("changed", X + 1)]:
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "x.npy", values)
    a, moved, changed = (
        feedline.load(chain({"type": "arrays", "path": str(tmp_path / folder)}))
        for folder in ("a", "moved", "changed")
    )
    moved.load_state_dict(a.state_dict())
    with pytest.raises(feedline.StateError):
        changed.load_state_dict(a.state_dict())


def test_more_shards_are_read_than_files_may_be_open(tmp_path):
    for at in range(100):
        np.save(tmp_path / f"x-{at}.npy", np.array([at], ">i4" if at % 2 else "<i4"))
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/dev/fd")))  # noqa: PTH208
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 60, before[1]))
    try:
        assert read("arrays", tmp_path) == rows(x=range(100))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_header_is_read_though_other_code_is_parsed_meanwhile(tmp_path):
    """In Python 3.11, a collection inside `ast.parse` may let another thread call it too."""
    np.save(tmp_path / "x.npy", X)
    read("arrays", tmp_path)  # So that nothing is imported below.
    np.save(tmp_path / "x.npy", Y)
    parsed = []

    def parse(phase, info):
        if sys._getframe(1).f_code is ast.parse.__code__ and len(parsed) < 40:
            parsed.append(ast.parse("1"))

    before = gc.get_threshold()
    gc.callbacks.append(parse)
    gc.set_threshold(1)
    try:
        found = read("arrays", tmp_path)
    finally:
        gc.set_threshold(*before)
        gc.callbacks.remove(parse)
    assert parsed or sys.version_info >= (3, 12)
    assert found == rows(x=Y)


def test_arrays_keeps_the_stage_contract(tmp_path):
    np.savez(tmp_path / "a.npz", x=X[:4], y=Y[:4])
    np.savez_compressed(tmp_path / "b.npz", x=X[4:], y=Y[4:])
    check_stage("arrays", {"path": str(tmp_path), "shuffle": True})


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    WRITERS[name](tmp_path / name, {"x": X})
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    message = refusal("arrays", tmp_path)
    assert name in message and "cut short" in message


def test_a_changed_value_in_an_archive_fails_its_checksum(tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    data = (tmp_path / "a.npz").read_bytes()
    (tmp_path / "a.npz").write_bytes(data.replace(X[5].tobytes(), X[6].tobytes()))
    assert "checksum" in refusal("arrays", tmp_path)


@pytest.mark.slow
def test_a_large_compressed_array_is_unpacked_in_bounded_memory(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (160, 1 << 20)}
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w") as member,
    ):
        member.write(npy_with(header))
        for row in range(160):
            member.write(bytes([row]) * (1 << 20))
    np.save(tmp_path / "warm.npy", X)
    first_batch(tmp_path / "warm.npy")
    # Or a quick machine would fetch in blocks of 32 MB, three of which fill the cap.
    runner = {"workers": 0, "prefetch": 4}
    spec = chain({"type": "arrays", "path": str(tmp_path / "a.npz")}, runner=runner)
    with capped(100), feedline.load(spec) as loader:
        assert [int(each["x"][-1]) for each in loader] == list(range(160))


@pytest.mark.usefixtures("full_stack")
def test_headers_that_state_huge_sizes_are_refused_at_once(tmp_path):
    def npy(shape):
        return npy_with({"descr": "<f8", "fortran_order": False, "shape": shape})

    def safetensors(header):
        return struct.pack("<Q", len(header)) + header.encode()

    entry = {"dtype": "F32", "shape": [2**40, 2**20], "data_offsets": [0, 2**62]}
    lying = io.BytesIO()
    with zipfile.ZipFile(lying, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy((2**50,)))
        archive.infolist()[0].file_size += 2**53
    torch.save(torch.zeros(1, 1).expand(10**6, 10**6), endless := io.BytesIO())
    cases = [
        (npy((2**40, 2**10)), "cut short"),
        (npy((2**50, 0)), "held in only"),
        (npy((1,) * 17) + bytes(8), "up to 16"),
        (npy((-1, -1)) + bytes(8), "damaged NumPy header"),
        (struct.pack("<Q", 2**39) + b"{}", "limit for a header"),
        (safetensors(json.dumps({"x": entry})), "cut short"),
        (safetensors('{"x":' + "[" * 10**5), "damaged safetensors header"),
        (lying.getvalue(), "damaged"),
        (endless.getvalue(), "held in only"),
        (b"", "not a NumPy"),
    ]
    with capped():
        for at, (data, told) in enumerate(cases):
            (path := tmp_path / f"{at}.pt").write_bytes(data)
            assert told in refusal("arrays", path)


@pytest.mark.parametrize("name", [*WRITERS, "r.npy"])
def test_mutated_files_are_read_or_refused(tmp_path, name):
    if name == "r.npy":
        np.save(tmp_path / name, np.ones(2, [("a", "<f4", (2,)), ("b", "U2")]))
    else:
        WRITERS[name](tmp_path / name, {"x": X[:2], "y": Y[:2]})
    survives("arrays", tmp_path, tmp_path / name, (tmp_path / name).read_bytes())


def test_a_compressed_array_that_is_unpacked_to_disk_reads_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.formats.arrays.tensors.PART_BYTES", 64)
    np.savez_compressed(tmp_path / "a.npz", x=np.asfortranarray(X), y=Y)
    assert read("arrays", tmp_path / "a.npz") == rows(x=X, y=Y)
