"""The one type that flows between stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from feedline.data import offsets
from feedline.data.offsets import Array, Ints, Mask

Level = Literal["samples", "rows", "batches"]

# The words of a reference. The first holds the source, then its visit, then the SEEN bit.
ORIGIN, ROW, START, LENGTH = range(4)
SEEN = 1 << 62
WHOLE = -1
HELD = "held"
"""The extra that holds what a source cannot read again by row number alone."""


class Saved:
    """In place of what was held, after a resume: where it is, as its `saved(row)` said."""

    def __init__(self, where: Any) -> None:
        self.where = where
        self.found: Any = None

    def saved(self, row: int) -> Any:
        return self.where


class Chunk:
    """Some items of a stream: samples, packed rows or batches, as references to source rows.

    A reference is a source, a visit to it, a row, and the span of that row's tokens that is meant.
    `packs` groups references into packed rows, and `batches` groups rows into batches; the items
    are the outermost groups. A chunk is never changed once made.
    """

    __slots__ = ("batches", "extras", "packs", "refs")

    def __init__(
        self,
        refs: Ints,
        packs: Ints | None = None,
        batches: Ints | None = None,
        extras: Mapping[str, Array] | None = None,
    ) -> None:
        self.refs = refs
        self.packs = packs
        self.batches = batches
        self.extras = extras or {}
        """Arrays that travel with the references, such as samples that cannot be read twice."""

    @classmethod
    def of(cls, source: int, rows: Ints, visit: int = 0) -> Chunk:
        """Make a chunk of whole samples."""
        from feedline.kernels.references import whole_samples

        return cls(whole_samples(source | (visit % 2**30) << 32, np.asarray(rows, np.int64)))

    @classmethod
    def empty(cls) -> Chunk:
        return cls(np.empty((0, 4), np.int64))

    @classmethod
    def concat(cls, chunks: Sequence[Chunk]) -> Chunk:
        filled = [chunk for chunk in chunks if len(chunk.refs)]
        if len(filled) < 2:
            return filled[0] if filled else cls.empty()
        kinds = {name: array.dtype for chunk in filled for name, array in chunk.extras.items()}
        return cls(
            np.concatenate([chunk.refs for chunk in filled]),
            offsets.join([c.packs for c in filled], [len(c.refs) for c in filled]),
            offsets.join([c.batches for c in filled], [c.row_count for c in filled]),
            {
                name: np.concatenate(
                    [c.extras.get(name, np.zeros(len(c.refs), kind)) for c in filled]
                )
                for name, kind in kinds.items()
            },
        )

    @classmethod
    def woven(cls, parts: Mapping[int, Chunk], picks: Ints) -> Chunk:
        """Take each next item from the part that `picks` names. It names each item once."""
        from feedline.kernels.grouping import ranks
        from feedline.kernels.memory import interleave

        chunks = [parts[at] for at in sorted(parts)]
        if len(chunks) == 1:
            return chunks[0]
        if any(c.extras or c.bounds is not None or not c.refs.flags.c_contiguous for c in chunks):
            return cls.concat(chunks).take(ranks(picks, np.bincount(picks)))
        addresses = np.zeros(max(parts) + 1, np.int64)
        addresses[list(parts)] = [each.refs.ctypes.data for each in parts.values()]
        return cls(interleave(addresses, picks))

    @property
    def source(self) -> Ints:
        """For each reference, the index of its source in `loader.sources`."""
        return self.refs[:, ORIGIN] & 0xFFFFFFFF

    @property
    def visit(self) -> Ints:
        """For each reference, a number for its epoch and pass, to seed random transforms with."""
        return (self.refs[:, ORIGIN] >> 32) & (2**30 - 1)

    @property
    def row(self) -> Ints:
        return self.refs[:, ROW]

    @property
    def opens(self) -> Mask:
        """Which references begin their sample. A sample cut into spans counts once, there."""
        return (self.refs[:, ORIGIN] < SEEN) & (self.refs[:, START] == 0)  # type: ignore[no-any-return]

    @property
    def row_count(self) -> int:
        return len(self.refs) if self.packs is None else len(self.packs) - 1

    @property
    def bounds(self) -> Ints | None:
        """The offsets of the items among the references; None for samples."""
        if self.batches is None or self.packs is None:
            return self.packs if self.batches is None else self.batches
        return self.packs[self.batches]

    def __len__(self) -> int:
        return self.row_count if self.batches is None else len(self.batches) - 1

    def __deepcopy__(self, memo: Any) -> Chunk:
        return self

    def __getitem__(self, items: slice) -> Chunk:
        start, stop, step = items.indices(len(self))
        if step != 1:
            return self.take(np.arange(start, stop, step))
        stop = max(start, stop)
        levels: list[Ints | None] = []
        for level in (self.batches, self.packs):
            if level is not None:
                level = level[start : stop + 1]
                start, stop = int(level[0]), int(level[-1])
                level = level - start
            levels.append(level)
        extras = {name: array[start:stop] for name, array in self.extras.items()}
        return Chunk(self.refs[start:stop], levels[1], levels[0], extras)

    def take(self, items: Ints) -> Chunk:
        """Return the items at these positions, in this order; or those that a mask marks."""
        packs, batches, items = self.packs, self.batches, np.asarray(items)
        if items.ndim != 1:
            raise ValueError(f"take needs a sequence of positions, not the shape {items.shape}")
        grouped = packs is not None or batches is not None
        if items.dtype != np.int64 or (grouped and items.min(initial=0) < 0):
            # NumPy's indexing checks a mask's length, and counts negative places from the end.
            items = np.arange(len(self))[items if len(items) else []]
        if batches is not None:
            batches, items = offsets.take(batches, items)
        if packs is not None:
            packs, items = offsets.take(packs, items)
        extras = {name: array[items] for name, array in self.extras.items()}
        return Chunk(self.refs.take(items, axis=0), packs, batches, extras)

    def select(self, keep: Mask) -> Chunk:
        """Keep only some references, in their groups. Groups left empty go."""
        levels: list[Ints | None] = []
        kept = keep
        for level in (self.packs, self.batches):
            if level is not None:
                counts = offsets.sums(kept, level)
                kept = counts > 0
                level = offsets.from_sizes(counts[kept])
            levels.append(level)
        extras = {name: array[keep] for name, array in self.extras.items()}
        return Chunk(self.refs[keep], levels[0], levels[1], extras)

    def batched(self, batches: Ints) -> Chunk:
        """Group the items into batches at these offsets, which rise from 0 to `len(self)`.

        Empty batches are left out. To give only some of the items, `take` those first.
        """
        if self.batches is not None:
            raise ValueError('these items are batches already: set accepts = ("samples", "rows")')
        given, count = np.asarray(batches), len(self)
        bounds = given.astype(np.int64, copy=False).ravel()
        sizes = offsets.sizes(bounds)
        ends = [*bounds[:1], *bounds[-1:]]
        if ends != [0, count] or sizes.min(initial=0) < 0 or not np.array_equal(bounds, given):
            raise ValueError(
                f"the offsets of batches must be whole numbers that rise from 0 to {count}, the "
                f"number of items, but they are {np.array2string(given, threshold=8)}"
            )
        bounds = bounds if sizes.all() else np.unique(bounds)
        return Chunk(self.refs, self.packs, bounds, self.extras)

    def lowered(self, level: Level) -> Chunk:
        """Undo the grouping above `level`."""
        if level == "batches" or (self.batches is None and (level == "rows" or self.packs is None)):
            return self
        return Chunk(self.refs, self.packs if level == "rows" else None, None, self.extras)

    def spans(self, refs: Ints, start: Ints, length: Ints) -> Chunk:
        """Return spans of these references, with `start` counted from where each begins now."""
        cut = self.lowered("samples").take(refs)
        cut.refs[:, START] += start
        cut.refs[:, LENGTH] = length
        return cut

    def revisited(self, laps: Ints) -> Chunk:
        """Give each repeated item, on a lap above 0, a visit and so random draws of its own."""
        if (bounds := self.bounds) is not None:
            laps = np.repeat(laps, offsets.sizes(bounds))
        refs, visit = self.refs.copy(), self.visit
        # The stride is odd and large, so that laps meet neither each other nor the next passes.
        refs[:, ORIGIN] += ((visit + laps * 405_113_213) % 2**30 - visit) << 32
        return Chunk(refs, self.packs, self.batches, self.extras)

    def with_extra(self, name: str, values: Array) -> Chunk:
        return Chunk(self.refs, self.packs, self.batches, {**self.extras, name: values})

    def totals(self, values: Array) -> Array:
        """Add up one number for each reference into one for each item."""
        return offsets.sums(values, self.bounds)

    def firsts(self, values: Array) -> Array:
        """Pick, from one value for each reference, that of each item's first."""
        bounds = self.bounds
        return values if bounds is None else values[bounds[:-1]]
