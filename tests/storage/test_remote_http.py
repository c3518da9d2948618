import base64
import json
import logging
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import threading
import traceback
from itertools import cycle

import numpy as np
import pytest
from support.helpers import chain, corpus, plain, run
from support.shards import write_shards

import feedline

NO_ROOM = {"cache_limit": 1}


def tars(path, *rest, runner=None, **options):
    return chain({"type": "webdataset", "path": path, **options}, *rest, runner=runner or {})


def size_of(folder, pattern="**/*"):
    return sum(each.stat().st_size for each in folder.glob(pattern) if each.is_file())


def kept(cache):
    """The bytes that downloads take on the disk, where a hole takes none."""
    found = [each.stat() for each in cache.glob("remote-*/**/*") if each.is_file()]
    return sum(min(each.st_size, each.st_blocks * 512) for each in found)


def empty(cache):
    for folder in cache.glob("remote-*"):
        shutil.rmtree(folder)


def by_ranks(spec, count, before=lambda: None):
    """Return the global order of batches, with each rank run in turn."""
    spec = {**spec, "runner": {**spec.get("runner", {}), "uneven": "keep"}}
    ranks = [(before(), run(spec, rank=rank, world_size=count))[1] for rank in range(count)]
    return [ranks[at % count][at // count] for at in range(sum(map(len, ranks)))]


def test_folders_globs_and_ranges_give_the_files_in_natural_order(web):
    (folder := web.folder / "all" / "mes données #1").mkdir(parents=True)
    samples = write_shards(folder, 11, 2, 100)
    (folder / "._shard-0.tar").write_bytes(b"a sidecar")
    (folder / "notes.txt").write_text("not a shard")
    inside = "/all/mes données %231"

    for path in ("/", "/all", "/all/*/*.tar", "/**/sh*", inside, inside + "/shard-{0..10}.tar"):
        assert run(tars(web.url + path)) == samples, path


def test_a_missing_file_is_named_before_the_rest_of_a_long_range_is_asked_for(web):
    write_shards(web.folder, 2, 1, 10)
    with pytest.raises(feedline.DataError, match=rf"no file matches {web.url}/shard-2\.tar"):
        run(tars(web.url + "/shard-{0..99999}.tar"))
    assert len(web.requests) < 1000


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_many_files_are_looked_up_and_read_at_once(web, cache, method):
    samples = write_shards(web.folder, 8, 1, 100)
    spec = tars(web.url + "/shard-{0..7}.tar", {"type": "batch", "size": 8})
    run(spec)
    empty(cache)
    # No request is answered until eight are waiting.
    together = threading.Barrier(8, timeout=20)
    web.fault = lambda request: None if request.method != method or together.wait() >= 0 else 404

    assert run(spec)[0]["jpg"] == [each["jpg"] for each in samples]
    assert not together.broken


def test_neighbouring_members_share_a_request(web):
    write_shards(web.folder, 1, 64, 20_000)
    spec = tars(web.url, {"type": "batch", "size": 32}, runner=NO_ROOM)
    run(spec)
    web.forget()

    assert len(run(spec)) == 2
    assert len([each for each in web.gets if each.path != "/"]) <= 2


@pytest.mark.parametrize("suffix", [".tar", ".tgz"])
@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("ranges", [True, False])
def test_indexing_downloads_a_file_once(web, suffix, limit, ranges):
    write_shards(web.folder, 2, 6, 200_000, suffix)
    web.ranges = ranges
    feedline.load(tars(f"{web.url}/shard-{{0,1}}{suffix}", runner={"cache_limit": limit})).close()

    assert web.sent == size_of(web.folder)


def test_ranks_that_start_together_download_a_file_once_between_them(web):
    write_shards(web.folder, 3, 4, 50_000)
    spec = tars(web.url + "/shard-{0..2}.tar", runner=NO_ROOM)
    ranks = [threading.Thread(target=lambda: feedline.load(spec).close()) for _ in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()

    assert web.sent == size_of(web.folder)


@pytest.mark.parametrize("limit", [None, 1_200_000, 1])
def test_shuffled_tars_are_downloaded_about_once_by_ranks_on_separate_machines(web, cache, limit):
    write_shards(web.folder, 4, 40, 20_000)
    batch, runner = {"type": "batch", "size": 8}, {"cache_limit": limit}
    expected = run(tars(str(web.folder), batch, shuffle=True))
    spec = tars(web.url + "/shard-{0..3}.tar", batch, shuffle=True, runner=runner)

    assert by_ranks(spec, 4, before=lambda: empty(cache)) == expected
    web.forget()
    assert by_ranks(spec, 4, before=lambda: empty(cache)) == expected
    assert web.sent <= 1.5 * size_of(web.folder)


@pytest.mark.parametrize("kind", ["megatron", "tokens"])
def test_long_documents_are_downloaded_about_once_however_they_are_cut(web, kind):
    local = corpus(web.folder, 1, [900] * 60, shuffle=True)
    if kind == "tokens":
        local = {"type": "tokens", "path": f"{local['path']}.bin", "dtype": "int64"}
    remote = {**local, "path": local["path"].replace(str(web.folder), web.url)}
    rest = [{"type": "pack", "length": 256, "overlap": 1}, {"type": "shuffle"}]
    rest += [{"type": "batch", "size": 4}, {"type": "collate", "labels": "shift"}]
    spec = chain(remote, *rest, runner=NO_ROOM)
    feedline.load(spec).close()
    web.forget()

    assert by_ranks(spec, 3) == run(chain(local, *rest))
    assert web.sent <= 1.5 * size_of(web.folder, "*.bin")


def test_what_one_rank_downloaded_serves_the_others_and_later_epochs(web):
    local = corpus(web.folder, 1, [700] * 250, shuffle=True)
    rest = {"type": "pack", "length": 1000}, {"type": "batch", "size": 5}
    spec = chain({**local, "path": f"{web.url}/corpus1.bin"}, *rest)
    by_ranks(spec, 2)
    web.forget()

    with feedline.load(spec) as loader, feedline.load(chain(local, *rest)) as reference:
        loader.set_epoch(1)
        reference.set_epoch(1)
        assert plain(list(loader)) == plain(list(reference))
    assert not web.gets


def test_the_cache_stays_under_its_limit_and_still_saves_downloads(web, cache):
    samples = write_shards(web.folder, 8, 10, 30_000)
    limit, sizes = 1_100_000, []
    spec = tars(web.url + "/shard-{0..7}.tar", runner={"cache_limit": limit})
    web.fault = lambda request: sizes.append(kept(cache))
    assert run(spec) == samples
    web.forget()

    assert run(spec) == samples
    assert limit / 2 < max(sizes) <= limit
    assert web.sent < 0.7 * size_of(web.folder)


def test_files_of_an_earlier_run_make_room_and_a_lower_limit_is_met(web, cache):
    samples = write_shards(web.folder, 2, 10, 30_000)
    limit = {"cache_limit": 400_000}
    earlier = f"import feedline; feedline.load({tars(f'{web.url}/shard-0.tar')!r})"
    subprocess.run([sys.executable, "-c", earlier], check=True)
    spec = tars(f"{web.url}/shard-1.tar", runner=limit)
    assert run(spec) == samples[10:]
    web.forget()

    assert run(spec) == samples[10:]
    assert not web.gets and kept(cache) <= 400_000
    assert run({**spec, "runner": {"cache_limit": 1000}}) == samples[10:]
    assert kept(cache) <= 1000


def test_a_damaged_cache_is_never_delivered(web, cache):
    samples, rng = write_shards(web.folder, 2, 8, 10_000), random.Random(0)
    spec = tars(web.url + "/shard-{0,1}.tar", {"type": "batch", "size": 16})
    for _ in range(12):
        assert run(spec)[0]["jpg"] == [each["jpg"] for each in samples]
        files = list(cache.glob("remote-*/*/*"))
        assert files
        for file in [*files, *cache.glob("remote-*/usage")]:
            data = bytearray(file.read_bytes())
            at = rng.choice([rng.randrange(len(data)), len(data) - rng.randint(1, 20)])
            data[at : rng.choice([at + 1, None])] = rng.randbytes(1)
            file.write_bytes(data)


@pytest.mark.parametrize("fault", [503, 429, "drop", "cut", "short", "shifted", "stall"])
def test_passing_faults_change_nothing(web, fault):
    samples = write_shards(web.folder, 1, 4, 30_000)
    faults = cycle([fault, None])
    web.fault = lambda request: next(faults)
    options = {"timeout": 0.3} if fault == "stall" else {}
    spec = tars(f"{web.url}/shard-0.tar", {"type": "batch", "size": 4}, storage_options=options)

    assert run({**spec, "runner": NO_ROOM})[0]["jpg"] == [each["jpg"] for each in samples]
    assert len(web.gets) > 2


def test_a_server_that_always_breaks_off_is_read_from_where_it_stopped(web):
    samples = write_shards(web.folder, 1, 3, 30_000)
    web.fault = lambda request: "short"

    assert run(tars(f"{web.url}/shard-0.tar", storage_options={"retries": 0})) == samples
    assert web.sent == size_of(web.folder)


@pytest.mark.parametrize(
    ("fault", "said", "tries"),
    [
        (503, "503 Service Unavailable.*`retries`", 3),
        ("stall", "did not answer in time", 3),
        (403, "403 Forbidden. Check the credentials", 1),
        (404, "no longer on the server", 1),
    ],
)
def test_a_lasting_fault_is_an_error_and_the_loader_goes_on_once_it_is_over(
    web, fault, said, tries
):
    samples = write_shards(web.folder, 1, 1, 1000)
    options = {"retries": 2, "timeout": 0.3 if fault == "stall" else 30}
    spec = tars(f"{web.url}/shard-0.tar", storage_options=options, fields=["jpg"], runner=NO_ROOM)
    with feedline.load(spec) as loader:
        web.forget()
        web.fault = lambda request: fault
        with pytest.raises(feedline.DataError, match=rf"shard-0\.tar.*{said}"):
            list(loader)
        # Twice more, to find the row at fault.
        assert len(web.requests) == tries + 2
        web.fault = lambda request: None
        assert list(loader) == [{"jpg": samples[0]["jpg"]}]


@pytest.mark.parametrize("limit", [None, 1])
def test_a_server_that_ignores_ranges_gives_the_same_data(web, cache, caplog, limit):
    write_shards(web.folder, 2, 6, 200_000)
    web.ranges, batch = False, {"type": "batch", "size": 3}
    spec = tars(web.url + "/shard-{0,1}.tar", batch, shuffle=True, runner={"cache_limit": limit})
    feedline.load(spec).close()
    empty(cache)
    web.forget()

    assert by_ranks(spec, 2) == run(tars(str(web.folder), batch, shuffle=True))
    assert ("ignores range requests" in caplog.text) == bool(limit)
    assert limit or web.sent == size_of(web.folder)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_server_that_tells_no_lengths_and_refuses_head_is_read(web, ranges):
    samples = write_shards(web.folder, 1, 3, 1000)
    web.lengths, web.ranges, web.version = False, ranges, None
    web.fault = lambda request: 405 if request.method == "HEAD" else None

    assert run(tars(f"{web.url}/shard-0.tar", runner=NO_ROOM)) == samples


@pytest.mark.parametrize(("version", "count"), [("ETag", 3), ("Last-Modified", 3), (None, 30)])
def test_a_file_that_changes_is_refused_while_in_use_and_read_anew_later(
    web, cache, version, count
):
    web.version = version
    write_shards(web.folder, 1, 3, 100)
    os.utime(web.folder / "shard-0.tar", (0, 10**9))
    spec = tars(f"{web.url}/shard-0.tar")
    with feedline.load(spec) as cached, feedline.load(spec) as uncached:
        state = cached.state_dict()
        samples = write_shards(web.folder, 1, count, 100, seed=1)
        assert run(spec) == samples
        empty(cache)
        with pytest.raises(feedline.DataError, match=r"shard-0\.tar changed on the server"):
            list(uncached)
    with feedline.load(spec) as loader, pytest.raises(feedline.StateError):
        loader.load_state_dict(state)


def test_a_state_from_a_local_copy_resumes_on_the_server(web):
    write_shards(web.folder, 2, 5, 100)
    with feedline.load(tars(str(web.folder), shuffle=True)) as loader:
        batches = iter(loader)
        next(batches)
        state, rest = loader.state_dict(), list(batches)
    with feedline.load(tars(web.url, shuffle=True)) as loader:
        loader.load_state_dict(state)
        assert list(loader) == rest


def test_addresses_that_differ_only_in_their_query_are_different_files(web):
    samples = write_shards(web.folder, 1, 1, 100)
    assert run(tars(web.url + "/shard-0.tar?part={1..3}")) == samples * 3
    assert {each.query for each in web.gets} == {"part=1", "part=2", "part=3"}


def test_a_new_signature_does_not_download_the_file_again(web):
    samples = write_shards(web.folder, 1, 1, 100)
    run(tars(web.url + "/shard-0.tar?X-Amz-Signature=one"))
    web.forget()
    assert run(tars(web.url + "/shard-0.tar?X-Amz-Signature=two")) == samples
    assert not web.gets


@pytest.mark.parametrize("way", ["login", "token", "query", "bare query", "header"])
def test_credentials_reach_the_server_and_nothing_else(web, cache, caplog, way):
    caplog.set_level(logging.DEBUG)
    secret = "hunter2hunter2"
    login = {"login": f"me:{secret}@", "token": f"{secret}@"}.get(way, "")
    query = {"query": f"?sig=a%2Fb&key={secret}", "bare query": f"?{secret}"}.get(way, "")
    options = {"headers": {"Authorization": f"Bearer {secret}"}} if way == "header" else {}
    basic = base64.b64encode(f"me:{secret}".encode() if way == "login" else f"{secret}:".encode())
    known = f"Bearer {secret}", f"Basic {basic.decode()}"
    web.fault = lambda request: (
        None if request.headers["Authorization"] in known or f"?{request.query}" == query else 403
    )
    local = corpus(web.folder, 1, [5, 6])
    (web.folder / "corpus2.idx").write_bytes(b"damaged")
    (web.folder / "corpus2.bin").write_bytes(b"")

    def spec(name, scheme="http"):
        path = f"{scheme}://{login}127.0.0.1:{web.server_port}/{name}{query}"
        return chain({**local, "path": path, "storage_options": {**options, "retries": 1}})

    def failure(*args):
        with pytest.raises(feedline.DataError, match=r"127\.0\.0\.1") as caught:
            run(spec(*args))
        shown.append("".join(traceback.format_exception(caught.value)))

    with feedline.load(spec("corpus1")) as loader:
        assert plain(list(loader)) == run(chain(local))
        shown = [json.dumps(loader.state_dict()), repr(loader.stats()), repr(loader)]
    failure("corpus2")
    failure("absent")
    failure("corpus1", "htp")
    for fault in (401, "drop", 301):
        web.fault = lambda request, fault=fault: fault
        failure("corpus1")
    shown += [caplog.text, *map(str, cache.rglob("*"))]
    shown += [each.read_text("latin-1") for each in cache.rglob("*") if each.is_file()]

    assert [text for text in shown if secret in text] == []


@pytest.mark.parametrize("option", [{"timeout": 0}, {"timeout": "5"}, {"retries": -1}])
def test_a_wrong_timeout_or_count_of_retries_is_named(web, option):
    with pytest.raises(feedline.FeedlineError, match=f"storage_options.{next(iter(option))}"):
        run(tars(web.url, storage_options=option))


def test_a_forked_child_and_its_parent_both_go_on_reading(web):
    samples = write_shards(web.folder, 2, 4, 1000)
    with feedline.load(tars(web.url, runner=NO_ROOM)) as loader:
        assert list(loader) == samples
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(list(loader) != samples)
        )
        child.start()
        assert list(loader) == samples
        child.join()
        assert child.exitcode == 0
        assert list(loader) == samples


@pytest.mark.slow
def test_a_program_ends_quietly_while_a_request_hangs(web):
    write_shards(web.folder, 1, 8, 1000)
    spec = tars(f"{web.url}/shard-0.tar", fields=["jpg"], runner={**NO_ROOM, "workers": 2})
    feedline.load(spec).close()
    web.fault = lambda request: (
        None if request.headers.get("Range", "=512-").count("=512-") else "stall"
    )
    program = f"import feedline; batches = iter(feedline.load({spec!r})); next(batches)"

    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=50)
    assert (done.returncode, done.stderr) == (0, b"")


def test_other_fsspec_file_systems_and_other_formats_are_read(tmp_path):
    import fsspec

    np.save(tmp_path / "x.npy", rows := np.arange(60).reshape(20, 3))
    fsspec.filesystem("memory").put_file(str(tmp_path / "x.npy"), f"/{tmp_path.name}/x.npy")

    for path in (f"memory://{tmp_path.name}", f"memory://{tmp_path.name}/*.npy"):
        (batch,) = run(chain({"type": "arrays", "path": path}, {"type": "batch", "size": 20}))
        assert list(batch.values()) == [rows.tolist()]
