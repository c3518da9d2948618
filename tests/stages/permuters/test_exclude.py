"""`filter`'s list of samples to leave out, and edits of that list."""

import os
import random
from collections import Counter
from itertools import islice

import pytest
from support.commands import as_json, saved
from support.graphs import RandomGraph
from support.helpers import chain, json_lines, plain, run, table, through_json
from support.streams import cut, stream

import feedline


@pytest.fixture
def listed(tmp_path):
    def listed(*lines, encoding="utf-8", end="\n", **options):
        text = "".join(f"{line}{end}" for line in lines)
        (path := tmp_path / "bad.txt").write_bytes(text.encode(encoding))
        return {"type": "filter", "exclude": str(path), **options}

    return listed


def ids(items):
    return [n for each in map(plain, items) for n in (each["id"] if each else ())]


BATCH = {"type": "batch", "size": 3}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", " \n\n"])
def test_listed_values_are_left_out_however_the_file_was_saved(tmp_path, listed, encoding, end):
    source = table(tmp_path, "rows", url=["é", "b c", None, "7"], n=[2**60, 2**60 + 1, 7, None])
    for field, lines, left in ("url", ["é", "7"], [1, 2]), ("n", [2**60, 7.0], [1, 3]):
        spec = chain(source, listed(*lines, encoding=encoding, end=end, field=field), BATCH)
        assert ids(run(spec)) == left
    assert ids(run(chain(source, listed(3, 0, 2.5, 2**70, field="id"), BATCH))) == [1, 2]


@pytest.mark.parametrize("kind", ["indexed", ".jsonl", ".jsonl.gz", ".parquet"])
def test_rows_are_named_as_peek_shows_them(tmp_path, listed, kind):
    documents = [[n] for n in range(40)]
    source, _ = stream(tmp_path, "web", cut(documents, [25, 15]), kind.replace("indexed", ".jsonl"))
    if kind == "indexed":
        source = {"type": "jsonl", "path": source["path"], "shuffle": True}
    later = {"type": "repeat"}, BATCH, {"type": "lanes", "count": 3}, {"type": "take", "count": 60}
    spec = chain(source, listed(), *later)
    shown = as_json("peek", saved(tmp_path, spec), "--step", 1)["samples"]
    gone = {row[0] for row in run(spec)[1]["input_ids"]}
    listed(*(f"{each['file']}:{each['row']}" for each in shown))
    assert {row[0] for batch in run(spec) for row in batch["input_ids"]} == set(range(40)) - gone
    ending = kind.replace("indexed", ".jsonl")
    listed(f"web/000{ending}:24", f"001{ending}:0", f"001{ending}:99")
    left = {row[0] for batch in run(spec) for row in batch["input_ids"]}
    assert left == set(range(40)) - {24, 25}


def test_bad_rows_keep_their_numbers(tmp_path, listed):
    (path := tmp_path / "a.jsonl").write_text("{\n" + json_lines({"id": n} for n in (1, 2, 3)))
    spec = chain({"type": "jsonl", "path": str(path)}, listed("a.jsonl:0", "a.jsonl:2"), BATCH)
    assert ids(run({**spec, "runner": {"on_error": "skip"}})) == [1, 3]


def test_a_faulty_list_says_where_and_what(tmp_path, listed):
    for folder in "xy":
        (tmp_path / folder).mkdir()
        table(tmp_path / folder, "a", n=[1, 2])
    source = {"type": "jsonl", "path": f"{tmp_path}/*/a.jsonl"}
    for lines, options, words in [
        (["1", "n"], {"field": "n"}, '"n" on line 2 of its list, which is not a number'),
        (["x/a.jsonl:1", "", "17"], {}, "on line 3 of its list, which is not FILE:ROW"),
        (["a.jsonl:1"], {}, "may be .*x/a.jsonl or .*y/a.jsonl"),
        ([], {"exclude": "absent.txt"}, "cannot read its list .*absent.txt"),
        ([], {"field": "n", "min": 1}, "write two filters"),
    ]:
        with pytest.raises(feedline.SpecError, match=words):
            feedline.load(chain(source, listed(*lines, **options)))
    with pytest.warns(feedline.FeedlineWarning, match="unlisted-file"):
        assert len(run(chain(source, listed("b.jsonl:1")))) == 4
    with pytest.warns(feedline.FeedlineWarning, match="row 2 of .*, whose last row is 1"):
        assert len(run(chain(source, listed("x/a.jsonl:1", "x/a.jsonl:2")))) == 3


@pytest.mark.parametrize("seed", range(12))
def test_an_edited_list_acts_from_where_the_windows_had_drawn(tmp_path, listed, seed):
    rng, size, passes = random.Random(seed), 40, 3
    windows = [rng.choice([5, 12, 50]) for _ in range(rng.randint(1, 2))]
    shuffles = [{"type": "shuffle", "window": each} for each in windows]
    source = table(tmp_path, "rows", n=range(size))
    stages = [{"type": "repeat", "times": passes}, listed(field="id")][:: rng.choice([1, -1])]
    spec = chain(source, *stages, *shuffles, BATCH)
    waiting, drawn, given, state = [*range(size)] * passes, [], [], None
    for steps in *(rng.randint(1, 6) for _ in range(4)), None:
        listed(*(gone := rng.sample(range(size), 8)))
        with feedline.load(spec) as loader:
            if state:
                with pytest.raises(feedline.StateError, match="allow_changes"):
                    loader.load_state_dict(state)
                loader.load_state_dict(state, allow_changes=True)
            given += ids(islice(loader, steps))
            state = through_json(loader.state_dict())
        # Each window holds a fixed number of items, so it is known how many the filter has given.
        count = len(given)
        for window in reversed(windows):
            count = -(-count // window) * window
        while waiting and (len(drawn) < count or steps is None):
            drawn += pop(waiting, gone)
    assert Counter(given) == Counter(drawn)


def pop(waiting, gone):
    return [] if (each := waiting.pop(0)) in gone else [each]


def test_a_state_holds_only_what_its_open_windows_left_out(tmp_path, listed):
    stages = listed(*range(0, 20_000, 2), field="id"), {"type": "shuffle", "window": 20}, BATCH
    with feedline.load(chain(table(tmp_path, "rows", n=range(20_000)), *stages)) as loader:
        loader.seek(3001)
        assert len(loader.state_dict()["stages"]) < 1500


@pytest.mark.parametrize("world_size", [1, 2])
def test_an_edit_under_lanes_is_the_same_on_any_ranks(tmp_path, listed, world_size):
    source = table(tmp_path, "rows", n=range(90)) | {"shuffle": True}
    stages = listed(*range(10), field="id"), {"type": "repeat"}, {"type": "shuffle", "window": 8}
    spec = chain(
        source, *stages, BATCH, {"type": "lanes", "count": 2}, {"type": "take", "count": 60}
    )
    with feedline.load(spec) as loader:
        first, state = ids(islice(loader, 2)), loader.state_dict()
    unbroken = ids(run(spec))
    assert first == unbroken[:6]
    listed(*range(10, 20))
    ranks = []
    for rank in range(world_size):
        with feedline.load(spec, rank=rank, world_size=world_size) as loader:
            loader.load_state_dict(state, allow_changes=True)
            ranks.append(list(loader))
    rest = ids(batch for step in zip(*ranks, strict=True) for batch in step)
    assert rest[:6] == unbroken[6:12]
    assert not set(rest[12:]) & set(range(10, 20))
    assert set(rest) >= set(range(10))


class ListedGraph(RandomGraph):
    def _source(self):
        listed = str(self.folder / "bad.txt")
        return self._add(type="filter", input=super()._source(), exclude=listed)


@pytest.mark.filterwarnings("ignore:(?s).*unlisted-row")  # Its rows are drawn at random.
@pytest.mark.filterwarnings("error:(?s).*(replay-differs|unlisted-file)")
@pytest.mark.parametrize("seed", range(int(os.environ.get("FEEDLINE_SEEDS", 16))))
def test_in_random_graphs_an_edited_list_replays_open_windows_as_they_were(tmp_path, listed, seed):
    graph, rng = ListedGraph(tmp_path, seed, whole=seed % 2), random.Random(seed)
    files = [f"graph{at + 1}" for at in range(len(graph.documents))]
    state, tokens = None, []
    for steps in *(rng.randint(1, 5) for _ in range(4)), None:
        listed(*(f"{file}:{row}" for file in files for row in rng.sample(range(30), 6)))
        try:
            loader = feedline.load(graph.spec)
            loader.load_state_dict(state or loader.state_dict(), allow_changes=True)
            items, state = list(islice(loader, steps)), through_json(loader.state_dict())
        except feedline.FeedlineError as error:
            if "which is empty" not in str(error) and "has no steps" not in str(error):
                raise
            pytest.skip("this graph has an empty stream")
        rows = (row for each in items for row in each["input_ids"].reshape(-1, 1).tolist())
        tokens += [token for [token] in rows if token not in (0, 999)]
        if state["epoch"]:
            break
    if graph.whole and not graph.packing.get("overlap"):
        assert len(tokens) == len(set(tokens))


@pytest.mark.parametrize("later", [range(20, 40), []], ids=["longer", "shorter"])
def test_a_fraction_of_a_pass_that_was_drawn_stays_as_it_was(tmp_path, listed, later):
    stages = {"type": "repeat", "times": 0.5}, {"type": "shuffle", "window": "all"}, BATCH
    spec = chain(
        table(tmp_path, "rows", n=range(40)), listed(1, *range(30, 40), field="id"), *stages
    )
    unbroken, loader = ids(run(spec)), feedline.load(spec)
    first, state = ids(islice(loader, 2)), through_json(loader.state_dict())
    listed(*later)
    (loader := feedline.load(spec)).load_state_dict(state, allow_changes=True)
    first += ids(islice(loader, 1))
    state = through_json(loader.state_dict())
    (loader := feedline.load(spec)).load_state_dict(state)
    assert (first + ids(loader))[: len(unbroken)] == unbroken


def test_a_list_can_be_added_to_a_run_that_had_none(tmp_path, listed):
    source, shuffle = table(tmp_path, "rows", n=range(30)), {"type": "shuffle", "window": 10}
    spec = chain(source, shuffle, BATCH)
    loader = feedline.load(spec)
    first, state = ids(islice(loader, 1)), loader.state_dict()
    spec["stages"]["kept"] = {**listed(*range(5, 15), field="id"), "input": "s0"}
    spec["stages"]["s1"]["input"] = "kept"
    (loader := feedline.load(spec)).load_state_dict(state, allow_changes=True)
    assert sorted(first + ids(loader)) == [*range(10), *range(15, 30)]


def test_listed_fractions_are_found_among_stored_floats(tmp_path, listed):
    rows = table(tmp_path, "rows", x=[0.1, 0.2, 3.0])
    assert ids(run(chain(rows, listed(0.1, 3, field="x"), BATCH))) == [1]
