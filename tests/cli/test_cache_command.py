import os
import re
import time
from pathlib import Path

import pytest
from support.chatting import assistant, chat_spec, user
from support.commands import as_json, invoke
from support.helpers import chain, run, table
from support.shards import write_shards

import feedline
from feedline.storage import cache as folder


def files(cache, pattern="*-v1/??/*"):
    return {each for each in cache.glob(pattern) if each.suffix != ".lock"}


def age(paths, days):
    for path in paths:
        os.utime(path, (time.time() - days * 86_400,) * 2)


@pytest.fixture
def spec(web):
    write_shards(web.folder, 3, 4, 5000)
    run(found := chain({"type": "webdataset", "path": web.url}))
    return found


def test_it_shows_the_files_and_bytes_of_each_kind(spec, cache):
    found = as_json("cache")
    assert (found["version"], found["folder"]) == (1, str(cache))
    for kind, name in ("indexes", "indexes-v1"), ("downloads", "remote-v1"):
        sizes = [each.stat().st_size for each in files(cache, f"{name}/??/*")]
        assert (found["kinds"][kind]["files"], found["kinds"][kind]["bytes"]) == (
            len(sizes),
            sum(sizes),
        )
    assert re.search(r"downloads +3 +\d+(\.\d)? kB +\d{4}-", invoke("cache").stdout)
    invoke("cache", "prune", "--all")
    assert not any(each["files"] for each in as_json("cache")["kinds"].values())


def test_a_missing_folder_is_empty_and_is_not_made(cache):
    cache.rmdir()
    assert as_json("cache", "prune", "--all")["removed"]["indexes"]["files"] == 0
    assert not cache.exists()


def test_age_counts_from_the_last_use(tmp_path, cache):
    specs = [chain(table(tmp_path, name, x=[name, name])) for name in "ab"]
    run(specs[0])
    used = files(cache, "indexes-v1/??/*")
    run(specs[1])
    age(before := files(cache), 40)
    run(specs[0])

    planned = as_json("cache", "prune", "--older-than", "30d", "--dry-run")
    assert files(cache) == before
    assert as_json("cache", "prune", "--older-than", "30d") == {**planned, "dry_run": False}
    assert files(cache, "indexes-v1/??/*") == used


def test_a_size_keeps_the_most_recently_used_of_the_kinds_that_are_named(spec, cache):
    downloads = sorted(files(cache, "remote-v1/??/*"))
    others = files(cache) - set(downloads)
    for days, path in enumerate(downloads):
        age([path], days)
    size = downloads[0].stat().st_size
    as_json("cache", "prune", "--kind", "downloads", "--max-size", f"{size * 1.5 / 1000}kB")

    assert files(cache) == others | {downloads[0]}
    assert int((cache / "remote-v1" / "usage").read_text()) < size * 1.1


def test_a_running_loader_goes_on_when_everything_is_pruned(spec, cache):
    expected = run(spec)
    with feedline.load({**spec, "runner": {"workers": 0, "prefetch": 1}}) as loader:
        batches = iter(loader)
        first = next(batches)
        assert "Removed" in invoke("cache", "prune", "--all").stdout
        assert not files(cache)
        assert [first, *batches] == expected


def test_what_is_being_built_stays_and_what_was_abandoned_goes(cache):
    path = folder.entry("indexes", "ab" * 16)
    with folder.locked(path), folder.published(path) as stream:
        stream.write(b"half")
        age(cache.glob("*/*/*"), 2)
        assert as_json("cache", "prune", "--all")["removed"]["indexes"]["files"] == 0
    assert path.read_bytes() == b"half"
    (left := path.with_name(f"{path.name}.{'0' * 12}.tmp")).write_bytes(b"half")
    age([left], 2)
    as_json("cache", "prune", "--max-size", "1GB")
    assert files(cache) == {path}


def test_nothing_that_is_not_feedlines_is_removed(spec, cache, tmp_path):
    name = "cd" * 16
    own = [f"photos-v1/cd/{name}", f"indexes-v2/cd/{name}", f"indexes-v1/ab/{name}", "notes.txt"]
    own += [f"indexes-v1/cd/{name}.txt", f"remote-v1/cd/{name}/inside"]
    kept = [*(cache / each for each in own), tmp_path / name]
    for path in kept:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    kept.append(cache / "indexes-v1" / "cd" / name)
    kept[-1].symlink_to(tmp_path / name)
    (cache / "trees-v1").mkdir()
    (cache / "trees-v1" / "cd").symlink_to(tmp_path)

    assert as_json("cache", "prune", "--all")["removed"]["downloads"]["files"] == 3
    assert all(path.read_text() == "mine" for path in kept)


def test_the_notes_of_a_tokenize_stage_are_pruned(tmp_path, cache):
    run(chat_spec(tmp_path, [{"messages": [user(), assistant()]}]))
    assert files(cache, "tokenized-v1/??/*")
    as_json("cache", "prune", "--all")
    assert not files(cache)


def test_every_kind_of_note_is_known_to_it(cache):
    code = "".join(each.read_text() for each in Path(feedline.__file__).parent.rglob("*.py"))
    kinds = set(re.findall(r'(?:cache\.note|\bentry)\(\s*"(\w+)"', code))
    for kind in kinds:
        folder.note(kind, "ab" * 16, 1)
    as_json("cache", "prune", "--all")
    assert "digests" in kinds and not files(cache)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("prune", "say what to prune"),
        ("prune --all --older-than 1d", "say what to prune"),
        ("--older-than 1d", "feedline cache prune"),
        ("prune --older-than 30", "such as 12h or 30d"),
        ("prune --max-size lots", "such as 500MB"),
    ],
)
def test_an_unclear_request_removes_nothing(cache, line, said):
    folder.note("digests", "ab" * 16, 1)
    done = invoke("cache", *line.split())
    assert (done.returncode, said in done.stderr, len(files(cache))) == (2, True, 1)
