"""Every message, call and instruction reaches the tokens as the template means it."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chatting import SIMPLE, assistant, call, chat_spec, read, says, template, tool, user
from support.helpers import chain, run
from support.transforming import from_hub, jsonl, tiny_tokenizer

import feedline

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")

QA = ("user:q</s>assistant:a</s>", "a</s>")
CALLED = ('user:q</s>assistant:[f{"x": 1}]</s>', '[f{"x": 1}]</s>')
TWO = [user(), assistant("a"), user("r"), assistant("b")]
STYLES = {
    "plain": template(),
    "blocks": template(blocks=True),
    "thinking": template(thinking=True),
    "both": template(thinking=True, blocks=True),
}
each_style = pytest.mark.parametrize("source", STYLES.values(), ids=STYLES)


def parts(*texts):
    return [{"type": "text", "text": each} for each in texts]


def chats(folder, conversations, source=SIMPLE, **options):
    rows = [{"messages": each} for each in conversations]
    return read(run(chat_spec(folder, rows, source, **options)))


def parquet(folder, rows):
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), folder / "p")
    return {"type": "parquet", "path": str(folder / "p")}


def test_each_spelling_of_a_conversation_gives_the_same_tokens(tmp_path):
    spellings = [
        [user(), assistant()],
        [user(parts("q")), assistant(parts("", "a"))],
        [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a", "weight": 1.0}],
        [user(), assistant(None, refusal="a")],
        [user(), assistant(tool_calls=[], weight=None)],
        json.dumps([user(), assistant()]),
        [json.dumps(user()), json.dumps(assistant())],
    ]
    assert chats(tmp_path, spellings, chat=True) == [QA] * len(spellings)


def test_a_template_that_reads_parts_gets_them_without_a_tables_nulls(tmp_path):
    each = "{% for p in m.content %}{% if 'image' in p %}#{% else %}<{{ p.text }}>{% endif %}"
    source = SIMPLE.replace("{{ m.content }}", each + "{% endfor %}")
    messages = [user([{"type": "image", "image": "x"}, *parts("q")]), assistant(parts("a", "b"))]
    found = run(chat_spec(tmp_path, parquet(tmp_path, [{"messages": messages}]), source))
    assert read(found) == [("user:#<q></s>assistant:<a><b></s>", "<a><b></s>")]
    assert chats(tmp_path, [TWO[:2]], source) == [("user:<q></s>assistant:<a></s>", "<a></s>")]


def test_a_result_that_is_written_inside_the_call_has_no_labels(tmp_path):
    source = (
        "{% for m in messages if m.role != 'tool' %}{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls %}[{{ c.function.name }}]"
        "{% for r in messages if r.role == 'tool' %}={{ r.content }}{% endfor %}"
        "{% else %}{{ eos_token }}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}assistant:(){% endif %}"
    )
    messages = [user(), assistant("", tool_calls=[call("f", {})]), says("tool", "7"), assistant()]
    expected = ("user:q</s>assistant:[f]=7assistant:a</s>", "[f]a</s>")
    assert chats(tmp_path, [messages], source) == [expected]


def test_a_tools_result_that_is_an_object_is_written_as_json(tmp_path):
    results = [{"ok": True}, [{"type": "city", "n": None}], []]
    found = chats(tmp_path, [[user(), says("tool", each), assistant()] for each in results])
    for (text, _), result in zip(found, results, strict=True):
        assert f"tool:{json.dumps(result)}</s>" in text


@pytest.mark.parametrize(
    "source",
    [
        template(),
        template().replace(
            "{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"
        ),
        template().replace(" | tojson }}]", " }}]"),
        template().replace("c.function.", "c."),
    ],
    ids=["object", "joined", "printed", "flat"],
)
def test_each_spelling_of_a_call_gives_the_same_tokens(tmp_path, source):
    answers = [
        assistant(None, tool_calls=[call("f", {"x": 1})]),
        assistant("", tool_calls=[call("f", '{"x": 1}')]),
        assistant("", tool_calls=[{"name": "f", "arguments": {"x": 1}}]),
        assistant("", tool_calls=json.dumps([call("f", {"x": 1})])),
        assistant(None, function_call={"name": "f", "arguments": '{"x": 1}'}),
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
    ]
    roles = {"function_call": "assistant"}
    found = chats(tmp_path, [[user(), each] for each in answers], source, roles=roles)
    assert found == [CALLED] * len(answers)


def test_calls_and_tools_from_parquet_give_the_ids_of_json_lines(tmp_path):
    rows = [
        {
            "messages": [user(), assistant("", tool_calls=[call(name, arguments)])],
            "tools": [tool(name, *arguments)],
        }
        for name, arguments in [("f", {"x": 1}), ("g", {"y": {"z": "b"}}), ("h", {"y": {"w": 2}})]
    ]
    lines, table = (
        read(run(chat_spec(tmp_path, each, template(), tools="tools")))
        for each in (rows, parquet(tmp_path, rows))
    )
    assert table == lines
    assert [labels for _, labels in table][:2] == ['[f{"x": 1}]</s>', '[g{"y": {"z": "b"}}]</s>']


def test_a_null_that_json_spells_out_is_kept(tmp_path):
    messages = [user(), assistant("", tool_calls=[call("f", {"x": None})])]
    text = json.dumps(messages)
    stored = pa.table({"messages": pa.array([text], pa.json_())})
    for rows in ([{"messages": messages}], stored):
        data = parquet(tmp_path, rows) if rows is stored else rows
        ((_, labels),) = read(run(chat_spec(tmp_path, data, template(), chat=True)))
        assert labels == '[f{"x": null}]</s>'


@each_style
def test_tools_and_results_have_no_labels_and_the_field_stays(tmp_path, source):
    messages = [user(), assistant("", tool_calls=[call("f", {})]), says("tool", "7"), assistant()]
    spellings = [[tool("f")], json.dumps([tool("f")]), [tool("f")["function"]]]
    rows = [{"messages": messages, "tools": each} for each in [*spellings, None, "", "[]"]]
    found = run(chat_spec(tmp_path, rows, source, tools="tools"))
    text, labels = "user:q</s>assistant:[f{}]</s>tool:7</s>assistant:a</s>", "[f{}]</s>a</s>"
    schemas = f"tools:{json.dumps([tool('f')['function']])};"
    assert read(found) == [(schemas + text, labels)] * 3 + [(text, labels)] * 3
    assert found[0]["tools"] == [tool("f")]


def test_samples_with_tools_get_the_tokenizers_template_for_them(tmp_path):
    named = [{"name": "default", "template": SIMPLE}, {"name": "tool_use", "template": template()}]
    rows = [{"messages": TWO[:2], "tools": each} for each in (None, [tool("f")])]
    without, with_tools = read(run(chat_spec(tmp_path, rows, named, tools="tools")))
    assert without == QA and with_tools[0].startswith("tools:")


@each_style
def test_marked_messages_have_no_labels(tmp_path, source):
    marks = [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": False}, {"masked": True}]
    firsts = [assistant(**each) for each in marks] + [{"from": "gpt", "value": "a", "weight": 0}]
    found = chats(tmp_path, [[user(), each, *TWO[2:]] for each in firsts], source)
    assert found == [("user:q</s>assistant:a</s>user:r</s>assistant:b</s>", "b</s>")] * len(firsts)


@each_style
def test_train_on(tmp_path, source):
    hidden = [user(), assistant(weight=0), *TWO[2:]]
    assert chats(tmp_path, [TWO], source, train_on="last")[0][1] == "b</s>"
    (text, labels), (_, most) = chats(tmp_path, [TWO, hidden], source, train_on="all")
    assert (labels, most) == (text, text.replace("a</s>", ""))


@pytest.mark.parametrize("blocks", [False, True])
def test_reasoning_under_each_name_is_kept_for_the_last_turn(tmp_path, blocks):
    names = ["reasoning_content", "thinking", "reasoning"]
    given = [[user(), assistant(**{n: "x"}), user("r"), assistant("b", **{n: "y"})] for n in names]
    given.append([*TWO[:3], assistant([{"type": "thinking", "thinking": "y"}, *parts("b")])])
    expected = ("user:q</s>assistant:a</s>user:r</s>assistant:(y)b</s>", "a</s>(y)b</s>")
    assert chats(tmp_path, given, template(True, blocks)) == [expected] * 4


def test_roles_and_template_args(tmp_path):
    source = "{{ greeting }}" + SIMPLE.replace("assistant:", "model:")
    roles = {"Human": "user", "bot": "model", "assistant": "model"}
    given = [[says("Human", "q"), says(role, "a")] for role in ("bot", "assistant")]
    given.append([user(), {"from": "gpt", "value": "a"}])
    found = chats(tmp_path, given, source, roles=roles, template_args={"greeting": "hi "})
    assert found == [("hi user:q</s>model:a</s>", "a</s>")] * 3


def test_a_system_column_comes_first_and_once(tmp_path):
    cases = [
        ("s", [], "system:s</s>"),
        (None, [], ""),
        ("", [], ""),
        ("s", [says("system", "s")], "system:s</s>"),
        ("s", [says("system", "own")], "system:s\n\nown</s>"),
    ]
    rows = [{"system": system, "messages": [*own, *TWO[:2]]} for system, own, _ in cases]
    found = read(run(chat_spec(tmp_path, rows, system="system")))
    assert found == [(start + QA[0], QA[1]) for *_, start in cases]


@each_style
def test_a_prompt_has_no_labels_and_comes_once(tmp_path, source):
    pairs = [
        (TWO[:3], TWO[3:]),
        (TWO[:3], "b"),
        (TWO[:3], TWO),
        (json.dumps(TWO[:3]), {"from": "gpt", "value": "b"}),
    ]
    rows = [{"prompt": prompt, "chosen": chosen} for prompt, chosen in pairs]
    found = read(run(chat_spec(tmp_path, rows, source, field="chosen", prompt="prompt")))
    assert found == [("user:q</s>assistant:a</s>user:r</s>assistant:b</s>", "b</s>")] * len(rows)


def test_alpacas_columns_become_turns(tmp_path):
    rows = [
        {"history": [], "instruction": "q", "input": "", "output": "a"},
        {"history": None, "instruction": "q", "input": None, "output": "a"},
        {"history": [["x", "y"]], "instruction": "q", "input": "i", "output": "a"},
    ]
    options = {"field": "output", "prompt": ["history", "instruction", "input"], "chat": True}
    longer = ("user:x</s>assistant:y</s>user:q\n\ni</s>assistant:a</s>", "a</s>")
    assert read(run(chat_spec(tmp_path, rows, **options))) == [QA, QA, longer]


def test_columns_that_are_empty_in_every_row_add_nothing(tmp_path):
    rows = [{"history": [], "prompt": "q", "messages": "a", "system": None, "tools": []}] * 2
    options = {"prompt": ["history", "prompt"], "system": "system", "tools": "tools"}
    for data in (rows, parquet(tmp_path, rows)):
        assert read(run(chat_spec(tmp_path, data, template(), **options))) == [QA] * 2


def test_a_plain_completion_ends_in_one_end_token_unless_it_is_cut(tmp_path):
    rows = [{"p": "q:", "c": each} for each in ("a", "a</s>", "", "abcdef")]
    options = {"field": "c", "prompt": "p", "max_length": 5}
    assert read(run(chat_spec(tmp_path, rows, **options))) == [
        *[("q:a</s>", "a</s>")] * 2,
        ("q:</s>", "</s>"),
        ("q:abc", "abc"),
    ]
    assert read(run(chat_spec(tmp_path, rows, **options, train_on="all")))[0][1] == "q:a</s>"


@pytest.mark.parametrize(
    ("name", "ids", "labels"),
    [
        ("openai-community/gpt2", [15496, 995, 50256], [-100, 995, 50256]),
        ("FacebookAI/roberta-base", [0, 31414, 232, 2], [-100, -100, 232, 2]),
    ],
)
def test_a_token_across_the_border_has_a_label(tmp_path, name, ids, labels):
    from_hub(name)
    source = jsonl(tmp_path / "a.jsonl", [{"prompt": "Hello wor", "text": "ld"}])
    (found,) = run(chain(source, {"type": "tokenize", "tokenizer": name, "prompt": "prompt"}))
    assert found == {"prompt": "Hello wor", "input_ids": ids, "labels": labels}


def test_gpt2_has_an_end_token_for_templates(tmp_path):
    from_hub(name := "openai-community/gpt2")
    source = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    rows = [{"messages": [user("Hello"), assistant(" world")]}]
    (found,) = run(chat_spec(tmp_path, rows, tokenizer=name, chat_template=source))
    assert found == {"input_ids": [15496, 50256, 995, 50256], "labels": [-100, -100, 995, 50256]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat": False, "tools": "t"}, "tools would do nothing"),
        ({"chat": False, "train_on": "last"}, "train_on would do nothing"),
        ({"template_args": {"messages": []}}, 'cannot set "messages"'),
        ({"prompt": "messages"}, "no other option may name it"),
        ({"system": "sytem"}, 'needs the field "sytem"'),
        ({"prompt": "n"}, 'cannot tokenize "n"'),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises(feedline.SpecError, match=message):
        run(chat_spec(tmp_path, [{"messages": TWO, "n": 1, "system": "s"}], **options))


def test_a_completion_needs_an_end_token(tmp_path):
    stage = {**tiny_tokenizer(tmp_path / "t"), "prompt": "p"}
    (tmp_path / "t/tokenizer_config.json").unlink()
    with pytest.raises(feedline.SpecError, match="eos_token"):
        run(chain(jsonl(tmp_path / "a.jsonl", [{"p": "q", "text": "a"}]), stage))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tools": "[{broken"}, '"tools" must be a list of JSON schemas'),
        ({"prompt": None}, 'the prompt "prompt" is null'),
        ({"messages": None}, '"messages" must be text, but is null'),
        ({"messages": [assistant(tool_calls=["f()"])]}, "a tool call must be an object"),
    ],
)
def test_a_value_that_makes_no_sense_is_a_bad_sample(tmp_path, row, message):
    good = {"prompt": "q", "messages": "a", "tools": None}
    with pytest.raises(feedline.DataError, match=f"row 1 of .*{message}"):
        run(chat_spec(tmp_path, [good, good | row], template(), prompt="prompt", tools="tools"))


@pytest.mark.slow
@pytest.mark.parametrize("style", [None, *STYLES])
def test_ids_and_labels_match_transformers(tmp_path, style):
    from transformers import AutoTokenizer

    from_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    theirs, source = AutoTokenizer.from_pretrained(name), STYLES.get(style)
    thinks = style in ("thinking", "both")
    first, last = ({"thinking": each} if thinks else {} for each in ("Hm.", "Sí, 🙂"))
    messages = [
        user("Où?"),
        assistant("Ici\n", **first),
        user("And 日本?"),
        assistant("Far", **last),
    ]
    tools = [tool("find", "city")] if style else None
    if style:
        calling = assistant("", tool_calls=[call("find", {"city": "京都"})], **first)
        messages[3:3] = [calling, says("tool", "9 km")]
    rows = [{"system": "Be brief.", "messages": messages, "tools": tools}]
    options = {"tokenizer": name, "chat_template": source, "system": "system", "tools": "tools"}
    (found,) = run(chat_spec(tmp_path, rows, **options))

    whole = [says("system", "Be brief."), *messages]
    ids = theirs.apply_chat_template(whole, tools, chat_template=source, return_dict=False)
    # The same text with generation blocks, for which transformers gives a mask.
    marked = template(thinks, blocks=True)
    if not style:
        said = "{{ m.content }}<|im_end|>{{ '\\n' }}"
        marked = (
            "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
            f"{{% generation %}}{said}{{% endgeneration %}}{{% else %}}{said}{{% endif %}}"
            "{% endfor %}"
        )
    masked = theirs.apply_chat_template(
        whole, tools, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
    )
    assert found["input_ids"] == ids == masked["input_ids"]
    pairs = zip(ids, masked["assistant_masks"], strict=True)
    assert found["labels"] == [each if mask else -100 for each, mask in pairs]
