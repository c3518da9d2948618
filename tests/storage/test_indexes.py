import json
import os
import random
import re
import resource
import shutil
import signal
import sys
import threading
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import pytest
from rich.progress import Progress
from support.helpers import chain, corpus, run
from support.shards import tar_bytes, write_shards

import feedline
from feedline.stages.sources.webdataset import WebDataset
from feedline.storage import mapping


def tars(path, **options):
    path = list(map(str, path)) if isinstance(path, list) else str(path)
    return chain({"type": "webdataset", "path": path, **options})


def indexes(cache):
    return sorted(each for each in cache.glob("indexes-*/*/*") if not each.suffix)


def named(folder, *names):
    """Write shards that each hold one sample, whose text is the shard's name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(tar_bytes([("a.txt", name.encode())]))


def names_at(path):
    return [sample["txt"].decode() for sample in run(tars(path))]


def forked(target):
    process = get_context("fork").Process(target=target)
    process.start()
    return process


def exit_code(process):
    process.join()
    return process.exitcode


@pytest.fixture
def scans(tmp_path_factory, monkeypatch):
    """Return the names of the files that were scanned so far, by this process or its children."""
    log, scan = tmp_path_factory.mktemp("scans") / "log", WebDataset.scan

    def logged(self, unit, out):
        with log.open("a") as stream:
            stream.write(f"{unit.files[0].name}\n")
        scan(self, unit, out)

    log.touch()
    monkeypatch.setattr(WebDataset, "scan", logged)
    return lambda: sorted(log.read_text().split())


@contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_an_index_is_built_once_when_several_processes_ask_at_once(tmp_path, scans):
    samples, start = write_shards(tmp_path, 6, 200, 10), get_context("fork").Barrier(4)

    def rank(number):
        os.environ.update(LOCAL_RANK=str(number), LOCAL_WORLD_SIZE="4")
        start.wait()
        with feedline.load(tars(tmp_path), rank=0, world_size=1) as loader:
            sys.exit(len(loader) != len(samples))

    ranks = [forked(lambda number=number: rank(number)) for number in range(4)]
    assert [exit_code(each) for each in ranks] == [0] * 4
    assert run(tars(tmp_path)) == samples
    assert scans() == [f"shard-{at}.tar" for at in range(6)]


def test_files_are_indexed_side_by_side(tmp_path, monkeypatch):
    samples, both, scan = write_shards(tmp_path, 2, 1, 10), threading.Barrier(2), WebDataset.scan
    monkeypatch.setattr(WebDataset, "scan", lambda *args: (both.wait(30), scan(*args)))
    assert run(tars(tmp_path)) == samples


def test_indexing_that_takes_a_while_shows_a_bar(tmp_path, monkeypatch, capfd):
    shown, start, scan = threading.Event(), Progress.start, WebDataset.scan
    monkeypatch.setattr(Progress, "start", lambda self: (start(self), shown.set()))
    monkeypatch.setattr(WebDataset, "scan", lambda *args: (shown.wait(30), scan(*args)))
    samples = write_shards(tmp_path, 2, 1, 10)
    assert run(tars(tmp_path)) == samples
    assert re.search(r"Opening data.*2/2", capfd.readouterr().err)
    run(tars(tmp_path))
    assert not capfd.readouterr().err


def test_machines_with_caches_of_their_own_build_the_same_bytes(tmp_path, cache, monkeypatch):
    built = []
    for machine in ("one", "other"):
        (data := tmp_path / machine / "data").mkdir(parents=True)
        write_shards(data, 2, 5, 10)
        monkeypatch.setenv("FEEDLINE_CACHE", str(cache / machine))
        run(tars(data, columns={"label": "cls"}), rank=len(built), world_size=2)
        built.append({each.name: each.read_bytes() for each in indexes(cache / machine)})
    assert built[0] == built[1] and len(built[0]) == 2


def test_a_process_killed_while_indexing_leaves_no_index_and_no_lock(tmp_path, cache):
    samples = write_shards(tmp_path, 1, 3, 100_000, ".tgz")

    def die():
        scan = WebDataset.scan
        WebDataset.scan = lambda *args: (scan(*args), os.kill(os.getpid(), signal.SIGKILL))
        feedline.load(tars(tmp_path))

    assert exit_code(forked(die)) == -signal.SIGKILL
    assert not indexes(cache) and list(cache.rglob("*.tmp"))
    assert run(tars(tmp_path)) == samples
    assert not list(cache.rglob("*.tmp"))


def test_a_running_job_keeps_its_index_while_another_removes_and_rebuilds_it(tmp_path, cache):
    samples = write_shards(tmp_path, 1, 3, 100_000, ".tgz")
    with feedline.load(tars(tmp_path)) as loader:
        shutil.rmtree(cache)
        others = write_shards(tmp_path, 1, 3, 100_000, ".tgz", seed=1)
        assert run(tars(tmp_path)) == others
        assert list(loader) == samples


def test_only_a_file_whose_content_changed_is_indexed_again(tmp_path, scans):
    (data := tmp_path / "data").mkdir()
    write_shards(data, 3, 2, 10)
    run(tars(data))
    data = data.rename(tmp_path / "moved")
    os.utime(data / "shard-1.tar", (0, 0))
    run(tars(data))
    size = (data / "shard-0.tar").stat().st_size
    samples = write_shards(data, 1, 3, 20, seed=1)

    assert (data / "shard-0.tar").stat().st_size == size
    assert run(tars(data))[:3] == samples
    assert scans() == ["shard-0.tar", "shard-0.tar", "shard-1.tar", "shard-2.tar"]


def test_other_options_or_another_version_get_an_index_of_their_own(tmp_path, scans, monkeypatch):
    write_shards(tmp_path, 1, 2, 10)
    for options in ({}, {"shuffle": True}, {"fields": ["cls"]}, {"columns": {"y": "cls"}}):
        run(tars(tmp_path, **options))
    assert len(scans()) == 2
    monkeypatch.setattr(WebDataset, "index_version", 99)
    run(tars(tmp_path))
    assert len(scans()) == 3


@pytest.mark.parametrize("size", [10, 50_000], ids=["small", "mapped"])
def test_a_damaged_cache_is_rebuilt(tmp_path, cache, size):
    samples, rng = write_shards(tmp_path, 1, 3, size, ".tgz"), random.Random(0)
    run(tars(tmp_path))
    (index,) = indexes(cache)
    sound = index.read_bytes()
    for _ in range(40):
        for file in (each for each in cache.rglob("*") if each.is_file() and not each.suffix):
            data = bytearray(file.read_bytes())
            at = rng.choice([0, rng.randrange(len(data)), len(data) - rng.randint(1, 28)])
            data[at] ^= rng.randint(1, 255)
            file.write_bytes(data[: rng.choice([None, None, at])])
        assert run(tars(tmp_path)) == samples
        assert index.read_bytes() == sound


def test_read_only_data_and_a_read_only_copy_of_the_cache_are_enough(tmp_path, cache, scans):
    (data := tmp_path / "data").mkdir()
    samples = write_shards(data, 2, 3, 50_000, ".tgz")
    run(tars(data))
    # Copied as an image build would, with new times.
    shutil.copytree(cache, tmp_path / "copy" / "cache", copy_function=shutil.copyfile)
    shutil.copytree(data, tmp_path / "copy" / "data", copy_function=shutil.copyfile)
    (tmp_path / "copy" / "new.tar").write_bytes(tar_bytes([("a.txt", b"")]))
    before = sorted((tmp_path / "copy").rglob("*"))

    def read():
        os.environ["FEEDLINE_CACHE"] = str(tmp_path / "copy" / "cache")
        # Permissions do not bind root, so refuse writes the way a read-only mount does.
        sys.addaudithook(_refuse_writes_under(str(tmp_path / "copy")))
        assert run(tars(tmp_path / "copy" / "data")) == samples
        with pytest.raises(feedline.DataError, match=r"Read-only file system.*FEEDLINE_CACHE"):
            run(tars(tmp_path / "copy" / "new.tar"))

    assert exit_code(forked(read)) == 0
    assert sorted((tmp_path / "copy").rglob("*")) == before
    assert len(scans()) == 2


def _refuse_writes_under(folder):
    def hook(event, args):
        opens = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens or event in ("os.mkdir", "os.utime")) and str(args[0]).startswith(folder):
            raise OSError(30, "Read-only file system", str(args[0]))

    return hook


def test_nothing_is_written_beside_the_data(tmp_path):
    write_shards(tmp_path, 1, 1, 10)
    run(tars(tmp_path))
    assert [each.name for each in tmp_path.iterdir()] == ["shard-0.tar"]


def test_a_full_disk_is_a_clear_error_that_leaves_nothing_behind(tmp_path, cache):
    samples = write_shards(tmp_path, 1, 3, 100_000, ".tgz")

    def fill():
        said = r"cannot be written: File too large\. Free some space, or set FEEDLINE_CACHE"
        with limited(resource.RLIMIT_FSIZE, 100_000), pytest.raises(feedline.DataError, match=said):
            feedline.load(tars(tmp_path))

    assert exit_code(forked(fill)) == 0
    assert not indexes(cache) and not list(cache.rglob("*.tmp"))
    assert run(tars(tmp_path)) == samples


def test_remote_files_are_read_though_the_disk_has_no_room_for_them(web):
    samples = write_shards(web.folder, 1, 3, 100_000)
    run(tars(web.folder))

    def fill():
        with limited(resource.RLIMIT_FSIZE, 100_000):
            assert run(tars(web.url)) == samples

    assert exit_code(forked(fill)) == 0


def test_a_cache_that_is_no_folder_is_a_clear_error(tmp_path, monkeypatch):
    write_shards(tmp_path, 1, 1, 10)
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "shard-0.tar"))
    with pytest.raises(feedline.DataError, match=r"cannot be written.*FEEDLINE_CACHE"):
        run(tars(tmp_path))


def test_a_file_that_changes_size_before_it_is_read_is_refused(tmp_path):
    write_shards(tmp_path, 1, 30, 100)
    with feedline.load(tars(tmp_path)) as loader:
        write_shards(tmp_path, 1, 1, 100)
        with pytest.raises(feedline.DataError, match=r"shard-0\.tar changed from"):
            list(loader)


def test_a_new_time_before_a_file_is_read_is_fine_but_new_content_is_not(tmp_path):
    samples = write_shards(tmp_path, 1, 2, 10)
    os.utime(tmp_path / "shard-0.tar", (0, 0))
    with feedline.load(tars(tmp_path)) as one, feedline.load(tars(tmp_path)) as other:
        (tmp_path / "shard-0.tar").touch()
        assert list(one) == samples
        write_shards(tmp_path, 1, 3, 20)
        with pytest.raises(feedline.DataError, match=r"shard-0\.tar changed while in use"):
            list(other)


def test_a_file_that_is_rewritten_while_it_is_indexed_spoils_no_index(tmp_path, monkeypatch):
    old, scan = write_shards(tmp_path, 1, 2, 10), WebDataset.scan
    with monkeypatch.context() as patch:
        rewrite = lambda *args: (write_shards(tmp_path, 1, 3, 20), scan(*args))  # noqa: E731
        os.utime(tmp_path / "shard-0.tar", (0, 0))
        patch.setattr(WebDataset, "scan", rewrite)
        with pytest.raises(feedline.DataError, match=r"shard-0\.tar changed"):
            run(tars(tmp_path))
    write_shards(tmp_path, 1, 2, 10)
    assert run(tars(tmp_path)) == old


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", "a/s2.tar a/s10.tar b/c/s1.TAR b/s09.tar b/s10.tar"),
        ("a", "a/s2.tar a/s10.tar"),
        ("*/s1*", "a/s10.tar b/s10.tar"),
        ("**/s?.*", "a/s2.tar b/c/s1.TAR"),
        ("[ab]/s10.tar", "a/s10.tar b/s10.tar"),
        ("b/s{09..10}.tar", "b/s09.tar b/s10.tar"),
        ("{b,a}/s10.tar", "a/s10.tar b/s10.tar"),
        ("a/{s2.tar,*}", "a/s2.tar a/s10.tar"),
    ],
)
def test_folders_globs_and_braces_give_each_file_once_in_natural_order(tmp_path, pattern, expected):
    named(tmp_path, "a/s10.tar", "a/s2.tar", "b/s10.tar", "b/s09.tar", "b/c/s1.TAR")
    named(tmp_path, "a/._s2.tar", ".hidden/s1.tar", "a/s1.tar.md5")
    assert names_at(f"{tmp_path}/{pattern}") == expected.split()


@pytest.mark.parametrize("pattern", ["", "*.tar", "**", "**/*.tar", "2.tar", "{1,2}.tar"])
@pytest.mark.parametrize(
    ("target", "said"), [("gone", "is a link to nothing"), ("2.tar", "cannot")]
)
def test_a_broken_link_is_never_passed_over(tmp_path, pattern, target, said):
    named(tmp_path, "1.tar")
    (tmp_path / "2.tar").symlink_to(target)
    with pytest.raises(feedline.DataError, match=rf"/2\.tar {said}"):
        names_at(f"{tmp_path}/{pattern}")


def test_a_broken_link_of_another_kind_does_not_stop_a_glob(tmp_path):
    named(tmp_path, "1.tar")
    (tmp_path / "notes.md").symlink_to("gone")
    assert names_at(f"{tmp_path}/*") == ["1.tar"]


@pytest.mark.parametrize(
    ("kind", "path", "whole", "link"),
    [
        ("image_folder", "*/*.png", "cat/1.png", "cat/2.png"),
        ("image_folder", ".", "cat/1.png", "dog"),
        ("kaldi", ".", "wav.scp", "segments"),
        ("megatron", "part-?", "part-1.idx", "part-2.idx"),
    ],
)
def test_no_source_passes_over_a_broken_link(tmp_path, kind, path, whole, link):
    (tmp_path / "cat").mkdir()
    (tmp_path / whole).write_text("one one.wav\n")
    (tmp_path / link).symlink_to("gone")
    with pytest.raises(feedline.DataError, match=f"{link} is a link to nothing"):
        feedline.load(chain({"type": kind, "path": f"{tmp_path}/{path}"}))


def test_a_file_that_is_deleted_before_it_is_read_is_named(tmp_path):
    write_shards(tmp_path, 1, 3, 10)
    with feedline.load(tars(tmp_path)) as loader:
        (tmp_path / "shard-0.tar").unlink()
        with pytest.raises(feedline.DataError, match=r"shard-0\.tar cannot be read: No such file"):
            list(loader)


def test_a_list_keeps_the_order_written(tmp_path):
    named(tmp_path, "1.tar", "2.tar")
    assert names_at([tmp_path / "2.tar", tmp_path]) == ["2.tar", "1.tar", "2.tar"]


@pytest.mark.parametrize("name", ["mes données", "数据", "run[1]", "{a,b}", "100%", "a#b?c"])
def test_odd_characters_in_paths_are_only_characters(tmp_path, name):
    named(tmp_path, f"{name}/{name}.tar")
    folder, expected = tmp_path / name, [f"{name}/{name}.tar".encode()]
    for path in (folder, folder / f"{name}.tar", f"file://{folder}", "*.tar"):
        assert [each["txt"] for each in run({**tars(path), "root": str(folder)})] == expected


def test_a_link_back_to_a_folder_above_repeats_nothing(tmp_path):
    named(tmp_path, "a/1.tar")
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert names_at(tmp_path) == ["a/1.tar"]


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        ("s{1..3}.tar", r"no file matches .*s2\.tar"),
        ("s1.tr", r'did you mean "s1\.tar"'),
        ("*.tgz", r"no file matches .*\*\.tgz"),
        ("notes", r"has no files of this format\. It holds a\.txt"),
        ("s{0..99999999999}.tar", "expands to over 2,000,000 paths"),
    ],
)
def test_a_path_that_misses_says_what_is_there(tmp_path, pattern, said):
    named(tmp_path, "s1.tar", "s3.tar", "notes/a.txt")
    with pytest.raises(feedline.DataError, match=said):
        names_at(tmp_path / pattern)


def test_files_beyond_what_can_be_mapped_read_the_same(tmp_path, monkeypatch):
    write_shards(tmp_path, 3, 5, 100)
    rest = {"type": "pack", "length": 16, "eos": 0}, {"type": "batch", "size": 3}
    specs = tars(tmp_path, shuffle=True), chain(corpus(tmp_path, 1, range(40), shuffle=True), *rest)
    expected = [run(spec) for spec in specs]
    monkeypatch.setattr(mapping, "MOST_MAPS", 0)
    assert [run(spec) for spec in specs] == expected


@pytest.mark.parametrize("count", [300, pytest.param(5_000, marks=pytest.mark.slow)])
def test_many_shards_are_read_under_a_limit_of_256_open_files(tmp_path, count):
    template = tar_bytes([("a.cls", b"@@@@@")])[:2048]
    for at in range(count):
        (tmp_path / f"{at}.tar").write_bytes(template.replace(b"@@@@@", b"%05d" % at))
    source = {"type": "webdataset", "path": str(tmp_path), "shuffle": True}

    def read():
        with limited(resource.RLIMIT_NOFILE, 256):
            batches = run(chain(source, {"type": "batch", "size": 500}))
        assert sorted(int(each) for batch in batches for each in batch["cls"]) == list(range(count))

    assert exit_code(forked(read)) == 0


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("rot", [b"123x567", b"123\xff567", b"[234567"])
def test_rot_in_a_large_index_is_an_error_whose_help_mends_it(tmp_path, cache, cached, rot):
    rows = [{"v": {"text": "a" * 100_000}}, {"v": 1234567}]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    stages = [{"type": "map", "fn": "builtins:dict"}, {"type": "cache"}] * cached
    spec = chain({"type": "jsonl", "path": str(path)}, *stages)
    assert run(spec) == rows
    for index in filter(Path.is_file, cache.rglob("*")):
        # With its time kept, a large index is not checked again.
        before = index.stat()
        index.write_bytes(index.read_bytes().replace(b"1234567", rot))
        os.utime(index, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(feedline.DataError, match=r'field "v" .* is damaged.*`touch`') as caught:
        run(spec)
    assert caught.value.transient and str(cache / "indexes-v1") in str(caught.value)
    for index in (cache / "indexes-v1").rglob("*"):
        index.touch()
    assert run(spec) == rows
