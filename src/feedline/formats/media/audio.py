"""Decode some seconds of an audio file: with libsndfile where that reads it whole, else FFmpeg."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import soundfile
import soxr

from feedline.data.offsets import Array
from feedline.data.values import as_array
from feedline.errors import DataError
from feedline.formats.media import ffmpeg, flac, framing, mp3, ogg
from feedline.formats.media.framing import Bytes, Framing
from feedline.formats.media.segment import Segment

MOST_SAMPLES = 1 << 29

# A file up to this size is walked from end to end, even for a few seconds of it.
_SMALL = 1 << 18


@dataclass(frozen=True, slots=True)
class Wanted(Segment):
    channel: int | None = None
    mono: bool = True
    rate: int | None = None

    def span(self, rate: int) -> tuple[int, int]:
        """Return the first frame, and the one after the last."""
        start = round(min((self.offset or 0) * rate, 1 << 61))
        count = 1 << 61 if self.duration is None else round(min(self.duration * rate, 1 << 61))
        return start, start + count

    def check_start(self, frames: int, rate: int) -> None:
        if (start := self.span(rate)[0]) and start >= frames:
            end = f"{frames / rate:g}"
            raise DataError(f"its offset, {self.offset:g} s, is past the audio's end, {end} s")

    def check_size(self, samples: int, rate: int) -> None:
        if samples * max((self.rate or rate) / rate, 1) > MOST_SAMPLES:
            raise DataError(
                f"the audio has over {MOST_SAMPLES:,} samples, which is the limit. Read it in "
                "parts, with offset and duration."
            )


class Sound(NamedTuple):
    samples: Array
    """Float32, time first."""
    rate: int
    unfinished: bool = False
    plain: bool = True
    """Whether libsndfile, taking the header at its word, reads as many samples."""


def decode(stream: IO[bytes], wanted: Wanted) -> Sound:
    wanted.check()
    with _opened(stream, wanted.duration is None) as (data, sound, found):
        if plain := not (sound is None or found.misread or found.runs):
            samples, rate = _read(sound, found, wanted), sound.samplerate
        else:
            samples, rate = _cut(_blocks(data, found), wanted)
    return Sound(*_finished(samples, rate, wanted), found.unfinished, plain)


def from_array(value: Mapping[str, Any], wanted: Wanted) -> Sound:
    """Take Hugging Face's `{array, sampling_rate}`."""
    wanted.check()
    samples, rate = _floats(value), value["sampling_rate"]
    part = _cut((each for each in [(samples, int(rate))]), wanted)
    return Sound(*_finished(*part, wanted), plain=False)


def seconds(stream: IO[bytes]) -> tuple[float, float | None]:
    """Return the length that `decode` would give, and the one that libsndfile claims.

    It decodes only where neither the header nor the framing can tell.
    """
    with _opened(stream, False) as (data, sound, found):
        claimed = None if sound is None else sound.frames / sound.samplerate
        if found.frames is not None:
            return found.frames / sound.samplerate, claimed
        if claimed is not None and not (found.misread or found.runs):
            return claimed, claimed
        if claimed is None and not found.runs:
            with ffmpeg.opened(stream, "audio") as (container, track):
                if listed := ffmpeg.listed_seconds(container, track):
                    return listed, None
        sizes = [(len(block), rate) for block, rate in _blocks(data, found)]
        return sum(size for size, _ in sizes) / sizes[0][1], claimed


@contextmanager
def _opened(stream: IO[bytes], thorough: bool) -> Iterator[tuple[Bytes, Any, Framing]]:
    """Yield the bytes, libsndfile's view of them if it has one, and what their framing shows."""
    data = Bytes(stream)
    thorough = thorough or data.size <= _SMALL
    found = ogg.check(data, thorough) if data.head[:4] == b"OggS" else framing.check(data)
    if (sound := _sound_file(stream)) is None:
        yield data, None, found
        return
    try:
        with sound:
            at = stream.tell()
            # A WAV file may hold MP3 frames too.
            if sound.subtype.startswith("MPEG"):
                found = mp3.check(data, sound.frames, thorough)
            elif sound.format == "FLAC":
                found = flac.check(data, sound.frames)
            stream.seek(at)
            yield data, sound, found
    except soundfile.LibsndfileError as error:
        raise DataError(f"the audio cannot be decoded: {error.error_string}") from error


def _sound_file(stream: IO[bytes]) -> Any:
    stream.seek(0)
    try:
        # By name, libsndfile reads without Python, and knows the formats that have no header.
        return soundfile.SoundFile(stream.name if isinstance(stream, io.FileIO) else stream)
    except soundfile.LibsndfileError:
        return None


def _read(sound: Any, found: Framing, wanted: Wanted) -> Array:
    rate, frames = sound.samplerate, sound.frames if found.frames is None else found.frames
    wanted.check_start(frames, rate)
    start, stop = wanted.span(rate)
    count = min(stop, frames) - start
    wanted.check_size(count * sound.channels, rate)
    if first := start and max(_run_up(sound, found, start), 0):
        sound.seek(first)
    # In one call, since soundfile seeks after each, and that upsets an MP3 decoder.
    samples = np.asarray(sound.read(start - first + count, "float32", always_2d=True))
    samples = samples[start - first :].copy() if first < start else samples
    # An MP3 file's frames were counted, but libsndfile may trim some samples of them.
    if len(samples) < count and not sound.subtype.startswith("MPEG"):
        raise DataError(f"the audio is cut short: it gave {len(samples)} of {count} frames")
    return samples


def _run_up(sound: Any, found: Framing, start: int) -> int:
    """Return where to begin, for the samples from `start` on to be those of a whole decode."""
    kind: str = sound.subtype
    if kind.startswith("MPEG"):
        # A frame may keep its bits in those before it.
        return start - 12 * 1152
    if kind == "OPUS":
        return int(start - 3 * sound.samplerate)
    if kind == "VORBIS":
        # libsndfile lands on the wrong sample inside the last page.
        return int(min(start, sound.frames - found.last_page - 8192))
    return start if sound.seekable() else 0


def _blocks(data: Bytes, found: Framing) -> ffmpeg.Blocks:
    """Yield all of a file that libsndfile cannot read in one go."""
    runs = (data.read(start, end - start) for start, end in found.runs)
    if not found.runs:
        yield from ffmpeg.sound(data.stream)
    elif found.misread:
        yield from ffmpeg.sound(io.BytesIO(b"".join(runs)))
    else:
        shape = None
        for run in runs:
            samples, rate, *_ = decode(io.BytesIO(run), Wanted(mono=False))
            if (shape := shape or (rate, samples.shape[1])) != (rate, samples.shape[1]):
                raise DataError("it chains recordings of different rates or channels. Split it.")
            yield samples, rate


def _cut(blocks: ffmpeg.Blocks, wanted: Wanted) -> tuple[Array, int]:
    """Keep the wanted part. There is no seek: after one, AAC and Opus give other samples."""
    kept, at, size, rate = [], 0, 0, 1
    with closing(blocks):
        for block, rate in blocks:
            start, stop = wanted.span(rate)
            part = block[max(start - at, 0) : stop - at]
            kept.append(part if len(part) else part.copy())
            at, size = at + len(block), size + part.size
            wanted.check_size(size, rate)
            if at >= stop and at > start:
                break
    wanted.check_start(at, rate)
    return np.concatenate(kept), rate


def _floats(value: Mapping[str, Any]) -> Array:
    rate, given = value.get("sampling_rate"), value["array"]
    if not (isinstance(rate, int | float | np.number) and 0 < rate <= 10**7 and rate == int(rate)):
        raise DataError(f"its sampling_rate must be a whole number above 0, but is {rate!r:.50}")
    try:
        samples = as_array(given)
    except ValueError:
        samples = np.asarray(None)
    if samples.dtype.kind not in "if" or samples.ndim not in (1, 2):
        raise DataError(
            "its array must hold numbers, for one channel or for several of equal length"
        )
    if samples.dtype in (np.int16, np.int32):
        samples = samples / -np.iinfo(samples.dtype).min
    elif samples.dtype.kind == "i" and ((samples < -1) | (samples > 1)).any():
        raise DataError("its array holds integers of unknown scale. Store floats from -1 to 1.")
    # Libraries differ on which axis is time. It is the longer.
    if samples.ndim == 2 and (len(samples) < samples.shape[1] or not samples.shape[1]):
        samples = samples.T
    return (samples if samples.ndim == 2 else samples[:, None]).astype(np.float32)


def _finished(samples: Array, rate: int, wanted: Wanted) -> tuple[Array, int]:
    if (channel := wanted.channel) is not None:
        if channel >= samples.shape[1]:
            raise DataError(f"it has no channel {channel}, but {samples.shape[1]}, counted from 0")
        samples = samples[:, [channel]]
    if wanted.mono:
        samples = samples[:, 0] if samples.shape[1] == 1 else samples.mean(axis=1)
    if wanted.rate and wanted.rate != rate:
        samples = soxr.resample(samples, rate, wanted.rate)
    return samples, wanted.rate or rate
