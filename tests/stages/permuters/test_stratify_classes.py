"""`stratify` with more classes than fit in a batch."""

from collections import Counter

import numpy as np
import pytest
from support.helpers import chain, run, table
from support.transforming import batch, column

import feedline

MODES = [{}, {"mode": "equal", "batch_size": 5}]
pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")


def labels(tmp_path, values, size=5, rank=0, ranks=1, **options):
    stratify = {"type": "stratify", "key": "label", **options}
    spec = chain(table(tmp_path, "in", label=values), stratify, batch(size))
    return column(run(spec, rank=rank, world_size=ranks), "label")


@pytest.mark.parametrize("mode", MODES)
def test_a_rank_that_would_see_few_classes_is_told_and_the_option_mends_it(tmp_path, mode):
    values = list(range(20)) * 50
    with pytest.warns(
        feedline.FeedlineWarning, match="(?s)class-per-rank.*shuffle_classes"
    ) as told:
        assert set(labels(tmp_path, values, rank=1, ranks=4, **mode)) == set(range(5, 10))
    assert len(told) == 1
    assert len(set(labels(tmp_path, values, rank=1, ranks=4, shuffle_classes=True, **mode))) == 20
    assert len(set(labels(tmp_path, values, size=20, rank=1, ranks=4, **mode))) == 20
    rounds = np.reshape(labels(tmp_path, values, shuffle_classes=True, **mode), (50, 20))
    assert (np.sort(rounds) == np.arange(20)).all() and len(np.unique(rounds, axis=0)) == 50


def test_shuffled_classes_keep_their_shares_and_their_turns(tmp_path):
    values = np.repeat(np.arange(6), [3, 3, 12, 12, 7, 30]).tolist()
    order = labels(tmp_path, values, shuffle_classes=True)
    for end in range(len(values) + 1):
        seen = Counter(order[:end])
        assert all(abs(seen[c] - end * n / len(values)) < 1 for c, n in Counter(values).items())
    order = labels(tmp_path, [0, 1, 2] * 20, shuffle_classes=True, mode="equal", batch_size=6)
    assert order[::2] == order[1::2] != [0, 1, 2] * 10
    assert (np.sort(np.reshape(order[::2], (10, 3))) == [0, 1, 2]).all()
