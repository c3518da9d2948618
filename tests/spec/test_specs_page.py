"""What docs/reference/specs.md promises, through `feedline.load`."""

import re

import pytest
from omegaconf import OmegaConf
from support.helpers import corpus, origin, run

import feedline


@pytest.fixture
def page(repo):
    return (repo / "docs/reference/specs.md").read_text("utf-8")


@pytest.fixture
def example(page, write, tmp_path):
    (tmp_path / "data").mkdir()
    for number, name in enumerate(["web", *(f"code-{n:02}" for n in range(16))]):
        corpus(tmp_path, number, [900] * 3)
        for suffix in (".bin", ".idx"):
            (tmp_path / f"corpus{number}{suffix}").rename(tmp_path / "data" / f"{name}{suffix}")
    return write(re.search(r"(?s)```yaml\n(.*?)```", page)[1])


def test_the_example_runs_with_each_override_in_the_table(page, example):
    table = page.partition("## Overrides")[2].partition("## Interpolation")[0]
    overrides = re.findall(r"(?m)^\| `([^`]*)` \|", table)
    assert len(overrides) == 6
    for override in overrides:
        listed = ["stages.web.path=[a]"] if ".0=" in override else []
        with feedline.load(example, [*listed, override.replace("other", "data/web")]) as loader:
            rows = 64 if "size=64" in override else 32
            assert next(iter(loader))["input_ids"].shape == (rows, 2048)
            assert loader.sources == ["web", "code"][: 2 - override.startswith("~")]


@pytest.mark.parametrize(
    ("overrides", "in_file", "in_dict"),
    [
        ([], "specs", "."),
        (["stages.a.path=corpus"], ".", "."),
        (["vars.dir=inner"], "inner", "inner"),
        (["root=inner"], "inner", "inner"),
    ],
)
@pytest.mark.parametrize("root", [None, "inner"])
def test_paths_start_where_the_table_says(write, tmp_path, root, overrides, in_file, in_dict):
    folders = [".", "inner", "specs", "specs/inner"]
    for number, folder in enumerate(folders):
        (tmp_path / folder).mkdir(exist_ok=True)
        corpus(tmp_path, number, [1])
        for suffix in (".bin", ".idx"):
            (tmp_path / f"corpus{number}{suffix}").rename(tmp_path / folder / f"corpus{suffix}")
    source = {"type": "megatron", "path": "${vars.dir}/corpus"}
    spec = {"root": root, "vars": {"dir": "."}, "stages": {"a": source}}
    if root and not overrides:
        in_file, in_dict = "specs/inner", "inner"
    given = [write(spec, "specs/spec.yaml"), spec, OmegaConf.create(spec)]
    found = [folders[origin(run(each, overrides)[0]["input_ids"][0])[0]] for each in given]
    assert found == [in_file, in_dict, in_dict]


def test_an_output_has_its_own_runner_options(tmp_path):
    stages = {"web": corpus(tmp_path, 0, [1] * 3)}
    stages |= {name: {"type": "batch", "input": "web", "size": 1} for name in ("train", "valid")}
    spec = {"stages": stages, "runner": {"outputs": {"valid": {"uneven": "pad"}}}}
    steps = {name: len(run(spec, output=name, rank=1, world_size=2)) for name in ("train", "valid")}
    assert steps == {"train": 1, "valid": 2}
    with pytest.raises(feedline.SpecError, match="several outputs: train, valid"):
        feedline.load(spec)
