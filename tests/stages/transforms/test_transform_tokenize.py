import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from support.helpers import chain, run
from support.transforming import batch, column, from_hub, jsonl, spelt, tiny_tokenizer

import feedline
from feedline.testing import check_stage

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*forced-transform")

CHAT = [
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "hi"},
    {"role": "user", "content": "more?"},
    {"role": "assistant", "content": "no"},
]
PLAIN = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
MARKED = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'user' %}"
    "{{ m.content }}{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}"
    "{{ eos_token }}{% endfor %}"
)
# Its end differs once other turns follow, as in templates that keep only the last reasoning.
CLOSED = PLAIN + "{% if not add_generation_prompt %}.{% endif %}"


def texts(tmp_path, *values, **options):
    rows = [{"text": each, "n": n} for n, each in enumerate(values)]
    return jsonl(tmp_path / "a.jsonl", rows, **options)


def test_tokenize_keeps_the_stage_contract(tmp_path):
    check_stage("tokenize", {"tokenizer": tiny_tokenizer(tmp_path)["tokenizer"], "prefix": "own"})


def test_text_is_replaced_by_whole_int64_ids(tmp_path):
    stages = texts(tmp_path, "hello", "", "a"), tiny_tokenizer(tmp_path / "t"), batch(3)
    (found,) = feedline.load(chain(*stages))
    assert list(found) == ["n", "input_ids", "attention_mask"]
    assert found["input_ids"].dtype == torch.int64
    assert found["input_ids"].tolist() == [list(b"hello"), [0] * 5, list(b"a\0\0\0\0")]


def test_to_prefix_and_max_length(tmp_path):
    source, stage = texts(tmp_path, "hello"), tiny_tokenizer(tmp_path / "t")
    assert run(chain(source, {**stage, "to": "ids", "max_length": 2})) == [
        {"n": 0, "ids": list(b"he")}
    ]
    for prefix in ("chosen", "chosen_"):
        assert list(run(chain(source, {**stage, "prefix": prefix}))[0]) == ["n", "chosen_input_ids"]


@pytest.mark.filterwarnings("error")
def test_classes_called_labels_stay_free_to_plan_with(tmp_path):
    source = jsonl(tmp_path / "a.jsonl", [{"sentence": "a", "labels": n // 2} for n in range(4)])
    stage = {**tiny_tokenizer(tmp_path / "t"), "field": "sentence"}
    stratify = {"type": "stratify", "key": "labels", "batch_size": 2}
    found = run(chain(source, stage, stratify, batch(2)))
    assert [sorted(each["labels"]) for each in found] == [[0, 1], [0, 1]]


def test_packing_gives_the_same_rows_with_or_without_a_cache(tmp_path):
    documents = ["x" * 50, *(f"document {n}" * (n % 4) for n in range(600))]
    stages = texts(tmp_path, *documents), tiny_tokenizer(tmp_path / "t")
    pack = {"type": "pack", "length": 16, "eos": 10}
    whole = "".join(f"{each}\n" for each in documents)
    for cache in ([], [{"type": "cache"}]):
        with feedline.load(chain(*stages, *cache, pack, batch(5))) as loader:
            found = torch.cat([each["input_ids"].ravel() for each in loader]).tolist()
            assert spelt(found) == whole[: len(whole) // 16 * 16]
            assert loader.stats()["tokens"] == len(found)


@pytest.mark.parametrize(
    ("template", "labels"),
    [
        (PLAIN, "________hi</s>__________no</s>"),
        (MARKED, "________hi___________no_"),
        (CLOSED, "________hi</s>__________no</s>."),
    ],
)
def test_labels_cover_the_assistants_turns(tmp_path, template, labels):
    source = jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}])
    stage = {**tiny_tokenizer(tmp_path / "t", template=template), "field": "messages"}
    (found,) = run(chain(source, stage))
    assert spelt(found["input_ids"]).rstrip(".") == "<s>u:hi</s>a:hi</s>u:more?</s>a:no</s>"
    assert spelt(found["labels"]) == labels


def test_pairs_of_conversations_are_found_by_their_values(tmp_path):
    shared = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "no"}]
    source = jsonl(tmp_path / "a.jsonl", [{"chosen": CHAT[:2], "rejected": shared}] * 2)
    (tmp_path / "chat.jinja").write_text(PLAIN)
    stage = tiny_tokenizer(tmp_path / "t", template=PLAIN)
    lengths = ["chosen_input_ids", "rejected_input_ids"]
    (found,) = run(
        chain(
            source,
            {**stage, "field": "chosen", "prefix": "chosen"},
            {**stage, "field": "rejected", "prefix": "rejected", "chat_template": "chat.jinja"},
            {"type": "cache"},
            {"type": "bucketize", "budget": 100, "length_field": lengths},
            root=str(tmp_path),
        )
    )
    assert len(found) == 6 and spelt(found["chosen_labels"][0]) == "________hi</s>"
    assert spelt(found["rejected_labels"][1]) == "_______no</s>"


@pytest.mark.parametrize(
    ("value", "template", "message"),
    [
        (CHAT, "{{ messages.__class__.__mro__ }}", "unsafe"),
        (CHAT, "{{ messages.pop() }}", "unsafe"),
        (CHAT, "{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ([{"role": "user"}], PLAIN, 'message 0 needs a "role" and a "content"'),
        ("hi", PLAIN, "must be a list of messages"),
    ],
)
def test_a_conversation_that_cannot_be_rendered_is_named(tmp_path, value, template, message):
    source = jsonl(tmp_path / "a.jsonl", [{"messages": value}])
    with pytest.raises(feedline.DataError, match=f"row 0 of .*{message}"):
        run(chain(source, {**tiny_tokenizer(tmp_path / "t", template=template), "chat": True}))


@pytest.mark.filterwarnings("ignore:(?s).*(unknown-role|no-labels)")
def test_a_message_is_never_read_as_a_template(tmp_path):
    source = jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": "u", "content": "{{ 6*7 }}"}]}])
    stage = {**tiny_tokenizer(tmp_path / "t", template=PLAIN), "chat": True}
    assert spelt(run(chain(source, stage))[0]["input_ids"]) == "<s>u:{{ 6*7 }}</s>"


@pytest.mark.parametrize(("value", "message"), [(None, "is null"), (7, "of type int")])
def test_a_value_that_is_not_text_is_a_bad_sample(tmp_path, value, message):
    stages = texts(tmp_path, "a", value, "b"), tiny_tokenizer(tmp_path / "t"), batch(3)
    with pytest.raises(feedline.DataError, match=f"row 1 of .*{message}"):
        run(chain(*stages))
    assert column(run(chain(*stages, runner={"on_error": "skip"})), "is_filler") == [0, 1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "./absent/tokenizer.json"}, "does not exist"),
        ({"tokenizer": "."}, "has no tokenizer.json"),
        ({"tokenizer": "a.jsonl"}, "cannot use its tokenizer"),
        ({"chat": True, "field": "text"}, "no chat template"),
        ({"chat_template": "{% for %}", "field": "text"}, "line 1 of the chat template"),
        ({"field": "n"}, "not text"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_is_never_blamed_on_samples(tmp_path, options, message):
    stages = texts(tmp_path, "a"), {**tiny_tokenizer(tmp_path / "t"), **options}
    with pytest.raises(feedline.SpecError, match=message):
        run(chain(*stages, root=str(tmp_path), runner={"on_error": "skip"}))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    spec = chain(texts(tmp_path, "a"), tiny_tokenizer(tmp_path / "t"))
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(feedline.SpecError, match=r"feedline\[text\]"):
        run(spec)


@pytest.mark.parametrize("cache", [[], [{"type": "cache"}]])
def test_a_state_knows_the_tokenizer_by_content(tmp_path, cache):
    def loader(folder, first):
        stages = texts(tmp_path, "hello"), tiny_tokenizer(tmp_path / folder, first), *cache
        return feedline.load(chain(*stages, {"type": "pack", "length": 2}))

    state = loader("one", 0).state_dict()
    loader("moved", 0).load_state_dict(state)
    with pytest.raises(feedline.StateError, match="content"):
        loader("one", 1).load_state_dict(state)


def test_gpt2_gives_its_known_ids(tmp_path):
    from_hub("openai-community/gpt2")
    stage = {"type": "tokenize", "tokenizer": "openai-community/gpt2"}
    found = run(chain(texts(tmp_path, "Hello world", "<|endoftext|>"), stage))
    assert [each["input_ids"] for each in found] == [[15496, 995], [50256]]


@pytest.mark.slow
def test_smollm2_chats_match_transformers(tmp_path):
    from transformers import AutoTokenizer

    from_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [CHAT, [{"role": "system", "content": "Soyez bref 🙂"}, *CHAT[:2]]]
    chats.append([CHAT[0], {"role": "assistant", "content": " naïve  🙂\n"}])
    source = jsonl(tmp_path / "a.jsonl", [{"messages": each} for each in chats])
    found = run(chain(source, {"type": "tokenize", "tokenizer": name, "field": "messages"}))
    theirs = AutoTokenizer.from_pretrained(name)
    for sample, chat in zip(found, chats, strict=True):
        assert sample["input_ids"] == theirs.apply_chat_template(chat, return_dict=False)
        said = "".join(f"{m['content']}<|im_end|>\n" for m in chat if m["role"] == "assistant")
        assert theirs.decode([each for each in sample["labels"] if each != -100]) == said


@pytest.mark.slow
def test_cached_tokens_need_neither_the_tokenizer_nor_the_hub(tmp_path):
    from_hub("openai-community/gpt2")
    stages = {"type": "tokenize", "tokenizer": "openai-community/gpt2"}, {"type": "cache"}
    run(spec := chain(texts(tmp_path, "Hello world"), *stages))
    code = (
        f"import sys, feedline; (sample,) = feedline.load({spec!r})\n"
        "print(sample['input_ids'].tolist(), 'tokenizers' in sys.modules)"
    )
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    done = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert done == "[15496, 995] False\n"


def test_a_template_that_fails_to_download_is_not_taken_as_absent(
    tmp_path, hub, monkeypatch, caplog
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    tiny_tokenizer(folder := tmp_path / "tiny", template=PLAIN)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = PLAIN
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(f"new{PLAIN}")
    hub.publish(folder, "acme/tiny")
    source = jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}])
    remote, local = (
        chain(source, {"type": "tokenize", "tokenizer": name, "field": "messages"})
        for name in ("acme/tiny", str(folder))
    )
    # As from a proxy that answers in the hub's place.
    hub.fault = lambda request: 200 if request.path.endswith(".jinja") else None
    for _ in range(2):
        with pytest.raises(feedline.SpecError, match='did not give "acme/tiny"'):
            run(remote)
    assert hub.asked("resolve")
    hub.fault = lambda request: None
    assert run(remote) == run(local) and "cannot be reached" not in caplog.text

    # A copy with no marks for the files that the repository lacks still works with no hub.
    shutil.rmtree(tmp_path / "hub/models--acme--tiny/.no_exist")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "other"))
    assert run(remote) == run(local) and "has no special_tokens_map.json" in caplog.text
