"""Decode a clip of a video, and no more frames than that takes.

Packets are cheap to read and carry their frames' times, so the clip is chosen among them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from feedline.data.offsets import Array, Ints
from feedline.errors import DataError
from feedline.formats.media import ffmpeg, framing, images, ogg
from feedline.formats.media.geometry import TURNS, Cut, Recipe, Size
from feedline.formats.media.segment import Segment

MOST_VALUES = 1 << 30
"""Frames times channels times pixels, in the result."""
MOST_BYTES = 1 << 30
"""Of the packets that are held at a time."""

# Of a larger file, only the packets around the clip are read.
_SMALL = 4 << 20
_LARGE_SIDE = 240
# Frames are stored out of order, by up to this many places.
_REORDER = 17
# Matroska rounds times to milliseconds.
_SLACK = 0.0011
# Codecs in which a frame that no other refers to can safely be passed over.
_SKIPPING = ("h264", "mpeg2video")
# The signs of a display matrix, and the same turn as EXIF numbers it.
_MATRICES = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


@dataclass(frozen=True)
class Clip:
    frames: int
    fps: float | None
    """None takes frames as they follow each other."""
    random: bool
    within: Segment = field(default_factory=Segment)


class Video(NamedTuple):
    frames: Array
    """uint8, as frames by channels by height by width."""
    length: int
    """How many of them are not repeats of the last."""


def decode(stream: IO[bytes], clip: Clip, recipe: Recipe, rng: np.random.Generator | None) -> Video:
    clip.within.check()
    size, place = _checked(stream), rng.random() if rng and clip.random else None
    with _opened(stream, recipe.max_pixels) as (container, track):
        recipe.check(track.codec_context.height, track.codec_context.width)
        packets, start, origin = None, None, None
        if size > _SMALL and _is_timed(container, track) and (span := _span(container, track)):
            (packets, start), origin = _window(container, track, span, clip, place), span[0]
        line = _Timeline(container, track, packets or list(_packets(container, track)))
        line.narrow(clip.within, origin)
        return _pictures(track, line.decoded(line.choose(clip, place, start)), clip, recipe, rng)


def describe(stream: IO[bytes]) -> tuple[float, Size]:
    """Return the seconds and the upright size. Only the first frame is decoded."""
    _checked(stream)
    with _opened(stream, 1 << 27) as (container, track):
        # Only MP4 lists its frames. Other headers give an estimate, or the longest stream's length.
        stated, size, times = ffmpeg.listed_seconds(container, track), None, []
        for packet in container.demux(track):
            if not size and (frames := packet.decode()):
                size = _upright(track, frames[0])[0]
            if size and stated:
                break
            times += [(packet.pts, packet.duration)] * bool(packet.size)
        if not size:
            raise DataError("the video has no frames")
        return stated or _length(container, track, times), size


def _length(container: Any, track: Any, times: list[tuple[int | None, int | None]]) -> float:
    known = [(pts, duration or 0) for pts, duration in times if pts is not None]
    if len(known) < len(times) or not known or not _is_timed(container, track):
        return len(times) / _rate(track)
    last, duration = max(known)
    return float((last - min(known)[0]) * track.time_base) + _shown_for(track, duration)


def _checked(stream: IO[bytes]) -> int:
    data = framing.Bytes(stream)
    if data.head[:4] == b"OggS":
        ogg.check(data, False)
    framing.check(data)
    return data.size


def _opened(stream: IO[bytes], max_pixels: int) -> Any:
    # FFmpeg counts the padding of its own buffers, so this is a backstop to `Recipe.check`.
    return ffmpeg.opened(stream, "video", max_pixels=str(2 * max_pixels + (1 << 20)))


def _rate(track: Any) -> float:
    return float(track.average_rate or track.guessed_rate or 25)


def _shown_for(track: Any, duration: int | None) -> float:
    return float(duration * track.time_base) if duration else 1 / _rate(track)


def _is_timed(container: Any, track: Any) -> bool:
    """AVI has no times of its own for frames that are stored out of order."""
    return not (container.format.name == "avi" and track.codec_context.has_b_frames)


def _span(container: Any, track: Any) -> tuple[float, float] | None:
    """Return the first time and the length, in seconds, as far as the header tells."""
    length = track.duration * track.time_base if track.duration else (container.duration or 0) / 1e6
    if track.start_time is None or length <= 0:
        return None
    return float(track.start_time * track.time_base), float(length)


def _packets(container: Any, track: Any) -> Iterator[Any]:
    """Yield packets from the next key frame on."""
    size = 0
    for packet in container.demux(track):
        if packet.size and (size or packet.is_keyframe):
            if (size := size + packet.size + 256) > MOST_BYTES:
                raise DataError(
                    f"the clip takes over {MOST_BYTES >> 30} GiB of the file, the limit"
                )
            yield packet


def _window(
    container: Any, track: Any, span: tuple[float, float], clip: Clip, place: float | None
) -> tuple[list[Any], float]:
    """Return the packets around the clip, and when it should start."""
    (first, length), tick, step = span, float(track.time_base), 1 / _rate(track)
    reach = (clip.frames - 1) / clip.fps if clip.fps else (clip.frames - 1) * step
    low, high = clip.within.bounds(first)
    low, high = min(low, first + length), min(high, first + length)
    room = max(high - low - reach - step, 0)
    start = low + (room / 2 if place is None else place * (room + step))
    back = 0.0
    while True:
        # AVI refuses a time before 0.
        container.seek(round(max(start - back, min(first, 0)) / tick), stream=track)
        packets: list[Any] = []
        after, beyond, ended = 0, 0, True
        for packet in _packets(container, track):
            time = packet.pts * tick if packet.pts is not None else start
            if not packets and time > start + _SLACK and start - back >= first:
                break
            packets.append(packet)
            after += time >= start
            beyond += time > start + reach if clip.fps else after > clip.frames
            if beyond > _REORDER:
                ended = False
                break
        # A seek may land too late. And where the video ends early, the clip must start earlier.
        times = [packet.pts * tick for packet in packets if packet.pts is not None] or [start]
        enough = max(times) - times[0] >= reach if clip.fps else len(packets) >= clip.frames
        if (packets and (enough or not ended)) or start - back < first:
            return packets, start
        back = 2 * back + 1


class _Timeline:
    """Packets in the order of the file, and the times of their frames in the order of showing."""

    def __init__(self, container: Any, track: Any, packets: list[Any]) -> None:
        self.track, self.packets = track, packets
        stamps = [packet.pts for packet in packets]
        self.timed = None not in stamps and _is_timed(container, track)
        self.stamps = np.array(stamps if self.timed else range(len(packets)), np.int64)
        # Edit lists hide some frames, and some refer to what came before the first packet.
        hidden = np.array([packet.is_discard for packet in packets], bool)
        order = np.argsort(self.stamps, kind="stable")
        self.order: Ints = order[~(hidden | (self.stamps < self.stamps[:1]))[order]]
        if not len(self.order):
            raise DataError("the video has no frames")
        tick = float(track.time_base) if self.timed else 1 / _rate(track)
        self.times = self.stamps[self.order] * tick
        last = packets[self.order[-1]].duration if self.timed else None
        self.end = self.times[-1] + _shown_for(track, last)

    def narrow(self, within: Segment, origin: float | None) -> None:
        """Keep the frames that are on screen during a segment. `origin` is the file's start."""
        if not within.offset and within.duration is None:
            return
        origin = self.times[0] if origin is None else origin
        low, high = within.bounds(origin)
        if low >= self.end - _SLACK:
            end = f"{self.end - origin:g}"
            raise DataError(f"its offset, {within.offset:g} s, is past the video's end, {end} s")
        first = max(int(self._shown_at(low)), 0)
        kept = slice(first, max(int(np.searchsorted(self.times, high - _SLACK)), first + 1))
        self.order, self.times, self.end = self.order[kept], self.times[kept], min(self.end, high)

    def choose(self, clip: Clip, place: float | None, start: float | None) -> Ints:
        """Return the packets of the clip's frames. There are fewer for a short video."""
        times, steps = self.times, np.arange(clip.frames)
        if clip.fps:
            room = self.end - times[0] - steps[-1] / clip.fps - _SLACK
            last = max(int(np.searchsorted(times, times[0] + room)) - 1, 0)
            middle = (times[0] + times[last]) / 2
            if start is None:
                start = middle if place is None else times[0] + place * room
        else:
            last = max(len(times) - clip.frames, 0)
            if start is None:
                start = times[last // 2 if place is None else int(place * (last + 1))]
        first = int(np.clip(self._shown_at(start), 0, last))
        if not clip.fps:
            return self.order[first : first + clip.frames]
        wanted = times[first] + steps / clip.fps
        return self.order[self._shown_at(wanted[(wanted < self.end - _SLACK) | (steps == 0)])]

    def decoded(self, chosen: Ints) -> Iterator[Any]:
        """Yield a frame for each chosen packet. A packet with none is shown as the one before."""
        wanted, at, before = self.stamps[chosen].tolist(), 0, None
        for number, frame in enumerate(self._frames(chosen)):
            stamp = frame.pts if self.timed and frame.pts is not None else number
            while at < len(wanted) and wanted[at] <= stamp:
                yield frame if wanted[at] == stamp or before is None else before
                at += 1
            if at == len(wanted):
                return
            before = frame
        if not at and before is not None:
            yield before

    def _frames(self, chosen: Ints) -> Iterator[Any]:
        """Decode from the key frame before each chosen packet up to it, and nothing between."""
        codec, packets, wanted = self.track.codec_context, self.packets, set(chosen.tolist())
        needed = np.full(len(packets), not self.timed)
        keys = np.flatnonzero([packet.is_keyframe for packet in packets])
        for at in wanted:
            earlier = keys[(keys <= at) & (self.stamps[keys] <= self.stamps[at])]
            needed[earlier[-1] if len(earlier) else 0 : at + 1] = True
        skipping, following = self.timed and codec.name in _SKIPPING, np.append(needed[1:], False)
        for at in np.flatnonzero(needed).tolist():
            if skipping:
                codec.skip_frame = "DEFAULT" if at in wanted else "NONREF"
            frames = codec.decode(packets[at])
            if not following[at]:
                frames += codec.decode(None)
                codec.flush_buffers()
            for frame in frames:
                if frame.is_corrupt:
                    raise DataError("the video is damaged: a frame cannot be decoded whole")
                yield frame

    def _shown_at(self, time: Any) -> Ints:
        return np.asarray(np.searchsorted(self.times, time + _SLACK, "right") - 1)


def _upright(track: Any, frame: Any) -> tuple[Size, int]:
    """Return the size at which a frame is meant to be seen, and its turn."""
    turn = 1
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
        turn = _MATRICES.get(tuple(np.rint(corner / max(abs(corner).max(), 1)).tolist()), 1)
    size = frame.height, max(round(frame.width * (track.sample_aspect_ratio or 1)), 1)
    return size[::-1] if turn >= 5 else size, turn


def _form(cut: Cut, turn: int, channels: int) -> dict[str, Any]:
    """Return what FFmpeg is to convert a frame to. Large frames it resizes in the same pass."""
    form: dict[str, Any] = {"format": "gray" if channels == 1 else "rgba"}
    if not cut.box and min(cut.whole) >= _LARGE_SIDE:
        form["height"], form["width"] = cut.size[::-1] if turn >= 5 else cut.size
    return form


def _pictures(
    track: Any, frames: Iterator[Any], clip: Clip, recipe: Recipe, rng: np.random.Generator | None
) -> Video:
    from av.video.reformatter import VideoReformatter

    converter, scale = VideoReformatter(), partial(images.scaled, channels=recipe.channels)
    out, count, before = np.empty(0, np.uint8), 0, None
    for frame in frames:
        recipe.check(frame.height, frame.width)
        if not count:
            whole, turn = _upright(track, frame)
            cut = recipe.cut(whole, rng)
            shape = clip.frames, recipe.channels, *cut.kept
            if np.prod(shape, dtype=float) > MOST_VALUES:
                raise DataError(
                    f"the clip has over {MOST_VALUES:,} values, which is the limit. Resize it, or "
                    "take fewer frames."
                )
            out, form = np.empty(shape, np.uint8), _form(cut, turn, recipe.channels)
        if frame is before:
            out[count] = out[count - 1]
        else:
            pixels = np.atleast_3d(converter.reformat(frame, **form, threads=1).to_ndarray())
            out[count] = cut.apply(TURNS[turn](pixels), scale)
        count, before = count + 1, frame
    if not count:
        raise DataError("the video is damaged: no frame of the clip can be decoded")
    out[count:] = out[count - 1]
    return Video(out, count)
