"""The `gpt` option of the `megatron` source."""

from itertools import islice

import numpy as np
import pytest
from support.commands import as_json, invoke, saved
from support.helpers import plain, through_json, write_megatron
from support.megatron_runs import documents, gpt_rows, rows_of

import feedline
from feedline.stages.sources.megatron import Megatron

LENGTHS = [np.random.default_rng(at).integers(0, 20, 30).tolist() for at in range(2)]
TEXTS = [documents(each, at) for at, each in enumerate(LENGTHS)]
GPT = {"length": 6, "rows": 70, "seed": 5}


def source(folder, at=0, dtype="int32", **options):
    return {**write_megatron(folder / f"c{at}", TEXTS[at], dtype), "gpt": GPT, **options}


def batched(stage, size=4, **more):
    return {
        "stages": {"web": stage, "out": {"type": "batch", "input": "web", "size": size}, **more}
    }


def mixed(folder, weights=None, through=None):
    weights = weights or {"a": 3, "b": 1}
    sources = {"a": source(folder), "b": source(folder, 1, "uint16")}
    stages = {name: sources[name] for name in weights}
    stages["mix"] = {"type": "blend", "weights": weights, "on_exhausted": "repeat"}
    if through:
        stages["later"] = {**through, "input": "mix"}
    stages["out"] = {"type": "batch", "input": "later" if through else "mix", "size": 2}
    return {"stages": stages}


def first_rows(loader, steps):
    return [row for batch in islice(loader, steps) for row in plain(batch)["input_ids"]]


def passes(at, count=2):
    return [row for later in range(count) for row in gpt_rows(TEXTS[at], 6, 70, 5 + later)]


@pytest.mark.parametrize("seed", range(25))
def test_rows_are_those_of_the_plain_model(seed, tmp_path):
    rng = np.random.default_rng(seed)
    texts = documents([*rng.integers(0, rng.choice([3, 40]), rng.integers(1, 25)), 14])
    length, asked = int(rng.integers(1, 13)), int(rng.integers(1, 120)) if seed % 5 else None
    stage = write_megatron(tmp_path / "c", texts) | {"gpt": {"length": length, "rows": asked}}
    expected = gpt_rows(texts, length, asked, seed)
    assert len(expected) >= (asked or 1)
    assert rows_of(batched(stage) | {"seed": seed}) == expected


def test_a_slice_is_cut_with_megatrons_floats(tmp_path):
    # 0.7 * 45 is 31.5, which rounds to 32, but in floats it is a little less.
    texts = documents([3] * 45)
    stage = write_megatron(tmp_path / "c", texts) | {"gpt": GPT, "slice": [0.7, 1]}
    assert rows_of(batched(stage)) == gpt_rows(texts[31:], 6, 70, 5)


def test_later_passes_and_epochs_add_to_the_seed(tmp_path):
    spec = batched(source(tmp_path))
    with feedline.load(spec) as loader:
        assert first_rows(loader, None) + first_rows(loader, None) == passes(0)
    spec["stages"]["again"] = {"type": "repeat", "input": "web", "times": 3}
    spec["stages"]["out"]["input"] = "again"
    assert rows_of(spec) == passes(0, 3)


def test_a_blend_is_read_in_one_call_and_not_source_by_source(tmp_path, monkeypatch):
    with feedline.load(mixed(tmp_path)) as loader:
        expected = first_rows(loader, 60)
        monkeypatch.setattr(Megatron, "read_rows", None)
        loader.seek(0)
        assert first_rows(loader, 60) == expected
    assert [row for row in expected if row[0] < 20_000] == passes(0)[:90]
    assert [row for row in expected if row[0] >= 20_000] == passes(1)[:30]


@pytest.mark.parametrize("through", [None, {"type": "shuffle", "window": 9}])
def test_other_rank_counts_resume_the_same_order(through, tmp_path):
    spec = mixed(tmp_path, through=through)
    with feedline.load(spec) as loader:
        first_rows(loader, 7)
        state = through_json(loader.state_dict())
        expected = [plain(each) for each in islice(loader, 90)]
    for rank in range(3):
        with feedline.load(spec, rank=rank, world_size=3) as loader:
            loader.load_state_dict(state)
            assert [plain(each) for each in islice(loader, 30)] == expected[rank::3]


@pytest.mark.parametrize("weights", [{"a": 1, "b": 4}, {"a": 1}])
def test_an_edit_of_weights_reorders_no_source(weights, tmp_path):
    with feedline.load(mixed(tmp_path)) as loader:
        rows, state = first_rows(loader, 10), loader.state_dict()
    with feedline.load(mixed(tmp_path, weights)) as loader:
        loader.load_state_dict(state, allow_changes=True)
        rows += first_rows(loader, 25)
    from_b = 5 + 40 * ("b" in weights)
    assert [row for row in rows if row[0] < 20_000] == passes(0)[: 70 - from_b]
    assert [row for row in rows if row[0] >= 20_000] == passes(1)[:from_b]


def test_a_source_with_rows_in_an_open_window_cannot_be_deleted(tmp_path):
    window = {"type": "shuffle", "window": 9}
    with feedline.load(mixed(tmp_path, through=window)) as loader:
        first_rows(loader, 2)
        state = loader.state_dict()
    with (
        feedline.load(mixed(tmp_path, {"a": 1}, window)) as loader,
        pytest.raises(feedline.StateError, match="Keep it in the spec with weight 0"),
    ):
        loader.load_state_dict(state, allow_changes=True)


def test_lanes_share_out_each_pass(tmp_path):
    again = {"type": "repeat", "input": "web"}
    spec = batched(
        source(tmp_path), 1, again=again, all={"type": "lanes", "input": "out", "count": 3}
    )
    spec["stages"]["out"]["input"] = "again"
    first = passes(0, 1)
    for rank in range(3):
        with feedline.load(spec, rank=rank, world_size=3) as loader:
            assert first_rows(loader, len(first[rank::3])) == first[rank::3]


def test_rows_mix_with_those_of_pack_and_get_shifted_labels(tmp_path):
    spec = mixed(tmp_path, {"a": 1})
    spec["stages"] |= {
        "b": write_megatron(tmp_path / "b", TEXTS[1]),
        "packed": {"type": "pack", "input": "b", "length": 6, "overlap": 1},
        "shifted": {"type": "collate", "input": "out", "labels": "shift"},
    }
    spec["stages"]["mix"]["weights"]["packed"] = 1
    with feedline.load(spec) as loader:
        batch = plain(next(iter(loader)))
    row = passes(0)[0]
    assert batch["input_ids"] == [row[:-1], list(range(20_000, 20_006))]
    assert batch["labels"] == [row[1:], list(range(20_001, 20_007))]


def test_the_order_is_built_once_and_again_if_damaged(tmp_path, cache):
    def files():
        found = (each for each in cache.glob("indexes-v1/*/*") if not each.suffix)
        return {each: each.stat().st_ino for each in found}

    rows_of(batched(source(tmp_path, gpt=None)))
    indexes, spec = files(), batched(source(tmp_path))
    expected, built = rows_of(spec), files()
    (order,) = built.keys() - indexes.keys()
    assert rows_of(spec) == expected
    assert files() == built
    order.write_bytes(b"\xff" * 64 + order.read_bytes()[64:])
    assert rows_of(spec) == expected


def test_plan_counts_epochs_of_documents_and_peek_names_each_span(tmp_path):
    texts = documents([6] * 20 + [1])
    stage = write_megatron(tmp_path / "c", texts) | {"gpt": {"length": 6, "rows": 60}}
    path = saved(tmp_path, batched(stage))
    figures = as_json("plan", path)["sources"]["web"]
    assert figures["tokens"] == 60 * 7
    assert figures["passes"] == pytest.approx(3, abs=1 / 20)
    rebuilt = [[] for _ in range(4)]
    for each in as_json("peek", path)["samples"]:
        rebuilt[each["at"]] += texts[each["row"]][slice(*each["span"])]
    assert rebuilt == rows_of(path)[:4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True}, "leave out shuffle and slice_seed"),
        ({"gpt": {"rows": 3}}, "length"),
        ({"gpt": {"length": 4, "seed": -1}}, "seed"),
    ],
)
def test_a_bad_option_is_the_only_error(options, message, tmp_path):
    spec = mixed(tmp_path)
    spec["stages"]["a"] |= options
    done = invoke("validate", saved(tmp_path, spec))
    assert (done.stdout + done.stderr).count("error[") == 1
    assert message in done.stdout + done.stderr


def test_too_many_rows_are_refused_at_once(tmp_path):
    with pytest.raises(feedline.DataError, match=r'stage "web".*Ask for fewer rows'):
        feedline.load(batched(source(tmp_path, gpt={"length": 6, "rows": 10**15})))
