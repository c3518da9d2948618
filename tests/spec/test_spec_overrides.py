import copy
import enum
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import yaml
from omegaconf import OmegaConf

from feedline.errors import Location
from feedline.spec.read import read

SPEC = {
    "vars": {"dir": "data", "shuffle": {"blocks": 2, "other": 3}},
    "stages": {
        "web": {"type": "text", "path": ["a", "b"], "shuffle": "${vars.shuffle}"},
        "code.v2": {"type": "text", "path": "${vars.dir}/code"},
        "mix": {"type": "blend", "weights": {"web": 1, "code.v2": 2}},
    },
}


@pytest.fixture(params=["file", "dict", "DictConfig"])
def spec(request, write):
    if request.param == "file":
        yield write(yaml.safe_dump(SPEC, sort_keys=False))
        return
    given = copy.deepcopy(SPEC) if request.param == "dict" else OmegaConf.create(SPEC)
    yield given
    assert (given if request.param == "dict" else OmegaConf.to_container(given)) == SPEC


@pytest.mark.parametrize(
    ("overrides", "path", "expected"),
    [
        (["seed=3"], "seed", 3),
        (["runner.workers=0"], "runner", {"workers": 0}),
        (["stages.mix.weights.web=0.5"], "stages/mix/weights", {"web": 0.5, "code.v2": 2}),
        (["stages.mix.weights={web: 4}"], "stages/mix/weights", {"web": 4, "code.v2": 2}),
        (["~stages.mix.weights.web=1"], "stages/mix/weights", {"code.v2": 2}),
        (["~stages.mix.weights", "stages.mix.weights={a:1}"], "stages/mix/weights", {"a": 1}),
        (["+stages.x={type: take, count: 1}"], "stages/x", {"type": "take", "count": 1}),
        (["++vars.dir=é", "++vars.new=1"], "stages/code.v2/path", "é/code"),
        (["stages.code.v2.path='a,{0..1}'"], "stages/code.v2/path", "a,{0..1}"),
        (["stages.web.path.1=c", "+stages.web.path.2=d"], "stages/web/path", ["a", "c", "d"]),
        (["~stages.web.path[0]"], "stages/web/path", ["b"]),
        (["stages.web.path=[]"], "stages/web/path", []),
        (["output="], "output", ""),
        (["output=str(10)"], "output", "10"),
        (["output=a\\ b"], "output", "a b"),
        (["output=${vars.dir}"], "output", "data"),
        (
            ["stages.web.shuffle.blocks=8", "vars.shuffle.other=5"],
            "stages/web/shuffle",
            {"blocks": 8, "other": 5},
        ),
        (["stages.web.shuffle.blocks=8"], "vars/shuffle/blocks", 2),
        (
            ["+vars.w=${stages.mix.weights}", "vars.w.web=3"],
            "vars/w",
            {"web": 3, "code.v2": 2},
        ),
        (["output=${vars.dir}", "output={a: 1}"], "output", {"a": 1}),
        (["output=null", "output.a.b=1"], "output", {"a": {"b": 1}}),
    ],
)
def test_overrides_edit_a_copy(spec, overrides, path, expected):
    document = read(spec, overrides)
    value = document.data
    for key in path.split("/"):
        value = value[key]
    assert (value, document.diagnostics) == (expected, ())


BAD = {
    "stages.wbe.path=x": ("unknown-override", 'did you mean "web"'),
    "stages={wbe: {path: x}}": ("unknown-override", 'did you mean "web"'),
    "each={corpus: [a]}": ("unknown-override", "+each"),
    "vars.dri=x": ("unknown-override", 'did you mean "dir"'),
    "stages.mix.weights.wbe=1": ("unknown-override", 'did you mean "web"'),
    "stages.mix={weights: {wbe: 1}}": ("unknown-override", 'did you mean "web"'),
    "stages.web.path.2=x": ("unknown-override", "+stages.web.path.2"),
    "~stages.mxi": ("unknown-override", 'did you mean "mix"'),
    "~vars.dir=other": ("override-mismatch", "~vars.dir"),
    "+vars.dir=x": ("override-exists", "++vars.dir"),
    "seed=1,2": ("sweep-override", "--multirun"),
    "seed=range(1,3)": ("sweep-override", "--multirun"),
    "seed=[glob(*)]": ("sweep-override", "--multirun"),
    "seed": ("bad-override", "KEY=VALUE"),
    "a..b=1": ("bad-override", "KEY=VALUE"),
    "root=a-{0..1}": ("bad-override", "quotes"),
    "seed=int(x)": ("bad-override", "quotes"),
    "runner={workers: 1, workers: 2}": ("duplicate-key", "remove"),
    "data/web=x": ("unknown-group", "folder"),
    "seed=" + "[" * 40: ("too-deep", "flatten"),
}


def test_all_bad_overrides_are_reported_together_and_change_nothing(spec):
    document = read(spec, list(BAD))
    found = {d.location.text: d for d in document.diagnostics}
    assert found.keys() == BAD.keys()
    for text, (code, hint) in BAD.items():
        assert (found[text].code, found[text].location.file) == (code, None), text
        assert hint in found[text].help, text
    assert document.data == read(spec).data


def test_a_new_option_is_located_at_its_override(spec):
    at = read(spec, ["stages.web.windw=1"]).locate(("stages", "web", "windw"), True)
    assert at == Location(None, width=18, text="stages.web.windw=1")


@pytest.mark.parametrize(
    ("overrides", "path", "expected"),
    [
        ([], ("web", "path", 0), False),
        (["stages.web.path.1=x"], ("web", "path", 0), False),
        (["stages.web.path.1=x"], ("web", "path", 1), True),
        (["stages.web.path=[x,y]"], ("web", "path", 1), True),
        (["stages.web.path=x"], ("web", "path", 0), True),
        (["+stages.new={type: text}"], ("new", "path"), False),
        (["vars.dir=x"], ("code.v2", "path"), True),
        (["vars.dir=[x]", "stages.web.path=${vars.dir}"], ("web", "path", 0), True),
        (["stages.web.path=${vars.dir}/x"], ("web", "path"), False),
        (["stages.web.path=x/${vars.dir}"], ("web", "path"), True),
    ],
)
def test_a_path_is_overridden_when_its_start_was_typed_in_an_override(
    spec, overrides, path, expected
):
    assert read(spec, overrides).overridden(("stages", *path)) is expected


def test_an_override_later_in_a_text_does_not_move_its_start(write):
    spec = write("vars: {a: data, b: x, c: '${vars.b}/1'}\np: ${vars.a}/${vars.b}\nq: ${vars.c}/2")
    document = read(spec, ["vars.b=data"])
    assert (document.overridden(("p",)), document.overridden(("q",))) == (False, True)


def test_a_sub_node_resolves_against_its_parent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = OmegaConf.create(
        {"n": 4, "lr": "???", "data": {"seed": "${n}", "a": "${..n}", "b": "${data.seed}"}}
    )
    OmegaConf.set_readonly(config, True)
    document = read(config.data, ["seed=5"])
    assert (document.data, document.diagnostics) == ({"seed": 5, "a": 4, "b": 5}, ())
    assert document.folder == document.launch == tmp_path
    assert document.locate(("a",), False) is None

    OmegaConf.set_readonly(config, False)
    edited = copy.deepcopy(config.data)
    edited.seed = 9
    assert read(edited).data == {"seed": 9, "a": 4, "b": 9}


def test_a_dict_may_hold_what_programs_have_at_hand(faults):
    Kind = enum.Enum("Kind", {"text": "txt", "second": 2})
    listed = OmegaConf.create({"n": 1, "all": ["${n}", {"m": "${n}"}]}).all
    given = [*Kind, np.int64(3), np.float32(0.5), np.bool_(True), Path("a"), (1,), listed]
    expected = ["txt", "second", 3, 0.5, True, "a", [1], [1, {"m": 1}]]
    assert repr(read({"vars": given}).data["vars"]) == repr(expected)
    assert [found.code for found in faults({"vars": {1: 1, "1": 2}})] == ["duplicate-key"]
    for _ in range(30):
        given = [given, given]
    assert [found.code for found in faults({"vars": given})] == ["too-large"]


def test_a_structured_config_keeps_its_conversions(monkeypatch, faults):
    @dataclass
    class Config:
        seed: int = "${oc.env:SPEC_SEED}"
        root: Path = Path("data")
        plugins: list[str] = field(default_factory=lambda: ["a"])

    monkeypatch.setenv("SPEC_SEED", "7")
    assert read(OmegaConf.structured(Config)).data == {"seed": 7, "root": "data", "plugins": ["a"]}
    monkeypatch.setenv("SPEC_SEED", "seven")
    [found] = faults(OmegaConf.structured(Config))
    assert (found.code, found.path) == ("bad-interpolation", ("seed",))


def test_a_key_that_omegaconf_made_a_boolean_is_reported(faults):
    [found] = faults(OmegaConf.create("data: {weights: {no: 1}}\nother: {on: 1}").data)
    assert (found.code, found.path) == ("bad-key", ("weights", "False"))


def test_a_dict_that_contains_itself_or_has_defaults_is_refused(faults):
    loop = {}
    loop["vars"] = loop
    assert [found.code for found in faults(loop)] == ["too-deep"]
    assert [found.code for found in faults({"defaults": ["a"], "seed": 1})] == ["bad-defaults"]


def test_key_picks_a_spec_inside_a_larger_config(write, faults):
    spec = write("n: 1\nlr: ${nowhere}\njob:\n  data:\n    seed: ${n}\n    root: ${gone}\n")
    document = read(spec, ["n=2", "job.data.output=x"], key="job.data")
    assert document.data == {"seed": 2, "root": "${gone}", "output": "x"}
    assert [(d.path, d.location.line) for d in document.diagnostics] == [(("root",), 6)]
    assert document.locate(("seed",), True).line == 5
    assert faults(spec, ["seed=1"], key="job.data")[0].code == "unknown-override"
    assert [d.code for d in faults(spec, key="n")] == ["not-a-mapping"]
    [found] = faults(spec, key="job.dta")
    assert (found.code, 'did you mean "data"' in found.help) == ("missing-key", True)
