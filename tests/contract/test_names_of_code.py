"""Which code a name means: beside which spec, and from a plugin or from Feedline."""

import itertools
import subprocess
import sys

import pytest
from support.commands import saved
from support.helpers import chain, plain, run, table

import feedline

_numbers = itertools.count()

FNS = """
import {tag}_tools.early
from {tag}_tools import early as again
from {tag}_base import BASE

def add(sample):
    from {tag}_late import LATE
    return {{"n": [BASE, {tag}_tools.early.N, again.N, LATE]}}
"""

PLUGIN = """
import feedline

@feedline.register("{name}")
class Own(feedline.Transform):
    def apply(self, sample):
        return {{"n": {n}}}
"""


@pytest.fixture
def project(tmp_path):
    """Return a maker of folders whose modules have the same names, but another number."""
    tag = f"beside{next(_numbers)}"

    def make(n, *stages):
        (tmp_path / f"p{n}/{tag}_tools").mkdir(parents=True)
        for module, text in {
            "fns": FNS.format(tag=tag),
            "tools/early": f"N = {n}",
            "base": f"BASE = {n}",
            "late": f"LATE = {n}",
            "stages": PLUGIN.format(name=tag, n=n),
        }.items():
            (tmp_path / f"p{n}/{tag}_{module}.py").write_text(text)
        spec = chain(table(tmp_path, "in", n=[0]), *stages, plugins=[f"{tag}_stages"])
        return saved(tmp_path / f"p{n}", spec)

    make.map, make.plugin = {"type": "map", "fn": f"{tag}_fns:add"}, {"type": tag}
    return make


@pytest.mark.parametrize("processes", [0, 1])
def test_each_spec_runs_the_modules_beside_it(project, processes):
    specs = [project(n, {**project.map, "processes": processes}) for n in (1, 2)]
    loaders = [feedline.load(spec) for spec in [*specs, specs[0]]]
    for loader, n in reversed(list(zip(loaders, (1, 2, 1), strict=True))):
        with loader:
            assert plain(list(loader)) == [{"n": [n] * 4}]


def test_each_spec_has_its_own_plugin_of_one_name(project):
    one, two = project(1, project.plugin), project(2, project.plugin)
    assert [run(spec)[0]["n"] for spec in (one, two, one, two)] == [1, 2, 1, 2]


def test_a_cache_has_the_same_key_whichever_spec_came_first(project, cache):
    one, two = (project(n, project.map, {"type": "cache"}) for n in (1, 2))
    assert run(one) + run(two) == [{"n": [1] * 4}, {"n": [2] * 4}]
    before = sorted((cache / "indexes-v1").rglob("*"))
    subprocess.run([sys.executable, "-m", "feedline", "index", two], check=True)
    assert sorted((cache / "indexes-v1").rglob("*")) == before


# Stands in for a later release, which has stages and a format that this one lacks.
LATER = """
import importlib, json, pathlib, sys, warnings
import feedline, feedline.export.writers, feedline.stages.transforms
from feedline.cli import main

feedline.stages.transforms.__path__.append("later")
feedline.export.writers.__path__.append("later_formats")

def used(kind, *plugins):
    stages = {"a": {"type": "jsonl", "path": "in.jsonl"}, "b": {"type": kind, "input": "a"}}
    pathlib.Path("spec.yaml").write_text(json.dumps({"plugins": plugins, "stages": stages}))
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        (sample,) = feedline.load("spec.yaml")
    return int(sample["n"]), sum("shadowed-type" in str(each.message) for each in told)

assert used("after") == (0, 0)
assert used("after", "own_after") == (1, 1)
import own_before, feedline.stages.transforms.before
assert used("before") == (1, 1)
import feedline.stages.transforms.entry
assert used("entry") == (1, 1)
used("after", "own_format")
sys.argv[1:] = "export spec.yaml --to out --format newer".split()
main()
"""

FORMAT = """
import feedline

@feedline.register("newer")
class Newer(feedline.Writer):
    def write(self, part, pieces, folder):
        (folder / "{file}").write_text(str(list(pieces)))
"""


def test_a_plugin_wins_over_a_newer_built_in_of_its_name_with_a_warning(tmp_path):
    texts = {"later_formats/newer.py": FORMAT.format(file="built_in")}
    texts["own_format.py"] = FORMAT.format(file="own")
    for name in ("before", "after", "entry"):
        texts[f"later/{name}.py"] = PLUGIN.format(name=name, n=0)
        texts[f"own_{name}.py"] = PLUGIN.format(name=name, n=1)
    texts["own-1.dist-info/METADATA"] = "Name: own\nVersion: 1\n"
    texts["own-1.dist-info/entry_points.txt"] = "[feedline.stages]\nentry = own_entry:Own\n"
    for path, text in texts.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    table(tmp_path, "in", n=[5])
    done = subprocess.run(
        [sys.executable, "-c", LATER], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert 'warning[shadowed-type] the export format "newer"' in done.stderr
    assert (tmp_path / "out/own").exists()


@pytest.mark.parametrize("base", [feedline.Stage, feedline.Writer])
def test_a_released_name_stays_taken(base):
    with pytest.raises(ValueError, match='"parquet" is already taken'):
        feedline.register("parquet")(type("Own", (base,), {}))
