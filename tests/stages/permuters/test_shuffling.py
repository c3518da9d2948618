import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from support.helpers import chain, corpus, origin, run

import feedline

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")


def numbers(folder, size, files=1):
    """A source whose sample n is the token n + 1, followed by a 0."""
    for at, part in enumerate(np.array_split(np.arange(size) + 1, files)):
        np.stack([part, 0 * part], axis=1).astype(np.int32).tofile(folder / f"part-{at}.bin")
    return {"type": "tokens", "path": str(folder), "dtype": "int32", "eos": 0}


def order(spec, epoch=0):
    """Return an epoch's samples as numbers."""
    last = list(spec["stages"])[-1]
    batches = {"type": "batch", "input": last, "size": 100_000}
    loader = feedline.load({**spec, "stages": {**spec["stages"], "batches": batches}})
    loader.set_epoch(epoch)
    return torch.cat([batch["input_ids"][:, 0] for batch in loader]).numpy() - 1


def passes(folder, size, times, how):
    source = numbers(folder, size)
    stages = [{**source, "shuffle": True}] if how == "source" else [source, {"type": "shuffle"}]
    return order(chain(*stages, {"type": "repeat", "times": times})).reshape(times, size)


def unremarkable(counts, cells):
    """Whether counts are within five standard deviations of uniform, by chi-squared."""
    counts = np.pad(counts, (0, cells - len(counts)))
    return (
        abs(((counts - counts.mean()) ** 2 / counts.mean()).sum() - (cells - 1))
        < 5 * (2 * cells) ** 0.5
    )


@pytest.mark.parametrize("how", ["source", "stage"])
@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_tiny_input_is_equally_likely(tmp_path, size, how):
    counts = Counter(map(tuple, passes(tmp_path, size, 1500, how).tolist()))
    assert counts.keys() == set(itertools.permutations(range(size)))
    assert unremarkable(np.array(list(counts.values())), len(counts))


@pytest.mark.parametrize("how", ["source", "stage"])
@pytest.mark.parametrize("size", [16, 4096, 4097, 8192, 20_011])
def test_positions_are_uniform_and_neighbours_unrelated(tmp_path, size, how):
    orders = passes(tmp_path, size, 400 if size == 16 else 12, how)
    assert (np.sort(orders, axis=1) == np.arange(size)).all()
    coarse, places = orders * 16 // size, np.arange(size) * 16 // size
    bound = 255 + 5 * 510**0.5
    pairs = [(coarse, places[None]), (coarse[1:], coarse[:-1]), (orders % 16, np.arange(size) % 16)]
    if size > 16:
        pairs += [(coarse[:, gap:], coarse[:, :-gap]) for gap in (1, 2, 64)]
        pairs += [(orders[:, 1:] % 16, orders[:, :-1] % 16)]
    for one, other in pairs:
        counts = np.bincount((one * 16 + other).ravel(), minlength=256)
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < bound


def test_epochs_seeds_and_stages_are_independent(tmp_path):
    source = {**numbers(tmp_path, 10_000), "shuffle": True}
    orders = [order({"stages": {"a": source}}, epoch) for epoch in range(3)]
    orders += [order({"stages": {"a": source}, "seed": seed}) for seed in (1, 2)]
    orders += [order({"stages": {"a": source}, "seed": 1}, 1), order({"stages": {"b": source}})]
    assert np.abs(np.corrcoef(orders) - np.eye(len(orders))).max() < 0.05


def test_no_global_generator_is_read_or_moved(tmp_path):
    spec = chain({**numbers(tmp_path, 50), "shuffle": True}, {"type": "shuffle", "window": 9})
    seen = []
    for seed in (1, 2):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        before = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        seen.append(run(spec))
        assert before == (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
    assert seen[0] == seen[1]


def test_a_hundred_ordered_shards_are_mixed_in_every_batch(tmp_path):
    shards = order(chain({**numbers(tmp_path, 10_000, 100), "shuffle": True})) // 100
    assert min(len(set(batch)) for batch in shards.reshape(-1, 50).tolist()) > 28


@pytest.mark.parametrize(
    "extra", [{}, {"slice": [0.05, 0.95]}, {"slice": [0, 0.5], "slice_seed": 1}]
)
def test_blocks_shuffle_within_a_few_files_at_a_time(tmp_path, extra):
    source = {**numbers(tmp_path, 1000, 10), **extra}
    spec = chain({**source, "shuffle": {"blocks": 3}})
    first, second = order(spec), order(spec, 1)
    assert sorted(first) == sorted(second) == order(chain(source)).tolist()
    assert first.tolist() != second.tolist()
    rest, groups = first // 100, []
    while len(rest):
        groups.append(list(dict.fromkeys(rest.tolist()))[:3])
        inside = np.isin(rest, groups[-1]).sum()
        assert np.isin(rest[:inside], groups[-1]).all()
        assert len(groups[-1]) == 1 or (np.diff(rest[:inside]) != 0).mean() > 0.3
        rest = rest[inside:]
    assert [sorted(each) for each in groups] != [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]


@pytest.mark.parametrize("extra", [{}, {"slice_seed": 4}])
@pytest.mark.parametrize("size", [10, 5003])
def test_slices_never_overlap_whatever_the_seed_or_shuffle(tmp_path, size, extra):
    source = {**numbers(tmp_path, size), **extra}
    cuts = [([0, 1 / 3], True), ([1 / 3, 2 / 3], False), ([2 / 3, 1], {"blocks": 1})]
    parts = [
        order(
            {"seed": seed, "stages": {f"split{seed}": {**source, "slice": cut, "shuffle": how}}},
            seed,
        )
        for seed, (cut, how) in enumerate(cuts)
    ]
    assert sorted(np.concatenate(parts)) == list(range(size))
    assert [len(each) for each in parts] == ([3, 4, 3] if size == 10 else [1668, 1667, 1668])
    assert (parts[0].max() == len(parts[0]) - 1) == (not extra)


def test_a_whole_input_window_after_blocks_is_warned_of(tmp_path):
    with pytest.warns(feedline.FeedlineWarning, match="undoes-blocks"):
        feedline.load(
            chain(corpus(tmp_path, 0, [1] * 9, shuffle={"blocks": 1}), {"type": "shuffle"})
        )


def test_a_shuffle_after_pack_parts_the_rows_of_a_long_document(tmp_path):
    rows = run(
        chain(corpus(tmp_path, 0, [400] * 4), {"type": "pack", "length": 10}, {"type": "shuffle"})
    )
    documents = [origin(row["input_ids"][0])[1] for row in rows]
    assert sum(a == b for a, b in itertools.pairwise(documents)) < 60
