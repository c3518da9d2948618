import numpy as np
import pytest
from support.helpers import corpus

import feedline
from feedline.contract import registry
from feedline.testing import check_stage

ORDERING = [
    name
    for name in registry.names()
    if registry.lookup(name).kind in ("mixer", "blender", "permuter", "bucketizer", "loader")
    and registry.lookup(name).__module__.startswith("feedline.")
]


@pytest.mark.parametrize("name", ORDERING)
def test_every_ordering_stage_keeps_the_contract(name):
    check_stage(name)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "slice": [0.2, 0.9]},
        {"shuffle": {"blocks": 2}, "slice": [0.1, 1], "slice_seed": 3},
    ],
    ids=str,
)
def test_token_sources_keep_the_contract(tmp_path, options):
    paths = [corpus(tmp_path, at, [3, 0, 5, 1, 2][: at + 2])["path"] for at in range(4)]
    check_stage("megatron", {"path": paths, **options})
    np.array([4, 5, 0, 6, 0, 0, 7, 8, 0, 9], np.uint16).tofile(tmp_path / "flat.bin")
    flat = {"path": str(tmp_path / "flat.bin"), "dtype": "uint16", "eos": 0}
    check_stage("tokens", {**flat, **options})


@feedline.register("_loses")
class Loses(feedline.Stage):
    def plan(self, step, count):
        return step.input.read(2)[:1] or None


@feedline.register("_depends_on_chunks")
class DependsOnChunks(feedline.Stage):
    def plan(self, step, count):
        return step.input.read(count)[::-1] or None


@feedline.register("_repeats")
class Repeats(feedline.Stage):
    def plan(self, step, count):
        chunk = step.input.read(1)
        return feedline.Chunk.concat([chunk, chunk]) or None


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        (Loses, "reads 23 samples, but gives 12"),
        (DependsOnChunks, "other items"),
        (Repeats, "twice"),
    ],
)
def test_the_check_catches_a_faulty_stage(stage, fault):
    with pytest.raises(AssertionError, match=fault):
        check_stage(stage)
