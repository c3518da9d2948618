"""Small images, recordings and videos, and specs that decode them."""

import io
import tarfile
import wave
from fractions import Fraction

import numpy as np
import torch
from PIL import Image
from support.helpers import chain

import feedline


def decode(field, **options):
    return {"type": "decode", "field": field, **options}


def tar(folder, name, *values, **options):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for at, value in enumerate(values):
            member = tarfile.TarInfo(f"{at}.{name}")
            member.size = len(value)
            archive.addfile(member, io.BytesIO(value))
    return {"type": "webdataset", "path": str(folder / "a.tar"), **options}


def one(folder, name, value, **options):
    (sample,) = feedline.load(chain(tar(folder, name, value), decode(name, **options)))
    return sample[name]


def photo(width, height):
    """A smooth picture in which red tells the column, and green the line."""
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.dstack([x, y, 128 + 100 * np.sin(x / 20)]).astype(np.uint8))


def saved(image, kind="PNG", **options):
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def pixels(image):
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def distance(one, other):
    assert one.shape == other.shape and one.dtype == torch.uint8
    return (one.float() - other.float()).abs()


def npy(value):
    np.save(out := io.BytesIO(), value)
    return out.getvalue()


def wav(frames, rate=8000):
    with wave.open(out := io.BytesIO(), "wb") as sound:
        sound.setparams((frames.shape[1], 2, rate, 0, "NONE", ""))
        sound.writeframes(frames.astype("<i2").tobytes())
    return out.getvalue()


class Pipe:
    """An output that cannot seek, so that a writer leaves its sizes open."""

    def __init__(self, out):
        self.write = out.write


def recorded(samples, rate, container, codec, pipe=False, bit_rate=None, **options):
    """Return mono samples as FFmpeg writes them."""
    import av

    out = io.BytesIO()
    with av.open(Pipe(out) if pipe else out, "w", format=container, options=options) as file:
        track = file.add_stream(codec, rate=rate, layout="mono")
        track.codec_context.bit_rate = bit_rate or 0
        frame = av.AudioFrame.from_ndarray(samples[None].astype("f4"), "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*track.encode(frame), *track.encode(None)])
    return out.getvalue()


def written(samples, rate, container, codec=None, **options):
    """Return samples as libsndfile writes them."""
    import soundfile

    soundfile.write(out := io.BytesIO(), samples, rate, codec, format=container, **options)
    return out.getvalue()


def numbered_frame(number, size=(32, 48)):
    """A picture whose eight stripes spell a number, under a red band that marks the top."""
    bits = (number >> np.arange(8) & 1).repeat(size[1] // 8) * 255
    frame = np.broadcast_to(bits[:, None], (*size, 3)).astype(np.uint8, order="C")
    frame[: size[0] // 4] = 255, 0, 0
    return frame


def numbers(frames):
    """Read the numbers back from upright frames of any size."""
    height, width = frames.shape[2:]
    stripes = frames[:, 0, 3 * height // 4, (2 * np.arange(8) + 1) * width // 16]
    return (np.asarray(stripes > 127) @ (1 << np.arange(8))).tolist()


def filmed(count, container="mp4", codec="libx264", times=None, setup=None, pipe=False, **options):
    """Return numbered frames as a video: 25 a second, or at `times`, in milliseconds."""
    import av

    out = io.BytesIO()
    with av.open(Pipe(out) if pipe else out, "w", format=container) as file:
        options = {"g": "12", "bf": "2", "sc_threshold": "0", "threads": "1", **options}
        track = file.add_stream(codec, rate=25, options=options)
        track.codec_context.width, track.codec_context.height = 48, 32
        track.codec_context.time_base = tick = Fraction(1, 1000 if times else 25)
        if setup:
            setup(track)
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number))
            frame.pts, frame.time_base = times[number] if times else number, tick
            file.mux(track.encode(frame))
        file.mux(track.encode(None))
    return out.getvalue()
