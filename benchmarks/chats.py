"""Short conversations, whose values are Python's own lists and dicts, and are not tokenized."""

import gc
import json

import numpy as np
from corpora import made
from timing import race, row

ROWS, BATCH = 200_000, 64


def loop(path):
    lines, rng = path.read_text().splitlines(), np.random.default_rng(0)
    while True:
        for rows in np.array_split(rng.permutation(len(lines)), -(-len(lines) // BATCH)):
            yield {"messages": [json.loads(lines[at])["messages"] for at in rows.tolist()]}


def count(batch):
    return len(batch["messages"])


def measure(settings):
    def write(folder, rng):
        with (folder / "chats.jsonl").open("w") as out:
            for sizes in rng.integers(5, 60, (settings.steps(ROWS), 2)).tolist():
                turns = zip(("user", "assistant"), sizes, strict=True)
                messages = [{"role": role, "content": "word " * size} for role, size in turns]
                print(json.dumps({"messages": messages}), file=out)

    path = made("chats", settings.scale, write) / "chats.jsonl"
    source = {"type": "jsonl", "path": str(path), "shuffle": True}
    spec = {"stages": {"chats": source, "all": {"type": "batch", "input": "chats", "size": BATCH}}}
    for name in "chats", "chats after gc.freeze()":
        found = race(spec, loop(path), count, settings, varying=True)
        yield row(name, "samples/s", "json.loads on lines in memory", found)
        gc.freeze()
