"""The guides on preparing and streaming, with small files in place of their data and tokenizer."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from support.commands import invoke
from support.helpers import plain
from support.manual import blocks, commands, specs
from support.recipes import REPO, prepared

import feedline

GUIDES = REPO / "docs/guides"
TEXTS = pa.table({"text": ["short", *(f"Text {n} is long enough. " * 40 for n in range(64))]})


@pytest.fixture
def folder(tmp_path_factory):
    return prepared(tmp_path_factory)


def offline(text, folder):
    return text.replace("openai-community/gpt2", str(folder / "data/tokenizer"))


def test_raw_text_is_exported_indexed_and_packed(folder, tmp_path, monkeypatch):
    page = GUIDES / "preparing.md"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/0.jsonl").write_text("\n".join(map(json.dumps, TEXTS.to_pylist())))
    for name, block in zip(("tokenize.yaml", "train.yaml"), specs(page), strict=True):
        (tmp_path / name).write_text(offline(block.text.replace("/shared/", ""), folder))
    for words in commands(page, "feedline", inline=False):
        done = invoke(*(word.replace("/shared/", "") for word in words))
        assert done.returncode == 0, done.stderr
    with feedline.load("train.yaml") as loader:
        assert next(iter(loader))["input_ids"].shape == (8, 2048)


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_a_hub_path_is_streamed_and_resumed(folder, hub, tmp_path, monkeypatch):
    page = GUIDES / "streaming.md"
    (tmp_path / "repo/data/2024").mkdir(parents=True)
    pa.parquet.write_table(TEXTS, tmp_path / "repo/data/2024/0.parquet")
    hub.publish(tmp_path / "repo", "datasets/HuggingFaceFW/fineweb")
    spec = offline(specs(page)[0].text, folder).replace("1_000_000", "6")
    (tmp_path / "web.yaml").write_text(spec.replace("count: 64", "count: 2"))
    monkeypatch.chdir(tmp_path)
    [loop] = blocks(page, "python")
    unbroken = {"checkpoint": None}
    exec(loop.code.replace("1000", "4"), unbroken)
    resumed = {"checkpoint": {"loader": unbroken["state"]}}
    exec(loop.code.replace("1000", "2"), resumed)
    assert resumed["loader"].stats()["batches"] == 2
    assert plain(resumed["batch"]) == plain(unbroken["batch"])
    for each in (unbroken, resumed):
        each["loader"].close()
