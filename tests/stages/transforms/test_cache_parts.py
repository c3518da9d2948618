"""When a cache's parts are used, computed again, or doubted."""

import errno
import itertools
import warnings

import numpy as np
import pytest
from support.helpers import chain, run, table
from support.transforming import functions, mapping

import feedline
from feedline.stages.transforms import cache as stage

_numbers = itertools.count()
CACHE, SKIP = {"type": "cache"}, {"on_error": "skip"}

FAILING = """
error, calls = None, []

def double(sample):
    calls.append(sample["n"])
    if sample["n"] == 2 and error:
        raise error
    return {"n": 2 * sample["n"]}
"""

PLUGINS = """
import feedline
from feedline.contract.hooks import Corrected
calls = []

@feedline.register("{name}_source")
class Numbers(feedline.Source):
    def open(self):
        self.rows = 2

    def read_rows(self, rows, names):
        calls.append(1)
        return {{"n": (rows + {first}).tolist()}}

@feedline.register("{name}_stage")
class Scaled(feedline.Stage):
    def read(self, chunk, names):
        return {{"n": [n * {factor} for n in self.upstream.read(chunk, names)["n"]]}}

@feedline.register("{name}_mended")
class Mended(Corrected, feedline.Transform):
    def apply(self, sample):
        return {{"n": sample["n"]}}

    def corrections(self):
        return {{1: "it was off by one"}}
"""


def loaded(spec):
    """Return the values, and the text of the warnings."""
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always", feedline.FeedlineWarning)
        return [each["n"] for each in run(spec)], "".join(str(each.message) for each in told)


@pytest.fixture
def failing(tmp_path):
    module = functions(tmp_path, FAILING)
    rows = table(tmp_path, "in", n=range(4))
    return module, chain(rows, mapping(module, "double"), CACHE, runner=SKIP)


@pytest.fixture
def plugins(tmp_path):
    name = f"cached_plugin_{next(_numbers)}"
    return lambda first=0, factor=1: functions(
        tmp_path, PLUGINS.format(name=name, first=first, factor=factor), name
    )


@pytest.fixture
def as_released(monkeypatch):
    """Build a spec's cache with only what the first release noted of a part."""

    def fill(out, real=stage.fill, **options):
        real(out, **options)
        out.meta = {key: out.meta[key] for key in ("rows", "bad", "why", "wide")}

    def build(spec):
        with monkeypatch.context() as patch:
            patch.setattr(stage, "fill", fill)
            loaded(spec)

    return build


def test_an_error_that_quotes_a_url_is_a_bad_sample_like_any_other(failing):
    module, spec = failing
    module.error = ValueError("https://example.org/a.jpg is not a picture")
    assert loaded(spec) == ([0, 2, 6], "")
    module.error, module.calls = None, []
    assert loaded(spec) == ([0, 2, 6], "") and not module.calls


@pytest.mark.parametrize("error", [OSError("a hiccup"), FileNotFoundError(errno.ENOENT, "gone")])
def test_a_row_that_met_an_os_error_is_tried_again_at_each_load(failing, error):
    module, spec = failing
    module.error = error
    assert loaded(spec) == ([0, 2, 6], "")
    module.calls = []
    assert loaded(spec) == ([0, 2, 6], "") and module.calls == [2]
    module.error = None
    assert loaded(spec) == ([0, 2, 4, 6], "")
    module.error, module.calls = error, []
    assert loaded(spec) == ([0, 2, 4, 6], "") and not module.calls


def test_a_failing_disk_stops_the_build_and_is_not_stored(failing):
    module, spec = failing
    module.error = OSError(errno.EIO, "Input/output error")
    with pytest.raises(feedline.DataError, match=r"row 2 .*Input/output error"):
        feedline.load(spec)
    module.error = None
    assert loaded(spec) == ([0, 2, 4, 6], "")


def test_a_file_that_decode_missed_is_read_once_it_is_there(tmp_path):
    rows = table(tmp_path, "in", file=["a.npy", "b.npy"])
    decode = {"type": "decode", "field": "file", "to": "n", "as": "npy"}
    np.save(tmp_path / "a.npy", [1])
    assert loaded(spec := chain(rows, decode, CACHE, runner=SKIP)) == ([[1]], "")
    np.save(tmp_path / "b.npy", [2])
    assert loaded(spec) == ([[1], [2]], "")


def test_the_values_follow_the_code_of_a_plugin_source_and_of_a_plugin_stage(plugins):
    name = plugins().__name__
    spec = chain({"type": f"{name}_source"}, {"type": f"{name}_stage"}, CACHE)
    for first, factor, computed in [(0, 1, True), (5, 1, True), (5, 3, True), (0, 1, False)]:
        module = plugins(first, factor)
        assert loaded(spec) == ([first * factor, (first + 1) * factor], "")
        assert bool(module.calls) == computed


def test_an_older_part_is_used_and_doubted_until_the_version_changes(
    tmp_path, plugins, failing, as_released
):
    name, (module, mapped) = plugins().__name__, failing
    as_released(mapped)
    assert loaded(mapped) == ([0, 2, 4, 6], "")

    module.error, mapped["stages"]["s2"]["version"] = OSError(), 1
    own = chain({"type": f"{name}_source"}, CACHE)
    mended = chain(table(tmp_path, "other", n=[7]), {"type": f"{name}_mended"}, CACHE)
    for spec in (mapped, own, mended):
        as_released(spec)
    module.error = None
    plugins(first=5)
    for spec, old, new, words in [
        (mapped, [0, 2, 6], [0, 2, 4, 6], "stored rows as bad"),
        (own, [0, 1], [5, 6], "code of the plugins"),
        (mended, [7], [7], "it was off by one"),
    ]:
        values, told = loaded(spec)
        assert values == old and all(each in told for each in ("stale-cache", words, "version"))
        list(spec["stages"].values())[-1]["version"] = 2
        assert loaded(spec) == (new, "")
