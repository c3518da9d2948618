"""What a wrong spec is told."""

import copy
import random

import pytest
import yaml
from support.helpers import corpus, run

import feedline

SOUND = """
seed: 1
stages:
  web: {type: megatron, path: web, shuffle: true}
  code: {type: megatron, path: code}
  mix: {type: blend, weights: {web: 0.7, code: 0.3}, on_exhausted: repeat}
  rows: {type: pack, input: mix, length: 64}
  batches: {type: batch, input: rows, size: 32}
runner: {workers: 2}
""".lstrip()

# The text to change, what it becomes (^ marks the fault's place), the code, and words to expect.
FAULTS = [
    ("size: 32", "^siez: 32", "unknown-option", 'did you mean "size"?'),
    ("size: 32", "^batch_size: 32", "unknown-option", 'did you mean "size"?'),
    ("length: 64", "length: 64, ^size: 8", "unknown-option", 'an option of stage "batches"'),
    ("length: 64", "length: 64, ^seed: 8", "unknown-option", "goes at the top level"),
    ("length: 64", "length: 64,^000", "unknown-option", "without commas"),
    ("size: 32", "size: 32, ^drop_last:true", "unknown-option", "space after the colon"),
    ("seed: 1", "^workers: 1", "unknown-option", 'goes directly under "runner"'),
    ("seed: 1", "^outputs: batches", "unknown-option", 'did you mean "output"?'),
    ("seed: 1", "^sed: 1", "unknown-option", 'did you mean "seed"?'),
    ("seed: 1", "^x: {type: take}", "unknown-option", 'indent it under "stages"'),
    ("workers: 2", "^num_workers: 2", "unknown-option", 'did you mean "workers"?'),
    ("workers: 2", "outputs: {batches: {^unevn: pad}}", "unknown-option", '"uneven"?'),
    ("shuffle: true", "shuffle: {^block: 2}", "unknown-option", 'did you mean "blocks"?'),
    ("path: code", "path: code, ^input: x", "unknown-option", "a source reads data"),
    ("seed: 1", "expect: {steps: 1, padding: {^mx: 1}}", "unknown-option", '"max"?'),
    ("repeat}", "repeat, schedule: [{at: 1, ^wieghts: {}}]}", "unknown-option", '"weights"?'),
    ("batches: {type: batch, input: rows, size: 32}", "^batches: {type: batch, input: rows}",
     "missing-option", 'needs "size"'),
    ("seed: 1", "^expect: {padding: {max: 1}}", "missing-option", "is endless"),
    ("seed: 1", "expect: {steps: 1, sources: {^wbe: {}}}", "unknown-source", 'mean "web"?'),
    ("size: 32", "size: ^0", "bad-value", "more than 0, not 0"),
    ("size: 32", "size: ^2.5", "bad-value", "a whole number, not 2.5"),
    ("size: 32", "size: ^010", "bad-value", "no leading zero"),
    ("size: 32", "size: ^32k", "bad-value", "plain number"),
    ("size: 32", "size: ^'32'", "bad-value", "drop the quotes"),
    ("size: 32", "size: ^true", "bad-value", "a whole number, not true"),
    ("size: 32", "size: ^null", "bad-value", "give it a value"),
    ("shuffle: true", "shuffle: ^yes", "bad-value", "only true and false are booleans"),
    ("shuffle: true", "shuffle: ^4", "bad-value", "true or false or a mapping like {blocks: ...}"),
    ("shuffle: true", "shuffle: {blocks: ^0}", "bad-value", '"shuffle.blocks" to be more than 0'),
    ("shuffle: true", "slice: [0, ^90]", "bad-value", "at most 1, not 90"),
    ("shuffle: true", "^slice: [0.5, 0.2]", "bad-value", "from must be the smaller"),
    ("shuffle: true", "fields: ^input_ids", "bad-value", "put it in brackets"),
    ("path: code", "path: ^2024", "bad-value", "put it in quotes"),
    ("path: code", "path: ^[]", "bad-value", 'an empty "path"'),
    ("path: code", "path: [a, ^1]", "bad-value", '"path.1" to be text'),
    ("repeat}", "^repaet}", "bad-value", 'did you mean "repeat"?'),
    ("repeat}", "stop, ^max_passes: 2}", "bad-value", "max_passes needs on_exhausted: repeat"),
    ("code: 0.3", "code: ^-1", "bad-value", "at least 0, not -1"),
    ("code: 0.3", "code: ^.nan", "bad-value", "a finite number"),
    ("length: 64", "length: 64, window: ^al", "bad-value", 'a whole number or "all"'),
    ("input: rows", "input: ^[rows]", "bad-value", "join several with a mixer"),
    ("workers: 2", "cache_limit: ^lots", "bad-value", "such as 500MB"),
    ("seed: 1", "version: ^2", "bad-value", '"version" to be 1, not 2'),
    ("seed: 1", "root: ^s3://bucket/data", "bad-value", "a local folder, not a URL"),
    ("seed: 1", "expect: {padding: ^0.1}", "bad-value", "like {min: ..., max: ...}"),
    ("type: pack", "type: ^pakc", "unknown-type", 'did you mean "pack"?'),
    ("type: pack", "type: ^PACK", "unknown-type", 'did you mean "pack"?'),
    ("rows: {type: pack, ", "^rows: {", "missing-type", 'needs a "type"'),
    ("type: pack", "type: ^[pack]", "missing-type", "that is a name"),
    ("runner: {workers: 2}", "  output: ^batches", "bad-stage", "goes at the top level"),
    ("input: mix", "input: ^mixx", "unknown-input", 'did you mean "mix"?'),
    ("code: 0.3", "^coed: 0.3", "unknown-input", 'did you mean "code"?'),
    ("seed: 1", "output: ^batchs", "unknown-output", 'did you mean "batches"?'),
    ("workers: 2", "outputs: {^valid: {}}", "unknown-output", 'no stage "valid"'),
    ("input: rows", "input: ^batches", "cycle", "batches -> batches"),
    ("weights: {web: 0.7, code: 0.3}", "inputs: [web, code, ^web]", "shared-input", "twice"),
    ("runner: {workers: 2}", "  b: {type: batch, input: ^batches, size: 2}", "wrong-level",
     '"batches" gives batches'),
    ("runner: {workers: 2}", "  p: {type: pack, input: ^rows, length: 2}", "wrong-level",
     '"rows" gives packed rows'),
    ("runner: {workers: 2}", "  ^s: {type: shuffle, input: batches}", "endless-input", "endless"),
    ("shuffle: true", "fields: [^text]", "unknown-field", "Fields: input_ids"),
    ("length: 64", "length: 64, length_field: ^ids", "unknown-field", "Fields: input_ids"),
    ("seed: 1", "plugins: [^no_such_module]", "bad-plugin", "is next to the spec"),
]  # fmt: skip


@pytest.mark.parametrize(("old", "new", "code", "words"), FAULTS, ids=[case[1] for case in FAULTS])
def test_one_fault_gets_one_message_at_its_place(write, findings, old, new, code, words):
    text = SOUND.replace(old, new)
    before = text.partition("^")[0].split("\n")
    [found] = findings(write(text.replace("^", "")))
    assert (found["code"], found["severity"]) == (code, "error")
    assert (found["line"], found["column"]) == (len(before), len(before[-1]) + 1)
    assert words in f"{found['message']} {found['help']}"


def test_independent_faults_come_together_also_before_and_after_a_faulty_stage(write, findings):
    spec = """
        sed: 1
        stages:
          web: {type: megatron, path: web, fields: [text]}
          mixed: {type: shuffle, input: web, windw: 3}
          forever: {type: repeat, input: mixed}
          all: {type: shuffle, input: forever}
          once: {type: batch, input: all, size: 0}
          twice: {type: batch, input: once, size: 2}
          a: {type: shuffle, input: b}
          b: {type: shuffle, input: a}
          lost: {type: take, input: nowhere, count: 1}
    """
    assert [(each["line"], each["code"]) for each in findings(write(spec))] == [
        (1, "unknown-option"),
        (3, "unknown-field"),
        (4, "unknown-option"),
        (6, "endless-input"),
        (7, "bad-value"),
        (8, "wrong-level"),
        (10, "cycle"),
        (11, "unknown-input"),
    ]


def test_a_very_long_chain_is_refused_once(write, findings):
    stages = {f"s{n + 1}": {"type": "take", "input": f"s{n}", "count": 1} for n in range(1500)}
    spec = write({"stages": {"s0": {"type": "megatron", "path": "a"}, **stages}})
    assert [each["code"] for each in findings(spec)] == ["too-deep"]


def test_no_mangled_spec_gives_a_traceback(write, command):
    odd = [None, True, -1, 0, 1e300, 10**40, "", "web", "rows", "\0\n", "~nobody", "${x}", "???"]
    odd += [[], [[]], [None], ["web", "web"], {}, {"type": "batch"}, {"web": {}}, {"": None}]
    keys = ["type", "input", "inputs", "weights", "output", "root", "stages", "outputs", "expect"]
    keys += ["schedule", "max_passes", "fields", "slice", "vars", "runner", "", "a.b"]
    rng, base, codes = random.Random(0), yaml.safe_load(SOUND), set()
    for _ in range(250):
        spec = copy.deepcopy(base)
        for _ in range(rng.randint(1, 3)):
            node = spec
            while rng.random() < 0.75 and (inner := [v for v in node.values() if type(v) is dict]):
                node = rng.choice(inner)
            node[rng.choice([*node, rng.choice(keys)])] = copy.deepcopy(rng.choice(odd))
        codes.add(command(rng.choice(["validate", "graph"]), write(spec)).code)
    assert codes == {0, 1}


WARNINGS = [
    ("runner:", "  books: {type: megatron, path: books}\nrunner:", "unused-stage"),
    ("runner:", "  other: {type: batch, input: rows, size: 8}\nrunner:", "ambiguous-output"),
    ("seed: 1", "output: rows", "early-output"),
    ("path: code", "path: '${oc.env:NO_SUCH_VARIABLE}/code'", "unset-variable"),
]


@pytest.mark.parametrize(("old", "new", "code"), WARNINGS)
def test_a_likely_mistake_fails_only_under_strict(write, command, findings, old, new, code):
    spec = write(SOUND.replace(old, new))
    assert [(each["code"], each["severity"]) for each in findings(spec)] == [(code, "warning")]
    assert command("validate", spec).code == 0
    assert command("validate", spec, "--strict").code == 1
    assert command("validate", write(SOUND), "--strict").code == 0


def test_a_whole_input_window_after_blocks_is_warned_of(write, findings):
    spec = write("""
        stages:
          web: {type: megatron, path: web, shuffle: {blocks: 2}}
          mixed: {type: shuffle, input: web}
    """)
    assert [each["code"] for each in findings(spec)] == ["undoes-blocks"]
    assert findings(spec, "stages.mixed.window=100") == []


@pytest.mark.parametrize(
    ("train", "valid", "leaks"),
    [
        ("slice: [0, 0.9]", "slice: [0.9, 1]", False),
        ("slice: [0, 0.9], slice_seed: 1", "slice: [0.9, 1], slice_seed: 1", False),
        ("slice: [0, 0.9]", "slice: [0, 0.9]", True),
        ("slice: [0, 0.95]", "slice: [0.9, 1]", True),
        ("shuffle: true", "slice: [0.9, 1]", True),
        ("slice: [0, 0.9], slice_seed: 1", "slice: [0.9, 1]", True),
    ],
)
def test_splits_that_share_rows_are_warned_of(write, findings, train, valid, leaks):
    spec = write(f"""
        output: train
        stages:
          train: {{type: megatron, path: web, {train}}}
          valid: {{type: megatron, path: web, {valid}}}
    """)
    assert [each["code"] for each in findings(spec)] == ["overlapping-slices"] * leaks


@pytest.mark.parametrize(
    ("train", "valid", "leaks"),
    [
        ("data/*.jsonl", "data", True),
        ("./data/", "data/**/part-*.jsonl", True),
        ("data/*.jsonl", "data/a.jsonl", True),
        ("[data/b.jsonl, data/a.jsonl]", "other/../data/a.jsonl", True),
        ("s3://corpus/data/*", "s3://corpus/data/", True),
        ("data/train-*.jsonl", "data/valid-*.jsonl", False),
        ("data", "data2", False),
    ],
)
def test_splits_share_rows_however_their_files_are_named(write, findings, train, valid, leaks):
    spec = write(f"""
        output: train
        stages:
          train: {{type: jsonl, path: {train}, slice: [0, 0.95]}}
          valid: {{type: jsonl, path: {valid}, slice: [0.9, 1]}}
    """)
    assert [each["code"] for each in findings(spec)] == ["overlapping-slices"] * leaks
    assert findings(spec, "stages.train.slice=[0,0.9]") == []


def test_one_held_out_split_may_be_delivered_in_two_ways(write, findings):
    spec = write("""
        output: train
        stages:
          train: {type: megatron, path: web, slice: [0, 0.9]}
          valid: {type: megatron, path: web, slice: [0.9, 1]}
          again: {type: megatron, path: web.idx, slice: [0.9, 1]}
    """)
    assert findings(spec) == []
    assert [each["code"] for each in findings(spec, "output=valid")] == ["overlapping-slices"]


# Mistakes that configuration systems are known to let through.


def test_load_refuses_a_misspelt_or_misplaced_key_with_its_path_and_a_suggestion():
    source = {"type": "megatron", "path": "web", "shufle": True}
    with pytest.raises(feedline.SpecError) as raised:
        feedline.load({"stages": {"web": source}, "workers": 2})
    assert 'stages.web.shufle: error[unknown-option] stage "web"' in str(raised.value)
    assert 'did you mean "shuffle"?' in str(raised.value)
    assert '"workers" goes directly under "runner"' in str(raised.value)


def test_the_language_no_stays_a_name_in_files_and_overrides(write, tmp_path):
    corpus(tmp_path, 0, [1] * 4), corpus(tmp_path, 1, [1] * 4)
    spec = write("""
        stages:
          no: {type: megatron, path: corpus0}
          on: {type: megatron, path: corpus1}
          mix: {type: blend, weights: {no: 1, on: 1}}
    """)
    with feedline.load(spec, ["stages.mix.weights.no=1e0"]) as loader:
        assert loader.sources == ["no", "on"]
    assert len(run(spec, ["output=no"])) == 4


def test_a_key_given_twice_names_both_lines_while_merge_keys_work(write, findings, command):
    text = """
        stages:
          a: &source {type: megatron, path: a, shuffle: true}
          b: {<<: *source, path: b}
          mix: {type: concat, inputs: [a, b]}
    """
    shown = yaml.safe_load(command("validate", write(text), "--show").out)
    assert shown["stages"]["b"] == {"type": "megatron", "path": "b", "shuffle": True}
    [found] = findings(write(text + "      a: {type: megatron, path: c}"))
    assert (found["code"], found["line"]) == ("duplicate-key", 5)
    assert "on lines 2 and 5" in found["message"]


def test_sources_are_changed_added_and_removed_by_name(write, tmp_path):
    for number in range(3):
        corpus(tmp_path, number, [1] * 2)
    spec = write("""
        stages:
          a: {type: megatron, path: corpus0}
          b: {type: megatron, path: corpus0}
          mix: {type: blend, weights: {a: 1, b: 1}, on_exhausted: continue}
    """)
    change = ["stages.a.path=corpus1", "~stages.b", "~stages.mix.weights.b"]
    change += ["+stages.c={type: megatron, path: corpus2}", "+stages.mix.weights.c=1"]
    assert [each["input_ids"][0] // 10**8 for each in run(spec, change)] == [1, 2, 1, 2]
