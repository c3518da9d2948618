"""The functions that the stored specs name. Caches and states hold a digest of them."""

import os


def dataset(rows):
    return [{"id": at, "input_ids": [at + 1] * (1 + at % 4)} for at in range(rows)]


def iterable():
    yield from dataset(30)


def draw(sample, rng):
    return {**sample, "drawn": int(rng.bit_generator.random_raw()) >> 32}


def describe(sample):
    # Python 3.11 and 3.12 parse and print such strings differently.
    return {"text": f"w{sample['id']:0{1}d} " + f"w{sample['label']} " * (1 + sample["id"] % 3)}


def stop_midway(sample):
    if os.environ.get("STOP_MIDWAY") and sample["id"] == 1039:
        raise ValueError("stopped")
    return sample
