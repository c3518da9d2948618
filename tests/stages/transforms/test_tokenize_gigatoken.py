"""`engine: gigatoken` gives the ids of the default engine, or refuses."""

import json
from pathlib import Path

import pytest
from support.chatting import assistant, chat_spec, read, told, user
from support.helpers import chain, run
from support.transforming import from_hub, jsonl

import feedline

pytestmark = pytest.mark.slow
pytest.importorskip("gigatoken")

GPT2 = "openai-community/gpt2"
TEXTS = ["Hello world", "", " naïve 🙂\n\n日本語", "a<|endoftext|> <mask>b", "x " * 500]
# The libraries follow different versions of Unicode.
TEXTS += ["".join(f"a{chr(n + at)}'s" for at in range(64)) for n in (0x880, 0xA7C0, 0x323C0)]


def spec(folder, name, *later, texts=TEXTS, **options):
    source = jsonl(folder / "a.jsonl", [{"text": each} for each in texts])
    return chain(source, {"type": "tokenize", "tokenizer": str(name), **options}, *later)


@pytest.mark.parametrize("name", [GPT2, "FacebookAI/roberta-base"])
@pytest.mark.parametrize("options", [{}, {"max_length": 6}])
def test_the_engines_give_the_same_ids(tmp_path, name, options):
    from_hub(name)
    expected = run(spec(tmp_path, name, **options))
    assert run(spec(tmp_path, name, engine="gigatoken", **options)) == expected


def test_a_state_and_a_cache_serve_both_engines(tmp_path, cache):
    from_hub(GPT2)
    later = {"type": "cache"}, {"type": "pack", "length": 64}
    with feedline.load(spec(tmp_path, GPT2, *later, engine="gigatoken")) as loader:
        rows = iter(loader)
        next(rows)
        state, rest = loader.state_dict(), [each["input_ids"].tolist() for each in rows]
    stored = set(cache.glob("indexes-*/*/*"))
    with feedline.load(spec(tmp_path, GPT2, *later)) as loader:
        loader.load_state_dict(state)
        assert [each["input_ids"].tolist() for each in loader] == rest != []
    assert set(cache.glob("indexes-*/*/*")) == stored != set()


def test_a_tokenizer_that_it_cannot_load_is_refused(tmp_path):
    from_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    with pytest.raises(feedline.SpecError, match=r"(?s)cannot load it.*remove engine"):
        run({**spec(tmp_path, name, engine="gigatoken"), "runner": {"on_error": "skip"}})


def test_a_tokenizer_for_which_it_gives_other_ids_is_refused(tmp_path):
    content = json.loads(Path(from_hub(GPT2)).read_bytes())
    content["added_tokens"][0]["single_word"] = True
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(feedline.SpecError, match="gives other ids"):
        run(spec(tmp_path, path, texts=["Hello"], engine="gigatoken"))


def test_conversations_are_left_to_the_default_engine(tmp_path):
    rows = [{"messages": [user(), assistant()]}]
    found, (message,) = told(chat_spec(tmp_path, rows, engine="gigatoken"))
    assert read(found)[0][1] == "a</s>" and "gigatoken is not used" in message
