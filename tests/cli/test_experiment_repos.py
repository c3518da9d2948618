"""What lets CI be trusted in a Hydra repo, and the commands' manners."""

import io
import json
import re
import shlex
import sys
import warnings

import pytest
import yaml
from support.helpers import corpus, run

import feedline
from feedline.builder.codes import refusal
from feedline.cli import COMMANDS
from feedline.spec import yaml_file
from feedline.spec.read import read

SOUND = """
vars: {size: 2}
stages:
  web: {type: megatron, path: corpus0}
  batches: {type: batch, input: web, size: "${vars.size}"}
"""


def codes(found):
    return [each["code"] if isinstance(each, dict) else each.code for each in found]


@pytest.fixture
def tree(write):
    write(f"defaults: [_self_, {{size: two}}]{SOUND}", "conf/train.yaml")
    for name, size in {"two": 2, "three": 3, "zero": 0}.items():
        write(f"# @package vars\nsize: {size}", f"conf/size/{name}.yaml")
    return "conf"


@pytest.mark.parametrize("flags", [[], ["--key", "dtaa"]])
def test_a_spec_under_a_key_that_was_not_given_is_an_error(write, findings, command, flags):
    (
        write("defaults: [{data: web}]\nlr: 1", "conf/config.yaml"),
        write(SOUND.replace("${", "${data."), "conf/data/web.yaml"),
    )
    [found] = findings("conf", *flags)
    assert (found["code"], found["help"][-15:]) == ("no-specs", "pass --key data")
    assert "Checked 0 specs, 0 choices" in command("validate", "conf", *flags).out
    assert findings("conf", "--key", "data") == findings("conf/data") == []


def test_all_choices_finds_nested_groups_and_overlays_and_names_them(
    tree, write, findings, command
):
    write("# @package vars\ndefaults: [{/seed@_global_: a}]\nsize: 4", "conf/size/four.yaml")
    write("seed: 1", "conf/seed/a.yaml"), write("seed: x", "conf/seed/b.yaml")
    write("# @package _global_\ndefaults: [{override /size: zero}]", "conf/exp/low.yaml")
    write("# @package _global_\noutput: nope", "conf/exp/lost.yaml")
    write("defaults: [/train, _self_]\nseed: 2", "conf/exp/whole.yaml")
    write("notes: 1", "conf/other/notes.yaml"), write(SOUND, "conf/without_groups.yaml")
    assert findings(tree) == []
    found = {each["file"]: each["choices"] for each in findings(tree, "--all-choices")}
    assert found == {
        "conf/size/zero.yaml": [["size=zero"], ["+exp=low"]],
        "conf/seed/b.yaml": [["size=four", "seed@_global_=b"]],
        "conf/exp/lost.yaml": [["+exp=lost"], ["+exp=lost"]],
    }
    assert "with size=zero, +exp=low" in command("validate", tree, "--all-choices").out


def test_all_choices_fills_a_group_that_must_be_chosen_and_keeps_one_that_is(tree, write, findings):
    write(f"defaults: [_self_, {{size: '???'}}]{SOUND}", "conf/train.yaml")
    assert [each["choices"] for each in findings(tree, "--all-choices")] == [[["size=zero"]]]
    assert findings(tree, "size=two", "--all-choices") == []


def test_200_choices_parse_each_file_about_once(tree, write, command, monkeypatch):
    for size in range(1, 199):
        write(f"# @package vars\nsize: {size}", f"conf/size/n{size}.yaml")
    parsed, parse = [], yaml_file.parse
    monkeypatch.setattr(yaml_file, "parse", lambda *args: parsed.append(1) or parse(*args))
    out = command("validate", tree, "--all-choices").out
    assert out.endswith("Checked 1 spec, 200 choices and 201 fragments: 1 error.\n")
    assert len(parsed) < 3 * 202


def test_multirun_checks_each_run_and_names_what_the_bad_ones_share(tree, command, findings):
    done = command("validate", "conf/train.yaml", "size=glob(*)", "seed=range(1,3)", "--multirun")
    assert done.out.endswith("note: with size=zero\n\nChecked 1 spec and 6 choices: 1 error.\n")
    assert codes(findings(tree, "seed=interval(0,1)", "-m")) == ["sweep-override"]
    assert codes(findings(tree, "seed=range(0,1000000000)", "-m")) == ["too-large"]
    assert codes(findings(tree, "seed=1,2", "size=two", "root=a{", "-m")) == ["bad-override"]
    assert codes(findings("gone.yaml", "seed=1,2", "-m", "--all-choices")) == ["missing-file"]
    assert codes(findings(tree, "seed=1,2")) == ["sweep-override"]


def test_ignore_silences_warnings_and_nothing_else(write, command, findings):
    spec = write(SOUND.replace("corpus0", "'${oc.env:NO_SUCH_VARIABLE}'"))
    assert command("validate", spec, "--strict").code == 1
    assert findings(spec, "--ignore", "unset-variable") == []
    assert findings(spec, "ignore=[unset-variable, plugin/own]") == []
    assert codes(findings(spec, "--ignore", "unset-variable", "--data")) == ["unset-variable"]
    done = command("validate", spec, "--ignore", "unset-varaible")
    assert (done.code, 'did you mean "unset-variable"' in done.err) == (2, True)
    assert codes(findings(write(SOUND), "ignore=[bad-value]")) == ["unknown-code"]


def test_the_codes_that_can_be_ignored_are_the_manuals_warnings(repo, write, findings):
    page = (repo / "docs/reference/codes.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| `([a-z-]+)` \| ([a-z ]+) \|", page)
    warnings = [code for code, kind in rows if "warning" in kind]
    assert "stalled" in warnings
    assert findings(write(SOUND), f"ignore=[{','.join(warnings)}]") == []
    for code in {code for code, _ in rows} - set(warnings):
        assert refusal(code)


PLUGIN = """
import feedline

@feedline.register("grumbles")
class Grumbles(feedline.Stage):
    def plan(self, step, count):
        self.warn("grumble", "grumbles")
        return super().plan(step, count)
"""


def test_ignore_holds_in_load_and_at_run_time_for_plugins_too(write, tmp_path):
    write(PLUGIN, "grumbling_stage.py")
    stages = {"web": corpus(tmp_path, 0, [2]), "own": {"type": "grumbles", "input": "web"}}
    spec = {"stages": stages, "plugins": ["grumbling_stage"], "seed": "${vars.seed}"}
    spec["vars"] = {"seed": 1, "sede": 2}
    for ignore, told in [([], 2), (["unused-var"], 1), (["unused-var", "plugin/grumble"], 0)]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run({**spec, "ignore": ignore})
        assert sum(each.category is feedline.FeedlineWarning for each in caught) == told


@pytest.mark.parametrize(
    "words",
    ["validate --data", "graph", "plan", "run", "peek", "index", "export --format megatron --to o"],
)
def test_a_command_reads_a_composed_config_from_standard_input(
    write, command, monkeypatch, tmp_path, words
):
    corpus(tmp_path, 0, [2] * 4)
    for path, code in [("corpus0", 0), ("[]", 1)]:
        text = f"lr: 1\ndata:\n  stages:\n    web: {{type: megatron, path: {path}}}"
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        done = command(*words.split(), "-", "--key", "data")
        assert (done.code, "<stdin>:4:" in done.out + done.err) == (code, bool(code)), done


def test_a_new_variable_that_just_misses_is_warned_of(write):
    [found] = feedline.validate(write(SOUND), ["+vars.szie=4"])
    assert (found.code, found.severity) == ("unused-var", "warning")
    assert found.help == 'did you mean "vars.size"?'
    assert [each.help for each in feedline.validate("spec.yaml", ["+vars.sise=4"])] == [found.help]
    assert feedline.validate("spec.yaml", ["+vars.note=a", "+vars.size2=4"]) == []
    assert feedline.validate("spec.yaml", ["+vars.szie=4", "seed=${vars.szie}"]) == []
    assert feedline.validate(write("vars:\nstages: {a: {type: text, path: a}}")) == []


def mixed(weights, **others):
    stages = {name: {"type": "megatron", "path": f"corpus{n}"} for n, name in enumerate("abcd")}
    stages["mix"] = {"type": "blend", "weights": weights, "on_exhausted": "repeat"}
    stages["shuffled"] = {"type": "shuffle", "input": "mix", "window": 4}
    stages["batches"] = {"type": "batch", "input": "shuffled", "size": 2}
    return {"stages": stages, **others}


def test_a_catalogues_spare_sources_are_neither_warned_of_nor_opened(write, command, tmp_path):
    corpus(tmp_path, 0, [2] * 4), corpus(tmp_path, 1, [2] * 4)
    spec = write(mixed({"a": 1, "b": 1}))
    assert feedline.validate(spec, data=True) == []
    assert feedline.load(spec).sources == ["a", "b"]
    assert command("index", spec).code == 0
    assert codes(feedline.validate(spec, ["stages.d.shufle=1"])) == ["unknown-option"]


def test_a_source_of_weight_0_may_match_no_file(write, tmp_path):
    def steps(loader, count):
        batches = iter(loader)
        return [next(batches)["input_ids"].tolist() for _ in range(count)]

    def resumed(weight, state):
        loader = feedline.load(mixed({"a": 1, "b": weight}))
        loader.load_state_dict(state, allow_changes=True)
        return loader

    corpus(tmp_path, 0, [2] * 9), corpus(tmp_path, 1, [2] * 9)
    fresh = steps(feedline.load(mixed({"a": 1, "b": 0})), 9)
    steps(loader := feedline.load(mixed({"a": 1, "b": 1})), 1)
    holding = loader.state_dict()
    steps(loader := resumed(0, holding), 6)
    drained, following = loader.state_dict(), steps(loader, 6)
    for file in tmp_path.glob("corpus1.*"):
        file.unlink()

    expect = {"steps": 2, "sources": {"b": {"share": {"max": 0}}}}
    assert feedline.validate(mixed({"a": 1, "b": 0}, expect=expect), data=True) == []
    loader = feedline.load(mixed({"a": 1, "b": 0}))
    assert (loader.sources, steps(loader, 9)) == (["a"], fresh)
    assert steps(resumed(0, drained), 6) == following
    loader.set_weights("mix", {"a": 2, "b": 0})
    with pytest.raises(ValueError, match="matches no file"):
        loader.set_weights("mix", {"a": 2, "b": 1})
    with pytest.raises(feedline.StateError, match='holds rows of stage "b"'):
        resumed(0, holding)
    later = "stages.mix.schedule=[{at: 99, weights: {a: 1, b: 1}}]"
    for override in ("stages.mix.weights.b=0.1", later):
        with pytest.raises(feedline.DataError, match="corpus1"):
            feedline.load(mixed({"a": 1, "b": 0}), [override])


def test_the_world_size_is_the_flags_or_else_that_of_expect(write, findings, command, tmp_path):
    corpus(tmp_path, 0, [2] * 9)
    spec = mixed({"a": 1}, expect={"steps": 2, "world_size": 3, "batches": {"max": 4}})
    spec["stages"]["lanes"] = {"type": "lanes", "input": "batches", "count": 2}
    assert sorted(codes(findings(write(spec), "--data"))) == ["expect-broken", "uneven-lanes"]
    assert findings("spec.yaml", "--data", "--world-size", 2) == []
    for name in ("plan", "run", "peek"):
        for flags, size in [([], 3), (["--world-size", 1], 1)]:
            done = command(name, "spec.yaml", *flags, "--format", "json")
            assert json.loads(done.out)["world_size"] == size
            assert ("uneven-lanes" in done.err) == (size == 3)


@pytest.mark.parametrize(
    ("bounds", "broken"),
    [({"sources": {"a": {"samples": {"max": 1}}}}, "x"), ({"batches": {"max": 1}}, "xy")],
)
def test_with_no_default_output_expect_is_about_those_that_read_its_sources(
    write, command, tmp_path, bounds, broken
):
    stages = {"a": corpus(tmp_path, 0, [2] * 4), "b": corpus(tmp_path, 1, [2] * 4)}
    stages |= {name: {"type": "batch", "input": own, "size": 2} for name, own in ("xa", "yb")}
    spec = write({"stages": stages, "expect": bounds})
    for name in "xy":
        figures = json.loads(command("plan", spec, "--output", name, "--format", "json").out)
        assert bool(figures["expect"] and figures["expect"]["broken"]) == (name in broken)


def test_the_plans_page_names_its_run_and_shows_every_source(write, command, tmp_path):
    corpus(tmp_path, 0, [2] * 9)
    overrides = ["seed=5", "+vars.password=hunter2", "+vars.a='<b>'"]
    flags = ["--world-size", 2, "--html", "plan.html"]
    assert command("plan", write(SOUND), *overrides, *flags).code == 0
    page = (tmp_path / "plan.html").read_text("utf-8")
    assert "in spec.yaml</h1><p>World size: 2. Overrides: <code>seed=5</code>" in page
    assert "<h2>Sources</h2><table>" in page
    assert not re.search("hunter2|<b>|max-height", page)


def test_help_has_whole_sentences_and_an_example_that_works(write, command, repo, tmp_path):
    (tmp_path / "configs").symlink_to(repo / "configs")
    assert "..." not in command("--help").out.partition("Commands:")[2]
    for name in COMMANDS:
        text = command(name, "--help").out
        assert not re.search(r"<(list|str|path)|\]\.\.\.\]|Default:", text), name
        example = text.partition("\nExample:\n")[2].replace("\\\n", "").partition(">")[0]
        assert shlex.split(example)[:2] == ["feedline", name]
        done = command(*shlex.split(example)[1:])
        assert done.code == 0, (name, done.err)
    readme = re.search(r"(?s)```yaml\n(.*?)```", (repo / "README.md").read_text("utf-8"))[1]
    assert yaml.safe_load(readme) == read("demo/pipeline.yaml").data
