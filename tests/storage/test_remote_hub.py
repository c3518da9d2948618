import json
import threading
import time
import traceback
import warnings

import pytest
from support.helpers import chain, corpus, json_lines, run

import feedline
from feedline.storage.paths import Finder

REPO = "hf://datasets/acme/corpus"
NAMES = ["a.jsonl", *(f"data/{at}.jsonl" for at in (1, 2, 10)), "data/deep/é #?%.jsonl"]


def write(folder, names=NAMES, tag=""):
    for name in [*names, "data/.hidden/x.jsonl"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json_lines([{"name": name + tag}]))
    (folder / "README.md").write_text("not data")
    return folder


def names(path, **options):
    return [row["name"] for row in run(chain({"type": "jsonl", "path": path, **options}))]


def test_paths_name_the_files_that_they_name_on_a_disk(hub, tmp_path):
    hub.publish(write(tmp_path))
    for path in (
        *("", "/", "/a.jsonl", "/data", "/data/*.jsonl", "/**/*.jsonl", "/*/?.jsonl", "/d*"),
        *("/data/{1,10}.jsonl", "/data/**/*.jsonl", "/data/[12].jsonl", "/data/.hidden/*"),
    ):
        assert names(REPO + path) == names(f"{tmp_path}{path}"), path
    assert names(REPO) == NAMES


def test_the_hubs_own_client_reads_this_server(hub, tmp_path):
    from huggingface_hub import HfApi

    commit, api = hub.publish(write(tmp_path)), HfApi(hub.url, token=False)
    listed = api.list_repo_tree("acme/corpus", "data", recursive=True, repo_type="dataset")

    assert {each.path for each in listed} > set(NAMES[1:])
    assert api.dataset_info("acme/corpus", revision="main").sha == commit


@pytest.mark.parametrize(
    ("name", "branch", "path"),
    [
        ("datasets/acme/corpus", "v1.0", f"{REPO}@v1.0"),
        ("datasets/acme/corpus", "refs/convert/parquet", f"{REPO}@refs/convert/parquet"),
        ("datasets/acme/corpus", "refs/pr/3", f"{REPO}@refs%2Fpr%2F3"),
        ("acme/model", "main", "hf://acme/model"),
        ("gpt2", "main", "hf://gpt2@main"),
        ("datasets/squad", "main", "hf://datasets/squad"),
    ],
)
def test_every_way_to_name_a_repository_is_read(hub, tmp_path, name, branch, path):
    hub.publish(write(tmp_path), name, branch)
    assert names(f"{path}/data/*.jsonl") == NAMES[1:4]
    assert names(f"{path}/a.jsonl") == NAMES[:1]


def test_a_renamed_repository_is_followed_with_the_token(hub, tmp_path):
    hub.publish(write(tmp_path))
    hub.token, hub.renamed = "hf_made_up", {"datasets/acme/old": "datasets/acme/corpus"}
    assert names("hf://datasets/acme/old", storage_options={"token": hub.token}) == NAMES


def test_a_load_reads_one_commit_and_the_next_load_the_new_one(hub, tmp_path):
    first = hub.publish(write(tmp_path, NAMES[:2]))

    def move_on(request):
        if "/tree/" in request.path and len(hub.revisions["datasets/acme/corpus"]) == 2:
            hub.publish(write(tmp_path, tag="!"))

    hub.fault = move_on
    stages = {name: {"type": "jsonl", "path": f"{REPO}/**/*.jsonl"} for name in "ab"}
    stages["both"] = {"type": "concat", "inputs": ["a", "b"]}

    assert [row["name"] for row in run({"stages": stages})] == NAMES[:2] * 2
    assert names(f"{REPO}/**/*.jsonl") == [f"{name}!" for name in NAMES]
    assert names(f"{REPO}@{first}/**/*.jsonl") == NAMES[:2]


def test_a_finder_lists_the_commits_of_an_earlier_one_again(hub, tmp_path):
    def read(finder):
        return [each.read() for each in finder.find(f"{REPO}/data/*", tmp_path, bool)]

    commit, finder = hub.publish(write(tmp_path)), Finder({}, 0)
    before = read(finder)
    hub.publish(write(tmp_path, tag="!"))

    assert finder.commits == {REPO: commit}
    assert read(Finder({}, 0, commits=finder.commits)) == before != read(Finder({}, 0))


def test_a_commit_is_listed_once_for_a_machine(hub, tmp_path):
    commit = hub.publish(write(tmp_path))
    ranks = [threading.Thread(target=names, args=[f"{REPO}@{commit}/data"]) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    pages = [(each.path, each.query) for each in hub.asked("tree")]
    hub.forget()

    assert len(set(pages)) == len(pages) > 2
    assert names(f"{REPO}@{commit}/data") == NAMES[1:]
    assert not hub.requests


def test_a_listing_also_tells_what_is_not_beside_the_files(hub, tmp_path):
    commit = hub.publish(write(tmp_path))
    finder = Finder({}, 0)
    finder.find(f"{REPO}@{commit}/data/*.jsonl", tmp_path, bool)
    hub.forget()

    assert finder.file(f"{REPO}@{commit}/data/.absent/journal.json") is None
    assert not hub.requests


def test_a_deep_listing_also_finds_the_other_file_of_a_pair(hub, tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    local = corpus(tmp_path / "a/b", 1, [2, 3])
    hub.publish(tmp_path)
    assert run(chain({**local, "path": f"{REPO}/**/*.idx"})) == run(chain(local))
    assert all("recursive=True" in each.query for each in hub.asked("tree"))


def test_offline_the_hub_is_asked_nothing(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(feedline.DataError, match="HF_HUB_OFFLINE is set"):
        names(REPO)
    assert not hub.requests


def test_the_proxy_of_the_environment_is_used(hub, web, monkeypatch):
    monkeypatch.setenv("http_proxy", web.url), monkeypatch.setenv("no_proxy", "")
    with pytest.raises(feedline.DataError, match="is not on the Hub"):
        names(REPO)
    assert web.requests[0].path.startswith(f"{hub.url}/api/") and not hub.requests


def test_several_ranks_are_told_the_commit_to_write(hub, tmp_path):
    commit = hub.publish(write(tmp_path))
    with pytest.warns(feedline.FeedlineWarning, match=f"(?s)unpinned.*{REPO}@{commit}"):
        run(chain({"type": "jsonl", "path": f"{REPO}@main/data"}), rank=0, world_size=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", feedline.FeedlineWarning)
        run(chain({"type": "jsonl", "path": f"{REPO}@{commit}/data"}), rank=0, world_size=2)
        names(f"{REPO}/data")


@pytest.mark.parametrize("way", ["variable", "option", "login"])
def test_the_token_reaches_the_hub_and_no_other_host(hub, web, tmp_path, cache, monkeypatch, way):
    from huggingface_hub import constants

    local = corpus(tmp_path, 1, [40] * 600, shuffle=True)
    hub.publish(write(tmp_path))
    hub.token, hub.links_to = "hf_made_up", web.url
    options = {"token": hub.token} if way == "option" else {}
    if way == "variable":
        monkeypatch.setenv("HF_TOKEN", hub.token)
    elif way == "login":
        type(tmp_path)(constants.HF_TOKEN_PATH).write_text(hub.token)
    remote = {**local, "path": f"{REPO}/corpus1", "storage_options": options}
    rest = {"type": "batch", "size": 50}, {"type": "take", "count": 2}

    assert run(chain(remote, *rest)) == run(chain(local, *rest))
    assert len(hub.cdn.requests) > 50 and not web.requests
    assert not any(each.headers["Authorization"] for each in hub.cdn.requests)
    assert not any(b"hf_made" in each.read_bytes() for each in cache.rglob("*") if each.is_file())


def test_a_small_read_fetches_only_its_bytes_and_a_redirect_serves_until_it_expires(hub, tmp_path):
    (tmp_path / "x.bin").write_bytes(data := bytes(range(256)) * 30_000)
    hub.publish(tmp_path)
    file = Finder({}, 0).file(f"{REPO}/x.bin")

    assert [file.read(at, 1000) for at in (5, 9000)] == [data[5:1005], data[9000:10_000]]
    assert (hub.cdn.sent, len(hub.asked("resolve"))) == (2000, 1)
    hub.signature = "Signature=2"
    assert file.read(7, 10) == data[7:17]


def test_a_rate_limit_is_waited_out(hub, tmp_path):
    hub.publish(write(tmp_path))
    opens = []

    def limit(request):
        if "cursor" in request.query:
            opens.append(time.monotonic() + 1)
            if time.monotonic() < opens[0]:
                return 429, {"RateLimit": '"api";r=0;t=1'}
        return None

    hub.fault = limit
    assert names(REPO, storage_options={"retries": 1}) == NAMES


@pytest.mark.parametrize(
    ("where", "reply", "said"),
    [
        ("cursor", 404, "was interrupted"),
        ("cursor", (200, {"Link": '<?cursor=3>; rel="next"'}, b"[]"), "was interrupted"),
        ("/revision/", (200, {}, b"<html>Sign in"), "not JSON. Check HF_ENDPOINT"),
        ("/revision/", (200, {}, b"{}"), "names no commit"),
        ("/tree/", (200, {}, b"<html>Sign in"), "not JSON. Check HF_ENDPOINT"),
        ("/tree/", (200, {}, b'{"error": "busy"}'), "no list of files"),
    ],
)
def test_a_listing_that_goes_wrong_is_an_error_and_is_not_kept(hub, tmp_path, where, reply, said):
    hub.publish(write(tmp_path))
    hub.fault = lambda request: reply if where in request.path + request.query else None
    with pytest.raises(feedline.DataError, match=said):
        names(REPO)
    hub.fault = lambda request: None
    assert names(REPO) == NAMES


@pytest.mark.parametrize(
    ("path", "token", "said"),
    [
        (f"{REPO}/a.jsonl", "hf_wrong_one", "401.*HF_TOKEN"),
        ("hf://datasets/acme/absent/a.jsonl", "hf_made_up", "acme/absent is not on the Hub"),
        (f"{REPO}@v9/a.jsonl", "hf_made_up", "@v9 is not on the Hub. Check the name and the rev"),
        (f"{REPO}/absent/*.jsonl", "hf_made_up", f"no file matches {REPO}/absent"),
        ("hf://*/a.jsonl", "hf_made_up", "Write hf://datasets/OWNER/NAME/PATH"),
    ],
)
def test_errors_say_what_to_do_without_the_token(hub, tmp_path, path, token, said):
    hub.publish(write(tmp_path))
    hub.token = "hf_made_up"
    with pytest.raises(feedline.DataError, match=said) as caught:
        names(path, storage_options={"token": token})
    assert token not in json.dumps(traceback.format_exception(caught.value))
