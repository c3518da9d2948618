"""Video: 16 frames from a random place in 10-second H.264 clips, resized to 224 x 224."""

import io
import json
import random
from itertools import islice

import av
import numpy as np
import torch
from corpora import made
from PIL import Image
from tar import picture
from timing import epochs, race, row
from torch.utils.data import DataLoader, Dataset

CLIPS, BATCH, FRAMES, SIDE = 256, 4, 16, 224
RATE, SECONDS, WIDTH, HEIGHT = 30, 10, 640, 360
UNIT = "clips/s"
# The list names each file many times, since encoding is slow.
_FILES = 8


def film(path, rng, frames):
    """A slow pan over a picture. Key frames come as the encoder likes: one in 250 by default."""
    scene = np.asarray(Image.open(io.BytesIO(picture(rng))).resize((2 * WIDTH, 2 * HEIGHT)))
    with av.open(path, "w") as file:
        track = file.add_stream("libx264", rate=RATE, width=WIDTH, height=HEIGHT)
        for at in range(frames):
            view = scene[at : at + HEIGHT, 2 * at : 2 * at + WIDTH]
            grain = rng.integers(6, size=(HEIGHT, WIDTH, 1), dtype=np.uint8)
            file.mux(track.encode(av.VideoFrame.from_ndarray(np.minimum(view, 250) + grain)))
        file.mux(track.encode(None))


def listing(scale=1.0):
    files = max(round(_FILES * min(scale, 1)), 1)

    def write(folder, rng):
        for at in range(files):
            film(folder / f"{at}.mp4", rng, RATE * SECONDS)
        lines = (json.dumps({"video": f"{at % files}.mp4"}) + "\n" for at in range(CLIPS))
        (folder / "clips.jsonl").write_text("".join(lines))

    return made("video", scale, write) / "clips.jsonl"


def spec(scale=1.0):
    decode = {"field": "video", "frames": FRAMES, "clip": "random", "resize": [SIDE, SIDE]}
    return {
        "stages": {
            "clips": {"type": "jsonl", "path": str(listing(scale)), "shuffle": True},
            "frames": {"type": "decode", "input": "clips", **decode},
            "batches": {"type": "batch", "input": "frames", "size": BATCH},
        }
    }


class Clips(Dataset):
    def __init__(self, path):
        lines = path.read_text().splitlines()
        self.paths = [path.parent / json.loads(line)["video"] for line in lines]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, at):
        with av.open(self.paths[at]) as file:
            track = file.streams.video[0]
            track.thread_count = 1
            start = random.randint(0, track.frames - FRAMES)
            frames = [
                frame.to_ndarray(width=SIDE, height=SIDE, format="rgb24", threads=1)
                for frame in islice(file.decode(track), start, start + FRAMES)
            ]
        video = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
        return {"video": video, "video_length": len(frames)}


def baseline(scale=1.0):
    """PyAV, decoding from the start, in one of a DataLoader's processes for each core."""
    from feedline.util.cpus import usable_cpus

    workers = {"num_workers": usable_cpus(), "multiprocessing_context": "fork"}
    clips = Clips(listing(scale))
    return epochs(DataLoader(clips, BATCH, shuffle=True, persistent_workers=True, **workers))


def count(batch):
    return len(batch["video"])


def measure(settings):
    found = race(spec(settings.scale), baseline(settings.scale), count, settings, seconds=5)
    return [row("video", UNIT, "PyAV on every core", found, least=1.5)]
