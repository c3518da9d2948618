"""What a plugin's author is told of each common slip."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.helpers import chain, run, table
from support.transforming import batch, column

import feedline

_numbers = itertools.count()
IN_LANES = [batch(2), {"type": "lanes", "count": 2}, {"type": "take", "count": 20}]


def plugin(base, **members):
    name = f"_slip_{next(_numbers)}"
    feedline.register(name)(type(name, (base,), members))
    return {"type": name}


def source(give, **members):
    return plugin(feedline.Source, rows=6, read_rows=lambda _, rows, names: give(rows), **members)


def transform(give):
    names = {"reads": lambda _: ["id"], "writes": lambda _: ["n"]}
    return plugin(feedline.Transform, compute=lambda _, got, chunk: give(got["id"]), **names)


@pytest.fixture
def rows(tmp_path):
    return table(tmp_path, "rows", input_ids=[[1, 2, 3]] * 6)


@pytest.mark.parametrize("kind", [source, transform])
@pytest.mark.parametrize(
    ("give", "message"),
    [
        (lambda rows: None, "must give a dict of lists, but gave a NoneType"),
        (lambda rows: [{"n": 1}] * len(rows), "must give a dict of lists, but gave a list"),
        (lambda rows: {"n": 3}, 'must give a list for each field, but "n" is not one'),
        (lambda rows: {"n": "x" * len(rows)}, 'must give a list for each field, but "n" is not'),
        (lambda rows: {"n": [1]}, 'gave 1 values of "n" for 3 rows'),
        (lambda rows: {7: [1] * len(rows)}, "must name its fields with text, but one is 7"),
    ],
)
def test_columns_of_the_wrong_form_are_refused(rows, kind, give, message):
    stages = [source(give)] if kind is source else [rows, transform(give)]
    with pytest.raises(feedline.DataError, match=rf"_slip_\d+\) {message}"):
        run(chain(*stages, batch(3)))


def test_a_source_that_lacks_a_field_says_what_it_gave():
    with pytest.raises(feedline.DataError, match='no field "txet"; did you mean "text"'):
        run(chain({**source(lambda rows: {"text": rows}), "fields": ["txet"]}))


@pytest.mark.filterwarnings("ignore:.*forced-transform")
@pytest.mark.parametrize(
    ("after", "message"),
    [
        (transform(lambda ids: {"n": ids}), r'"s2".*the sample has no field "id"'),
        ({"type": "derive", "fields": {"n": "id + 1"}}, r'"s2".*the sample has no field "id"'),
        ({"type": "collate", "keep": ["id"]}, r'"s1".*gave no field "id". It gave: other'),
        ({"type": "filter", "field": "id", "min": 1}, r'"s1".*gave no field "id"'),
    ],
)
def test_a_field_that_a_transform_did_not_pass_on_is_named(rows, after, message):
    replaces = plugin(feedline.Transform, apply=lambda _, sample: {"other": 1})
    with pytest.raises(feedline.DataError, match=f"row 0 of .*{message}"):
        run(chain(rows, replaces, after))


def test_a_field_that_only_some_results_have_is_refused(rows):
    some = plugin(feedline.Transform, apply=lambda _, s: {"a": 1} | ({"b": 2} if s["id"] else {}))
    with pytest.raises(feedline.DataError, match='"b" was returned for only some samples'):
        run(chain(rows, some, batch(3)))


def test_a_transform_that_reads_no_field_is_called_for_each_sample(rows):
    names = {"reads": lambda _: [], "writes": lambda _: ["n"]}
    counts = plugin(feedline.Transform, apply=lambda _, sample: {"n": len(sample)}, **names)
    assert column(run(chain(rows, counts, batch(4))), "n") == [0] * 6


def pairs(_, step, count):
    return (two := step.input.read(2)).batched(np.array([0, len(two)]))


def as_batches(stage):
    return replace(stage.inputs[0].stream, level="batches", size=None)


def first_window(_, step, window, key, last):
    return window if window.row[0] == 0 else None


LONGER = {"type": "pack", "length": 2, "schedule": [{"at": 1, "length": 3}]}
ENDS = plugin(
    feedline.Stage, plan=lambda _, step, n: step.input.read(1) if step.position < 4 else None
)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([plugin(feedline.Stage, plan=lambda _, step, n: [step.input.read(1)])], "planned a list"),
        ([plugin(feedline.Windowed, window=2, arrange=first_window)], "None from arrange"),
        ([LONGER, plugin(feedline.Stage, plan=pairs, describe=as_batches)], "rows of two lengths"),
        ([{"type": "repeat"}, ENDS, *IN_LANES], "lane 0 has ended, though its stages said"),
    ],
)
def test_an_order_that_would_lose_or_misshape_items_is_refused(rows, stages, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        run(chain(rows, *stages))


def test_a_source_with_its_own_order_cannot_be_shared_among_lanes():
    own = source(dict, plan=lambda *given: feedline.Source.plan(*given))
    with pytest.raises(feedline.SpecError, match="plans its own order"):
        feedline.load(chain(own, {"type": "repeat"}, *IN_LANES))


def test_a_stage_that_plans_other_items_the_second_time_gives_no_state(rows):
    ended = []
    keeps = plugin(feedline.Stage, plan=lambda _, step, n: None if ended else step.input.read(n))
    loader = feedline.load(chain(rows, keeps, runner={"workers": 0}))
    list(itertools.islice(loader, 3))
    ended.append(True)
    with pytest.raises(feedline.FeedlineError, match='"s1" gave other items when it planned them'):
        loader.state_dict()
