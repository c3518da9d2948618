"""Columns and marks that are written a little differently give the same tokens, or a warning."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chatting import assistant, call, chat_spec, read, says, template, told, user
from support.helpers import chain, run, table

QA = [user(), assistant()]
SYSTEM = says("system", "s")


def tokens(folder, row, **options):
    found, warned = told(chat_spec(folder, [row], **options))
    assert not warned
    return read(found)


@pytest.mark.parametrize(
    ("prompt", "side", "whole"),
    [
        ("q\n", QA, QA),
        ("q", [user([{"type": "text", "text": "q"}]), assistant()], QA),
        ([SYSTEM, user()], QA, [SYSTEM, *QA]),
        ("r", [*QA, user("r"), assistant("b")], [*QA, user("r"), assistant("b")]),
        # Neither of these repeats its prompt.
        ("r", [assistant("b"), user("r"), assistant()], None),
        (QA, [assistant()], [*QA, assistant()]),
    ],
)
def test_a_prompt_comes_once(tmp_path, prompt, side, whole):
    ((text, labels),) = tokens(tmp_path, {"p": prompt, "messages": side}, prompt="p")
    clean = {"messages": whole or [user(prompt), *side]}
    assert [(text, labels)] == tokens(tmp_path, clean, train_on="last" if whole else "assistant")


@pytest.mark.parametrize(
    ("mark", "hidden"),
    [
        ({"train": "false"}, 1),
        ({"loss": "False"}, 1),
        ({"masked": "true"}, 1),
        ({"loss": "true"}, 0),
    ],
)
def test_a_mark_may_be_text(tmp_path, mark, hidden):
    marked, clean = (
        tokens(tmp_path, {"messages": [user(), assistant("x", **each), *QA]})
        for each in (mark, {"weight": 1 - hidden})
    )
    assert marked == clean


@pytest.mark.parametrize(
    ("column", "message", "joined"),
    [
        ("English", "No English idioms.", "English\n\nNo English idioms."),
        ("English", "English idioms only.", "English\n\nEnglish idioms only."),
        ("Be brief.", "You help. Be brief. Be kind.", None),
        ("Be brief", "You help\nBe brief", None),
    ],
)
def test_a_system_column_is_left_out_only_if_the_message_says_it(tmp_path, column, message, joined):
    row = {"s": column, "messages": [says("system", message), *QA]}
    clean = {"messages": [says("system", joined or message), *QA]}
    assert tokens(tmp_path, row, system="s") == tokens(tmp_path, clean)


def test_an_answer_in_json_does_not_decide_the_format_of_the_others(tmp_path):
    rows = [{"p": "q", "c": json.dumps(QA)}, {"p": "1", "c": "2"}]
    found, (message,) = told(chat_spec(tmp_path, rows, prompt="p", field="c"))
    assert "messages-as-text" in message
    assert read(found)[1:] == tokens(tmp_path, rows[1], prompt="p", field="c")


def test_an_answer_with_a_key_called_role_is_an_answer(tmp_path):
    answer = json.dumps([{"name": "Ann", "role": "nurse"}])
    found = tokens(tmp_path, {"p": "q", "c": answer}, prompt="p", field="c", chat=True)
    assert found == tokens(tmp_path, {"messages": [user(), assistant(answer)]})


def test_a_second_side_that_replaces_the_first_is_told_of(tmp_path):
    spec = chat_spec(tmp_path, [{"messages": QA, "other": QA}])
    stages = spec["stages"]
    stages["s2"] = {**stages["s1"], "input": "s1", "field": "other"}
    assert ['over what "s1" made' in each for each in told(spec)[1]] == [True]
    stages["s2"]["prefix"] = "other"
    assert told(spec)[1] == []


@pytest.mark.parametrize(("limit", "lost"), [(3, True), (4, False)])
@pytest.mark.parametrize("packed", [True, False])
def test_truncating_is_told_of_if_it_takes_all_labels(tmp_path, packed, limit, lost):
    ids = [[1, 2], [1, 2, 3, 4, 5], [1, 2, 3, 4, 5]]
    source = table(
        tmp_path, "a", input_ids=ids, labels=[[-100, 2], [-100] * 5, [-100] * 3 + [4, 5]]
    )
    stage = {"type": "pack", "method": "best_fit", "length": limit}
    stage = stage if packed else {"type": "bucketize", "budget": limit}
    warned = told(chain(source, {**stage, "too_long": "truncate"}))[1]
    assert ["no-labels" in each and "row 2 of" in each for each in warned] == [True] * lost


@pytest.mark.parametrize("name", ["rejected_mask", "rejected_completion_mask"])
def test_a_mask_for_one_side_only_is_told_of(tmp_path, name):
    columns = {"chosen_input_ids": [[1, 2]], "rejected_input_ids": [[1, 3]]}
    source = table(tmp_path, "a", **columns, chosen_completion_mask=[[0, 1]], **{name: [[0, 1]]})
    collate = {"type": "collate", "labels": "copy", "mask": "completion_mask"}
    (found,), warned = told(chain(source, {"type": "batch", "size": 1}, collate))
    unmasked = found["rejected_labels"] == [[1, 3]]
    assert unmasked == (name == "rejected_mask")
    assert ["unmasked-labels" in each for each in warned] == [True] * unmasked


def test_a_prompt_with_an_image_is_not_taken_for_its_text_alone(tmp_path):
    prompt = [user([{"type": "image_url", "image_url": "a.png"}, {"type": "text", "text": "q"}])]
    warned = told(chat_spec(tmp_path, [{"p": prompt, "messages": QA}], prompt="p"))[1]
    assert any('"image_url"' in each for each in warned)


@pytest.mark.parametrize(("labels", "odd"), [([5, 6], True), ([4, 5, 6], False), (None, False)])
def test_shifting_labels_of_another_length_is_told_of(tmp_path, labels, odd):
    source = table(tmp_path, "a", input_ids=[[1, 2], [4, 5, 6]], labels=[[1, 2], labels])
    stages = {"type": "batch", "size": 2}, {"type": "collate", "labels": "shift"}
    warned = told(chain(source, *stages))[1]
    assert ["unaligned-labels" in each and "row 1 of" in each for each in warned] == [True] * odd


CALL = call("f", {"a": 1})


@pytest.mark.parametrize(
    ("calls", "text"), [(CALL, '[f{"a": 1}]'), (json.dumps(CALL), '[f{"a": 1}]'), ("[]", "")]
)
def test_tool_calls_may_be_one_call_or_none(tmp_path, calls, text):
    # As many do, it writes a mark for the key alone.
    source = template().replace("{% for c", "{{ '!' if m.tool_calls == [] }}{% for c")
    row = {"messages": [user(), assistant(tool_calls=calls)]}
    assert read(run(chat_spec(tmp_path, [row], source)))[0][1] == f"a{text}</s>"


@pytest.mark.parametrize("arguments", [{"a": "x", "b": None}, {}])
def test_arguments_in_an_arrow_map_are_an_object(tmp_path, arguments):
    text = pa.string()
    function = pa.struct({"name": text, "arguments": pa.map_(text, text)})
    calls = pa.list_(pa.struct({"type": text, "function": function}))
    kind = pa.list_(pa.struct({"role": text, "content": text, "tool_calls": calls}))
    messages = [user(), assistant(tool_calls=[call("f", list(arguments.items()))])]
    pq.write_table(pa.table({"messages": pa.array([messages], kind)}), tmp_path / "a.parquet")
    spec = chat_spec(tmp_path, {"type": "parquet", "path": str(tmp_path / "a.parquet")}, template())
    assert read(run(spec))[0][1] == f"a[f{json.dumps(arguments)}]</s>"


def test_a_system_message_may_come_in_parts(tmp_path):
    parts = says("system", [{"type": "text", "text": "s"}])
    assert tokens(tmp_path, {"messages": [parts, *QA]})[0][0].startswith("system:s</s>user:")
