"""However a Hydra repo is laid out, CI finds a broken choice and passes a sound one."""

import warnings
from pathlib import Path

import hydra
import pytest

import feedline

DATA = """
stages:
  web: {type: megatron, path: corpus0}
  batches: {type: batch, input: web, size: "${size}"}
"""
MAIN = "defaults: [{data: web}, _self_, {speed: slow}]\nsize: 2"
GLOBAL = "# @package _global_\n"


@pytest.fixture
def check(write, findings):
    """Add files to a sound repo, and return its faults' codes, files and choices."""

    def check(files):
        sound = {"config": MAIN, "data/web": DATA, "speed/slow": GLOBAL + "lr: 1"}
        for name, text in (sound | files).items():
            write(text, f"conf/{name}" + ".yaml" * (not name.endswith(".yml")))
        found = findings("conf", "--key", "data", "--all-choices")
        return [(each["code"], each["file"][5:-5], each["choices"]) for each in found]

    return check


def composed(*overrides):
    with hydra.initialize_config_dir(str(Path("conf").absolute()), version_base="1.3"):
        return hydra.compose("config", list(overrides))


@pytest.mark.parametrize(
    ("files", "broken", "choices"),
    [
        (
            {"config": MAIN.replace("2", "-2"), "eval": "defaults: [config, _self_]\nsize: 4"},
            "config",
            [],
        ),
        (
            {"speed/fast": GLOBAL + "size: 0", "speed/more": GLOBAL + "defaults: [fast]\nsize: 4"},
            "speed/fast",
            ["speed=fast"],
        ),
        (
            {"exp/a": GLOBAL + "size: 0", "exp/b": GLOBAL + "defaults: [a]\nsize: 4"},
            "exp/a",
            ["+exp=a"],
        ),
        ({"data/sft/chat": DATA.replace('"${size}"', "0")}, "data/sft/chat", ["data=sft/chat"]),
        ({"exp/a/b/c/d": GLOBAL + "size: 0"}, "exp/a/b/c/d", ["+exp/a/b/c=d"]),
        ({"exp/lr=3e-4": GLOBAL + "size: 0"}, "exp/lr=3e-4", ["+exp='lr=3e-4'"]),
        ({"speed/a,b": GLOBAL + "size: 0"}, "speed/a,b", ["speed='a,b'"]),
        (
            {"config": "defaults: [{data: web}, {model: llama/1b}, _self_]\nsize: ${model.size}"}
            | {"model/llama/1b": "size: 2", "model/llama/7b": "size: 0"},
            "model/llama/7b",
            ["model=llama/7b"],
        ),
        *(
            (
                {**files, f"{group}/a": GLOBAL + "lr: 2", f"{group}/b": GLOBAL + "size: 0"},
                f"{group}/b",
                [f"{key}=[a,b]"],
            )
            for files, group, key in [
                ({"speed/slow": GLOBAL + "defaults: [{/fix: [a]}]"}, "fix", "fix"),
                ({"speed/slow": "defaults: [{/fix@_global_: [a]}]"}, "fix", "fix@_global_"),
                ({"speed/slow": "defaults: [{/fix: [a]}]"}, "fix", "fix@speed.fix"),
                ({"speed/slow": GLOBAL + "defaults: [{fix: [a]}]"}, "speed/fix", "speed/fix@fix"),
            ]
        ),
    ],
)
def test_a_choice_that_hydra_composes_into_a_bad_spec_is_found(check, files, broken, choices):
    assert check(files) == [("bad-value", broken, [choices] if choices else [])]
    assert [each.code for each in feedline.validate(composed(*choices).data)] == ["bad-value"]


@pytest.mark.parametrize(
    "files",
    [
        {"config": MAIN.replace("2", "???"), "eval": "defaults: [config, _self_]\nsize: 4"},
        {"data/part": "stages: {batches: {size: 1}}", "data/all": "defaults: [web, part]"},
        {"exp/a": GLOBAL + "data: {stages: {batches: {size: 1}}}\ndefaults: [{/speed@b: slow}]"},
        {"data/notes/licence": "name: ODC-By"},
        {
            "speed/fast": GLOBAL + "lr: 2",
            "exp/a": GLOBAL + "defaults: [{override /speed: fast}]",
            "exp/b": GLOBAL + "defaults: [/exp/a, _self_]\nsize: 4",
        },
    ],
)
def test_parts_that_other_files_complete_are_no_fault(check, files):
    assert check(files) == []


@pytest.mark.parametrize(
    "text",
    [
        GLOBAL + "defaults: [/config, _self_]\nsize: 0",
        GLOBAL + "defaults: [{/speed: slow}]\nsize: 0\ndata:" + DATA.replace("\n", "\n  "),
    ],
)
def test_a_config_with_a_header_that_stands_alone_is_checked_by_itself(check, text):
    assert check({"exp/whole": text}) == [("bad-value", "exp/whole", [])]


def test_overlays_in_a_linked_folder_are_checked(check, write):
    assert check({}) == []
    write(GLOBAL + "size: 0", "shared/small.yaml")
    Path("conf/team").symlink_to("../shared"), Path("conf/loop").symlink_to(".")
    assert check({}) == [("bad-value", "team/small", [["+team=small"]])]


def test_a_forgotten_override_is_shown_in_the_experiment(check):
    files = {"speed/fast": GLOBAL + "lr: 2", "exp/a": GLOBAL + "defaults: [{/speed: fast}]"}
    assert check(files) == [("bad-defaults", "exp/a", [["+exp=a"]])]


@pytest.mark.parametrize(
    ("name", "header"),
    [
        *(("a", each) for each in (GLOBAL, "\n #@package  _global_ \r\n", "\ufeff" + GLOBAL)),
        *(("a", each + GLOBAL) for each in ("---\n", "# Larger batches.\n")),
        ("a", "# @package _global_  # At the top.\n"),
        ("a.yml", GLOBAL),
    ],
)
def test_a_file_is_warned_of_just_where_hydra_reads_it_otherwise(check, name, header):
    found = check({f"exp/{name}": f"{header}size: 64".encode()})
    try:
        with warnings.catch_warnings(action="ignore"):
            same = composed("+exp=a").size == 64
    except (ValueError, hydra.errors.HydraException):
        same = False
    assert [code for code, *_ in found] == ["hydra-differs"] * (not same)
