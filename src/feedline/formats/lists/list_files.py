"""List files, such as Kaldi's: a line for each entry, read as Arrow arrays of text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.data.offsets import Ints
from feedline.formats import lines
from feedline.storage.files import File

Bad = Callable[[int, str], None]
"""Takes the number of a line that cannot be used, and the cause."""


def read_entries(file: File, encoding: str | None, bad: Bad) -> tuple[Any, Ints]:
    """Return the lines that are not blank, trimmed, and their numbers."""
    import pyarrow as pa
    import pyarrow.compute as pc

    parts, numbers = [pa.array([], pa.large_string())], [np.zeros(0, np.int64)]
    for block in lines.blocks(lines.Text(file, encoding)):
        if (data := block.data) is None:
            bad(block.line, lines.TOO_LONG)
            continue
        if not lines.is_utf8(data) or b"\0" in data:
            listed = data.split(b"\n")
            for at, line in enumerate(listed):
                if not lines.is_utf8(line) or b"\0" in line:
                    bad(block.line + at, lines.NOT_UTF8)
                    listed[at] = b""
            data = b"\n".join(listed)
        found = pc.split_pattern(pa.array([data], pa.large_string()), "\n").flatten()
        found = pc.utf8_trim(found, b" \t\r" + lines.MARK)
        filled = np.flatnonzero(pc.binary_length(found).to_numpy())
        parts.append(found.take(filled))
        numbers.append(filled + block.line)
    return pa.concat_arrays(parts), np.concatenate(numbers)
