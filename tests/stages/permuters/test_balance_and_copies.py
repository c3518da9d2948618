import random
from itertools import islice, pairwise

import numpy as np
import pytest
from support.helpers import chain, corpus, numbered, plain, run, table, through_json
from support.transforming import functions, mapping

import feedline

LENGTHS = [min(int(random.Random(row).lognormvariate(2, 1)) + 1, 64) for row in range(900)]
PACK = {"type": "pack", "length": 64, "method": "best_fit", "window": 100, "boundaries": "flat"}
ONE = {"type": "batch", "size": 1}
BALANCE = {"type": "balance", "run_length": 4, "window": 24, "token_cost": 3}


@pytest.fixture
def source(tmp_path):
    return corpus(tmp_path, 1, LENGTHS, shuffle=True)


def cost(batch):
    if "cu_seq_lens_q" in batch:
        return sum((b - a) * (b - a + 3) for a, b in pairwise(batch["cu_seq_lens_q"]))
    return sum(len(row) * (len(row) + 3) for row in next(iter(batch.values())))


@pytest.mark.parametrize(
    "before",
    [
        [PACK, ONE],
        [{**PACK, "align": 8}, {"type": "batch", "size": 2}],
        [{"type": "batch", "size": 5}],
        [{"type": "bucketize", "budget": 90}, {"type": "rename", "fields": {"input_ids": "ids"}}],
    ],
    ids=["packed", "aligned", "padded", "renamed"],
)
def test_each_step_is_a_run_of_its_windows_sorted_costs(source, before):
    unsorted, batches = run(chain(source, *before)), run(chain(source, *before, BALANCE))
    assert sorted(map(str, batches)) == sorted(map(str, unsorted))
    for start in range(0, len(batches) - 23, 24):
        steps = np.reshape([cost(each) for each in batches[start : start + 24]], (6, 4)).tolist()
        in_order = np.reshape(sorted(map(cost, unsorted[start : start + 24])), (6, 4)).tolist()
        assert sorted(steps) == in_order
    costs = [cost(each) for each in batches[:24]]
    assert costs != sorted(costs)


def test_under_lanes_a_step_holds_batches_of_one_rank_in_cost(source):
    spec = chain(source, {"type": "repeat"}, PACK, ONE, BALANCE, {"type": "lanes", "count": 4})
    ranks = [feedline.load(spec, rank=rank, world_size=4) for rank in range(4)]
    costs = np.array([[cost(plain(each)) for each in islice(loader, 24)] for loader in ranks])
    assert (np.diff(costs[:, np.argsort(costs.sum(axis=0))]) >= 0).all()
    assert (np.diff(costs[0]) < 0).any()


def test_boundaries_may_change_on_resume_with_windows_open(source):
    def spec(boundaries):
        pack = {**PACK, "boundaries": boundaries}
        return chain(source, pack, ONE, BALANCE, {"type": "shuffle", "window": 60})

    def firsts(batches):
        return [int(each["input_ids"][0][0]) for each in batches]

    old, new = feedline.load(spec("flat")), feedline.load(spec(None))
    given = firsts(islice(old, 30))
    new.load_state_dict(through_json(old.state_dict()))
    assert given + firsts(new) == firsts(run(spec("flat")))


def test_balance_refuses_what_it_cannot_sort(tmp_path, source):
    with pytest.raises(feedline.SpecError, match="multiple of run_length, 4"):
        feedline.load(chain(source, ONE, {**BALANCE, "window": 10}))
    with pytest.raises(feedline.SpecError, match="wrong-level"):
        feedline.load(chain(source, BALANCE))
    with pytest.raises(feedline.SpecError, match='needs the field "input_ids"'):
        feedline.load(chain(table(tmp_path, "a", text=["a"]), ONE, BALANCE))


DRAWS = """
def draw(sample, rng):
    return {**sample, "draw": int(rng.integers(2**40))}
"""


@pytest.mark.parametrize("streamed", [False, True])
def test_copies_come_in_a_row_each_with_its_own_draws(tmp_path, streamed):
    documents = numbered(1, [2] * 6)
    source = {**table(tmp_path, "a", input_ids=documents), "stream": streamed}
    draw = mapping(functions(tmp_path, DRAWS), "draw", writes=["draw"])
    copies = [{"type": "repeat", "copies": 2}, {"type": "repeat", "copies": 3, "times": 2}]
    spec = chain(source, draw, *copies, root=str(tmp_path))
    samples = run(spec)
    assert [each["input_ids"] for each in samples] == [d for d in documents for _ in range(6)] * 2
    assert len({each["draw"] for each in samples}) == 72
    old, new = feedline.load(spec), feedline.load(spec)
    list(islice(old, 7))
    new.load_state_dict(through_json(old.state_dict()))
    assert [plain(each) for each in new] == samples[7:]


def test_copies_keep_the_draws_that_a_filter_chose_them_by(tmp_path):
    draw = mapping(functions(tmp_path, DRAWS), "draw", writes=["draw"])
    high = {"type": "filter", "field": "draw", "min": 2**39}
    stages = corpus(tmp_path, 1, [1] * 20), draw, high, {"type": "repeat", "copies": 2}
    with pytest.warns(feedline.FeedlineWarning) as caught:
        draws = [each["draw"] for each in run(chain(*stages, root=str(tmp_path)))]
    assert draws[::2] == draws[1::2] and min(draws) >= 2**39
    assert any("same-copies" in str(each.message) for each in caught)


def test_an_edit_of_copies_finishes_the_item_in_progress(tmp_path):
    spec = chain(corpus(tmp_path, 0, [1] * 4), {"type": "repeat", "copies": 3})
    old, new = feedline.load(spec), feedline.load(spec, ["stages.s1.copies=2"])
    given = list(islice(old, 4))
    new.load_state_dict(old.state_dict(), allow_changes=True)
    rows = [int(each["input_ids"][0]) // 1000 for each in [*given, *new]]
    assert rows == [0, 0, 0, 1, 1, 1, 2, 2, 3, 3]
