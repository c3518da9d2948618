import json
import os

import pytest
import yaml
from support.helpers import cli, corpus

import feedline
from feedline.spec.read import read

SOUND = """
stages:
  web: {type: megatron, path: corpus0}
  batches: {type: batch, input: web, size: 2}
"""


def codes(found):
    return [each["code"] for each in found]


@pytest.fixture
def tree(write):
    write("defaults: [{data: web}, _self_]\nvars: {size: 2}", "configs/train.yaml")
    for name in ("web", "code"):
        text = SOUND.replace("size: 2", "size: '${vars.size}'")
        write(f"# @package _global_{text}", f"configs/data/{name}.yaml")
    write("defaults: [/train, _self_]\nseed: 2", "configs/experiment/two.yaml")
    return "configs"


def test_the_text_report_shows_the_line_and_how_to_mend_it(write, command):
    done = command("validate", write(SOUND.replace("size", "siez")))
    assert (done.code, done.err) == (1, "")
    assert done.out.splitlines() == [
        'spec.yaml:3:38: error[unknown-option] stage "batches" (type batch) has no option "siez"',
        "    3 |   batches: {type: batch, input: web, siez: 2}",
        "      |                                      ^^^^",
        '  help: did you mean "size"? Options: drop_last, input, schedule, size',
        "",
        "Checked 1 spec and 0 choices: 1 error.",
    ]


@pytest.mark.parametrize(
    "arguments", [[], ["seed=1"], ["spec.yaml", "--format", "xml"], ["spec.yaml", "--nope"]]
)
def test_wrong_usage_exits_with_2(write, command, arguments):
    write(SOUND)
    assert command("validate", *arguments).code == 2


def test_a_folder_is_searched_for_specs_and_fragments_and_nothing_else(tree, write, command):
    write("stages: [build, test]", "gitlab.yml")
    write("{{ template", "chart.yaml")
    write("stages: {a: {type: nope}}", "outputs/.hydra/config.yaml")
    write("stages: {a: {type: nope}}", "env/lib/spec.yaml"), write("", "env/pyvenv.cfg")
    report = json.loads(command("validate", ".", "configs/train.yaml", "--format", "json").out)
    assert report["ok"]
    assert {each["file"]: (each["kind"], each["outputs"]) for each in report["files"]} == {
        "configs/train.yaml": ("spec", ["batches"]),
        "configs/experiment/two.yaml": ("spec", ["batches"]),
        "configs/data/code.yaml": ("fragment", []),
        "configs/data/web.yaml": ("fragment", []),
    }


@pytest.mark.parametrize(
    ("text", "code"),
    [("", "empty-spec"), ("seed: 1", "missing-option"), ("stages:\n\tweb: 1", "tab-indent")],
)
def test_a_named_file_that_is_no_spec_fails(write, findings, text, code):
    assert codes(findings(write(text))) == [code]


def test_finding_nothing_to_check_fails(write, findings):
    write("a: 1", "other/notes.yaml")
    assert sorted(codes(findings("other", "missing.yaml"))) == ["missing-file", "no-specs"]


def test_a_fault_in_a_shared_file_is_told_once_where_it_was_written(tree, write, findings, command):
    write("defaults: [{data: web}, _self_]\nvars: {size: 0}", "configs/train.yaml")
    [found] = findings(tree)
    assert (found["file"], found["line"], found["column"]) == ("configs/train.yaml", 2, 14)
    assert found["specs"] == ["configs/train.yaml", "configs/experiment/two.yaml"]
    assert "note: in configs/train.yaml, configs/exp" in command("validate", tree).out


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("stages: {web: {type: megatron, shufle: true}}", ["unknown-option"]),
        ("stages: {web: {type: megatorn}}", ["unknown-type"]),
        ("stages: {b: {type: batch, size: -1}}", ["bad-value"]),
        ("stages: {a: {}, a: {}}", ["duplicate-key"]),
        ("stages: {a: [}", ["yaml-syntax"]),
        ("stages: {b: {type: batch, input: elsewhere, size: '${n}'}, c: {size: 1}}", []),
        ("stages: {w: {type: weather}, m: {type: blend, max_passes: 2}}", []),
        ("runner: {of: another program}", []),
    ],
)
def test_a_fragment_that_no_spec_selects_is_checked_by_itself(
    tree, write, findings, text, expected
):
    name = write(f"# @package _global_\n{text}", "configs/data/code.yaml")
    assert codes(findings(tree)) == codes(findings(name)) == expected


def test_overrides_reach_every_spec_and_are_quoted_as_the_place(tree, write, findings):
    assert findings(tree, "data=code", "~vars.size", "+vars.size=3") == []
    [found] = findings(tree, write(SOUND, "n=1/spec.yaml"), "stages.batches.size=0")
    assert (found["override"], found["file"]) == ("stages.batches.size=0", None)
    assert len(found["specs"]) == 3


def test_every_output_is_checked_unless_one_is_named(write, findings):
    spec = write(SOUND + "  again: {type: batch, input: batches, size: 2}\noutput: batches")
    assert codes(findings(spec)) == ["wrong-level"]
    assert findings(spec, "--output", "batches") == []
    assert "did you mean" in findings(spec, "--output", "batchs")[0]["help"]


def test_key_finds_specs_inside_larger_configs(write, findings):
    app = write({"lr": 1, "data": yaml.safe_load(SOUND)}, "conf/app.yaml")
    write("lr: 2", "conf/other.yaml")
    assert findings("conf", "--key", "data") == []
    assert codes(findings("conf", "--key", "data", "data.stages.batches.size=0")) == ["bad-value"]
    assert any("pass --key data" in each["help"] for each in findings(app))


def test_annotations_name_the_file_from_the_workspace_and_keep_text_as_text(
    write, command, tmp_path, monkeypatch
):
    write(SOUND.replace("size: 2", 'size: 2, "a%\\n::error::b": 1'), "x,y/spec.yaml")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.chdir("x,y")
    first, _ = command("validate", "spec.yaml", "--format", "github").out.splitlines()
    assert first == (
        "::error file=x%2Cy/spec.yaml,line=3,col=47,endColumn=62,title=feedline%3A unknown-option"
        '::stage "batches" (type batch) has no option "a%25\\n::error::b"'
        "%0Ahelp: Options: drop_last, input, schedule, size"
    )
    assert "\n::" not in command("validate", "spec.yaml").out


def test_the_shown_spec_reads_back_the_same(tree, write, command):
    odd = r"+vars.odd=['3e-4', '1_000', no, '010', 1e-7, 'null', 'é', '\${kept}']"
    done = command("validate", "configs/experiment/two.yaml", odd, "--show")
    assert done.err == "Checked 1 spec and 0 choices: no faults.\n"
    shown = read(write(done.out)).data
    assert shown == read("configs/experiment/two.yaml", [odd]).data
    assert (shown["seed"], shown["stages"]["batches"]["size"]) == (2, 2)


def test_a_redirected_result_is_utf8_in_any_locale(write):
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    spec = write(SOUND.replace("corpus0", "wéb"))
    done = cli("validate", spec, "--show", env=os.environ | plain, encoding="utf-8")
    assert "path: wéb" in done.stdout


SECRETS = """
vars: {k: hunter2-var, sig: hunter2-query, size: 2}
stages:
  a:
    type: megatron
    path: "https://me:hunter2-url@example.invalid/a?sig=${vars.sig}"
    storage_options: {key: "${vars.k}", client_kwargs: {x: [hunter2-deep, "${oc.env:HIDDEN}"]}}
  b: {type: python, target: "m:f", args: {api_key: hunter2-arg}}
  mix: {type: concat, inputs: [a, b]}
"""


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["+stages.c={type: tokens, path: c, storage_options: hunter2-typed}"],
        ["stages.a.storage_optoins={key: hunter2-typed}"],
        ["stages.a.shuffle=https://me:hunter2-typed@example.invalid"],
        ["stages.a.shuffle=${vars.k}"],
        ["stages.a.type=${oc.env:HIDDEN}"],
        ["stages.b.shufle=1", "vars.size=[1]", "stages.mix.run_length=${vars.size}"],
    ],
)
def test_no_output_holds_a_secret(write, command, monkeypatch, overrides):
    monkeypatch.setenv("HIDDEN", "hunter2-env")
    runs = [["validate", "--show", "--format", each] for each in ("text", "json", "github")]
    runs += [["graph", "--format", each] for each in ("text", "mermaid", "dot")]
    for name, *options in runs:
        done = command(name, write(SECRETS), *overrides, *options)
        assert done.code == bool(overrides)
        assert "hunter2" not in done.out + done.err


def test_data_is_opened_only_when_asked_and_each_source_is_reported(write, findings, tmp_path):
    corpus(tmp_path, 0, [3])
    spec = write("""
        stages:
          a: {type: megatron, path: corpus1}
          b: {type: megatron, path: corpus0}
          c: {type: jsonl, path: rows.jsonl, fields: [txt]}
          d: {type: megatron, path: nowhere/x}
          mix: {type: concat, inputs: [a, b, d]}
        output: mix
    """)
    write('{"text": "a"}', "rows.jsonl")
    assert findings(spec) == []
    assert not os.listdir(os.environ["FEEDLINE_CACHE"])  # noqa: PTH208
    found = findings(spec, "--data")
    assert [(each["code"], each["key"]) for each in found] == [
        ("bad-data", "stages.a.path"),
        ("unknown-field", "stages.c.fields.0"),
        ("bad-data", "stages.d.path"),
    ]


def test_data_checks_lengths_against_budgets_and_expect(write, findings, tmp_path):
    corpus(tmp_path, 0, [2, 2, 9])
    spec = write("""
        stages:
          web: {type: megatron, path: corpus0}
          batches: {type: bucketize, input: web, budget: 9}
        expect: {samples: {min: 3}}
    """)
    assert findings(spec, "--data") == []
    [found] = findings(spec, "--data", "stages.batches.budget=8")
    assert (found["code"], found["line"]) == ("bad-data", 3)
    assert "length 9" in found["message"]
    [found] = findings(spec, "--data", "stages.batches={budget: 8, too_long: drop}")
    assert (found["code"], found["line"], found["column"]) == ("expect-broken", 4, 25)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("samples", "{samples: %s}"),
        ("dropped.tokens", "{dropped: {tokens: %s}}"),
        ("sources.web.passes", "{steps: 1, sources: {web: {passes: %s}}}"),
    ],
)
def test_bounds_that_can_never_hold_are_found_without_data(write, findings, tmp_path, key, text):
    assert findings(write(f"{SOUND}expect: {text % '{min: 2, max: 2}'}")) == []
    spec = write(f"{SOUND}expect: {text % '{min: 2, max: 0}'}")
    [found] = findings(spec)
    assert (found["code"], found["key"], found["line"]) == ("bad-value", f"expect.{key}.min", 4)
    assert found["message"] == f"{key} can never be both at least 2 and at most 0"
    corpus(tmp_path, 0, [2, 2])
    with feedline.load(spec) as loader:
        assert len(list(loader)) == 1


def test_data_needs_the_variables_of_paths(write, findings):
    spec = write(SOUND.replace("corpus0", "'${oc.env:NO_SUCH_VARIABLE}'"))
    assert [each["severity"] for each in findings(spec, "--data")] == ["error"]


def test_functions_are_imported_only_with_data(write, findings, tmp_path):
    corpus(tmp_path, 0, [2])
    write("open('ran', 'w').close()\nsame = lambda sample: sample", "marks_that_it_ran.py")
    spec = write(SOUND + "  own: {type: python, target: 'marks_that_it_ran:absent'}\n")
    write(SOUND + "  same: {type: map, input: web, fn: 'marks_that_it_ran:same'}\n", "map.yaml")
    assert codes(findings(".")) == ["unused-stage"] * 2
    assert not (tmp_path / "ran").exists()
    assert "bad-import" in codes(findings(spec, "--data"))
    assert (tmp_path / "ran").exists()
