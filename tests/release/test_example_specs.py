"""Each whole spec in the manual runs as written, on small files at the paths that it names."""

import pickle
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
import yaml
from support.commands import invoke
from support.helpers import json_lines, write_megatron
from support.manual import PAGES, blocks, specs
from support.media import filmed, photo, saved, wav
from support.recipes import prepared
from support.shards import members_of, tar_bytes

import feedline

# These pages are followed from top to bottom by a test of their own.
FOLLOWED = {"debugging", "fine-tuning", "preparing", "streaming", "tutorial"}
DOCUMENTS = [list(range(1, length)) for length in range(2, 400, 2)]
TEXTS = ["short", *(f"Text {n} is long enough. " * 40 for n in range(64))]
JPEG, WAV = saved(photo(40, 40), "JPEG"), wav(np.ones((800, 1)))
SAMPLE = {"jpg": JPEG, "txt": b"A cat.", "cls": b"3", "wav": WAV, "json": b'{"duration": 0.1}'}


def files(**contents):
    """Return what writes files into a folder. In their names, __ is a slash and _ a dot."""

    def make(path):
        for name, content in contents.items():
            put(path / name.replace("__", "/").replace("_", "."), content)

    return make


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def shard(path, **members):
    put(path, tar_bytes(members_of([{"__key__": path.stem, **(members or SAMPLE)}])))


def pickled(path):
    rows = {"data": np.zeros((2, 3072), np.uint8), "images": [JPEG] * 2, "labels": [0, 1]}
    put(path, pickle.dumps(rows))


def arrays(path):
    pixels = np.zeros((4, 3, 8, 8), np.uint8)
    np.savez(path, image=pixels, x_train=pixels, y_train=np.arange(4))


def lines(*rows):
    return lambda path: put(path, json_lines(rows))


BY_TYPE = {
    "megatron": lambda path: write_megatron(path, DOCUMENTS),
    "tokens": lambda path: np.array([5, 6, 7, 50256] * 999, np.uint16).tofile(path),
    "webdataset": shard,
    "arrays": arrays,
    "pickle_batches": pickled,
    "tensor_shards": lambda path: (path.mkdir(), torch.save(torch.eye(4), path / "tagger_0-3.pt")),
    "image_folder": files(cat__0_jpg=JPEG, dog__0_jpg=JPEG),
    "kaldi": files(a_wav=WAV, wav_scp="r a.wav\n", segments="u r 0 0.05\n", text="u hello\n"),
    "parquet": lambda path: pa.parquet.write_table(pa.table({"stars": [4, None, 1]}), path),
    "arrow": lambda path: (
        path.mkdir(),
        pa.feather.write_feather(pa.table({"text": TEXTS}), path / "data.arrow"),
    ),
    "csv": lambda path: put(path, 'product,stars,tags\n007,4,"[1, 2]"\n'),
    "text": lambda path: put(path, "# A book\n"),
    "jsonl": lines(*({"text": text} for text in TEXTS)),
}
BY_PATH = {
    "data/clips/*.tar": lambda path: shard(path, mp4=filmed(20)),
    "data/batches/train.list": lambda path: (pickled(path.with_name("0")), put(path, "0\n")),
    "data/train.jsonl": lines({"source": "speech/clips/0.wav", "source_len": 363}),
    "data/tokenized.jsonl": lines({"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1]}),
    "data/*.jsonl.zst": lambda path: put(
        path, pa.compress(json_lines({"input_ids": d} for d in DOCUMENTS).encode(), "zstd", True)
    ),
}
# These are the recipes' data, which the pages tell the reader to make.
OF_RECIPES = {"crawl.jsonl", "languages", "speech", "scenes", "tokenizer"}


def paths_in(pattern):
    """Return each name in a range, or one that a glob matches."""
    if found := re.search(r"\{(\d+)\.\.(\d+)\}", pattern):
        numbers = range(int(found[1]), int(found[2]) + 1)
        return [pattern.replace(found[0], f"{n:0{len(found[1])}}") for n in numbers]
    return [pattern.replace("*", "0").replace("<corpus>", name) for name in ("web", "code")]


def write_data(stage):
    pattern = stage["path"].removeprefix("s3://")
    for path in map(Path, paths_in(pattern)):
        if not (path.exists() or {"demo", *OF_RECIPES} & set(path.parts)):
            path.parent.mkdir(parents=True, exist_ok=True)
            BY_PATH.get(pattern, BY_TYPE[stage["type"]])(path)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples") / "demo"
    assert invoke("init", folder).returncode == 0
    return folder


def on_own_server(text, request, monkeypatch):
    s3 = request.getfixturevalue("s3")
    (bucket := s3.folder.with_name("my-bucket")).mkdir()
    Path("my-bucket").symlink_to(bucket)
    keys = (
        f"aws_access_key_id = {s3.options['key']}\naws_secret_access_key = {s3.options['secret']}"
    )
    Path("profiles").write_text(f"[training]\n{keys}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(Path("profiles").absolute()))
    assert "https://storage.example.com" in text
    return text.replace("https://storage.example.com", s3.options["endpoint_url"])


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
@pytest.mark.parametrize(
    ("page", "text"),
    [
        pytest.param(
            *(page, block.text),
            id=f"{page.stem}:{block.line}",
            marks=[pytest.mark.slow] * ("s3://" in block.text),
        )
        for page in PAGES
        if page.stem not in FOLLOWED
        for block in specs(page)
    ],
)
def test_a_spec_gives_an_item(page, text, demo, tmp_path, tmp_path_factory, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    data = prepared(tmp_path_factory) / "data"
    Path("demo").symlink_to(demo)
    Path("data").mkdir()
    for each in (each for each in data.iterdir() if each.name in OF_RECIPES):
        Path("data", each.name).symlink_to(each)
    if page.stem == "README":
        text = text.replace("data/", "demo/data/")
    if "s3://" in text:
        text = on_own_server(text, request, monkeypatch)
    for block in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)", block.text):
            Path(name[1]).write_text(block.text)
    for stage in yaml.safe_load(text)["stages"].values():
        if "path" in stage:
            write_data(stage)
    Path("spec.yaml").write_text(text.replace("openai-community/gpt2", str(data / "tokenizer")))
    with feedline.load("spec.yaml") as loader:
        item = next(iter(loader))
    if "s3://" in text:
        assert item["jpg"] == [JPEG] * 256
    elif "type: text" in text:
        assert item["text"] == "# A book\n"
    else:
        assert any(torch.is_tensor(value) and value.numel() for value in item.values())
