"""`each`, against the same specs written out by hand."""

import json

import pytest
import yaml
from omegaconf import OmegaConf
from support.helpers import corpus, run

import feedline
from feedline.spec.read import read

SPEC = """\
each:
  corpus: {web: {weight: 0.7, n: 0}, code: {weight: 0.3, n: 1}}
  split:  {train: {slice: [0, 0.5]}, valid: {slice: [0.5, 1]}}
stages:
  <corpus>_<split>: {type: megatron, path: corpus<corpus.n>, slice: <split.slice>, shuffle: true}
  mix_<split>: {type: blend, weights: {<corpus>_<split>: <corpus.weight>}, on_exhausted: continue}
  <split>: {type: batch, input: mix_<split>, size: 2}
output: train
"""


def by_hand(weights=(("web", 0.7), ("code", 0.3))):
    stages = {}
    for split, part in [("train", [0, 0.5]), ("valid", [0.5, 1])]:
        for n, (name, _) in enumerate(weights):
            source = {"type": "megatron", "path": f"corpus{n}", "slice": part, "shuffle": True}
            stages[f"{name}_{split}"] = source
        own = {f"{name}_{split}": weight for name, weight in weights}
        stages[f"mix_{split}"] = {"type": "blend", "weights": own, "on_exhausted": "continue"}
        stages[split] = {"type": "batch", "input": f"mix_{split}", "size": 2}
    return {"stages": stages, "output": "train"}


def test_a_file_a_dict_and_a_dictconfig_give_the_spec_written_by_hand(write, command):
    for spec in (write(SPEC), yaml.safe_load(SPEC), OmegaConf.create(SPEC)):
        assert read(spec).data == by_hand()
        assert feedline.validate(spec) == []
    assert yaml.safe_load(command("validate", "spec.yaml", "--show").out) == by_hand()
    assert "0.3 x code_valid (megatron)" in command("graph", "spec.yaml").out


def test_a_state_does_not_depend_on_each(write, tmp_path):
    corpus(tmp_path, 0, [2] * 12), corpus(tmp_path, 1, [2] * 12)
    states = []
    for spec in (write(SPEC), by_hand()):
        with feedline.load(spec) as loader:
            next(iter(loader))
            states.append(loader.state_dict())
    assert states[0] == states[1]
    assert run("spec.yaml", output="valid") == run(by_hand(), output="valid")


def test_overrides_reach_members_and_written_out_names(write):
    def data(*overrides):
        return read(write(SPEC), overrides).data

    assert data("each.corpus.web.weight=0.5") == by_hand([("web", 0.5), ("code", 0.3)])
    assert data("each.corpus.code=null") == by_hand([("web", 0.7)])
    expected = by_hand()
    expected["stages"]["train"]["size"] = 4
    assert data("+stages.train.size=4") == data("stages.train.size=4") == expected
    for misspelt in ("each.corpus.wbe.weight=1", "each.corpus.web.wieght=1", "stages.trian.size=1"):
        [found] = feedline.validate("spec.yaml", [misspelt])
        assert (found.code, found.help[:12]) == ("unknown-override", "did you mean")


def test_items_and_keys_repeat_for_their_own_sets_and_other_text_stays():
    each = {"c": ["a", 2], "p": {"x": {"at": 0}, "y": {"at": 9}}}
    stage = {"schedule": [{"at": "<p.at>", "w": {"<c>": 1}}], "all": ["<c>", "<eos>", "<s>_<c>"]}
    stages = {"s": stage, "<c>_x": {"k": 2}, "<c>_<p>": {"k": 1, "p": "<p>"}}
    data = read({"each": each, "stages": stages, "runner": {"outputs": {"<p>": {}}}}).data
    assert data["runner"] == {"outputs": {"x": {}, "y": {}}}
    assert data["stages"].pop("s") == {
        "schedule": [{"at": at, "w": {"a": 1, "2": 1}} for at in (0, 9)],
        "all": ["a", 2, "<eos>", "<s>_a", "<s>_2"],
    }
    assert list(data["stages"].items()) == [
        (f"{c}_{p}", {"k": 1 + (p == "x"), "p": p}) for c in "a2" for p in "xy"
    ]


@pytest.mark.parametrize(
    ("old", "new", "code", "line", "words"),
    [
        ("shuffle:", "shufle:", "unknown-option", 5, '"shuffle"'),
        ("<split.slice>", "<split.slcie>", "bad-each", 5, 'did you mean "slice"'),
        ("{weight: 0.3, n: 1}", "{n: 1}", "bad-each", 6, "spec.yaml:2"),
        ("weight: 0.3", "weight: -1", "bad-value", 2, "at least 0"),
        ("size: 2", "size: <corpus.n>", "bad-each", 7, "in the stage's name"),
        ("size: 2", "size: '${vars.<split>}'", "unknown-reference", 7, "<split.KEY>"),
        ("size: 2", "size: '${oc.env:<split>}'", "bad-interpolation", 7, "<split.KEY>"),
        ("size: 2", "size: '${stages.web_train.n}'", "unknown-reference", 7, "${each.SET"),
        ("corpus<corpus.n>", "a<split.slice>", "bad-each", 5, "the whole value"),
        ("n: 0}, code: {weight: 0.3, n: 1}", "n: <corpus.n>}", "bad-each", 2, "cycle"),
        ("code: {weight: 0.3, n: 1}", "code: 3", "bad-each", 2, "a mapping"),
        ("  corpus:", "  <corpus>:", "bad-each", 2, "no angle brackets"),
        ("  corpus:", "  lang: en\n  corpus:", "bad-each", 2, "neither a list nor a mapping"),
        ("  corpus:", "  lang: [en, en]\n  corpus:", "duplicate-key", 2, '"en" twice'),
        ("each:", "each: [a]\nvars:", "bad-each", 1, "not a mapping of sets"),
        ("code:", "false:", "bad-key", 2, "quotes"),
        ("input: mix_<split>", "input: mx_<split>", "unknown-input", 7, "mix_train"),
        ("output:", "  web_<corpus>: {}\n  <corpus>_web: {}\nseed:", "duplicate-key", 9, "web_web"),
    ],
)
def test_a_fault_is_told_once_where_it_was_written(write, old, new, code, line, words):
    [found] = feedline.validate(write(SPEC.replace(old, new)))
    assert (found.code, found.location.line) == (code, line)
    assert words in str(found)


@pytest.mark.parametrize("members", ["[en, no]", "{en: {}, no: {}}"])
def test_norwegian_is_a_member_in_a_file_and_refused_after_hydra(write, members):
    text = f"each: {{lang: {members}}}\nstages: {{<lang>: {{type: text, path: a}}}}"
    assert list(read(write(text)).data["stages"]) == ["en", "no"]
    assert [each.code for each in feedline.validate(OmegaConf.create(text))] == ["bad-key"]


def test_an_unset_variable_in_a_member_is_one_warning_and_secrets_stay_hidden(write, command):
    text = SPEC.replace("n: 0", "n: '${oc.env:NO_SUCH_VARIABLE}'")
    [found] = feedline.validate(write(text))
    assert (found.code, found.severity) == ("unset-variable", "warning")
    text = SPEC.replace("n: 0", "n: hunter2").replace("0.7", "-1")
    text = text.replace("corpus<corpus.n>", "a, storage_options: {key: <corpus.n>}")
    assert "hunter2" not in json.dumps(command("validate", write(text), "--show"))


def test_sets_that_multiply_too_far_are_refused_at_once():
    spec = {"each": {name: list(range(99)) for name in "abcd"}, "stages": {"<a>.<b>.<c>.<d>": {}}}
    assert [each.code for each in feedline.validate(spec)] == ["too-large"]
