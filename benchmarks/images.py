"""Vision: the JPEGs of the tar workload, decoded and resized to 224 x 224 with antialiasing."""

import io
import os
import tarfile

import numpy as np
import tar
import torch
from PIL import Image
from tar import BATCH, count
from timing import epochs, race, row
from torch.utils.data import DataLoader, Dataset

SIDE = 224
UNIT = "images/s"


def spec(scale=1.0):
    stages = tar.spec(scale)["stages"]
    decode = {"type": "decode", "input": "shards", "field": "jpg", "resize": [SIDE, SIDE]}
    return {
        "stages": {**stages, "pixels": decode, "batches": {**stages["batches"], "input": "pixels"}}
    }


def decoded(jpg):
    image = Image.open(io.BytesIO(jpg))
    image.draft("RGB", (SIDE, SIDE))
    image = image if image.mode == "RGB" else image.convert("RGB")
    pixels = np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels).permute(2, 0, 1)


class Pictures(Dataset):
    """Random access to the shards, through a list of where each picture lies."""

    def __init__(self, paths):
        self.places = []
        for path in paths:
            file = os.open(path, os.O_RDONLY)
            with tarfile.open(path) as shard:
                members = iter(shard.getmembers())
                for jpg, cls in zip(members, members, strict=True):
                    label = int(shard.extractfile(cls).read())
                    self.places.append((file, jpg.size, jpg.offset_data, label))

    def __len__(self):
        return len(self.places)

    def __getitem__(self, at):
        *place, label = self.places[at]
        return {"jpg": decoded(os.pread(*place)), "label": label}


def baseline(scale=1.0):
    """Pillow, in one of a DataLoader's processes for each core."""
    from feedline.util.cpus import usable_cpus

    workers = {"num_workers": usable_cpus(), "multiprocessing_context": "fork"}
    pictures = Pictures(tar.shards(scale))
    return epochs(DataLoader(pictures, BATCH, shuffle=True, persistent_workers=True, **workers))


def measure(settings):
    found = race(spec(settings.scale), baseline(settings.scale), count, settings, seconds=2.5)
    return [row("images", UNIT, "Pillow on every core", found, least=2.5)]
