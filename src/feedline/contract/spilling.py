"""Keep a window of a whole large input out of each rank's private memory."""

from __future__ import annotations

import tempfile
from contextlib import suppress

import numpy as np

from feedline.contract.windowed import Windowed
from feedline.data.chunk import Chunk
from feedline.data.offsets import Ints
from feedline.plan.step import Step
from feedline.storage.cache import cache_folder

LARGE = 1 << 17
"""Rows of the sources, from which this is worth a file."""


class Spilling(Windowed):
    """Once such a window is arranged, it is mapped from a nameless file in the cache folder."""

    def plan(self, step: Step, count: int) -> Chunk | None:
        stream = self.inputs[0].stream
        rows = sum(self.context.sources[at].rows or 0 for at in self.source_ids)
        if self.window < 2**62 or rows < LARGE or stream.slow:
            return super().plan(step, count)
        # Or the snapshot before the window would keep all of the input's segments too.
        segment, offset = step.input.position
        step.input.position = segment.detached(offset, step.epoch)
        if not (chunk := super().plan(step, count)):
            return chunk
        packs, batches = (
            each if each is None else _mapped(each) for each in (chunk.packs, chunk.batches)
        )
        return Chunk(_mapped(chunk.refs), packs, batches, chunk.extras)


def _mapped(array: Ints) -> Ints:
    # With a cache that is read-only or full, it stays in memory.
    with suppress(OSError), tempfile.TemporaryFile(dir=cache_folder()) as file:
        array.tofile(file)
        # Kernels are compiled for arrays that can be written to.
        return np.asarray(np.memmap(file, array.dtype, "r+", shape=array.shape))
    return array
