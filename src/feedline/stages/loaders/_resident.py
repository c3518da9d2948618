"""Keep stored data on a device, and form batches there.

A slab says where in the host's memory its values lie. Those runs of memory are mirrored on the
device, so that forming a batch there is only a change of addresses, whichever stages made it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from feedline.batching.delivery import Block, Slab
from feedline.contract import Chunk, Stage
from feedline.data import offsets
from feedline.data.columns import (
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
from feedline.data.offsets import Ints, Mask
from feedline.errors import DataError
from feedline.stages.loaders._device import WORDS, upload, uploaded, widened
from feedline.stages.loaders._runs import Runs
from feedline.stages.loaders._shards import Shards, file_keys
from feedline.util.threads import new_lock

_UPLOAD_BYTES = 64 << 20
# Forming a value takes about this much working memory, whatever its type.
_SCRATCH = 40


class Resident:
    def __init__(self, stage: Stage, device: torch.device) -> None:
        self._stage, self._device = stage, device
        self._runs = Runs.of(_stored(stage))
        self._lock = new_lock()
        self._mirror: _Mirror | None = None
        self._shards = Shards(stage, self._runs) if stage.config.resident == "shard" else None
        self._limit = min(int(stage.config.memory_limit or 2**62), _free_memory(device))
        self._check_fit(self._shards.least_bytes if self._shards else int(self._runs.bytes.sum()))
        self.block_bytes = self._shards.block_bytes if self._shards else 2**62

    def form(self, block: Block) -> dict[str, torch.Tensor]:
        """Return the slabs that are made of stored values and constants alone, gathered."""
        slabs = {name: slab for name, slab in block.items() if isinstance(slab, Slab)}
        found = {name: self._runs.find(slab.spans) for name, slab in slabs.items()}
        here = {name: each for name, each in found.items() if each is not None}

        def gathered(mirror: _Mirror | None) -> dict[str, torch.Tensor]:
            return {key: mirror.gather(slabs[key], *here[key]) for key in here} if mirror else {}

        if not here:
            return {}
        with self._lock:
            if self._shards:
                wanted = [runs for runs, _ in here.values()]
                # Under the lock, so that no thread keeps a mirror that has been replaced.
                return gathered(self._holding(*self._shards.choose(block, wanted)))
            if self._mirror is None:
                every = np.full(len(self._runs.bytes), True)
                self._mirror = _Mirror(self._runs, every, None, self._device)
            mirror = self._mirror
        return gathered(mirror)

    def release(self) -> None:
        with self._lock:
            self._mirror = None

    def _holding(self, *choices: Mask) -> _Mirror | None:
        """Keep the first of these sets of runs that fits. With None, the block is copied."""
        held = next((each for each in choices if self._runs.bytes[each].sum() <= self._limit), None)
        if held is None:
            return None
        if self._mirror is None or (held != (self._mirror.places >= 0)).any():
            if self._mirror and self._runs.bytes[held].sum() + self._mirror.bytes > self._limit:
                self._mirror = None
            self._mirror = _Mirror(self._runs, held, self._mirror, self._device)
        return self._mirror

    def _check_fit(self, needed: int) -> None:
        if needed > self._limit:
            help = (
                "Shuffle fewer blocks." if self._shards else "Use resident: shard, or no resident."
            )
            raise DataError(
                f"{self._stage} needs {needed:,} bytes on {self._device}, but has room for "
                f"{self._limit:,}. {help}"
            )


class _Mirror:
    """Some runs on the device, end to end in one tensor for each type. It is never changed."""

    def __init__(self, runs: Runs, held: Any, old: _Mirror | None, device: torch.device) -> None:
        self._device = device
        self.bytes = int(runs.bytes[held].sum())
        # The last is for run -1, whose pieces keep their values.
        self._bases = np.append(np.full(len(held), -1), 0)
        self.places = self._bases[:-1]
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

    def gather(self, slab: Slab, runs: Ints, within: Ints) -> torch.Tensor:
        """Form a slab, given where `Runs.find` found its pieces."""
        spans, dtype = slab.spans, slab.spans.field.dtype
        codes, counts = spans.pieces[:, CODE], spans.pieces[:, COUNT] * spans.inner
        starts = self._bases.take(runs) + within
        padded = slab.pads is not None and slab.pads.any()
        even = len(runs) and runs.min() >= 0 and np.ptp(counts) == np.ptp(codes) == 0
        if even and not padded:
            # Rows of one width: every place in the mirror starts a row of this view.
            rows = self._for_use(int(codes[0])).unfold(0, int(counts[0]), 1)
            words = rows[uploaded(starts, self._device)].view(-1)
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
        lines = np.stack([table[0] - ends[:-1] * steps, ends[1:], table[2]])
        bases, stops, codes = uploaded(lines, self._device)
        codes, size = codes.to(torch.int8), CARRIERS[dtype].itemsize
        stores = {
            code: self._for_use(code) for code in np.unique(table[2]).tolist() if code < CONSTANT
        }
        result = torch.empty(total, dtype=WORDS[size], device=self._device)
        # A part at a time, so that the working memory is no larger than the result.
        step = max(total * size // _SCRATCH, 1 << 14)
        for start in range(0, total, step):
            values = torch.arange(start, min(start + step, total), device=self._device)
            piece = torch.searchsorted(stops, values, right=True, out_int32=True)
            kinds = codes.index_select(0, piece)
            values.mul_(kinds != CONSTANT).add_(bases.index_select(0, piece))
            for code, words in stores.items():
                stored = kinds == code
                values = torch.where(stored, widened(words[values * stored], DTYPES[code]), values)
            result[start : start + step] = values
        return result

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
    """Yield each numeric column of all the samples that feed a stage, with their files' keys."""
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
                    yield column, file_keys(source.id, source.files_of(rows))


def _free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
