"""`map`'s `reads` and `seed_globals`."""

import pytest
from support.commands import invoke, saved
from support.helpers import chain, plain, run, table

import feedline

CODE = """
def names(sample):
    return {"given": " ".join(sample)}

def fail(sample):
    raise ValueError("it was read")

def draw(sample):
    import random, numpy, torch
    return {"draws": [random.random(), numpy.random.rand(), torch.rand(1).item()]}
"""


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "reading_maps.py").write_text(CODE)
    source = table(tmp_path, "rows", a=list("uvwxyz"), b=range(6))
    return lambda *stages, **top: saved(tmp_path, chain(source, *stages, **top))


def mapped(name, **options):
    return {"type": "map", "fn": f"reading_maps:{name}", **options}


def test_it_is_given_only_what_it_reads_and_the_rest_passes_by(spec):
    first = run(spec(mapped("names", reads=["b"], writes=["given"])))[0]
    assert first == {"a": "u", "b": 0, "id": 0, "given": "b"}
    assert run(spec(mapped("names", reads=["id", "a"])))[0] == {"given": "id a"}


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_other_fields_are_not_computed_for_it(spec):
    costly, test = mapped("fail", writes=["c"]), {"type": "filter", "field": "given", "min": 1}
    done = invoke("plan", spec(costly, mapped("names", reads=["a"], writes=["given"]), test))
    assert done.returncode == 0, done.stderr
    assert "it was read" in invoke("plan", spec(costly, mapped("names"), test)).stderr


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([mapped("names", reads=["A"])], 'did you mean "a"'),
        ([mapped("draw", seed_globals=True)], "needs processes"),
        ([mapped("draw", seed_globals=True, processes=1), {"type": "cache"}], "would freeze"),
    ],
)
def test_bad_options_are_refused(spec, stages, message):
    with pytest.raises(feedline.SpecError, match=message):
        feedline.load(spec(*stages))


def test_global_draws_follow_the_sample_and_the_epoch_and_nothing_else(spec):
    draw = mapped("draw", writes=["draws"], seed_globals=True, processes=1)
    with feedline.load(spec(draw)) as loader:
        first, second = (plain(list(loader)) for _ in range(2))
    assert len({round(x, 6) for row in first + second for x in row["draws"]}) == 36
    with feedline.load(spec(draw | {"processes": 2}), rank=1, world_size=2) as loader:
        loader.set_epoch(1)
        loader.seek(1)
        assert plain(list(loader)) == second[3::2]
