import json

import pytest
from support.commands import as_json, invoke, saved
from support.helpers import chain, corpus, numbered, write_megatron

import feedline


@pytest.mark.parametrize("uneven", ["drop", "pad", "keep"])
@pytest.mark.parametrize(
    "stages",
    [
        [{"type": "batch", "size": 3}],
        [{"type": "pack", "length": 9, "overlap": 1}, {"type": "batch", "size": 2}],
        [{"type": "bucketize", "budget": 12, "mode": "clipping", "max_samples": 2}],
    ],
)
def test_the_files_rows_and_spans_rebuild_the_batch_of_that_step_and_rank(tmp_path, stages, uneven):
    files = {str(tmp_path / f"part{n}.bin"): numbered(n, [3, 12, 5, 1, 8]) for n in (1, 2)}
    for file, documents in files.items():
        write_megatron(file.removesuffix(".bin"), documents)
    source = {"type": "megatron", "path": str(tmp_path / "part*"), "shuffle": True}
    spec = chain(source, *stages, runner={"uneven": uneven, "workers": 0})
    path = saved(tmp_path, spec)
    for rank in 0, 2:
        with feedline.load(spec, rank=rank, world_size=3) as loader:
            loader.set_epoch(2)
            batches = list(loader)
        flags = path, "--epoch", 2, "--rank", rank, "--world-size", 3
        for step, batch in enumerate(batches):
            found = as_json("peek", *flags, "--step", step)
            rows = [[] for _ in batch["input_ids"]]
            for each in found["samples"]:
                span = slice(*each["span"] or [None])
                rows[each["at"]] += files[each["file"]][each["row"]][span]
            assert rows == [list(filter(None, row)) for row in batch["input_ids"].tolist()]
            shapes = {name: each["shape"] for name, each in found["fields"].items()}
            assert shapes == {name: list(each.shape) for name, each in batch.items()}
            assert found["filler"] == ("is_filler" in batch and bool(batch["is_filler"].all()))
        done = invoke("peek", *flags, "--step", len(batches))
        assert done.returncode == 2 and f"has {len(batches)} step" in done.stderr


def test_a_batch_that_cannot_be_read_is_still_traced(tmp_path):
    source = write_megatron(tmp_path / "a", [[1], [2], [3], [99]])
    check = {"type": "collate", "vocab_size": 10}
    path = saved(tmp_path, chain(source, check, {"type": "batch", "size": 2}))
    done = invoke("peek", path, "--step", 1)
    assert done.returncode == 1 and "row 3 of" in done.stderr
    assert [line.split() for line in done.stdout.splitlines()[-2:]] == [
        [str(at), "s0", str(tmp_path / "a.bin"), str(row), "whole"] for at, row in enumerate([2, 3])
    ]
    assert (
        json.loads(invoke("peek", path, "--step", 1, "--format", "json").stdout)["fields"] is None
    )
    (skipped,) = as_json("peek", path, "runner.on_error=skip", "--step", 1)["skipped"]
    assert "row 3 of" in skipped


def test_a_rank_needs_the_world_size_of_its_run(tmp_path):
    done = invoke("peek", saved(tmp_path, chain(corpus(tmp_path, 1, [1]))), "--rank", 3)
    assert done.returncode == 2 and "--world-size" in done.stderr


def test_what_a_collate_function_returns_is_shown_whatever_it_is(tmp_path):
    (tmp_path / "peeked_pair.py").write_text("def pair(samples):\n    return len(samples), ['a']\n")
    own = {"type": "collate", "fn": "peeked_pair:pair"}
    spec = chain(corpus(tmp_path, 1, [1, 2]), {"type": "batch", "size": 2}, own)
    assert as_json("peek", saved(tmp_path, spec))["fields"] == {
        "0": {"type": "int", "shape": [], "starts": "2"},
        "1": {"type": "list", "shape": [1], "starts": "['a']"},
    }
