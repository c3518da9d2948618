"""Short texts with an id, as flat JSON lines, streamed in order and not tokenized."""

import json

from chats import BATCH, ROWS
from corpora import made
from timing import Settings

UNIT = "samples/s"


def count(batch):
    return len(batch["text"])


def path(scale):
    def write(folder, rng):
        with (folder / "texts.jsonl").open("w") as out:
            for at, size in enumerate(rng.integers(10, 120, Settings(scale).steps(ROWS)).tolist()):
                print(json.dumps({"text": "word " * size, "id": f"{at}"}), file=out)

    return made("texts", scale, write) / "texts.jsonl"


def spec(scale):
    source = {"type": "jsonl", "path": str(path(scale)), "stream": True}
    return {"stages": {"texts": source, "all": {"type": "batch", "input": "texts", "size": BATCH}}}
