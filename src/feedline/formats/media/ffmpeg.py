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
    try:
        with av.open(
            _Reader(stream), "r", options={**_CLOSED, **options}, metadata_errors="ignore"
        ) as container:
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
    """Yield a file's samples, from its start."""
    with opened(stream, "audio") as (container, track):
        import av

        resampler, first, given, count, stated = None, None, None, 0, _stated(container, track)
        for frame in container.decode(track):
            first = first or frame
            rate, form = (
                first.sample_rate,
                (frame.sample_rate, frame.layout.name, frame.format.name),
            )
            blocks = []
            if form != given:
                blocks = resampler.resample(None) if resampler else []
                resampler, given = av.AudioResampler("flt", first.layout, rate), form
            assert resampler
            for block in (*blocks, *resampler.resample(frame)):
                samples = np.frombuffer(block.planes[0], np.float32)
                width = block.layout.nb_channels
                samples = samples[: block.samples * width].reshape(-1, width)
                # An MP4 file states where its sound ends, inside the last frame.
                if container.format.name.startswith("mov") and stated:
                    left = round(stated * rate) - count
                    samples = samples[:left] if 0 < left < len(samples) else samples
                count += len(samples)
                yield samples, rate
        if first is None:
            raise DataError("the audio cannot be decoded: it holds no samples")
        if container.format.name == "flac" and count < round(stated * first.sample_rate):
            raise DataError(f"the audio is cut short: it ends after {count:,} frames")


def stated_seconds(stream: IO[bytes]) -> float:
    """Return the length of the sound of an MP4 file, which lists its frames; else 0."""
    with opened(stream, "audio") as (container, track):
        return _stated(container, track) if container.format.name.startswith("mov") else 0.0


def _stated(container: Any, track: Any) -> float:
    """Return the seconds that the header gives. A file in fragments has no such header."""
    if not track.duration or (container.format.name.startswith("mov") and not track.frames):
        return 0.0
    return float(track.duration * track.time_base)
