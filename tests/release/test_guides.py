"""The guides' specs give batches, with small files in place of their data and tokenizers."""

import json
import pickle
import re

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
import yaml
from support.commands import invoke
from support.helpers import plain
from support.manual import blocks, commands, specs
from support.media import filmed, photo, saved
from support.recipes import REPO, prepared
from support.shards import tar_bytes

import feedline

GUIDES = REPO / "docs/guides"
PAGES = ["devices", "media", "migrating", "trainers", "transforms"]
# The paths in the guides that the recipes' data has under another name.
PATHS = {
    "data/train": "data/shapes/train",
    "data/*.jsonl": "data/crawl.jsonl",
    "data/photos-{000..127}.tar": "data/tars/crawled-*.tar",
    "data/drawings-{000..007}.tar": "data/tars/curated-*.tar",
    "data/tars/*.tar": "data/tars/crawled-*.tar",
}
TEXTS = pa.table({"text": ["short", *(f"Text {n} is long enough. " * 40 for n in range(64))]})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The recipes' data, and files of the kinds that no recipe reads."""
    folder = tmp_path_factory.mktemp("guides")
    data = folder / "data"
    for each in (data / "clips", data / "batches", folder / "saved/train"):
        each.mkdir(parents=True)
    for each in (prepared(tmp_path_factory) / "data").iterdir():
        (data / each.name).symlink_to(each)
    np.savez(data / "images.npz", image=np.zeros((4, 3, 8, 8), np.uint8))
    (data / "clips/0.tar").write_bytes(tar_bytes([("a.mp4", filmed(20))]))
    clip = {"source": "speech/clips/0.wav", "source_len": 363}
    (data / "train.jsonl").write_text(json.dumps(clip))
    batch = {"images": [saved(photo(40, 40), "JPEG")] * 2, "labels": [0, 1]}
    (data / "batches/train_batch_000").write_bytes(pickle.dumps(batch))
    (data / "batches/train.list").write_text("train_batch_000\n")
    pa.feather.write_feather(TEXTS, folder / "saved/train/data.arrow")
    for page in PAGES:
        for block in blocks(GUIDES / f"{page}.md", "python"):
            if name := re.match(r"# (\w+\.py)", block.text):
                (folder / name[1]).write_text(block.text)
    return folder


def offline(text, folder):
    return text.replace("openai-community/gpt2", str(folder / "data/tokenizer"))


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=f"{page}:{block.line}")
        for page in PAGES
        for block in specs(GUIDES / f"{page}.md")
    ],
)
def test_a_spec_gives_a_batch_of_tensors(block, folder):
    spec = yaml.safe_load(offline(block.text, folder))
    for stage in spec["stages"].values():
        if stage.get("path") in PATHS:
            stage["path"] = PATHS[stage["path"]]
    with feedline.load({**spec, "root": str(folder)}) as loader:
        batch = next(iter(loader))
    assert any(torch.is_tensor(value) and value.numel() for value in batch.values())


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
