"""Shards: JPEGs of 30 KB with labels in tar files, fully shuffled and left undecoded."""

import io
import tarfile
from itertools import islice

import numpy as np
import torch
from corpora import made
from PIL import Image
from timing import race, row

SAMPLES, SHARDS, BATCH = 8_000, 8, 64
UNIT = "samples/s"
# Every sample has its own bytes in a shard, but encoding them all would take minutes.
_PICTURES = 256


def picture(rng):
    """A JPEG near 400 x 300. Like a photo, it has detail at every scale, and less of the fine."""
    size = int(rng.integers(360, 441)), int(rng.integers(270, 331))
    pixels = np.full((*size[::-1], 3), 128.0)
    for cell, strength, channels in (96, 0.45, 3), (24, 0.25, 3), (6, 0.2, 1), (2, 0.1, 1):
        noise = rng.integers(256, size=(size[1] // cell, size[0] // cell, channels), dtype=np.uint8)
        layer = Image.fromarray(noise.squeeze()).resize(size, Image.Resampling.BICUBIC)
        pixels += strength * (np.atleast_3d(layer) - 128.0)
    encoded = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=89)
    return encoded.getvalue()


def shards(scale=1.0):
    samples = max(round(SAMPLES * scale / BATCH), 2) * BATCH

    def write(folder, rng):
        pictures = [picture(rng) for _ in range(min(_PICTURES, samples // 8))]
        for at, keys in enumerate(np.array_split(np.arange(samples), SHARDS)):
            with tarfile.open(
                folder / f"shard-{at}.tar", "w", format=tarfile.USTAR_FORMAT
            ) as shard:
                for key in keys.tolist():
                    members = {"jpg": pictures[key % len(pictures)], "cls": b"%d" % (key % 1000)}
                    for extension, data in members.items():
                        member = tarfile.TarInfo(f"{key:07}.{extension}")
                        member.size = len(data)
                        shard.addfile(member, io.BytesIO(data))

    folder = made("tar", scale, write)
    return [str(folder / f"shard-{at}.tar") for at in range(SHARDS)]


def spec(scale=1.0):
    source = {"type": "webdataset", "path": shards(scale), "shuffle": True}
    return {
        "stages": {
            "shards": {**source, "columns": {"label": "cls"}, "fields": ["jpg", "label"]},
            "batches": {"type": "batch", "input": "shards", "size": BATCH},
        }
    }


def count(batch):
    return batch["label"].shape[0]


def streamed(paths):
    for path in paths:
        with tarfile.open(path, "r|") as shard:
            members = (shard.extractfile(member).read() for member in shard)
            for jpg, label in zip(members, members, strict=True):
                yield jpg, int(label)


def baseline(scale=1.0):
    """The standard library's `tarfile` in stream mode. It does not shuffle."""
    while True:
        samples = streamed(shards(scale))
        while batch := list(islice(samples, BATCH)):
            jpgs, labels = zip(*batch, strict=True)
            yield {"jpg": list(jpgs), "label": torch.tensor(labels)}


def measure(settings):
    found = race(spec(settings.scale), baseline(settings.scale), count, settings)
    return [row("tar", UNIT, "tarfile, unshuffled", found, least=25)]
