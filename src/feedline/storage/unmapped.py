"""Local files beyond the number that can be mapped."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from feedline.data import offsets, pages
from feedline.data.deferred import Read
from feedline.data.offsets import Ints
from feedline.errors import DataError
from feedline.storage.files import File

_THREADS = 16


class Unmapped:
    """Files laid end to end, so that one call reads from any number of them."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._sizes = np.array([file.size for file in files], np.int64)
        self._bounds = offsets.from_sizes(self._sizes)
        self.size = int(self._bounds[-1])
        self.starts = dict(zip(files, self._bounds.tolist(), strict=False))
        paths = [os.fsencode(file.path) + b"\0" for file in files]
        self._paths = np.frombuffer(b"".join(paths), np.uint8)
        self._addresses = self._paths.ctypes.data + offsets.from_sizes(list(map(len, paths)))

    def request(self, starts: Ints, sizes: Ints) -> Read:
        places = offsets.from_sizes(sizes)
        out = np.empty(places[-1], np.uint8)
        starts, places, sizes = starts[sizes > 0], places[:-1][sizes > 0], sizes[sizes > 0]
        at = np.searchsorted(self._bounds, starts, side="right") - 1
        columns = self._addresses[at], self._sizes[at], starts - self._bounds[at], sizes
        pieces = np.stack([*columns, out.ctypes.data + places], axis=1)
        # The first part shows whether the rest will wait for the disk.
        first, *rest = np.array_split(pieces, _THREADS)
        self._read(first, out)
        if pages.waits_for_disk():
            return out, [partial(self._read, each, out) for each in rest]
        self._read(pieces[len(first) :], out)
        return out, ()

    def _read(self, pieces: Ints, owner: object) -> None:
        from feedline.kernels.files import read_pieces

        if (failed := read_pieces(pieces, os.O_RDONLY | os.O_CLOEXEC)) >= 0:
            path, _, start, size, _ = pieces[failed].tolist()
            file = self._files[int(np.searchsorted(self._addresses, path))]
            # This raises the error that says why.
            file.read(start, size)
            raise DataError(f"{file} could not be read. Check that disk.", transient=True)
