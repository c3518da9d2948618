"""Count a pickle's instructions, hundreds of times sooner than Python can follow them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from feedline.kernels.jit import Ints, kernel


@kernel("i8(Array(u1, 1, 'C', readonly=True), i8, i8[:, ::1], i8)")
def count_instructions(data: NDArray[np.uint8], at: int, layouts: Ints, most: int) -> int:
    """Count from `at` until `most`, the data's end, or an instruction whose layout is negative.

    Each byte's layout tells what follows it: so many bytes, then a size of so many bytes and what
    that counts, then so many lines.
    """
    count = 0
    while count < most and at < len(data):
        fixed, width, lines = layouts[data[at]]
        count += 1
        at += 1 + fixed + width
        if fixed < 0 or at > len(data):
            break
        size = 0
        for back in range(1, width + 1):
            size = min(size << 8 | data[at - back], len(data))
        at += size
        while lines and at < len(data):
            lines -= data[at] == 10
            at += 1
    return count
