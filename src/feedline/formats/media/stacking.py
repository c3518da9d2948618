"""Resize colour pictures straight into one array, a few at a time.

A thread queues for the GIL after each call that gives it up. On many cores that queue sets the
pace, so one call resizes, crops, flips and places several pictures.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.data.offsets import Array
from feedline.formats.media.geometry import Cut

# The pixels that wait should still be in the processor's cache.
_MOST_WAITING = 1 << 19


@dataclass(slots=True)
class Unscaled:
    """The box of a cut that adds no border, as pixels of four bytes, channels last."""

    pixels: Array
    cut: Cut

    def array(self) -> Array:
        """Return the three colours of what the cut keeps, channels first."""
        out = np.empty((3, *self.cut.kept), np.uint8)
        stack = Stack(out[None])
        stack.put(0, self)
        stack.filled()
        return out


class Stack:
    def __init__(self, out: Array) -> None:
        self._out, self._waiting = out, 0
        self._jobs: list[tuple[int, ...]] = []
        self._held: list[Array] = []

    def put(self, at: int, value: Any) -> None:
        if not isinstance(value, Unscaled):
            self._out[at] = value
            return
        cut, pixels = value.cut, _in_lines(value.pixels)
        # The kernel checks nothing.
        assert at < len(self._out) and self._out.shape[1:] == (3, *cut.kept)
        source = pixels.ctypes.data, *pixels.shape[:2], pixels.strides[0]
        self._jobs.append((*source, *cut.size, *cut.corner, cut.flipped, at))
        self._held.append(pixels)
        self._waiting += cut.whole[0] * cut.whole[1]
        if self._waiting >= _MOST_WAITING:
            self.filled()

    def filled(self) -> Array:
        """Return the array, with all that was put in it."""
        if self._jobs:
            from feedline.kernels.resizing import resize

            resize(np.array(self._jobs, np.int64), self._out)
            self._jobs, self._held, self._waiting = [], [], 0
        return self._out


def _in_lines(pixels: Array) -> Array:
    """Return pixels that lie side by side, two or more to a line, since they are read in pairs."""
    assert pixels.size and (pixels.shape[2], pixels.strides[2]) == (4, 1)
    if pixels.shape[1] == 1:
        return pixels.repeat(2, axis=1)
    if pixels.strides[1] == 4:
        return pixels
    # Copied a pixel at a time, not a byte.
    return np.ascontiguousarray(pixels.view(np.uint32)).view(np.uint8)
