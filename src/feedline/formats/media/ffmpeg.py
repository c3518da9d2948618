"""Open a file with FFmpeg, through PyAV, so that it can read that file and nothing else."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from feedline.data.offsets import Array
from feedline.errors import DataError

# Formats that hold their own content. Playlists, such as HLS, DASH and concat, name other files.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,gif,h264,hevc,ivf,matroska,mov,mp3,"
    "mpeg,mpegts,mxf,nistsphere,nut,ogg,shn,tta,w64,wav,wv,yuv4mpegpipe"
)
Blocks = Generator[tuple[Array, int], None, None]
"""Samples, in blocks of time by channels, each with its rate."""

_CLOSED = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}


@contextmanager
def opened(stream: IO[bytes], kind: str, **options: str) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its main stream of a kind: "audio" or "video".

    `options` are for the decoder.
    """
    try:
        import av
    except ImportError as error:
        message = f'this {kind} needs PyAV: pip install "feedline[{kind}]"'
        raise DataError(message, transient=True) from error
    stream.seek(0)
    # PyAV 18 fails on a tag that is not UTF-8 unless told otherwise. Later ones take no such word.
    tags: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__[:3] == "18." else {}
    try:
        with av.open(_Reader(stream), "r", options={**_CLOSED, **options}, **tags) as container:
            tracks = getattr(container.streams, kind)
            # An album's cover counts as video.
            tracks = [t for t in tracks if not t.disposition & av.stream.Disposition.attached_pic]
            if not tracks or tracks[0].codec_context is None:
                raise DataError(f"the file has no {kind} that can be decoded")
            # The loader's own threads keep the cores busy.
            tracks[0].codec_context.thread_count = 1
            tracks[0].codec_context.options = options
            yield container, tracks[0]
    except av.FFmpegError as error:
        raise DataError(f"the {kind} cannot be decoded: {error.strerror}") from None


class _Reader:
    """A stream with no name, so that its content alone decides the format."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.read, self.tell = stream, stream.read, stream.tell

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._stream.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            # A damaged header named the place. FFmpeg knows what to do with a failure.
            return -1


def sound(stream: IO[bytes]) -> Blocks:
    """Yield a file's samples, from its start, at the rate and channels of its first frame."""
    with opened(stream, "audio") as (container, track):
        listed, count, rate = listed_seconds(container, track), 0, 0
        for block in _as_floats(container.decode(track)):
            rate, width = block.sample_rate, block.layout.nb_channels
            samples = np.frombuffer(block.planes[0], np.float32, block.samples * width)
            # An MP4 file states where its sound ends, inside the last frame.
            left = round(listed * rate) - count
            samples = samples.reshape(-1, width)[: left if left > 0 else None]
            count += len(samples)
            yield samples, rate
        if not rate:
            raise DataError("the audio cannot be decoded: it holds no samples")
        if container.format.name == "flac" and count < (track.duration or 0):
            raise DataError(f"the audio is cut short: it has {count} of {track.duration} frames")


def _as_floats(frames: Iterator[Any]) -> Iterator[Any]:
    import av

    first = resampler = given = None
    for frame in frames:
        first = first or frame
        if (form := (frame.sample_rate, frame.layout.name, frame.format.name)) != given:
            yield from resampler.resample(None) if resampler else ()
            resampler, given = av.AudioResampler("flt", first.layout, first.sample_rate), form
        yield from resampler.resample(frame) if resampler else ()
    yield from resampler.resample(None) if resampler else ()


def listed_seconds(container: Any, track: Any) -> float:
    """Return the length of a stream of an MP4 file, whose header lists every frame; else 0."""
    if container.format.name.startswith("mov") and track.frames and track.duration:
        return float(track.duration * track.time_base)
    return 0.0
