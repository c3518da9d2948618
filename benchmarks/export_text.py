"""Raw text to Megatron files, against the tokenizer's own batch encoding on the same cores.

Feedline's time covers the whole command with an empty cache: indexing the JSON lines, loading the
tokenizer, encoding, writing and checksums. The baseline has its texts and its tokenizer in memory,
and keeps nothing.
"""

import contextlib
import io
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

from feedline.cli import main
from feedline.util.cpus import usable_cpus

TOKENIZER = "openai-community/gpt2"
WORDS_FOR_EACH_CORE = 3_000_000
FILES, BATCH, PAIRS = 16, 1024, 3


def make_texts(tokenizer, count):
    """Documents of the tokenizer's own words, by Zipf's law, a tenth of them compounds."""
    rng = np.random.default_rng(0)
    known = sorted(tokenizer.get_vocab().items(), key=lambda pair: pair[1])
    words = [token[1:] for token, _ in known if re.fullmatch("Ġ[A-Za-z]+", token)]
    weights = 1 / (np.arange(len(words)) + 3)
    drawn = np.array(words, object)[rng.choice(len(words), count, p=weights / weights.sum())]
    drawn[::10] += rng.permutation(drawn[::10])
    drawn[7::19] += "."
    ends = np.cumsum(rng.lognormal(6, 1, count // 100).astype(int) + 1)
    return [" ".join(each) for each in np.split(drawn, ends[ends < count])]


def run_feedline(folder):
    for name in ("cache", "out"):
        shutil.rmtree(folder / name, ignore_errors=True)
    args = ["export", str(folder / "spec.yaml"), "--to", str(folder / "out"), "--format=megatron"]
    said = io.StringIO()
    with (
        patch.dict(os.environ, FEEDLINE_CACHE=str(folder / "cache")),
        patch.object(sys, "argv", ["feedline", *args]),
        contextlib.redirect_stdout(said),
        contextlib.redirect_stderr(said),
    ):
        try:
            main()
        except SystemExit as end:
            assert not end.code, said.getvalue()
    return json.loads((folder / "out" / "manifest.json").read_text())["outputs"]["tokens"]["tokens"]


def run_baseline(tokenizer, texts):
    batches = (texts[at : at + BATCH] for at in range(0, len(texts), BATCH))
    return sum(sum(map(len, tokenizer.encode_batch(batch))) for batch in batches)


def measure(clock=time.perf_counter) -> dict:
    """Return tokens a second, as the medians of alternating runs."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path = hf_hub_download(TOKENIZER, "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    texts = make_texts(tokenizer, WORDS_FOR_EACH_CORE * usable_cpus())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for at in range(FILES):
            lines = (json.dumps({"text": text}) + "\n" for text in texts[at::FILES])
            (folder / f"raw-{at}.jsonl").write_text("".join(lines))
        stages = {
            "raw": {"type": "jsonl", "path": "raw-*.jsonl"},
            "tokens": {"type": "tokenize", "input": "raw", "tokenizer": path},
        }
        (folder / "spec.yaml").write_text(json.dumps({"stages": stages}))
        runs = {
            "feedline": lambda: run_feedline(folder),
            "baseline": lambda: run_baseline(tokenizer, texts),
        }
        rates, counts = {name: [] for name in runs}, set()
        for _ in range(PAIRS):
            for name, run in runs.items():
                start = clock()
                counts.add(tokens := run())
                rates[name].append(tokens / (clock() - start))
    assert len(counts) == 1, f"the runs differ in their numbers of tokens: {counts}"
    return {name: statistics.median(found) for name, found in rates.items()}


if __name__ == "__main__":
    print(measure())
