"""`feedline find` against what the loader delivers, and against `peek`."""

import json
import random
from itertools import groupby, islice

import pytest
from support.commands import as_json, invoke, saved
from support.helpers import chain, corpus, json_lines, numbered, origin, table, write_megatron
from support.megatron_runs import corpora, data_path, imported
from support.streams import cut, stream

import feedline

KEYS = ["step", "rank", "at", "source", "file", "row", "span"]
BATCH = {"type": "batch", "size": 2}


def walked(spec, size, state=None, epoch=None, steps=None):
    """Return, by the corpus and row of `numbered` documents, each (step, rank, at, first, stop)."""
    found = {}
    for rank in range(size):
        with feedline.load(spec, rank=rank, world_size=size) as loader:
            if state:
                loader.load_state_dict(state, allow_changes=True)
            if epoch:
                loader.set_epoch(epoch)
            for step, batch in enumerate(islice(loader, steps), loader.step):
                if "is_filler" in batch and batch["is_filler"].all():
                    continue
                for at, row in enumerate(batch["input_ids"].tolist()):
                    tokens = list(enumerate(filter(None, row)))
                    for _, run in groupby(tokens, lambda each: each[1] - each[0]):
                        first, *rest = (token for _, token in run)
                        span = first % 1000 - 1, first % 1000 + len(rest)
                        found.setdefault(origin(first), []).append((step, rank, at, *span))
    return {key: sorted(each) for key, each in found.items()}


def places(found, length):
    assert all(list(each) == KEYS for each in found)
    return sorted((e["step"], e["rank"], e["at"], *(e["span"] or (0, length))) for e in found)


@pytest.mark.parametrize(
    ("stages", "uneven"),
    [
        ([{"type": "batch", "size": 3}], "drop"),
        ([{"type": "batch", "size": 3}], "pad"),
        ([{"type": "pack", "length": 9, "overlap": 1}, BATCH], "keep"),
        ([{"type": "bucketize", "budget": 12, "mode": "clipping", "max_samples": 2}], "pad"),
    ],
)
def test_each_row_is_found_where_the_loader_delivers_it(tmp_path, stages, uneven):
    lengths = [3, 12, 5, 1, 8]
    for n in 1, 2:
        write_megatron(tmp_path / f"part{n}", numbered(n, lengths))
    source = {"type": "megatron", "path": str(tmp_path / "part*"), "shuffle": True}
    spec = chain(source, {"type": "repeat", "times": 2}, *stages, runner={"uneven": uneven})
    expected = walked(spec, 3, epoch=2)
    flags = "find", saved(tmp_path, spec), "--source", "s0", "--world-size", 3, "--epoch", 2
    assert expected
    for row, length in enumerate(lengths):
        both = as_json(*flags, "--row", row)["found"]
        for n in 1, 2:
            found = [each for each in both if each["file"] == str(tmp_path / f"part{n}.bin")]
            assert places(found, length) == expected.get((n, row), [])
        assert as_json(*flags, "--row", row, "--file", "part2")["found"] == found


@pytest.mark.parametrize(("kind", "lanes"), [(".jsonl", 6), (".jsonl.gz", 0), (".parquet", 3)])
def test_streams_and_lanes_are_followed_from_a_state_of_other_ranks(tmp_path, kind, lanes):
    sizes, pick = [9, 0, 30], random.Random(1).randint
    lengths = [pick(2, 7) for _ in range(sum(sizes))]
    source, _ = stream(
        tmp_path, "web", cut(numbered(1, lengths), sizes), kind, 300, 12, shuffle={"blocks": 2}
    )
    stages = [{"type": "repeat"}, {"type": "pack", "length": 6}, BATCH]
    spec = chain(source, *stages, *[{"type": "lanes", "count": lanes}] * bool(lanes))
    spec["ignore"] = ["no-lanes", "few-files"]
    with feedline.load(spec) as loader:
        loader.seek(7)
        state = loader.state_dict()
    expected = walked(spec, 3, state, steps=12)
    flags = "find", saved(tmp_path, spec), "--source", "s0", "--world-size", 3, "--steps", 12
    flags += "--state", saved(tmp_path, state, "state.json")
    for file, first, row in (0, 0, 8), (2, 9, 0), (2, 9, 8), (2, 9, 29):
        result = as_json(*flags, "--row", row, "--file", f"web/{file:03}{kind}")
        assert places(result["found"], None) == expected[1, first + row]
        assert {each["row"] for each in result["found"]} == {row}
    assert (result["first_step"], result["steps"], result["epoch_ends"]) == (2, 12, False)
    assert as_json(*flags, "--row", 30)["found"] == []


def agrees_with_peek(path, *flags, steps):
    """Check `find` for all that `peek` shows on two ranks. Return how many samples that is."""
    flags, expected = (*flags, "--world-size", 2), {}
    for step in range(steps):
        for rank in range(2):
            for each in as_json("peek", path, *flags, "--step", step, "--rank", rank)["samples"]:
                key = each["source"], each["row"], each["file"]
                expected.setdefault(key, []).append({"step": step, "rank": rank, **each})
    for (source, row, file), found in expected.items():
        named = "--source", source, "--row", row, *["--file", file] * bool(file)
        assert as_json("find", path, *flags, *named, "--steps", steps)["found"] == found
    return len(expected)


def test_it_is_peek_backwards_on_an_imported_megatron_run(tmp_path):
    paths = data_path(corpora(tmp_path, [[5, 30, 2, 9], [14, 3, 20]]), [0.7, 0.3])
    run = {"seq_length": 8, "micro_batch_size": 2, "global_batch_size": 4, "train_iters": 20}
    spec = imported(tmp_path / "run.yaml", data_path=paths, split="1", **run)
    assert agrees_with_peek(spec, steps=6) == 7


def test_it_is_peek_backwards_on_samples_with_no_file_and_no_batch(tmp_path):
    (tmp_path / "found_rows.py").write_text(
        "def rows():\n    return [{'x': n} for n in range(6)]\n"
    )
    spec = chain({"type": "python", "target": "found_rows:rows", "shuffle": True})
    assert agrees_with_peek(saved(tmp_path, spec), steps=3) == 6


def test_bad_rows_count_in_a_rows_number(tmp_path):
    lines = [json.dumps({"x": n}) if n not in (0, 3) else "{" for n in range(6)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    source = {"type": "jsonl", "path": "a.jsonl"}
    path = saved(tmp_path, chain(source, runner={"on_error": "skip"}))
    assert agrees_with_peek(path, steps=2) == 4
    assert "a bad row" in invoke("find", path, "--source", "s0", "--row", 3).stderr


def test_a_row_of_either_side_of_a_join_is_found_through_blend_by(tmp_path):
    clips = table(tmp_path, "clips", clip=list("abcabc"), lang=["en"] * 4 + ["fr"] * 2)
    (tmp_path / "audio.jsonl").write_text(json_lines({"clip": n, "n": 1} for n in "cbad"))
    mix = {"type": "blend_by", "key": "lang", "on_exhausted": "repeat"}
    spec = chain(clips, {"type": "join", "other": "audio", "key": "clip"}, mix, BATCH, output="s3")
    spec["stages"]["audio"] = {"type": "jsonl", "path": str(tmp_path / "audio.jsonl")}
    path = saved(tmp_path, spec)
    assert agrees_with_peek(path, steps=3) == 6
    with feedline.load(spec) as loader:
        names = [batch["clip"] for batch in islice(loader, 9)]
    for row, name in enumerate("cbad"):
        found = as_json("find", path, "--source", "audio", "--row", row, "--steps", 9)["found"]
        assert [(each["step"], each["at"], each["source"], each["row"]) for each in found] == [
            (step, at, "audio", row)
            for step in range(9)
            for at in (0, 1)
            if names[step][at] == name
        ]


def test_the_text_has_a_line_for_each_place_or_says_how_far_it_looked(tmp_path):
    path = saved(tmp_path, chain(corpus(tmp_path, 1, [4, 4, 6, 2]), {"type": "pack", "length": 4}))
    lines = invoke("find", path, "--source", "s0", "--row", 2).stdout.splitlines()
    assert lines[0] == "s1: searched 4 steps on 1 rank, in epoch 0, to its end"
    assert [line.split() for line in lines[3:]] == [
        [step, "0", "0", "s0", str(tmp_path / "corpus1.bin"), "2", span]
        for step, span in [("2", "0:4"), ("3", "4:6")]
    ]
    done = invoke("find", path, "--source", "s0", "--row", 2, "--steps", 2)
    assert done.returncode == 0 and "raise --steps" in done.stdout


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--row", 1], 2, "--source and --row"),
        (["--source", "s0"], 2, "--source and --row"),
        (["--source", "s0", "--row", 1], 2, "is endless"),
        (["--source", "S0", "--row", 1], 1, 'did you mean "s0"'),
        (["--source", "s0", "--row", 3], 1, "it has 3 rows"),
        (["--source", "s0", "--row", 1, "--file", "orpus1.bin"], 1, 'did you mean "corpus1.bin"'),
    ],
)
def test_a_sample_that_cannot_exist_is_an_error(tmp_path, flags, code, message):
    spec = chain(corpus(tmp_path, 1, [1, 2, 3]), {"type": "repeat"})
    done = invoke("find", saved(tmp_path, spec), *flags)
    assert done.returncode == code and message in done.stderr


def in_order(found):
    return sorted(found, key=lambda each: (each["step"], each["rank"], each["at"], each["row"]))


@pytest.mark.parametrize("streamed", [False, True])
def test_an_expression_finds_whole_samples_by_fields_that_packing_drops(tmp_path, streamed):
    lengths = [3, 9, 4, 12, 2, 7]
    meta = [{"site": site} for site in "abaacb"]
    web = table(tmp_path, "web", input_ids=numbered(1, lengths), meta=meta)
    stages = {
        "web": web | {"stream": streamed},
        "twice": {"type": "derive", "input": "web", "fields": {"double": "id * 2"}},
        "code": corpus(tmp_path, 2, [8, 1, 6]),
        "mix": {"type": "round_robin", "inputs": ["twice", "code"], "on_exhausted": "continue"},
        "rows": {"type": "pack", "input": "mix", "length": 5},
        "batches": {"input": "rows", **BATCH},
    }
    flags = "find", saved(tmp_path, {"stages": stages}), "--world-size", 2
    for more, rows in [
        (["meta.site == 'b'"], [("web", 1), ("web", 5)]),
        (["double == 6 or id == 0"], [("web", 0), ("web", 3)]),
        (["len(input_ids) > 7"], [("web", 1), ("web", 3), ("code", 0)]),
        (["len(input_ids) > 7", "--source", "code"], [("code", 0)]),
        (["id > 99"], []),
    ]:
        each = [as_json(*flags, "--source", name, "--row", row)["found"] for name, row in rows]
        found = as_json(*flags, "--where", *more)["found"]
        assert in_order(found) == in_order(entry for own in each for entry in own)
        assert bool(found) == bool(rows)


def test_an_expression_sees_megatrons_documents_and_a_joins_fields(tmp_path):
    source = corpus(tmp_path, 1, [5, 30, 2], gpt={"length": 4})
    flags = "find", saved(tmp_path, chain(source, BATCH))
    expected = as_json(*flags, "--source", "s0", "--row", 1)["found"]
    for where in "len(input_ids) == 30", "100001007 in input_ids":
        assert as_json(*flags, "--where", where)["found"] == expected != []

    join = {"type": "join", "other": "more", "key": "k", "other_key": "id"}
    spec = chain(table(tmp_path, "a", k=[1, 0, 1]), join, output="s1")
    spec["stages"]["s0"]["fields"], spec["stages"]["more"] = ["k"], table(tmp_path, "b", x=[5, 6])
    flags = "find", saved(tmp_path, spec), "--where", "x == 6"
    for more, name, rows in ([], "s0", [0, 2]), (["--source", "more"], "more", [1, 1]):
        found = [(e["step"], e["source"], e["row"]) for e in as_json(*flags, *more)["found"]]
        assert found == [(0, name, rows[0]), (2, name, rows[1])]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("urll == 'a'", '--where needs the field "urll"'),
        ("url = 'a'", "compare with =="),
        ("url == 3", "compares text and a whole number"),
        ("__import__('os')", "--where has a mistake"),
        ("", "--where has a mistake"),
        ("meta.n > 1", "row 1 of"),
    ],
)
def test_a_mistake_in_an_expression_is_an_error_and_not_an_empty_result(tmp_path, where, message):
    source = table(tmp_path, "a", url=["a", "b"], meta=[{"n": 1}, {"n": "2"}])
    done = invoke("find", saved(tmp_path, chain(source)), "--where", where)
    assert done.returncode == 1 and message in done.stderr


def test_a_misspelt_key_gets_a_warning(tmp_path):
    path = saved(tmp_path, chain(table(tmp_path, "a", meta=[{"site": "a"}])))
    assert 'did you mean "site"' in invoke("find", path, "--where", "meta.sit == 'a'").stderr
