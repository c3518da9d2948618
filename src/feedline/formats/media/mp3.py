"""Count an MP3 file's frames, since its header may be absent or wrong."""

from __future__ import annotations

import re
from functools import cache

import numpy as np

from feedline.data.offsets import Ints
from feedline.formats.media.framing import PLAIN, Bytes, CutShort, Framing, id3_size

# Kilobits a second, by whether it is MPEG-1, and by layer.
_RATES = {
    (True, 1): range(32, 449, 32),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_START = re.compile(rb"\xff[\xe2-\xff][\x10-\xeb]|ID3[\2-\4]\0")
_MOST_TRIES = 100_000


@cache
def _headers() -> tuple[Ints, Ints]:
    """Return the bytes, and the samples, of a frame, by the second and third byte of its header."""
    sizes, samples = np.zeros((2, 1 << 16), np.int64)
    for code in range(0xE000, 0x10000):
        version, layer, speed, base = code >> 11 & 3, 4 - (code >> 9 & 3), code >> 4 & 15, code >> 2
        if version == 1 or layer == 4 or speed in (0, 15) or base & 3 == 3:
            continue
        first = version == 3
        rate = (44100, 48000, 32000)[base & 3] >> (2, 0, 1, 0)[version]
        bits = 1000 * _RATES[first, layer if first else min(layer, 2)][speed - 1]
        samples[code] = 384 if layer == 1 else 1152 if first or layer == 2 else 576
        slot = 4 if layer == 1 else 1
        sizes[code] = (samples[code] // 8 // slot * bits // rate + (code >> 1 & 1)) * slot
    return sizes, samples


def check(data: Bytes, claimed: int, thorough: bool) -> Framing:
    """Compare the frames with the `claimed` length. Unless `thorough`, a fitting header will do."""
    start = data.after_tags()
    stated, size = _stated(data.read(start, 64))
    # The rest would be an ID3v1 tag.
    if not thorough and stated and data.size - start - size in (0, 128):
        return PLAIN
    content = data.read(0, data.size)
    runs, count, broken = _walk(content, start)
    if not runs:
        return PLAIN
    first = content[runs[0][0] : runs[0][0] + 64]
    (stated, size), each = _stated(first), int(_headers()[1][int.from_bytes(first[1:3])])
    # Encoders differ on whether they count the header's own frame.
    if stated and stated <= count <= stated + 1:
        return PLAIN
    if count < stated and not 0 < size <= sum(end - start for start, end in runs):
        raise CutShort(f"the audio is cut short: it has {count:,} of its {stated:,} MP3 frames")
    if broken:
        raise CutShort("the audio is cut short: its last MP3 frame is not whole")
    if count < stated:
        return Framing(max(claimed - (stated + 1 - count) * each, 0))
    if not stated and count * each <= claimed:
        return Framing(count * each)
    return Framing(None if stated else count * each, misread=True, runs=tuple(runs))


def _stated(frame: bytes) -> tuple[int, int]:
    """Return the frames and bytes that a Xing header gives, or 0."""
    if not (found := re.search(rb"(?s)(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", frame[13:])):
        return 0, 0
    flags = found[1][0]
    return int.from_bytes(found[2]) * (flags & 1), int.from_bytes(found[3]) * (flags & 3 == 3)


def _walk(content: bytes, at: int) -> tuple[list[tuple[int, int]], int, bool]:
    """Return the runs of frames, how many those are, and whether the file ends inside one."""
    from feedline.kernels.frames import run_of_frames

    runs: list[tuple[int, int]] = []
    count, end = 0, len(content)
    for _ in range(_MOST_TRIES):
        if not (found := _START.search(content, at)):
            break
        start = at = found.start()
        if tag := id3_size(content[at : at + 10]):
            at += tag
            continue
        at, frames, last = run_of_frames(np.frombuffer(content, np.uint8), at, _headers()[0])
        # A cover picture may hold what looks like a header or two.
        if frames < 3 and not (frames and at == end and not runs):
            at = start + 1
        elif at > end:
            # A file that was given a tag at its end was published as it is.
            return [*runs, (start, at - last)], count + frames - 1, content[-128:-125] != b"TAG"
        else:
            runs.append((start, at))
            count += frames
            if 0 < end - at < 3 and content[at] == 0xFF:
                return runs, count, True
    return runs, count, False
