"""Keep stored data on a device, and form batches there.

A slab says where in the host's memory its values lie. Those runs of memory are mirrored on the
device, so that forming a batch there is only a change of addresses, whichever stages made it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from feedline.batching.delivery import Slab
from feedline.contract import Chunk, Stage
from feedline.data import offsets
from feedline.data.columns import (
    ADDRESS,
    CARRIERS,
    CODE,
    CONSTANT,
    COUNT,
    DTYPES,
    RAMP,
    Spans,
    bits,
)
from feedline.data.fields import Field
from feedline.data.offsets import Ints
from feedline.errors import DataError
from feedline.stages.loaders._device import WORDS, upload, widened
from feedline.stages.loaders._runs import Runs
from feedline.util.threads import new_lock

_UPLOAD_BYTES = 64 << 20


class Resident:
    def __init__(self, stage: Stage, device: torch.device) -> None:
        self._stage, self._device = stage, device
        self._runs = Runs.of(_stored(stage))
        self._lock = new_lock()
        self._mirror: _Mirror | None = None
        self._whole = stage.config.resident == "all"
        self._limit = min(int(stage.config.memory_limit or 2**62), _free_memory(device))
        self._check_fit(int(self._runs.bytes.sum()) if self._whole else self._least_bytes())
        # For shards: the block that last read each run, and how long an unread one is kept.
        self._last = np.full(len(self._runs.bytes), -(2**40))
        self._blocks, self._patience = 0, 2

    def form(self, slabs: Mapping[str, Slab]) -> dict[str, torch.Tensor]:
        """Return the slabs that are made of stored values and constants alone, gathered."""
        found = {name: self._runs.find(slab.spans) for name, slab in slabs.items()}
        runs = {name: each for name, each in found.items() if each is not None}
        if not runs:
            return {}
        mirror = self._holding(list(runs.values()))
        return {name: mirror.gather(slabs[name], each) for name, each in runs.items()}

    def release(self) -> None:
        with self._lock:
            self._mirror = None

    def _holding(self, wanted: list[Ints]) -> _Mirror:
        with self._lock:
            held = np.full(len(self._last), self._whole)
            if self._mirror is not None and self._whole:
                return self._mirror
            if not self._whole:
                for runs in wanted:
                    held[runs[runs >= 0]] = True
                missing = held & (self._mirror.places < 0) if self._mirror else held
                self._blocks += 1
                if (self._blocks - self._last[missing] < 8 * self._patience).any():
                    # Groups that take turns come back to their files.
                    self._patience = min(2 * self._patience, 1024)
                self._last[held] = self._blocks
                if self._mirror is not None and not missing.any():
                    return self._mirror
                recent = self._blocks - self._last <= self._patience
                held = recent if 2 * self._runs.bytes[recent].sum() <= self._limit else held
                self._check_fit(needed := int(self._runs.bytes[held].sum()))
                if self._mirror and needed + self._mirror.bytes > self._limit:
                    self._mirror = None
            self._mirror = _Mirror(self._runs, held, self._mirror, self._device)
            return self._mirror

    def _least_bytes(self) -> int:
        shuffles = [self._stage.context.sources[at].config.shuffle for at in self._stage.source_ids]
        files = max(getattr(each, "blocks", 1) for each in shuffles)
        return int(np.sort(self._runs.bytes)[-files:].sum())

    def _check_fit(self, needed: int) -> None:
        if needed > self._limit:
            help = (
                "Use resident: shard, or no resident." if self._whole else "Shuffle fewer blocks."
            )
            raise DataError(
                f"{self._stage} needs {needed:,} bytes on {self._device}, but has room for "
                f"{self._limit:,}. {help}"
            )


class _Mirror:
    """Some runs on the device, end to end in one tensor for each type. It is never changed."""

    def __init__(self, runs: Runs, held: Any, old: _Mirror | None, device: torch.device) -> None:
        self._runs, self._device = runs, device
        self.bytes = int(runs.bytes[held].sum())
        self.places = np.full(len(held), -1)
        self._words: dict[int, torch.Tensor] = {}
        for code in np.unique(runs.codes[held]).tolist():
            own = (held & (runs.codes == code)).nonzero()[0]
            kept = own[old.places[own] >= 0] if old else own[:0]
            new = np.setdiff1d(own, kept)
            bounds = offsets.from_sizes(runs.counts[np.concatenate([new, kept])])
            self.places[np.concatenate([new, kept])] = bounds[:-1]
            size = CARRIERS[DTYPES[code]].itemsize
            words = self._words[code] = torch.empty(
                int(bounds[-1]), dtype=WORDS[size], device=device
            )
            pieces = np.stack([runs.starts[new], runs.counts[new], runs.codes[new]], axis=1)
            all_new = Spans(Field("array", DTYPES[code], (None,)), pieces, np.array([0, len(new)]))
            for at in range(0, int(bounds[len(new)]), _UPLOAD_BYTES // size):
                part = all_new.crop(at, _UPLOAD_BYTES // size)
                count = int(part.lengths[0])
                words[at : at + count] = upload(part.gather, count, size, device)
                self._settle()
            for run in kept.tolist() if old else ():
                assert old is not None
                to, start, count = self.places[run], old.places[run], runs.counts[run]
                words[to : to + count] = old._words[code][start : start + count]
        self._settle()

    def gather(self, slab: Slab, runs: Ints) -> torch.Tensor:
        """Form a slab, given the run of each of its pieces (-1 for one in no memory)."""
        spans, dtype = slab.spans, slab.spans.field.dtype
        codes, counts = spans.pieces[:, CODE], spans.pieces[:, COUNT] * spans.inner
        starts = spans.pieces[:, ADDRESS]
        if (runs >= 0).any():
            within = (starts - self._runs.starts[runs]) >> self._runs.shifts[runs]
            starts = np.where(runs < 0, starts, self.places[runs] + within)
        padded = slab.pads is not None and slab.pads.any()
        even = len(runs) and runs.min() >= 0 and np.ptp(counts) == np.ptp(codes) == 0
        if even and not padded:
            # Rows of one width: every place in the mirror starts a row of this view.
            rows = self._for_use(int(codes[0])).unfold(0, int(counts[0]), 1)
            words = rows[self._sent(starts)].view(-1)
            words = words if DTYPES[codes[0]] == dtype else widened(words, DTYPES[codes[0]])
        else:
            table = np.stack(
                [starts, counts, np.where((runs < 0) & (codes != RAMP), CONSTANT, codes)]
            )
            words = self._by_element(_with_padding(table, slab) if padded else table, dtype)
        return words.view(getattr(torch, dtype))

    def _by_element(self, table: Ints, dtype: str) -> torch.Tensor:
        total, ends = int(table[1].sum()), offsets.from_sizes(table[1])
        steps = table[2] != CONSTANT
        bases, counts, codes = self._sent(np.stack([table[0] - ends[:-1] * steps, *table[1:]]))
        piece = torch.repeat_interleave(counts, output_size=total)
        codes = codes[piece]
        values: torch.Tensor
        values = places = bases[piece] + torch.arange(total, device=self._device) * (
            codes != CONSTANT
        )
        for code in np.unique(table[2][table[2] < CONSTANT]).tolist():
            stored = codes == code
            values = torch.where(
                stored, widened(self._for_use(code)[places * stored], DTYPES[code]), values
            )
        return values.to(WORDS[CARRIERS[dtype].itemsize])

    def _sent(self, array: Ints) -> torch.Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        on_gpu = self._device.type == "cuda"
        return tensor.pin_memory().to(self._device, non_blocking=True) if on_gpu else tensor

    def _for_use(self, code: int) -> torch.Tensor:
        """A mirror may be dropped while this thread's stream still has to read it."""
        if self._device.type == "cuda":
            self._words[code].record_stream(torch.cuda.current_stream(self._device))
        return self._words[code]

    def _settle(self) -> None:
        """Wait for the uploads, which bounds pinned memory and lets other streams read them."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


def _with_padding(table: Ints, slab: Slab) -> Ints:
    """Add a constant piece to each row, in a table with lines of starts, counts and codes."""
    assert slab.pads is not None
    spans = slab.spans
    bounds = np.arange(len(spans) + 1) if spans.rows is None else spans.rows
    pads = np.empty((3, len(spans)), np.int64)
    pads[0], pads[1], pads[2] = bits(slab.pad, spans.field.dtype), slab.pads * spans.inner, CONSTANT
    return np.insert(table, bounds[:-1] if slab.left else bounds[1:], pads, axis=1)


def _stored(stage: Stage) -> Iterator[tuple[Spans, Ints]]:
    """Yield each numeric column of all the samples that feed a stage, with their files' numbers."""
    if stage.stream.level != "samples":
        for each in stage.inputs:
            yield from _stored(each)
        return
    fields = stage.stream.fields
    names = [name for name, field in fields.items() if field.kind == "array" and not field.clash]
    names = [name for name in names if not fields[name].computed_by]
    for source in (stage.context.sources[each] for each in stage.source_ids):
        for start in range(0, source.rows or 0, 1 << 20):
            rows = np.arange(start, min(start + (1 << 20), source.rows))
            for column in stage.read(Chunk.of(source.id, rows), names).values():
                if isinstance(column, Spans) and column.rows is None:
                    yield column, source.files_of(rows)


def _free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
