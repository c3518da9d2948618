"""Raw JSON lines through `tokenize` and `cache`, against the same tokens as a Megatron corpus."""

import json

import numpy as np
import tokens
from corpora import made, read_megatron, write_megatron
from timing import epochs, race, row

import feedline

TOKENS = 8_000_000


def write(folder, rng, scale):
    from tokenizers import Tokenizer, models, pre_tokenizers

    lengths = tokens.document_lengths(rng, max(int(TOKENS * scale), 8 * tokens.LENGTH))
    write_megatron(folder / "corpus", lengths, "uint16", rng)
    ids = np.asarray(read_megatron(folder / "corpus", "uint16")[0])
    with (folder / "texts.jsonl").open("w") as file:
        for document in np.split(ids, np.cumsum(lengths)[:-1]):
            print(json.dumps({"text": " ".join(map(str, document.tolist()))}), file=file)
    tokenizer = Tokenizer(models.WordLevel({str(each): each for each in range(2**16)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def packed(**stages):
    stages["again"] = {"type": "repeat", "input": list(stages)[-1]}
    stages["rows"] = {"type": "pack", "input": "again", "length": tokens.LENGTH}
    return {
        "stages": {**stages, "batches": {"type": "batch", "input": "rows", "size": tokens.BATCH}}
    }


def measure(settings):
    folder = made("cached", settings.scale, lambda *args: write(*args, settings.scale))
    cached = packed(
        source={"type": "jsonl", "path": str(folder / "texts.jsonl"), "shuffle": True},
        ids={"type": "tokenize", "input": "source", "tokenizer": str(folder / "tokenizer.json")},
        kept={"type": "cache", "input": "ids"},
    )
    stored = packed(source={"type": "megatron", "path": str(folder / "corpus"), "shuffle": True})
    first = [next(iter(feedline.load(each)))["input_ids"] for each in (cached, stored)]
    assert first[0].equal(first[1]), "the two specs give other tokens"
    with feedline.load(stored) as baseline:
        found = race(cached, epochs(baseline), tokens.count, settings)
    return [row("cached", tokens.UNIT, "a megatron source", found)]
