import re

import pytest

SPEC = """
stages:
  web: {type: megatron, path: web}
  code: {type: megatron, path: code, shuffle: {blocks: 2}}
  mix: {type: blend, weights: {web: 3, code: 1}, on_exhausted: repeat}
  train: {type: batch, input: mix, size: 8}
  valid: {type: batch, input: web, size: 2}
"""


def test_the_text_graph_shows_every_output_as_a_tree(write, command):
    assert command("graph", write(SPEC), "stages.valid.size=4").out.splitlines() == [
        "train (batch) -> endless batches  size: 8",
        "└─ mix (blend) -> endless samples  on_exhausted: repeat",
        "   ├─ 3 x web (megatron) -> samples  path: web",
        "   └─ 1 x code (megatron) -> samples  path: code, shuffle: {blocks: 2}",
        "",
        "valid (batch) -> batches  size: 4",
        "└─ web (megatron) -> samples  path: web",
    ]


@pytest.mark.parametrize("format", ["mermaid", "dot"])
def test_a_drawing_has_each_stage_and_wire_once(write, command, format):
    def wires(*options):
        text = command("graph", write(SPEC), "--format", format, *options).out
        names = dict(re.findall(r'(?m)^  (n\d+) ?\[(?:label=)?"(\w+)', text))
        assert len(set(names.values())) == len(names)
        return sorted(f"{names[a]}>{names[b]}" for a, b in re.findall(r"(n\d+) -.*?(n\d+)", text))

    assert wires() == ["code>mix", "mix>train", "web>mix", "web>valid"]
    assert wires("--output", "valid") == ["web>valid"]


@pytest.mark.parametrize(
    ("format", "label"),
    [
        ("mermaid", '["#34;#93; #60;b#62;#92;#92;n#38;lt#59; (megatron)<br/>path: a/#42;"]'),
        ("dot", r' [label="\"] <b>\\\\n&amp;lt; (megatron)\npath: a/*"];'),
    ],
)
def test_a_name_stays_text_in_a_drawing(write, command, format, label):
    spec = write({"stages": {'"] <b>\\\n&lt;': {"type": "megatron", "path": "a/*"}}})
    assert f"  n0{label}" in command("graph", spec, "--format", format).out.splitlines()


def test_a_faulty_spec_is_not_drawn(write, command):
    done = command("graph", write(SPEC), "stages.valid.input=train")
    assert (done.code, done.out) == (1, "")
    assert "error[wrong-level]" in done.err
