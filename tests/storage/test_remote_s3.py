import random
import sys
import traceback

import pytest
from support.helpers import chain, corpus, run
from support.shards import write_shards

import feedline
from feedline.storage.paths import Finder

pytestmark = pytest.mark.slow


def tars(path, options, **more):
    return chain({"type": "webdataset", "path": path, "storage_options": options, **more})


def test_folders_globs_and_ranges_give_the_files_in_natural_order(s3):
    (folder := s3.folder / "mes données").mkdir()
    samples = write_shards(folder, 11, 2, 100)
    (folder / "._shard-0.tar").write_bytes(b"a sidecar")
    (folder / "notes.txt").write_text("not a shard")

    for path in ("", "/mes données", "/mes données/", "/*/*.tar", "/mes données/shard-{0..10}.tar"):
        assert run(tars(s3.url + path, s3.options)) == samples, path
    assert run(tars(f"{s3.url}/**/shard-?.tar", s3.options)) == samples[:20]


def test_packed_tokens_match_local_ones_with_no_room_in_the_cache(s3):
    local = corpus(s3.folder, 1, [900] * 300, shuffle=True)
    remote = {**local, "path": f"{s3.url}/corpus1", "storage_options": s3.options}
    rest = {"type": "pack", "length": 4096}, {"type": "batch", "size": 8}

    assert run(chain(remote, *rest, runner={"cache_limit": 1})) == run(chain(local, *rest))


def test_an_object_that_is_replaced_is_noticed(s3):
    write_shards(s3.folder, 1, 4, 100)
    spec = {**tars(s3.url, s3.options), "runner": {"cache_limit": 1}}
    with feedline.load(spec) as loader:
        samples = write_shards(s3.folder, 1, 4, 100, seed=1)
        with pytest.raises(feedline.DataError, match=r"shard-0\.tar changed on the server"):
            list(loader)
    assert run(spec) == samples


@pytest.mark.parametrize(
    ("path", "secret", "said"),
    [
        ("s3://bucket/shard-0.tar", "wrong-secret", "Check the credentials"),
        ("s3://bucket/shard-9.tar", "made-up-secret", "no file matches s3://bucket/shard-9.tar"),
        ("s3://absent/*.tar", "made-up-secret", "no file matches"),
        ("s3://id:wrong-secret/x@bucket/shard-0.tar", "made-up-secret", "as storage_options"),
    ],
)
def test_errors_say_what_is_wrong_without_the_keys(s3, path, secret, said):
    write_shards(s3.folder, 1, 1, 10)
    with pytest.raises(feedline.DataError, match=said) as caught:
        run(tars(path, {**s3.options, "secret": secret}))

    shown = "".join(traceback.format_exception(caught.value))
    assert "wrong-secret" not in shown and "made-up" not in shown


def test_the_client_outlasts_a_server_that_fails_in_every_way(s3, web):
    # To a client that never lists, a web server whose first folder is the bucket is S3 enough.
    (web.folder / "bucket").mkdir()
    samples = write_shards(web.folder / "bucket", 2, 6, 50_000)
    faults = [503, "drop", "cut", "short", 500] * 2 + [None] * 10
    random.Random(0).shuffle(faults)
    web.fault = lambda request: faults.pop() if faults else None
    options = {**s3.options, "endpoint_url": web.url}
    spec = tars("s3://bucket/shard-{0,1}.tar", options)

    assert run({**spec, "runner": {"cache_limit": 1, "prefetch": 1}}) == samples
    assert len(faults) < 5


def test_a_missing_extra_is_named(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(feedline.DataError, match=r"feedline\[s3\]"):
        run(tars(s3.url, s3.options))


def test_keys_that_expire_during_a_run_are_read_again(s3, web, tmp_path, monkeypatch):
    def issue(key):
        keys.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=made-up\n")
        expired = 400, {}, b"<Error><Code>ExpiredToken</Code><Message>old</Message></Error>"
        web.fault = lambda it: (
            None if key in f"{it.headers['Authorization']}{it.query}" else expired
        )

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys := tmp_path / "keys"))
    (web.folder / "bucket").mkdir()
    samples = write_shards(web.folder / "bucket", 1, 4, 100)
    spec = tars("s3://bucket/shard-0.tar", {"endpoint_url": web.url})
    issue("first-key")
    with feedline.load({**spec, "runner": {"cache_limit": 1}}) as loader:
        issue("second-key")
        assert list(loader) == samples


@pytest.fixture
def calls(monkeypatch):
    """The names of the calls that reach botocore."""
    from aiobotocore.client import AioBaseClient

    made, real = [], AioBaseClient._make_api_call
    monkeypatch.setattr(
        AioBaseClient, "_make_api_call", lambda *it: made.append(it[1]) or real(*it)
    )
    return made


def test_many_files_are_listed_with_no_request_for_each(s3, calls, tmp_path):
    (s3.folder / "a+b c").mkdir()
    names = [f"a+b c/{at:04}.txt" for at in range(1100)]
    for name in names:
        (s3.folder / name).write_text(name)

    for path in "a+b c", "a+b c/*.txt", "**/*.txt", "a+b c/{0000..1099}.txt", "a*":
        calls.clear()
        found = Finder(s3.options, None).find(f"{s3.url}/{path}", tmp_path, bool)
        assert [file.path for file in found] == [f"{s3.url}/{name}" for name in names], path
        assert len(calls) < 10
    assert found[-1] == Finder(s3.options, None).file(found[-1].path)
    assert found[-1].read() == names[-1].encode()


def test_shuffled_documents_share_one_signature(s3, calls):
    local = corpus(s3.folder, 1, [20] * 3000, shuffle=True)
    remote = {**local, "path": f"{s3.url}/corpus1", "storage_options": s3.options}
    rest = {"type": "batch", "size": 100}, {"type": "take", "count": 1}

    assert run(chain(remote, *rest, runner={"cache_limit": 1})) == run(chain(local, *rest))
    assert calls.count("GetObject") < 5
