"""Step through the frames of an MP3 file."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from feedline.kernels.jit import Ints, kernel


@kernel("UniTuple(i8, 3)(Array(u1, 1, 'C', readonly=True), i8, i8[::1])")
def run_of_frames(content: NDArray[np.uint8], at: int, sizes: Ints) -> tuple[int, int, int]:
    """Return where the frames from `at` end, how many they are, and the size of the last.

    `sizes` is by the second and third byte of a header, and 0 where those are not valid.
    """
    count = last = 0
    while at + 3 <= len(content) and content[at] == 0xFF:
        size = sizes[np.int64(content[at + 1]) << 8 | np.int64(content[at + 2])]
        if not size:
            break
        at, count, last = at + size, count + 1, size
    return at, count, last
