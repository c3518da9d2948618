"""With a source out of the spec, the others go on exactly, or the resume is refused at once."""

import shutil
from itertools import islice

import pytest
from support.helpers import chain, corpus, numbered, origin, plain, table, through_json
from support.transforming import batch

import feedline

pytestmark = pytest.mark.filterwarnings("ignore:.*forced-transform")

LENGTHS = [1 + row % 4 for row in range(24)]
KEPT = [token for each in numbered(1, LENGTHS) for token in each]
SAME = {"type": "map", "fn": "builtins:dict"}
ALL = {"type": "filter", "fn": "builtins:len"}
SHUFFLE = {"type": "shuffle", "window": 20}
BUCKETS = {"type": "bucketize", "budget": 8, "window": 20}
CLASSES = {"type": "stratify", "key": "label", "window": 20}
GROUPS = {"type": "group_batch", "key": "label", "size": 3}
BLOCKS = {"shuffle": {"blocks": 2}}


@pytest.fixture
def specs(tmp_path):
    def rows(name, number):
        labels = [row % 3 for row in range(24)]
        meta = [{"n": each} for each in labels]
        return table(tmp_path, name, input_ids=numbered(number, LENGTHS), label=labels, meta=meta)

    def specs(own, after, **options):
        """Return a mix with "b" and its `own` stages, and the same without them."""
        stages, last = {"b": rows("b", 2) | options}, "b"
        for at, stage in enumerate(own):
            stages[f"b{at}"], last = {**stage, "input": last}, f"b{at}"
        mix, a = {"type": "blend", "on_exhausted": "continue"}, rows("a", 1)
        both, one = (
            chain({**mix, "weights": each}, *after) for each in ({"a": 1, last: 1}, {"a": 1})
        )
        return {"stages": {**both["stages"], **stages, "a": a}}, {
            "stages": {**one["stages"], "a": a}
        }

    return specs


def tokens(items):
    found = [plain(each["input_ids"].flatten()) for each in items]
    return [token for each in found for token in each if token]


def begun(spec, steps=2):
    loader = feedline.load(spec)
    return tokens(islice(loader, steps)), through_json(loader.state_dict())


def resumed(spec, state):
    (loader := feedline.load(spec)).load_state_dict(state, allow_changes=True)
    return loader


def check_goes_on(both, one, steps=2):
    before, state = begun(both, steps)
    later = tokens(resumed(one, through_json(resumed(one, state).state_dict())))
    assert sorted([token for token in before if origin(token)[0] == 1] + later) == KEPT


@pytest.mark.parametrize(
    ("own", "after", "options"),
    [
        ([], [CLASSES], {}),
        ([], [{**GROUPS, "within_file": True}], {}),
        ([], [{"type": "filter", "where": "meta.n >= 0"}, SHUFFLE], {}),
        ([], [SHUFFLE], BLOCKS),
        ([SAME], [SHUFFLE], {}),
        ([ALL], [batch(2)], {}),
        ([SAME, {"type": "cache"}], [BUCKETS], {}),
        ([{"type": "derive", "fields": {"label": "id % 2"}}], [CLASSES], {}),
    ],
    ids=str,
)
def test_open_windows_are_found_again_from_its_index(specs, own, after, options):
    check_goes_on(*specs(own, after, **options))


def test_its_samples_that_wait_between_windows_need_no_function_to_be_dropped(specs):
    check_goes_on(*specs([], [SAME, {**GROUPS, "window": 4}]), steps=1)


@pytest.mark.parametrize(
    ("own", "after", "stage"),
    [
        ([], [ALL, SHUFFLE], "b"),
        ([], [SAME, BUCKETS], "b"),
        ([ALL], [SHUFFLE], "b0"),
        ([SAME], [BUCKETS], "b0"),
        ([SAME], [CLASSES], "b0"),
    ],
    ids=str,
)
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_window_that_a_function_shaped_needs_the_source(specs, own, after, stage, on_error):
    both, one = ({**each, "runner": {"on_error": on_error}} for each in specs(own, after))
    with pytest.raises(feedline.StateError, match=f'^stage "{stage}".*with weight 0'):
        resumed(one, begun(both)[1])


def test_a_shuffle_by_blocks_needs_the_index(specs, cache):
    both, one = specs([], [SHUFFLE], **BLOCKS)
    _, state = begun(both)
    shutil.rmtree(cache)
    with pytest.raises(feedline.StateError, match=r'^stage "b".*with weight 0'):
        resumed(one, state)


def test_its_name_is_taken_until_its_windows_close(specs):
    both, one = specs([], [SHUFFLE])
    state = resumed(one, begun(both)[1]).state_dict()
    with pytest.raises(feedline.StateError, match=r'"b".*removed by an earlier edit'):
        resumed(both, state)


@pytest.mark.parametrize(
    "after", [[batch(3)], [batch(2), {"type": "shuffle", "window": 9}]], ids=str
)
@pytest.mark.parametrize("steps", [1, 2, 3])
def test_rows_stay_whole_around_a_change_of_length(specs, after, steps):
    pack = {"type": "pack", "length": 4, "schedule": [{"at": 5, "length": 7}]}
    both, one = specs([], [pack, *after])
    before, state = begun(both, steps)
    batches = list(loader := resumed(one, state))
    assert {each["input_ids"].shape[1] for each in batches} <= {4, 7}
    later = tokens(batches)
    assert len(later) == sum(each["input_ids"].numel() for each in batches)
    assert len({*before, *later}) == len(before + later) and set(later) <= set(KEPT)
    drawn = len(before + later) + loader.stats()["dropped/tokens"] - len(KEPT)
    assert drawn in [sum(LENGTHS[:rows]) for rows in range(25)]


def test_a_document_that_is_half_packed_needs_its_files_even_at_weight_zero(tmp_path):
    mix = {"type": "blend", "weights": {"b": 1, "a": 1}, "on_exhausted": "continue"}
    spec = chain(mix, {"type": "pack", "length": 4})
    spec["stages"] |= {name: corpus(tmp_path, at, [6] * 3) for at, name in enumerate("ab")}
    _, state = begun(spec, 1)
    for each in tmp_path.glob("corpus1.*"):
        each.unlink()
    spec["stages"]["s0"] = {**mix, "weights": {"b": 0, "a": 1}}
    with pytest.raises(feedline.StateError, match='rows of stage "b", which matches no file'):
        resumed(spec, state)
