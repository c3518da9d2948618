import itertools
import random
from collections import Counter

import numpy as np
import pytest
from support.helpers import chain, corpus, origin, run, table
from support.plugins import plugin
from support.transforming import functions, mapping

import feedline


def labelled(folder, sizes, names=None):
    labels = [names[at] if names else at for at, size in enumerate(sizes) for _ in range(size)]
    return table(folder, "rows", label=labels)


def test_classes_of_100_200_and_300_give_25_50_and_75(tmp_path):
    stratify = {"type": "stratify", "key": "label", "batch_size": 150}
    batches = run(
        chain(labelled(tmp_path, [100, 200, 300], "cab"), stratify, {"type": "batch", "size": 150})
    )
    assert [Counter(batch["label"]) for batch in batches] == [{"c": 25, "a": 50, "b": 75}] * 4
    ids = [each for batch in batches for each in batch["id"] if each < 100]
    assert sorted(ids) == list(range(100)) != ids


@pytest.mark.parametrize(("classes", "most"), [(2, 50), (7, 200), (40, 9), (3000, 4)])
def test_every_class_stays_within_one_sample_of_its_share(tmp_path, classes, most):
    draw = random.Random(classes)
    sizes = np.array([draw.randint(1, most) for _ in range(classes)]) * ([50] + [1] * (classes - 1))
    stages = {"type": "stratify", "key": "label", "batch_size": 7}, {"type": "batch", "size": 7}
    counts = np.zeros(classes)
    for batch in run(chain(labelled(tmp_path, sizes.tolist()), *stages)):
        np.add.at(counts, batch["label"], 1)
        assert np.abs(counts - counts.sum() * sizes / sizes.sum()).max() < 1
    assert (counts == sizes).all()


def test_equal_strata_stop_at_the_smallest_class_or_repeat_it(tmp_path):
    source = labelled(tmp_path, [3, 8])
    stage = {"type": "stratify", "key": "label", "mode": "equal", "batch_size": 4}
    loader = feedline.load(chain(source, {**stage, "on_exhausted": "stop"}))
    assert [each["label"] for each in loader] == [0, 0, 1, 1, 0, 1]
    assert loader.stats()["dropped/samples"] == 5
    given = run(chain(source, {**stage, "on_exhausted": "repeat"}))
    assert [each["label"] for each in given] == [0, 0, 1, 1] * 4
    assert sorted(Counter(each["id"] for each in given).values()) == [1] * 8 + [2, 3, 3]


def with_draw(sample, rng):
    return {**sample, "draw": int(rng.integers(1, 2**40))}


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.filterwarnings("ignore:(?s).*forced-transform")
def test_a_repeated_sample_gets_new_draws_unless_the_order_rests_on_them(tmp_path, planned):
    draw = {"type": "map", "fn": f"{__name__}:with_draw", "writes": ["draw"]}
    tested = {"type": "filter", "field": "draw" if planned else "id", "min": 0}
    equal = {"key": "label", "mode": "equal", "batch_size": 2, "on_exhausted": "repeat"}
    samples = run(chain(labelled(tmp_path, [2, 10]), draw, tested, {"type": "stratify", **equal}))
    assert len(samples) == 20
    assert len({sample["draw"] for sample in samples}) == (12 if planned else 20)


def test_a_missing_class_is_an_error_that_names_its_row(tmp_path):
    source = table(tmp_path, "rows", label=["a", "b", None, "a"])
    with pytest.raises(feedline.DataError, match=r"row 2 of .*rows.jsonl"):
        run(chain(source, {"type": "stratify", "key": "label"}))


@pytest.mark.parametrize(
    ("test", "kept"),
    [
        ({"field": "score", "min": -1.5, "max": 0.25}, [0, 1]),
        ({"field": "text", "values": ["no", "x"]}, [1, 3]),
        ({"field": "text", "min": 2}, [0, 1]),
        ({"field": "least", "values": [0, 5.0]}, [1, 2, 3]),
        ({"field": "maybe", "min": 0}, [0, 3]),
        ({"field": "maybe", "values": [1.0, -1]}, [0, 2]),
        ({"fn": "filter_rules:long_enough"}, [0, 3]),
    ],
    ids=str,
)
def test_filter_keeps_by_bounds_values_or_function(tmp_path, test, kept):
    (tmp_path / "filter_rules.py").write_text(
        "def long_enough(s):\n    return len(s['text']) > s['least']\n"
    )
    columns = {"score": [-1.5, 0.25, 3, -2], "text": ["yes", "no", "", "x"], "least": [1, 5, 0, 0]}
    source = table(tmp_path, "rows", **columns, maybe=[1, None, -1, 0])
    loader = feedline.load(chain(source, {"type": "filter", **test}, root=str(tmp_path)))
    assert len(loader) == len(kept)
    assert [each["id"] for each in loader] == kept
    assert loader.stats()["dropped/s1/filtered/samples"] == 4 - len(kept)


NOTHING = {"type": "filter", "field": "input_ids", "min": 99}


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([NOTHING, {"type": "repeat"}], "never-yields"),
        ([{"type": "repeat"}, NOTHING], "never-yields"),
        ([{"type": "pack", "length": 10**6}, {"type": "repeat"}], "never-yields"),
        (
            [{"type": "repeat"}, {"type": "bucketize", "budget": 1, "too_long": "drop"}],
            "never-yields",
        ),
        ([{"type": "repeat"}, {"type": "shuffle"}], "endless-input"),
        (
            [{"type": "repeat"}, {"type": "bucketize", "budget": 9, "window": "all"}],
            "endless-input",
        ),
        (
            [NOTHING, {"type": "batch", "size": 2}],
            r'no steps.*"s1" dropped 1,000 samples \(filtered\)',
        ),
    ],
)
def test_a_graph_that_can_never_yield_is_an_error(tmp_path, stages, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        next(iter(feedline.load(chain(corpus(tmp_path, 0, [3] * 1000), *stages))))


def test_endless_empty_documents_are_an_error_in_a_pack(tmp_path):
    spec = chain(
        corpus(tmp_path, 0, [0] * 50_000), {"type": "repeat"}, {"type": "pack", "length": 4}
    )
    with pytest.raises(feedline.SpecError, match="never-yields"):
        next(iter(feedline.load(spec)))


@pytest.mark.parametrize("workers", [0, 4])
def test_take_counts_over_all_ranks_and_workers(tmp_path, workers):
    stages = corpus(tmp_path, 0, [1] * 7), {"type": "repeat"}, {"type": "take", "count": 20}
    ranks = [
        feedline.load(chain(*stages, runner={"workers": workers}), rank=r, world_size=2)
        for r in (0, 1)
    ]
    assert [len(each) for each in ranks] == [10, 10]
    given = itertools.chain(*zip(*ranks, strict=True))
    assert [origin(each["input_ids"][0])[1] for each in given] == [at % 7 for at in range(20)]


@pytest.mark.parametrize(
    "stage",
    [
        {"type": "repeat", "input": "s1", "times": 0.5},
        {"type": "concat", "inputs": ["s1"], "on_exhausted": "repeat", "max_passes": 0.5},
    ],
)
def test_a_fraction_of_an_endless_input_is_refused(stage):
    spec = chain({"type": "jsonl", "path": "rows"}, {"type": "repeat"})
    spec["stages"]["part"] = stage
    assert [each.code for each in feedline.validate(spec)] == ["endless-input"]


@pytest.fixture
def halves(tmp_path):
    """Rows with the numbers -2.5 to 2.5, stored as bfloat16."""
    code = "import torch\ndef f(row): return {'x': torch.tensor(row['id'] - 2.5).bfloat16()}"
    made = mapping(functions(tmp_path, code), "f", writes=["x"])
    stages = labelled(tmp_path, [6]), made, {"type": "cache"}
    return lambda last: [each["id"] for each in run(chain(*stages, last, root=str(tmp_path)))]


@pytest.mark.parametrize(
    "test",
    [
        {"field": "x", "min": -1, "max": 1},
        {"field": "x", "values": [-0.5, 0.5]},
        {"where": "abs(x) < 1"},
    ],
    ids=str,
)
def test_filter_compares_bfloat16_by_its_value(halves, test):
    assert halves({"type": "filter", **test}) == [2, 3]


def test_classes_of_bfloat16_keep_the_order_that_saved_states_have(halves):
    assert halves({"type": "stratify", "key": "x"}) == [2, 1, 0, 3, 4, 5]


def test_filter_refuses_a_value_of_a_type_that_it_can_never_find(tmp_path):
    with pytest.raises(feedline.SpecError, match="can never find '1' in \"label\""):
        run(
            chain(labelled(tmp_path, [1, 1]), {"type": "filter", "field": "label", "values": ["1"]})
        )


PICKY = """
SEEN = []

def keep(sample):
    SEEN.append(sample["n"])
    return 1 / (sample["n"] % 97) and sample["n"] % 3
"""


@pytest.mark.parametrize("unreadable", [(), (31, 32, 500, 999)])
def test_a_filter_function_gets_each_sound_sample_from_few_reads(tmp_path, unreadable):
    code, reads = functions(tmp_path, PICKY), []

    def read_rows(self, rows, names):
        reads.append(len(rows))
        if set(unreadable) & set(rows.tolist()):
            raise ValueError("unreadable")
        return {"n": rows.tolist()}

    fields = {"n": feedline.Field("array", "int64")}
    source = plugin(feedline.Source, rows=1000, fields=fields, read_rows=read_rows)
    keeps = {"type": "filter", "fn": f"{code.__name__}:keep"}
    spec = chain(source, keeps, runner={"on_error": "skip", "max_errors": 20, "workers": 0})
    sound = [n for n in range(1000) if n not in unreadable]
    assert [each["n"] for each in run(spec)] == [n for n in sound if n % 97 and n % 3]
    assert sorted(set(code.SEEN)) == sound
    assert len(code.SEEN) < 1100
    assert len(reads) < 300


REFILLING = """
import numpy as np

FLAG = np.zeros(1)

def flagged(sample):
    FLAG[0] = sample["n"] % 3 == 1
    return {"n": sample["n"], "flag": FLAG}

def late(sample):
    return flagged(sample) if sample["n"] >= 64 else {"n": sample["n"], "flag": None}

def unpacked(sample):
    return {"n": sample["n"], "flag": b"\\1" if sample["flag"][0] else None}

def keep(sample):
    return sample["n"] % 3 == 1 if sample["flag"] is None else sample["flag"][0]

SIZES = []

def named(samples):
    SIZES.append(len(samples["n"]))
    return {"n": samples["n"], "flag": [None] * len(samples["n"])}
"""


@pytest.mark.filterwarnings("ignore:.*forced-transform")
@pytest.mark.parametrize("maps", [["flagged"], ["late"], ["flagged", "unpacked"]], ids=str)
def test_a_filter_function_sees_each_filling_of_a_buffer(tmp_path, maps):
    code = functions(tmp_path, REFILLING)
    stages = [mapping(code, name) for name in maps]
    stages.append({"type": "filter", "fn": f"{code.__name__}:keep"})
    spec = chain(table(tmp_path, "rows", n=range(100)), *stages, {"type": "batch", "size": 1})
    found = run({**spec, "runner": {"workers": 0, "prefetch": 1}})
    assert [each["n"] for each in found] == [[n] for n in range(1, 100, 3)]


@pytest.mark.filterwarnings("ignore:.*forced-transform")
def test_a_map_of_plain_values_makes_samples_together_for_a_filter_function_and_its_batch(tmp_path):
    code = functions(tmp_path, REFILLING)
    keeps = {"type": "filter", "fn": f"{code.__name__}:keep"}
    stages = mapping(code, "named", batched=True), keeps, {"type": "batch", "size": 50}
    found = run(chain(table(tmp_path, "rows", n=range(1000)), *stages))
    assert [n for each in found for n in each["n"]] == list(range(1, 1000, 3))
    # A few are tested twice, where one call of the plan ends and the next begins.
    assert sum(code.SIZES) < 1050 and len(code.SIZES) < 100
