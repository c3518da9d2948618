"""Documents streamed from Parquet, changed by a function and then filtered by their length."""

import pyarrow as pa
import pyarrow.parquet as pq
from corpora import made
from timing import Settings, race, row

ROWS, BATCH, LEAST = 100_000, 256, 500


def clean(sample):
    return {"text": sample["text"].strip()}


def is_long(sample):
    return len(sample["text"]) >= LEAST


def to_chat(sample):
    question = {"role": "user", "content": sample["text"][:50]}
    return {"text": [question, {"role": "assistant", "content": sample["text"]}]}


def has_long_answer(sample):
    return len(sample["text"][-1]["content"]) >= LEAST


CASES = {
    "min": (clean, is_long, {"field": "text", "min": LEAST}),
    "fn": (clean, is_long, {"fn": "cleaning:is_long"}),
    "messages": (to_chat, has_long_answer, {"fn": "cleaning:has_long_answer"}),
}


def count(batch):
    return len(batch["text"])


def path(scale):
    def write(folder, rng):
        sizes = rng.integers(10, 400, Settings(scale).steps(ROWS)).tolist()
        texts = [f" {at} " + "word " * size for at, size in enumerate(sizes)]
        pq.write_table(pa.table({"text": texts}), folder / "text.parquet", row_group_size=2000)

    return made("cleaning", scale, write) / "text.parquet"


def loop(file, change, keep):
    kept = []
    while True:
        for part in pq.ParquetFile(file).iter_batches(BATCH):
            kept += filter(keep, map(change, part.to_pylist()))
            if len(kept) >= BATCH:
                yield {"text": [sample["text"] for sample in kept[:BATCH]]}
                del kept[:BATCH]


def measure(settings):
    file = path(settings.scale)
    for name, (change, keep, test) in CASES.items():
        stages = {
            "rows": {"type": "parquet", "path": str(file), "stream": True},
            "clean": {"type": "map", "input": "rows", "fn": f"cleaning:{change.__name__}"},
            "long": {"type": "filter", "input": "clean", **test},
            "all": {"type": "batch", "input": "long", "size": BATCH},
        }
        spec = {"stages": stages, "ignore": ["forced-transform"]}
        found = race(spec, loop(file, change, keep), count, settings)
        yield row(f"cleaning, {name}", "samples/s", "the same functions in a loop", found)
