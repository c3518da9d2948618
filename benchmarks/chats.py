"""Short conversations, whose values are Python's own lists and dicts, and are not tokenized."""

import gc
import json

import numpy as np
from corpora import made
from timing import Settings, race, row

ROWS, BATCH = 200_000, 64
UNIT = "samples/s"


def loop(file):
    lines, rng = file.read_text().splitlines(), np.random.default_rng(0)
    while True:
        for rows in np.array_split(rng.permutation(len(lines)), -(-len(lines) // BATCH)):
            yield {"messages": [json.loads(lines[at])["messages"] for at in rows.tolist()]}


def count(batch):
    return len(batch["messages"])


def path(scale):
    def write(folder, rng):
        with (folder / "chats.jsonl").open("w") as out:
            for sizes in rng.integers(5, 60, (Settings(scale).steps(ROWS), 2)).tolist():
                turns = zip(("user", "assistant"), sizes, strict=True)
                messages = [{"role": role, "content": "word " * size} for role, size in turns]
                print(json.dumps({"messages": messages}), file=out)

    return made("chats", scale, write) / "chats.jsonl"


def spec(scale, stream=True):
    """Streamed in order, as the peer reads it; or indexed and shuffled."""
    source = {"type": "jsonl", "path": str(path(scale)), "stream": stream, "shuffle": not stream}
    return {"stages": {"chats": source, "all": {"type": "batch", "input": "chats", "size": BATCH}}}


def measure(settings):
    indexed = spec(settings.scale, stream=False)
    for name in "chats", "chats after gc.freeze()":
        found = race(indexed, loop(path(settings.scale)), count, settings, varying=True)
        yield row(name, UNIT, "json.loads on lines in memory", found)
        gc.freeze()
