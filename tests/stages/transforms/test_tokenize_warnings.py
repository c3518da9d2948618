"""What `tokenize` cannot put right, it tells."""

import json

import pytest
from support.chatting import (
    CHOOSY,
    SIMPLE,
    assistant,
    call,
    chat_spec,
    read,
    says,
    template,
    told,
    tool,
    user,
)
from support.commands import invoke, saved
from support.helpers import chain, run
from support.transforming import batch, column, from_hub, functions, jsonl, spelt, tiny_tokenizer

import feedline

QA = [user(), assistant()]
CALLING = [user(), assistant("", tool_calls=[call("f", {})])]
IMAGE = [{"type": "image_url", "image_url": "a.png"}, {"type": "text", "text": "q"}]
ONLY_CALLS = template().replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}")


def case(code, says, row, source=SIMPLE, **options):
    row = row if isinstance(row, dict) else {"messages": row}
    return pytest.param(code, says, row, source, options, id=f"{code}: {says}")


CASES = [
    case("no-labels", "max_length (4)", QA, max_length=4),
    case("no-labels", "no turn of the assistant", [user()]),
    case(
        "no-labels",
        "raise max_length",
        {"p": "long", "c": "a"},
        field="c",
        prompt="p",
        max_length=4,
    ),
    case("unknown-role", "roles: {bot: assistant}", [*QA, says("bot", "b")], CHOOSY),
    case("unknown-role", "roles: {Assistant: assistant}", [*QA, says("Assistant", "b")]),
    case("unknown-role", "observation: tool", [*QA, {"from": "observation", "value": "7"}]),
    case("unwritten-content", 'role "system"', [says("system", "q"), *QA], CHOOSY),
    case("unwritten-content", "tool calls of message 1", CALLING),
    case(
        "unwritten-content",
        "beside its tool calls",
        [user(), {**CALLING[1], "content": "x"}],
        ONLY_CALLS,
    ),
    case("unwritten-content", "the tools", {"messages": QA, "t": [tool("f")]}, tools="t"),
    case("unwritten-content", '"thinking"', [user(), assistant(thinking="x")]),
    case("unwritten-content", '"image_url"', [user(IMAGE), assistant()]),
    case("unused-field", "tools: tools", {"messages": QA, "tools": [tool("find")]}, template()),
    case("unused-field", "system: system", {"messages": QA, "system": "Be brief."}),
    case("unused-field", "prompt: prompt", {"chosen": QA[1:], "prompt": QA[:1]}, field="chosen"),
    case("unused-field", '"prompt"', {"chosen": "a", "prompt": "q"}, field="chosen"),
    case(
        "unused-field",
        "prompt: [instruction, input]",
        {"instruction": "q", "input": "i", "output": "a"},
        field="output",
        prompt="instruction",
    ),
    case("unused-weight", "0.5", [user(), assistant(weight=0.5)]),
    case("double-token", "</s> comes twice", [user(), assistant("a</s>")]),
    case("unused-option", '"enable_thinkng"', QA, template_args={"enable_thinkng": False}),
    case("messages-as-text", "chat: true", {"messages": json.dumps(QA)}),
]


@pytest.mark.parametrize(("code", "says", "row", "source", "options"), CASES)
def test_a_fault_is_told_once_with_its_sample_also_from_a_full_cache(
    tmp_path, code, says, row, source, options
):
    spec = chat_spec(tmp_path, [row] * 3, source, {"type": "cache"}, **options)
    for _ in range(2):
        found, warned = told(spec)
        (message,) = [each for each in warned if f"[{code}]" in each]
        assert len(found) == 3
        assert all(each in message for each in (says, 'stage "s1"', "row 0 of"))


def test_validate_reports_what_the_first_rows_show(tmp_path):
    spec = chat_spec(tmp_path, [{"messages": QA}, {"messages": CALLING}], SIMPLE, batch(2))
    done = invoke("validate", saved(tmp_path, spec), "--data", "--strict")
    assert done.returncode == 1
    assert "unwritten-content" in done.stdout and "row 1 of" in done.stdout


@pytest.mark.parametrize("later", [[], [{"type": "cache"}]])
def test_a_fault_in_a_late_row_is_told_in_every_run(tmp_path, later):
    rows = [{"messages": QA, "system": ""}] * 99 + [{"messages": [user()], "system": "Be brief."}]
    spec = chat_spec(tmp_path, rows, SIMPLE, *later)
    for _ in range(2):
        warned = told(spec)[1]
        assert len(warned) == 2 and all("row 99 of" in each for each in warned)
    spec["stages"]["s0"]["fields"] = ["messages"]
    assert ["no-labels" in each for each in told(spec)[1]] == [True]


def test_a_column_of_an_iterable_is_told_of(tmp_path):
    module = functions(tmp_path, f"def rows(): yield {{'messages': {QA!r}, 'system': 'Be brief.'}}")
    found, (message,) = told(
        chat_spec(tmp_path, {"type": "python", "target": f"{module.__name__}:rows"})
    )
    assert len(found) == 1 and "system: system" in message


def test_rows_that_a_filter_removes_are_not_told_of(tmp_path):
    rows = [{"messages": QA[:1], "n": 0}, {"messages": QA, "n": 1}, {"messages": QA[:1], "n": 2}]
    source, stage = chat_spec(tmp_path, rows)["stages"].values()
    for values, expected in ([1], []), ([1, 2], [True]):
        kept = {"type": "filter", "field": "n", "values": values}
        warned = told(chain(source, kept, stage, {"type": "cache"}))[1]
        assert ["row 2 of" in each for each in warned] == expected


@pytest.mark.parametrize(
    ("row", "source", "options"),
    [
        ({"messages": QA, "prompt": "q", "system": None}, SIMPLE, {}),
        ({"messages": [says("system", "Be brief."), *QA], "system": "Be brief."}, SIMPLE, {}),
        (
            {"messages": [says("system", "Call find."), *QA], "tools": [tool("find")]},
            template(),
            {},
        ),
        ({"messages": [says("judge", "j"), *QA]}, SIMPLE, {"roles": {"judge": "judge"}}),
        ({"messages": [user(), assistant(thinking="x"), *QA]}, template(thinking=True), {}),
        ({"messages": json.dumps(QA)}, SIMPLE, {"chat": False}),
        ({"text": "a", "prompt": "q", "system": "s"}, SIMPLE, {"field": "text"}),
    ],
)
def test_data_that_loses_nothing_gives_no_warning(tmp_path, row, source, options):
    assert told(chat_spec(tmp_path, [row], source, **options))[1] == []


def test_a_prompt_that_a_later_stage_tokenizes_is_not_left_out(tmp_path):
    later = {**tiny_tokenizer(tmp_path / "t"), "field": "prompt", "prefix": "prompt"}
    spec = chat_spec(tmp_path, [{"prompt": "q", "chosen": "a"}], SIMPLE, later, field="chosen")
    assert told(spec) == ([{"input_ids": [ord("a")], "prompt_input_ids": [ord("q")]}], [])


def test_samples_without_labels_are_counted_or_bad(tmp_path):
    rows = [{"messages": [user(each), assistant()]} for each in ("q", "q" * 30, "q", "q" * 40)]
    spec = chat_spec(tmp_path, rows, SIMPLE, batch(4), max_length=20)
    with pytest.warns(feedline.FeedlineWarning, match="no-labels"), feedline.load(spec) as loader:
        list(loader)
        assert loader.stats()["stages/s1/no_labels"] == 2
    spec["stages"]["s1"]["no_labels"] = "bad"
    with pytest.raises(feedline.DataError, match=r"row 1 of .*no labels"):
        run(spec)
    assert column(run({**spec, "runner": {"on_error": "skip"}}), "is_filler") == [0, 1, 0, 1]


def test_a_token_that_the_files_do_not_name_can_be_given(tmp_path):
    spec = chat_spec(tmp_path, [{"messages": QA}], chat_template=SIMPLE)
    (tmp_path / "tokenizer/tokenizer_config.json").unlink()
    found, (message,) = told(spec)
    assert spelt(found[0]["input_ids"]) == "user:qassistant:a" and "missing-token" in message
    spec["stages"]["s1"]["template_args"] = {"eos_token": "</s>"}
    found, warned = told(spec)
    assert (read(found)[0][1], warned) == ("a</s>", [])


def test_special_tokens_that_the_tokenizer_adds_again_are_told(tmp_path):
    from_hub(name := "FacebookAI/roberta-base")
    source = jsonl(tmp_path / "a.jsonl", [{"text": ""}, {"text": "<s>Hello</s>"}])
    found, (message,) = told(chain(source, {"type": "tokenize", "tokenizer": name}))
    assert found[1]["input_ids"] == [0, 0, 31414, 2, 2]
    assert all(
        each in message for each in ("double-token", "row 1 of", "add_special_tokens: false")
    )
