"""A transform that the order rests on runs while planning, and where possible not again."""

import datetime
import random
from collections import Counter
from itertools import islice

import pytest
from support.helpers import chain, plain, run, table, through_json
from support.transforming import batch, column, functions, jsonl, mapping

import feedline

pytestmark = pytest.mark.filterwarnings("ignore:.*forced-transform")

SOURCE = """
import collections, datetime, weakref

CALLS, PREFIX, ALIVE = [], [""], []

def clean(sample, extra=None):
    CALLS.append(sample["n"])
    extras = {"date": datetime.date(2020, 1, 1 + sample["n"] % 28), "list": [str(sample["n"])]}
    extras["own list"] = collections.UserList(extras["list"])
    text = sample["text"] and PREFIX[0] + sample["text"].strip()
    return {"n": sample["n"], "text": text, "extra": extras.get(extra)}

def clean_all(samples):
    found = [clean({"n": n, "text": text}) for n, text in zip(samples["n"], samples["text"])]
    return {name: [each[name] for each in found] for name in found[0]}

def sometimes(sample, extra):
    return clean(sample, extra if sample["n"] % 300 == 299 else None)

class Text(str):
    pass

def huge(sample):
    CALLS.append(sample["n"])
    ALIVE.append(weakref.ref(text := Text("x" * (1 << 17))))
    return {"n": sample["n"], "text": text}
"""

TESTS = [
    ({"field": "text", "min": 300}, lambda text: text is not None and len(text) >= 300),
    ({"where": "len(text) < 400"}, lambda text: text is not None and len(text) < 400),
    ({"where": "'7' in text"}, lambda text: text is not None and "7" in text),
]


@pytest.fixture
def code(tmp_path):
    return functions(tmp_path, SOURCE)


def documents(count=700):
    draw = random.Random(0)
    texts = [f" {n} " + "word " * draw.randrange(150) for n in range(count)]
    return [{"n": n, "text": None if n % 50 == 9 else text} for n, text in enumerate(texts)]


def cleaned(holds=lambda text: True, prefix=""):
    pairs = [(it["n"], it["text"] and prefix + it["text"].strip()) for it in documents()]
    return [(n, text) for n, text in pairs if holds(text)]


def pairs_of(batches):
    batches = [plain(each) for each in batches]
    return list(zip(column(batches, "n"), column(batches, "text"), strict=True))


def spec_of(tmp_path, step, test, stream=False, **runner):
    rows = jsonl(tmp_path / "a.jsonl", documents(), stream=stream)
    return chain(rows, step, {"type": "filter", **test}, batch(16), runner=runner)


@pytest.mark.parametrize(("test", "holds"), TESTS)
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("stream", "on_error"), [(False, "raise"), (True, "skip")])
def test_a_map_of_text_before_a_filter_runs_once(
    tmp_path, code, test, holds, batched, stream, on_error
):
    step = mapping(code, "clean_all" if batched else "clean", batched=batched)
    found = run(spec_of(tmp_path, step, test, stream, on_error=on_error))
    assert pairs_of(found) == cleaned(holds)
    # The first sample is also looked at, to tell what the field holds.
    assert set(Counter(n for n in code.CALLS if n).values()) == {1}


def test_dates_and_nulls_are_delivered_as_they_were_returned(tmp_path, code):
    test, holds = TESTS[1]
    found = run(spec_of(tmp_path, mapping(code, "clean", args={"extra": "date"}), test))
    dates = [datetime.date(2020, 1, 1 + n % 28) for n, _ in cleaned(holds)]
    assert column(found, "extra") == dates
    assert len(code.CALLS) == 700


@pytest.mark.parametrize(("extra", "again"), [("list", False), ("own list", True)])
def test_what_cannot_be_copied_is_made_again_for_its_batch_alone(tmp_path, code, extra, again):
    test, holds = TESTS[2]
    found = run(spec_of(tmp_path, mapping(code, "clean", args={"extra": extra}), test))
    assert pairs_of(found) == cleaned(holds)
    assert column(found, "extra") == [[str(n)] for n, _ in cleaned(holds)]
    assert Counter(code.CALLS) == Counter([*range(700), *column(found, "n") * again])


@pytest.mark.parametrize("extra", ["list", "own list"])
def test_kept_rows_and_others_may_meet_in_a_batch(tmp_path, code, extra):
    step = mapping(code, "sometimes", args={"extra": extra})
    found = run(spec_of(tmp_path, step, {"where": "n >= 0"}))
    assert pairs_of(found) == cleaned()
    assert column(found, "extra") == [[str(n)] if n % 300 == 299 else None for n in range(700)]


@pytest.mark.parametrize("stream", [False, True])
def test_an_epoch_that_is_run_again_sees_what_the_function_reads_now(tmp_path, code, stream):
    test, holds = TESTS[0]
    with feedline.load(spec_of(tmp_path, mapping(code, "clean"), test, stream)) as loader:
        for prefix in "", "Answer this. " * 9:
            code.PREFIX[0] = prefix
            loader.set_epoch(0)
            assert pairs_of(loader) == cleaned(holds, prefix)


@pytest.mark.filterwarnings("ignore:.*no-lanes")
def test_ranks_and_a_resume_deliver_the_same_text(tmp_path, code):
    test, holds = TESTS[0]
    spec = spec_of(tmp_path, mapping(code, "clean"), test, stream=True)
    with feedline.load(spec) as loader:
        found = list(islice(loader, 3))
        state = through_json(loader.state_dict())
    rest = []
    for rank in range(2):
        with feedline.load(spec, rank=rank, world_size=2) as loader:
            loader.load_state_dict(state)
            rest.append(list(islice(loader, 5)))
    found += [each for step in zip(*rest, strict=True) for each in step]
    assert pairs_of(found) == cleaned(holds)[: 13 * 16]


def test_kept_text_is_let_go(tmp_path, code):
    stages = mapping(code, "huge"), {"type": "filter", "where": "n >= 0"}, batch(4)
    spec, most = chain(table(tmp_path, "rows", n=range(3000)), *stages, runner={"workers": 0}), 0
    with feedline.load(spec) as loader:
        for _ in loader:
            most = max(most, sum(each() is not None for each in code.ALIVE))
    assert 256 < most <= (128 << 20) // (1 << 17)


def test_a_map_runs_once_also_while_older_results_are_let_go(tmp_path, code):
    stages = mapping(code, "huge"), {"type": "filter", "field": "text", "min": 1}, batch(7)
    spec = chain(table(tmp_path, "rows", n=range(1500)), *stages, runner={"workers": 0})
    assert [n for each in feedline.load(spec) for n in each["n"].tolist()] == list(range(1500))
    assert set(Counter(n for n in code.CALLS if n).values()) == {1}
