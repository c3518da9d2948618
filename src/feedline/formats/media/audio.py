"""Decode some seconds of an audio file."""

from __future__ import annotations

import math
import re
from typing import IO, Any

import numpy as np
import soundfile
import soxr

from feedline.data.offsets import Array
from feedline.errors import DataError

MOST_SAMPLES = 1 << 29

# libsndfile reads a WAV file that was cut short without complaint, but logs it.
_SHORT = re.compile(r"^data\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
# A file that was written to a pipe states a size about this large, for "unknown".
_UNKNOWN = 0x7FFF0000


def decode(
    file: IO[bytes] | str, offset: Any, duration: Any, mono: bool, rate: int | None
) -> tuple[Array, int]:
    """Return float32 samples, time first, and their rate. A duration may reach past the end."""
    for name, value in (("offset", offset), ("duration", duration)):
        if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise DataError(f"its {name} must be a number of seconds, but is {value!r:.50}")
    try:
        with soundfile.SoundFile(file) as sound:
            samples, own = _read(sound, offset or 0, duration, rate), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise DataError(f"the audio cannot be decoded: {error.error_string}") from error
    if mono:
        samples = samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)
    if rate and rate != own:
        samples = soxr.resample(samples, own, rate)
    return samples, rate or own


def _read(sound: Any, offset: float, duration: float | None, rate: int | None) -> Array:
    own, frames = sound.samplerate, sound.frames
    if (short := _SHORT.search(sound.extra_info)) and int(short[2]) + 1 < int(short[1]) < _UNKNOWN:
        raise DataError(f"the audio is cut short: it has {short[2]} of its {short[1]} bytes")
    if (start := round(offset * own)) and start >= frames:
        raise DataError(f"its offset, {offset:g} s, is past the audio's end, {frames / own:g} s")
    count = frames - start if duration is None else min(round(duration * own), frames - start)
    if count * sound.channels * max((rate or own) / own, 1) > MOST_SAMPLES:
        raise DataError(
            f"the audio has over {MOST_SAMPLES:,} samples, which is the limit. Read it in parts, "
            "with offset and duration."
        )
    if start:
        sound.seek(start)
    samples = np.asarray(sound.read(count, "float32", always_2d=True))
    # The length of an MP3 file is only an estimate.
    if len(samples) < count and sound.format != "MP3":
        raise DataError(f"the audio is cut short: it gave {len(samples)} of {count} frames")
    return samples
