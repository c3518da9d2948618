"""Cold disks, huge files and many files cost in proportion to what is delivered."""

import gc
import os
import re
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.helpers import chain, plain, run
from support.shards import write_shards

import feedline
from feedline.data import pages
from feedline.storage import mapping
from feedline.storage.index import bundle

PAGE = resource.getpagesize()


def cold_read(source, file, count):
    """Return some shuffled samples, and the bytes that the disk gave for them."""
    rest = {"type": "batch", "size": count // 4}, {"type": "take", "count": 4}
    spec = chain({**source, "path": str(file), "shuffle": True}, *rest)

    def read():
        gc.collect()
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with feedline.load(spec) as loader:
            before = resource.getrusage(resource.RUSAGE_SELF)
            batches = list(loader)
            after = resource.getrusage(resource.RUSAGE_SELF)
        return (
            batches,
            (after.ru_inblock - before.ru_inblock) * 512,
            after.ru_majflt - before.ru_majflt,
        )

    # The first time also loads code from the disk.
    read()
    batches, size, waits = read()
    if not size:
        pytest.skip("this file system does not count its reads")
    assert waits < count / 4, "the pages were not asked for together"
    return batches, size


def test_shuffled_documents_on_a_cold_disk_read_little_more_than_their_pages(tmp_path):
    ids = np.random.default_rng(0).integers(1, 50_000, (20_000, 600), np.uint16)
    ids[:, -1] = 0
    ids.tofile(file := tmp_path / "a.bin")
    batches, size = cold_read({"type": "tokens", "dtype": "uint16", "eos": 0}, file, 400)

    delivered = {row.numpy().astype(np.uint16).tobytes() for b in batches for row in b["input_ids"]}
    assert len(delivered) == 400 and delivered <= {row.tobytes() for row in ids}
    assert size < 400 * 2 * PAGE


def test_shuffled_members_of_a_cold_tar_read_little_more_than_their_bytes(tmp_path):
    write_shards(tmp_path, 1, 600, 30_000)
    _, size = cold_read({"type": "webdataset"}, tmp_path / "shard-0.tar", 40)
    assert size < 40 * (30_000 + 3 * PAGE)


def test_page_tables_stay_bounded_however_much_of_a_file_is_touched(tmp_path, monkeypatch):
    def tables():
        return int(re.search(r"VmPTE:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    # Each row lies under a page table of its own, and the holes between them take no disk.
    count, stride = 6000, 2 << 20
    lengths = np.tile([1, stride // 8 - 1], count).astype("<i4")
    starts = (np.cumsum(lengths, dtype=np.int64) - lengths) * 8
    head = b"MMIDIDX\0\0" + np.uint64(1).tobytes() + b"\5" + np.uint64(2 * count).tobytes()
    (tmp_path / "a.idx").write_bytes(head + lengths.tobytes() + starts.tobytes())
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(count * stride)
        for at in range(0, count, 500):
            os.pwrite(file.fileno(), np.int64(at).tobytes(), at * stride)
    monkeypatch.setattr(pages, "MOST_TABLE_BYTES", 2 << 20)
    source = {"type": "megatron", "path": str(tmp_path / "a")}
    short = {"type": "filter", "field": "input_ids", "max": 1}
    spec = chain(
        source, short, {"type": "batch", "size": 100}, runner={"prefetch": 2, "workers": 0}
    )

    with feedline.load(spec) as loader:
        seen = [(int(batch["input_ids"].sum()), tables()) for batch in loader]
    totals, sizes = zip(*seen, strict=True)
    assert sum(totals) == sum(range(0, count, 500))
    assert max(sizes) - sizes[0] < count * PAGE / 2


def token_files(folder, count=24):
    """Write files of three documents, two of them too large to copy, and return a spec."""
    rng = np.random.default_rng(0)
    for at in range(count):
        ids = rng.integers(1, 50_000, (3, 12_000 if at < 2 else 5 + at), np.uint16)
        ids[:, -1] = 0
        ids.tofile(folder / f"{at}.bin")
    source = {"type": "tokens", "path": str(folder), "dtype": "uint16", "eos": 0, "shuffle": True}
    return chain(source, {"type": "pack", "length": 64}, {"type": "batch", "size": 200})


def test_files_beyond_those_that_can_be_mapped_give_the_same_batches(tmp_path, monkeypatch):
    expected = run(spec := token_files(tmp_path))
    gc.collect()
    monkeypatch.setattr(mapping, "MOST_MAPS", len(pages.Map.live) + 3)

    with feedline.load(spec) as loader:
        assert plain(list(loader)) == expected
        assert Path("/proc/self/maps").read_text().count(f"{tmp_path}/") == 3
        loader.set_epoch(1)
        for file in tmp_path.iterdir():
            (new := file.with_suffix(".new")).write_bytes(file.read_bytes() * 2)
            new.replace(file)
        with pytest.raises(feedline.DataError, match=r"\.bin changed from") as caught:
            list(loader)
    assert caught.value.transient


def test_many_files_open_as_one_index_with_the_same_batches_and_state(tmp_path, cache, monkeypatch):
    spec = token_files(tmp_path)
    with feedline.load(spec) as loader:
        state, expected = loader.state_dict(), plain(list(loader))
    apart = [file for file in cache.glob("*-v1/*/*") if "sources" not in str(file)]
    monkeypatch.setattr(bundle, "MANY", 8)
    assert run(spec) == expected
    for file in apart:
        file.unlink()

    with feedline.load(spec) as loader:
        assert loader.state_dict() == state
        assert plain(list(loader)) == expected
    assert not any(file.exists() for file in apart)


@pytest.mark.parametrize("change", ["edit", "add", "remove", "damage"])
def test_a_change_among_many_files_is_seen(tmp_path, cache, monkeypatch, change):
    spec = token_files(tmp_path, 10)
    with monkeypatch.context() as patch:
        patch.setattr(bundle, "MANY", 8)
        before = run(spec)
        if change == "damage":
            largest = max(cache.glob("indexes-v1/*/*"), key=lambda file: file.stat().st_size)
            largest.write_bytes(b"\xff" * 500 + largest.read_bytes()[500:])
        elif change == "remove":
            (tmp_path / "5.bin").unlink()
        else:
            (np.fromfile(tmp_path / "5.bin", np.uint16) // 2).tofile(
                tmp_path / ("5.bin" if change == "edit" else "5a.bin")
            )
        after = run(spec)
    shutil.rmtree(cache)

    assert after == run(spec)
    assert (after == before) == (change == "damage")


def test_many_tables_keep_their_values_when_bundled(tmp_path, monkeypatch):
    rows = [{"n": at, "text": "é" * at, "ids": [1] * at + [2]} for at in range(9)]
    for row in rows:
        (tmp_path / f"{row['n']}.jsonl").write_text(str(row).replace("'", '"') + "\n", "utf-8")
    monkeypatch.setattr(bundle, "MANY", 8)
    monkeypatch.setattr(bundle, "SMALL", 0)
    monkeypatch.setattr(bundle, "MOST_APART", 4)

    for _ in range(2):
        assert run(chain({"type": "jsonl", "path": str(tmp_path)})) == rows
