from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pydantic

from feedline.contract import Chunk, Count, InputConfig, Layout, Step, Stream, Window, register
from feedline.contract.options import need_key
from feedline.contract.rounded import OnceRounded
from feedline.contract.spilling import Spilling
from feedline.contract.upstream import partition
from feedline.data import offsets
from feedline.data.offsets import Ints


@register("group_batch")
class GroupBatch(Spilling, OnceRounded):
    """Batches that each hold one group, such as a task, in which `key` is a single value.

    It works in rounds. A group's quota is its rows left over those of the smallest unfinished
    group, and each batch comes from a random group with quota left. So small groups last about as
    long as large ones. Rows keep their order within a group. What does not fill a batch waits
    for the next window.
    """

    class Config(InputConfig):
        key: str = pydantic.Field(description="The field that holds the group.")
        size: Count = pydantic.Field(description="Samples in a batch; a group's last may be short.")
        within_file: bool = pydantic.Field(False, description="Keep each batch inside one file.")
        run_length: Count = pydantic.Field(
            1,
            description="Batches in a row from one group. At the world size, all ranks see one "
            "group in each step.",
        )
        window: Window = pydantic.Field(
            "all", description="Samples grouped together. A stream or endless input needs a number."
        )
        drop_last: bool = pydantic.Field(
            False, description="Drop a group's last rows if they do not fill a run of batches."
        )

    kind = "bucketizer"
    accepts = ("samples",)
    regroup = frozenset({"size", "run_length"})
    editable = regroup | {"window", "drop_last"}
    examples = (
        {"key": "label", "size": 3},
        {"key": "label", "size": 2, "run_length": 2},
        {"key": "label", "size": 3, "window": 5, "drop_last": True},
    )

    def describe(self) -> Stream:
        need_key(self, self.config.key, "key")
        stream, blocks = super().describe(), self.inputs[0].stream.blocks
        # Rows keep their order within a group, and so still come from a few files at a time.
        self.context.warnings.pop((self.name, "undoes-blocks"), None)
        return replace(stream, level="batches", size=None, blocks=blocks)

    def asks(self) -> Collection[str]:
        return [self.config.key]

    def layout(self, layout: Layout) -> Layout:
        return replace(layout, single=self.config.key)

    def arrange(self, step: Step, window: Chunk, key: int, last: bool) -> Chunk:
        from feedline.kernels.random import group_rounds

        size, run = self.config.size, self.config.run_length
        carried = len(window) - self.window
        window, groups, counts = self.groups(step, window, self.config.key)
        if not len(window):
            return window
        # A cell is what a batch must stay inside: a group, or a group's rows in one file.
        cells = self._by_file(window, groups) if self.config.within_file else groups
        order = np.argsort(cells, kind="stable")
        if not last or self.config.drop_last:
            order = self._full(step, window, cells, order, None if last else carried)
            if not len(order):
                return Chunk.empty()
            cells, counts = cells[order], np.unique(groups[order], return_counts=True)[1]
        batches = _cut(offsets.from_sizes(np.bincount(cells)), size)
        batches = _fill_runs(batches, offsets.from_sizes(counts), run)
        per_group = np.searchsorted(batches, offsets.from_sizes(counts))
        runs = _cut(per_group, run)
        turns = group_rounds(key, batches[runs], np.searchsorted(runs, per_group))
        # A group with too few rows to fill a run would put all later steps out of line.
        turns = turns[np.argsort(offsets.sizes(runs)[turns] < run, kind="stable")]
        return window.take(order).batched(batches).take(offsets.take(runs, turns)[1])

    def _full(
        self, step: Step, window: Chunk, cells: Ints, order: Ints, carried: int | None
    ) -> Ints:
        """Take out of `order` what waits or is dropped. `carried` is None in the last window."""
        sizes = np.bincount(cells)
        ends, left = np.cumsum(sizes), sizes % (self.config.size * self.config.run_length)
        waits = np.full(len(sizes), carried is not None)
        if carried is not None and self.config.within_file:
            # A file that gave this window nothing may never come again.
            waits = order[ends - 1] >= carried
        spare = offsets.within(offsets.from_sizes(left)) + np.repeat(ends - left, left)
        waiting = np.repeat(waits, left)
        if waiting.any():
            step.state["carry"] = window.take(np.sort(order[spare[waiting]]))
        if not self.config.drop_last:
            return np.delete(order, spare[waiting])
        step.drop("last", window.take(order[spare[~waiting]]))
        return np.delete(order, spare)

    def _by_file(self, window: Chunk, groups: Ints) -> Ints:
        """Number the cells by group, and within a group in the order that their files come up."""
        parts, places = partition(window, window.source)
        files = np.concatenate([self.context.sources[at].files_of(part.row) for at, part in parts])
        files = (files if places is None else files[places]) * len(self.context.sources)
        pairs = (
            np.unique(files + window.source, return_inverse=True)[1] * (groups.max() + 1) + groups
        )
        _, firsts, cells = np.unique(pairs, return_index=True, return_inverse=True)
        return np.argsort(np.lexsort((firsts, groups[firsts])))[cells]


def _cut(bounds: Ints, size: int) -> Ints:
    """Cut each run of `bounds` into pieces of `size`, the last perhaps shorter."""
    pieces = offsets.from_sizes(-(-offsets.sizes(bounds) // size))
    starts = np.repeat(bounds[:-1], offsets.sizes(pieces)) + offsets.within(pieces) * size
    return np.append(starts, bounds[-1])


def _fill_runs(batches: Ints, groups: Ints, run: int) -> Ints:
    """Split each group's last batches until its number of batches is a multiple of `run`."""
    firsts, cuts = np.searchsorted(batches, groups).tolist(), []
    for first, stop in itertools.pairwise(firsts):
        own = batches[max(first, stop - 2 * run) : stop + 1]
        sizes, missing = offsets.sizes(own), (first - stop) % run
        if missing and sizes.sum() >= len(sizes) + missing:
            pieces = np.ones(len(sizes), np.int64)
            for _ in range(missing):
                pieces[len(sizes) - 1 - (sizes / pieces)[::-1].argmax()] += 1
            cuts += [
                a + n * k // m
                for a, n, m in zip(own, sizes, pieces, strict=False)
                for k in range(1, m)
            ]
    return np.union1d(batches, cuts) if cuts else batches
