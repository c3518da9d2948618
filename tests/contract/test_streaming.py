import gc
import gzip
import json
import threading
import tracemalloc
from itertools import islice

import pytest
from support.commands import invoke, saved
from support.graphs import unpadded
from support.helpers import chain, corpus, json_lines, numbered, origin, plain, run, through_json
from support.reference import Node
from support.streams import cut, stream

import feedline
from feedline.testing import check_stage

KINDS = [".jsonl", ".jsonl.gz", ".parquet"]
REPEAT, BATCH, PACK = (
    {"type": "repeat"},
    {"type": "batch", "size": 2},
    {"type": "pack", "length": 7},
)

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")


def files(*sizes, length=3):
    return cut(numbered(1, [length] * sum(sizes)), sizes)


def texts(folder, count, rows, ending=".jsonl"):
    """Write files of lines with 100 bytes each."""
    for file in range(count):
        data = json_lines({"text": f"{file}:{row}".ljust(87, ".")} for row in range(rows)).encode()
        (folder / f"{file:04}{ending}").write_bytes(
            gzip.compress(data, 0) if "gz" in ending else data
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shuffle", [False, {"blocks": 3}], ids=["listed", "shuffled"])
def test_a_stream_follows_the_reference(tmp_path, cache, kind, shuffle):
    source, written = stream(tmp_path, "data", files(9, 0, 1, 30, 4), kind, 150, shuffle=shuffle)
    spec = chain(source, seed=3)
    loader = feedline.load(spec)
    for epoch in range(2):
        assert list(map(unpadded, loader)) == list(Node(spec, "s0", {"s0": written}, epoch).start())
    assert loader.state_dict()["version"] == 2
    assert not [each for each in cache.rglob("*") if each.is_file()]
    with pytest.raises(TypeError, match="a stream"):
        len(loader)


@pytest.mark.parametrize(
    "stages",
    [
        [{"type": "filter", "field": "label", "values": [0, 2]}],
        [{"type": "filter", "fn": "builtins:len"}, {"type": "rename", "fields": {"label": "n"}}],
        [
            {"type": "map", "fn": "builtins:dict", "writes": ["label"]},
            {"type": "bucketize", "budget": 12, "window": 7},
        ],
        [{"type": "stratify", "key": "label", "window": 8}, {"type": "take", "count": 20}],
        [{"type": "group_batch", "key": "label", "size": 2, "within_file": True}],
        [{"type": "repeat", "times": 2}, {"type": "shuffle"}, BATCH],
        [
            {**PACK, "method": "best_fit", "window": 6},
            BATCH,
            {"type": "collate", "labels": "shift"},
        ],
        [{**PACK, "overlap": 1}, BATCH, {"type": "to_device", "device": "cpu"}],
    ],
    ids=lambda stages: "-".join(each["type"] for each in stages),
)
def test_every_stage_treats_a_stream_as_it_does_the_same_files_indexed(tmp_path, stages):
    for file in range(3):
        rows = [{"input_ids": [file + 1] * (1 + at % 5), "label": at % 3} for at in range(9)]
        (tmp_path / f"{file}.jsonl").write_text(json_lines(rows))
    source = {"type": "jsonl", "path": str(tmp_path)}
    spec = chain({**source, "stream": True, "block_bytes": 100}, *stages)
    seen = list(map(plain, islice(loader := feedline.load(spec), 3)))
    (resumed := feedline.load(spec)).load_state_dict(through_json(loader.state_dict()))
    assert seen + list(map(plain, resumed)) == run(chain(source, *stages))


@pytest.mark.parametrize("blocks", [7, 150])
def test_rows_of_many_open_files_are_each_read_from_their_own(tmp_path, blocks):
    texts(tmp_path, 150, 6)
    source = {"type": "jsonl", "path": str(tmp_path), "stream": True, "block_bytes": 300}
    # For a filter's function a few rows are read at a time, which come from scattered files.
    stages = {"type": "shuffle", "window": 200}, {"type": "filter", "fn": "builtins:len"}
    found = run(chain({**source, "shuffle": {"blocks": blocks}}, *stages))
    expected = [f"{file}:{row}" for file in range(150) for row in range(6)]
    assert sorted(each["text"].rstrip(".") for each in found) == sorted(expected)


def test_a_stream_keeps_the_stage_contract(tmp_path):
    source, _ = stream(tmp_path, "data", files(5, 0, 9, 4), block_bytes=150, shuffle={"blocks": 2})
    check_stage(source.pop("type"), source)


@pytest.mark.parametrize("kind", KINDS)
def test_a_document_that_is_cut_across_a_resume_is_found_again(tmp_path, kind):
    source, _ = stream(tmp_path, "data", files(3, 5, length=10), kind, 1, 1, shuffle={"blocks": 2})
    spec = chain(source, {"type": "shuffle", "window": 3}, PACK)
    loader, states, rows = feedline.load(spec), [], []
    for row in loader:
        rows.append(unpadded(row))
        states.append(through_json(loader.state_dict()))
    assert len(rows) == 11
    for at, state in enumerate(states, 1):
        (resumed := feedline.load(spec)).load_state_dict(state)
        assert resumed.state_dict() == state
        assert list(map(unpadded, resumed)) == rows[at:]


def test_only_what_is_drawn_is_downloaded_and_a_resume_goes_straight_there(web):
    texts(web.folder, 8, 4000)
    source = {"type": "jsonl", "path": f"{web.url}/{{0000..0007}}.jsonl", "stream": True}
    source |= {"block_bytes": 20_000, "shuffle": {"blocks": 2}}
    spec = chain(source, {"type": "batch", "size": 10}, runner={"workers": 0, "prefetch": 1})
    with feedline.load(spec) as loader:
        batches = iter(loader)
        next(batches)
        assert web.sent < 300_000
        assert len({each.path for each in web.gets}) <= 3
        list(islice(batches, 1400))
        state, rest = loader.state_dict(), next(batches)
    web.forget()
    with feedline.load(spec) as loader:
        loader.load_state_dict(state)
        assert next(iter(loader)) == rest
    assert web.sent < 400_000


@pytest.mark.parametrize("ending", [".jsonl", ".jsonl.gz"])
def test_a_rank_downloads_only_its_own_lanes(web, ending):
    texts(web.folder, 8, 3000, ending)
    source = {"type": "jsonl", "path": f"{web.url}/{{0000..0007}}{ending}", "stream": True}
    stages = {**source, "block_bytes": 10_000}, REPEAT, {"type": "batch", "size": 100}
    spec = chain(*stages, {"type": "lanes", "count": 4}, {"type": "take", "count": 4 * 59})
    loader = feedline.load(spec, rank=2, world_size=4)
    web.forget()
    assert {text.partition(":")[0] for batch in loader for text in batch["text"]} == {"4", "5"}
    assert web.sent < 1.3 * 600_000, [(r.path, r.headers["Range"]) for r in web.gets]


def test_memory_does_not_grow_with_what_has_been_read(tmp_path):
    texts(tmp_path, 20, 1000)
    source = {"type": "jsonl", "path": str(tmp_path), "stream": True, "block_bytes": 20_000}
    stages = {**source, "shuffle": {"blocks": 2}}, {"type": "batch", "size": 100}
    batches, held = iter(feedline.load(chain(*stages, runner={"workers": 0, "prefetch": 2}))), []
    next(batches)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(3):
            sum(1 for _ in islice(batches, 60))
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    # Each turn reads 600 KB.
    assert held[2] < held[0] + 400_000


def test_closing_leaves_no_thread(tmp_path):
    texts(tmp_path, 3, 1000)
    before = set(threading.enumerate())
    source = {"type": "jsonl", "path": str(tmp_path), "stream": True, "block_bytes": 2000}
    with feedline.load(chain(source, BATCH)) as loader:
        list(islice(loader, 25))
    assert set(threading.enumerate()) <= before


def test_a_state_knows_its_files_by_their_sizes_and_its_open_blocks(tmp_path):
    source, _ = stream(tmp_path, "data", files(6, 6), block_bytes=100)
    loader, path = feedline.load(spec := chain(source)), tmp_path / "data" / "000.jsonl"
    list(islice(loader, 4))
    state, text = loader.state_dict(), path.read_text()
    path.write_text(text.replace("100003002", "100003009"))
    with pytest.raises(
        feedline.StateError, match=r"000\.jsonl has its old size, but other content"
    ):
        feedline.load(spec).load_state_dict(state, allow_changes=True)
    path.write_text(text + text)
    with pytest.raises(feedline.StateError, match="files of other sizes"):
        feedline.load(spec).load_state_dict(state, allow_changes=True)
    path.write_text(text)
    path.parent.rename(tmp_path / "moved")
    moved = feedline.load(spec, [f"stages.s0.path={tmp_path / 'moved'}"])
    moved.load_state_dict(state)
    assert [origin(each["input_ids"][0])[1] for each in moved] == list(range(4, 12))


def test_a_file_that_changes_or_has_other_types_stops_the_run_even_under_skip(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    source, _ = stream(tmp_path, "data", files(4, 4), ".parquet")
    loader = feedline.load(spec := chain(source, runner={"on_error": "skip"}))
    pq.write_table(pa.table({"input_ids": ["text"]}), tmp_path / "data" / "001.parquet")
    with pytest.raises(feedline.DataError, match=r"001\.parquet.* changed"):
        list(loader)
    with pytest.raises(feedline.DataError, match=r'001\.parquet: field "input_ids" is text here'):
        run(spec)


def test_a_bad_row_is_named_or_counted_and_a_later_key_is_told_of(tmp_path):
    rows = [{"n": 1}, {"n": 2}, {"n": 3.0}, {"n": 4.5}, {"n": 5, "late": 0}]
    (tmp_path / "a.jsonl").write_text(json_lines(rows) + "{broken\n")
    source = {"type": "jsonl", "path": str(tmp_path / "a.jsonl"), "stream": True, "block_bytes": 1}
    seen = []
    with pytest.raises(
        feedline.DataError, match=r'row 3 of .*a\.jsonl: field "n" is 4\.5'
    ) as raised:
        seen.extend(each["n"] for each in feedline.load(chain(source)))
    assert seen == [1, 2, 3] and raised.value.stage == "s0" and not raised.value.transient
    loader = feedline.load(chain(source, runner={"on_error": "skip"}))
    with pytest.warns(feedline.FeedlineWarning, match=r'unknown-keys.*"late"'):
        assert [each["n"] for each in loader] == [1, 2, 3, 5]
    assert loader.stats()["dropped/s0/bad/samples"] == 2


def test_a_server_that_fails_is_never_taken_for_bad_rows(web):
    texts(web.folder, 2, 5)
    source = {"type": "jsonl", "path": f"{web.url}/{{0000..0001}}.jsonl", "stream": True}
    source["storage_options"] = {"retries": 0}
    loader = feedline.load(chain(source, BATCH, runner={"on_error": "skip"}))
    web.fault = lambda request: 503 if "0001" in request.path else None
    with pytest.raises(feedline.DataError, match="503") as raised:
        list(loader)
    assert raised.value.transient
    web.fault = lambda request: None
    loader.seek(at := loader.step)
    assert at + len(list(loader)) == 5


@pytest.mark.parametrize(
    ("option", "after", "way_out"),
    [
        ({"shuffle": True}, [], "blocks: 4"),
        ({"slice": [0, 0.5]}, [], "files of its own"),
        ({}, [{"type": "map", "fn": "builtins:dict"}, {"type": "cache"}], "feedline export"),
        ({}, [{"type": "repeat", "times": 1.5}], "whole number"),
    ],
)
def test_what_needs_rows_is_refused_before_any_file_is_opened(option, after, way_out):
    with pytest.raises(feedline.SpecError, match=way_out) as raised:
        feedline.load(
            chain({"type": "jsonl", "path": "/missing", "stream": True, **option}, *after)
        )
    assert [each.code for each in raised.value.diagnostics] == ["needs-rows"]


@pytest.mark.parametrize("mix", [{"temperature": 2}, {"on_exhausted": "repeat", "max_passes": 0.5}])
def test_a_mix_cannot_go_by_a_streams_size(mix):
    stages = {"web": {"type": "jsonl", "path": "/missing", "stream": True}}
    with pytest.raises(feedline.SpecError, match="needs-rows"):
        feedline.load({"stages": {**stages, "mix": {"type": "blend", "inputs": ["web"], **mix}}})


def test_a_stream_cannot_be_kept_on_the_device(tmp_path):
    source, _ = stream(tmp_path, "data", files(4))
    with pytest.raises(feedline.SpecError, match="not-resident"):
        feedline.load(
            chain(source, BATCH, {"type": "to_device", "device": "cpu", "resident": "all"})
        )


def test_reading_more_than_a_share_is_warned_of(tmp_path):
    source, _ = stream(tmp_path, "data", files(50, 50), ".jsonl.gz")
    with pytest.warns(feedline.FeedlineWarning, match="no-lanes.*each of the 2 ranks"):
        feedline.load(chain(source, BATCH), rank=0, world_size=2)
    with pytest.warns(feedline.FeedlineWarning, match="few-files"):
        feedline.load(chain(source, REPEAT, BATCH, {"type": "lanes", "count": 8}))
    source, _ = stream(tmp_path, "plain", files(50))
    feedline.load(chain(source, REPEAT, BATCH, {"type": "lanes", "count": 8}))
    window = {"type": "shuffle", "window": 10**7}
    with pytest.warns(feedline.FeedlineWarning, match="lane-memory"):
        feedline.load(chain(source, REPEAT, window, BATCH, {"type": "lanes", "count": 8}))


def test_a_stream_joins_and_leaves_a_mix_on_resume(tmp_path):
    web, _ = stream(tmp_path, "data", files(10, 10))
    stages = {"old": corpus(tmp_path, 2, [3] * 40), "web": web}

    def mixed(**weights):
        mix = {"type": "blend", "weights": weights, "on_exhausted": "repeat"}
        kept = {name: stages[name] for name in weights}
        return feedline.load({"stages": {**kept, "mix": mix, "rows": {**PACK, "input": "mix"}}})

    tokens, state = [], None
    for weights in ({"old": 1}, {"old": 1, "web": 1}, {"old": 1, "web": 0}, {"old": 1}):
        loader = mixed(**weights)
        if state:
            loader.load_state_dict(state, allow_changes=True)
        tokens += [token for row in islice(loader, 4) for token in unpadded(row)]
        state = through_json(loader.state_dict())
    for source in (1, 2):
        own = [token for token in tokens if origin(token)[0] == source]
        assert own and own == sum(numbered(source, [3] * 40), [])[: len(own)]  # noqa: RUF017


def test_a_resume_lists_the_commit_that_the_run_began_with(hub, tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines({"n": n} for n in range(6)))
    first = hub.publish(tmp_path)
    spec = chain({"type": "jsonl", "path": "hf://datasets/acme/corpus/*.jsonl", "stream": True})
    list(islice(loader := feedline.load(spec), 2))
    state = through_json(loader.state_dict())
    (tmp_path / "a.jsonl").write_text(json_lines({"n": -n} for n in range(9)))
    hub.publish(tmp_path)
    refused = feedline.load(spec, ["+seed=1"])
    with pytest.raises(feedline.StateError, match="seed"):
        refused.load_state_dict(state)
    assert len(list(refused)) == 9
    (resumed := feedline.load(spec)).load_state_dict(state)
    assert [each["n"] for each in resumed] == [2, 3, 4, 5]
    assert first in resumed.state_dict()["stages"]


def test_the_commands_and_stats_count_all_lanes_together(tmp_path):
    source, _ = stream(tmp_path, "data", files(20, 20, 20), block_bytes=1)
    stages = source, REPEAT, BATCH, {"type": "lanes", "count": 6}, {"type": "take", "count": 45}
    spec = chain(*stages, expect={"sources": {"s0": {"passes": {"min": 1.4, "max": 1.6}}}})
    path = saved(tmp_path, spec)
    for command in ("plan", "run"):
        done = invoke(command, path, "--world-size", 3, "--format", "json")
        assert done.returncode == 0, done.stderr
        figures = json.loads(done.stdout)
        assert (figures["steps"], figures["samples"], figures["tokens"]) == (15, 90, 270)
        assert figures["sources"]["s0"]["passes"] == pytest.approx(1.5, abs=0.02)
    loader = feedline.load(spec, rank=1, world_size=3)
    batch = list(loader)[4]
    assert loader.stats()["samples"] == 30
    shown = invoke("peek", path, "--step", 4, "--rank", 1, "--world-size", 3, "--format", "json")
    rows = [
        int(each["file"][-9:-6]) * 20 + each["row"] for each in json.loads(shown.stdout)["samples"]
    ]
    assert rows == [origin(row[0])[1] for row in unpadded(batch)]


@pytest.mark.parametrize("first", [[[], []], [[], None]])
@pytest.mark.parametrize("later", [["x"], [1.5], [1], [{"a": 1}]])
def test_lists_that_are_empty_in_the_first_block_may_hold_anything_later(tmp_path, first, later):
    for at, values in enumerate([first, [later, []]]):
        (tmp_path / f"{at}.jsonl").write_text(json_lines({"tags": each} for each in values))
    source = {"type": "jsonl", "path": str(tmp_path / "*.jsonl"), "stream": True}
    assert [row["tags"] for row in run(chain(source))] == [*first, later, []]


def test_a_filter_that_keeps_nothing_of_a_repeated_stream_is_an_error(tmp_path):
    texts(tmp_path, 1, 2000)
    source = {"type": "jsonl", "path": str(tmp_path / "*.jsonl"), "stream": True}
    with pytest.raises(feedline.SpecError, match=r"took 1\d\d,\d\d\d items in a row"):
        run(chain(source, REPEAT, {"type": "filter", "where": "text == 'none'"}, BATCH))


def test_a_document_that_is_held_back_must_still_be_in_its_block(tmp_path):
    source, _ = stream(tmp_path, "data", files(8, length=10), ".jsonl", 1)
    spec = chain(source, {"type": "shuffle", "window": 4}, {**PACK, "length": 32})
    held = plain(next(iter(loader := feedline.load(spec))))["input_ids"][-1]
    state, path = through_json(loader.state_dict()), tmp_path / "data" / "000.jsonl"
    path.write_text(path.read_text().replace(str(held + 1), "9" * 9))
    with pytest.raises(feedline.FeedlineError, match=r"000\.jsonl has its old size, but other"):
        (resumed := feedline.load(spec)).load_state_dict(state)
        list(resumed)


def test_a_stream_may_move_from_the_hub_to_a_copy_but_not_to_other_fields(hub, tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines({"n": n} for n in range(6)))
    first = hub.publish(tmp_path)
    source = {"type": "jsonl", "path": "hf://datasets/acme/corpus/*.jsonl", "stream": True}
    list(islice(loader := feedline.load(chain(source)), 2))
    state = through_json(loader.state_dict())
    (copied := feedline.load(chain({**source, "path": str(tmp_path)}))).load_state_dict(state)
    assert [each["n"] for each in copied] == [2, 3, 4, 5]
    (tmp_path / "a.jsonl").write_text(json_lines({"m": n} for n in range(3)))
    hub.publish(tmp_path)
    with pytest.raises(feedline.StateError, match=f"other fields now.*@{first}"):
        (refused := feedline.load(chain(source))).load_state_dict(state)
    assert [each["m"] for each in refused] == [0, 1, 2]
    pinned = feedline.load(chain({**source, "path": f"hf://datasets/acme/corpus@{first}/*.jsonl"}))
    pinned.load_state_dict(state)
    assert [each["n"] for each in pinned] == [2, 3, 4, 5]
