"""Count a pickle's instructions without following them.

Measured on a pickle just over the limit: this refuses it in a second, Numba's start included,
where the parser takes 11 s to get there. Only files of over 10 MB come here.
"""

from __future__ import annotations

import pickletools

import numpy as np
from numpy.typing import NDArray

from feedline.kernels.jit import Ints, kernel

_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


def has_more_than(most: int, data: NDArray[np.uint8], start: int) -> bool:
    layouts = np.full((256, 3), -1)
    for each in pickletools.opcodes:
        size = each.arg.n if each.arg else 0
        lines = (size == pickletools.UP_TO_NEWLINE) * (2 if each.name in ("GLOBAL", "INST") else 1)
        if each.name != "STOP":
            layouts[ord(each.code)] = max(size, 0), _WIDTHS.get(size, 0), lines
    return _count(data, start, layouts, most + 1) > most


@kernel("i8(Array(u1, 1, 'C', readonly=True), i8, i8[:, ::1], i8)")
def _count(data: NDArray[np.uint8], at: int, layouts: Ints, most: int) -> int:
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
