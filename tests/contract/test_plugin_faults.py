"""What a plugin's author is told of each common slip."""

import itertools
import re
import warnings
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
from support.helpers import chain, plain, run, table, through_json
from support.plugins import as_batches, plugin
from support.transforming import batch, column

import feedline
from feedline import Field

IN_LANES = [batch(2), {"type": "lanes", "count": 2}, {"type": "take", "count": 20}]


def source(give, rows=6, **members):
    return plugin(feedline.Source, rows=rows, read_rows=lambda _, at, names: give(at), **members)


def transform(give, fields=("n",)):
    names = {"reads": lambda _: ["id"], "writes": lambda _: fields}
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


def giving(kind, rows, give, **fields):
    """Return stages of one kind that give `n`, a function of each row's number."""
    options = {"fields": fields} if fields else {}
    made = kind(lambda ids: {"n": (give(int(each)) for each in plain(ids))}, **options)
    return [{**made, "fields": ["n"]}] if kind is source else [rows, made]


@pytest.mark.parametrize("kind", [source, transform])
def test_an_error_on_one_row_names_it_and_can_be_skipped(rows, kind):
    stages = [*giving(kind, rows, lambda n: 12 // (4 - n)), batch(3)]
    with pytest.raises(feedline.DataError, match=r"row 4.*raised ZeroDivisionError") as caught:
        run(chain(*stages))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert column(run(chain(*stages, runner={"on_error": "skip"})), "n") == [3, 4, 6, 12, 0, -12]


def test_a_source_whose_disk_fails_is_not_planned_around(tmp_path):
    reads = source(lambda rows: {"n": [len((tmp_path / "gone").read_bytes()) for _ in rows]})
    spec = chain(reads, {"type": "filter", "field": "n", "min": 1}, runner={"on_error": "skip"})
    with pytest.raises(feedline.DataError, match="read_rows raised FileNotFoundError"):
        run(spec)


@pytest.mark.parametrize("kind", [source, transform])
@pytest.mark.parametrize(
    ("field", "give", "expected"),
    [
        (Field("array", "float32"), lambda n: n / 2, torch.arange(6) / 2),
        (Field("array", "int8"), np.int64, torch.arange(6, dtype=torch.int8)),
        (Field("array", "bfloat16"), float, torch.arange(6).bfloat16()),
        (Field("array", "bool", (2,)), lambda n: [1, 0], torch.tensor([[True, False]] * 6)),
        (
            Field("array", "float16", (None, 2)),
            lambda n: [[1, 1]] * (n % 2),
            torch.tensor([[[0, 0]], [[1, 1]]] * 3).half(),
        ),
    ],
    ids=lambda each: str(each) if isinstance(each, Field) else "",
)
def test_values_get_the_type_that_was_declared(rows, kind, field, give, expected):
    [found] = feedline.load(chain(*giving(kind, rows, give, n=field), batch(6)))
    torch.testing.assert_close(found["n"], expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [source, transform])
@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        *((Field("array", "uint8"), 1, bad) for bad in (1.5, 256, -1, None, "1", [1])),
        *((Field("array", "int64", (2,)), [1, 2], bad) for bad in (1, [1], [[1], [2]])),
        (Field("array", "int64", (None, 2)), [[1, 2]], [[1, 2, 3]]),
    ],
    ids=str,
)
def test_a_value_that_is_not_as_declared_is_a_bad_row(rows, kind, field, good, bad):
    stages = giving(kind, rows, lambda n: bad if n == 4 else good, n=field)
    words = re.escape(f'"n" is declared as {field}, but is {bad!r}')
    with pytest.raises(feedline.DataError, match=f"row 4.*{words}"):
        run(chain(*stages, batch(3)))


@pytest.mark.parametrize("kind", [source, transform])
@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("int64", "as 'int64', which is not a Field"),
        (Field("int64"), "with the unknown kind 'int64'"),
        (Field("array", np.int32), "with the dtype <class 'numpy.int32'>"),
        (Field("array", "int64", (-1,)), "with the shape (-1,)"),
        (Field("array", "int64", [None]), "with the shape [None]"),
    ],
)
def test_a_type_that_means_nothing_is_found_without_data(rows, kind, field, message):
    [found] = feedline.validate(chain(*giving(kind, rows, int, n=field)))
    assert found.code == "bad-plugin"
    assert f'declares "n" {message}' in found.message


@pytest.mark.parametrize("method", ["reads", "writes", "removes"])
def test_text_in_place_of_a_list_of_names_is_refused(rows, method):
    [found] = feedline.validate(chain(rows, plugin(feedline.Transform, **{method: lambda _: "id"})))
    assert (found.code, found.help) == ("bad-plugin", "return ['id']")


@pytest.mark.parametrize("count", [None, -1, 6.0, "6", [0, 1]])
def test_a_source_must_say_how_many_rows_it_has(count):
    late = source(dict, open=lambda stage: setattr(stage, "rows", count))
    with pytest.raises(feedline.SpecError, match=re.escape(f"has rows = {count!r}")):
        feedline.load(chain(late))


@pytest.mark.parametrize("count", [np.int64(6), property(lambda _: np.int32(6))])
def test_a_count_of_rows_of_any_integer_type_can_be_saved(count):
    counted = source(lambda rows: {"n": rows}, count)
    with feedline.load(chain(counted, batch(2))) as loader:
        next(iter(loader))
        loader.load_state_dict(through_json(loader.state_dict()))
        assert column(map(plain, loader), "n") == [2, 3, 4, 5]


def test_a_digest_that_cannot_be_saved_is_named(rows):
    with pytest.raises(feedline.SpecError, match="from identity that cannot be saved"):
        feedline.load(chain(source(dict, identity=lambda _: b"\0"))).state_dict()
    marked = plugin(feedline.Transform, apply=lambda _, sample: sample, fingerprint=lambda _: {1})
    with pytest.raises(feedline.SpecError, match="from fingerprint that cannot be saved"):
        feedline.load(chain(rows, marked, {"type": "cache"}))


def test_a_source_may_change_its_row_numbers_and_ignore_the_names():
    def give(rows):
        rows += 10
        return {"n": rows, "more": rows}

    spec = chain({**source(give), "fields": ["n"]}, {"type": "filter", "field": "n", "min": 14})
    assert run(spec) == [{"n": 14}, {"n": 15}]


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


@pytest.mark.parametrize(
    ("members", "hidden"),
    [
        ({"open": lambda stage: setattr(stage, "tokens", np.arange(6))}, "tokens(chunk)"),
        ({"where": "train"}, "where(row)"),
        ({"sizes": property(lambda stage: stage.unset)}, "sizes(chunk, name)"),
        ({"close": lambda stage, file: None}, "close()"),
        ({"_drawn": lambda stage, places: places}, "_drawn(places)"),
        ({"where": lambda stage, row, more=0: ("own", row), "own": 1, "_subset": "en"}, None),
    ],
)
def test_a_name_that_hides_a_method_is_told_on_loading(members, hidden):
    spec = chain(source(lambda rows: {"n": rows}, **members))
    with warnings.catch_warnings(record=True, action="always") as told:
        feedline.load(spec)
    found = [re.search(r"hides the method (.*)", str(each.message))[1] for each in told]
    assert found == [hidden] * bool(hidden)


def test_a_private_name_of_a_released_plugin_stays_its_own():
    plain_one, named = (source(lambda rows: {"n": rows}, **own) for own in ({}, {"_subset": "en"}))
    options = {"slice": [0, 0.5], "slice_seed": 3}
    assert run(chain(named | options)) == run(chain(plain_one | options))


@pytest.mark.parametrize(("kind", "value"), [(tuple[int, int], [1, 2]), (Path, "a"), (set, [])])
def test_an_option_that_yaml_cannot_give_says_what_to_declare(kind, value):
    config = pydantic.create_model("Config", __base__=feedline.Source.Config, own=(kind, ...))
    [found] = feedline.validate(chain({**source(dict, Config=config), "own": value}))
    assert "In the plugin, declare it as a list, a str" in found.help


def test_a_source_that_takes_anothers_id_is_refused():
    with pytest.raises(feedline.SpecError, match=r"sets self\.id"):
        feedline.load(chain(source(dict, open=lambda stage: setattr(stage, "id", 1))))


@pytest.mark.parametrize("when", ["__init__", "open"])
def test_a_stage_that_takes_another_name_is_told(when):
    def renames(stage, *given):
        getattr(feedline.Source, when)(stage, *given)
        stage.name = "mine"

    with pytest.raises(feedline.SpecError, match=r'"s0".*sets self\.name'):
        feedline.load(chain(source(dict, **{when: renames}), batch(2)))


@pytest.mark.parametrize("suffixes", [".fa", [".fa"], {".fa"}], ids=repr)
def test_suffixes_need_not_be_a_tuple(tmp_path, suffixes):
    for name in "a.fa", "b.data":
        (tmp_path / name).write_text(name)
    reads = plugin(feedline.FileSource, suffixes=suffixes, samples=lambda _, f: [{"n": f.read()}])
    assert run(chain(reads | {"path": str(tmp_path)})) == [{"n": b"a.fa"}]


def test_a_window_may_have_a_state_of_its_own_and_carry_none(rows):
    def arrange(stage, step, window, key, last):
        step.state["carry"] = None
        return window

    own = plugin(feedline.Windowed, start=lambda *_: {}, arrange=arrange, window=2)
    assert column(run(chain(rows, own, batch(4))), "id") == list(range(6))


def test_a_mixer_that_forgets_its_base_classs_state_is_told(rows):
    mixer = plugin(feedline.Mixer, start=lambda *_: {}, choose=lambda *_: np.zeros(1, int))
    with pytest.raises(feedline.SpecError, match=r"super\(\)\.start"):
        run({"stages": {"a": rows, "b": rows, "mix": mixer | {"inputs": ["a", "b"]}}})
