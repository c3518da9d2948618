"""Which files `resident: shard` keeps on the device."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from feedline.batching.delivery import Block
from feedline.contract import Stage
from feedline.contract.order import feeding
from feedline.data.offsets import Ints, Mask
from feedline.stages.loaders._runs import Runs
from feedline.util.cpus import workers_for


def file_keys(source: int, files: Ints) -> Ints:
    return files.astype(np.int64) + (source << 32)


def group_keys(stage: Stage) -> set[str]:
    return {each.config.key for each in feeding(stage) if each.type_name == "group_batch"}


def _waiting(stage: Stage) -> int:
    """Return about how many samples wait in the windows before a stage."""

    def number(each: Stage, option: str) -> int:
        return value if isinstance(value := getattr(each.config, option, 0), int) else 0

    return sum(
        number(each, "window") * max(1, *(number(s, "size") for s in feeding(each.inputs[0])))
        for each in feeding(stage)
        if each.inputs
    )


class Shards:
    """Each source keeps the files that it read last: `blocks` of them, for each group."""

    def __init__(self, stage: Stage, runs: Runs) -> None:
        keys, self._file_of = np.unique(runs.files, return_inverse=True)
        sizes = np.bincount(self._file_of, runs.bytes, len(keys)).astype(np.int64)
        self._sources: list[tuple[Ints, int]] = []
        """Each source's files, and how many of them the order has open at a time."""
        self.least_bytes, waiting = 0, _waiting(stage)
        for source in (stage.context.sources[at] for at in stage.source_ids):
            if len(own := (keys >> 32 == source.id).nonzero()[0]):
                blocks = getattr(getattr(source.config, "shuffle", False), "blocks", 1)
                self._sources.append((own, blocks + math.ceil(waiting * len(own) / source.rows)))
                self.least_bytes = max(self.least_bytes, int(np.sort(sizes[own])[-blocks:].sum()))
        self.block_bytes = self.least_bytes // 4 or 2**62
        """A larger block would need many files at once."""
        self._keys = group_keys(stage)
        self._groups: set[Any] = set()
        # Threads finish their blocks out of turn, so a file stays a while after its last use.
        self._patience = 1 + workers_for(stage.context.runner.workers)
        self._last, self._now = np.zeros(len(keys), np.int64), self._patience

    def choose(self, block: Block, wanted: list[Ints]) -> tuple[Mask, Mask]:
        """Return the runs to keep now, and those that this block cannot do without."""
        self._now += 1
        for runs in wanted:
            self._last[self._file_of[runs[runs >= 0]]] = self._now
        for key in self._keys:
            if isinstance(groups := block.get(key), list):
                self._groups.update(groups)
        kept = self._now - self._last < self._patience
        for own, files in self._sources:
            # Groups take turns, each in files of its own; a finished file may not be the oldest.
            count = files * (len(self._groups) + 1 if len(self._groups) > 1 else 1)
            latest = own[np.argsort(self._last[own], kind="stable")[-count:]]
            kept[latest] |= self._last[latest] > 0
        return kept[self._file_of], (self._last == self._now)[self._file_of]
