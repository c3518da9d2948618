"""Copy blocks to a device: gathered straight into pinned memory, and sent on a side stream."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from feedline.batching.delivery import Block, Delivery, Slab
from feedline.contract import Stage
from feedline.data.columns import ADDRESS, CARRIERS, CODE, CODES, CONSTANT, DTYPES, RAMP, Spans
from feedline.data.offsets import Array
from feedline.errors import DataError
from feedline.stages.loaders._nested import Names, mapped, moves_itself

# Values travel as the signed integer of their width, on which torch can do everything.
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STREAMS = 4
_LOCAL_RANKS = (
    *("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
    *("MV2_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"),
)


# Compiled models ask this way too. The public way takes a third of the time of a small batch.
_current_handle = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda at: torch.cuda.current_stream(at).cuda_stream
)


def find_device(stage: Stage) -> torch.device:
    wanted = stage.config.device
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted in ("auto", "cpu") and not count:
        return torch.device("cpu")
    if (index := torch.device(wanted.replace("auto", "cuda")).index) is None and count:
        # Asking torch before the program has chosen would open a context on GPU 0.
        chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        local = next(filter(None, map(os.environ.get, _LOCAL_RANKS)), "0")
        index = chosen or int(local) % count
    if index is None or index >= count:
        found = f"{count} CUDA device{'s' * (count > 1)}" if count else "no CUDA device"
        help = "device: auto takes this rank's GPU where there is one, and else the CPU"
        raise stage.fault(
            "no-device", f"asks for {wanted}, but torch finds {found}", help, "device"
        )
    return torch.device("cuda", index)


def upload(
    fill: Callable[[int], None], count: int, size: int, device: torch.device
) -> torch.Tensor:
    """Return `count` words of `size` bytes on the device. `fill` writes them at an address."""
    # Torch reuses pinned memory only once the copies from it have finished.
    staged = torch.empty(count, dtype=WORDS[size], device="cpu", pin_memory=device.type == "cuda")
    fill(staged.data_ptr())
    return staged.to(device, non_blocking=True)


def uploaded(array: Array, device: torch.device) -> torch.Tensor:
    """Torch's own copy to pinned memory would start a pool of threads for each worker."""
    kind = getattr(torch, array.dtype.name)
    staged = torch.empty(array.shape, dtype=kind, device="cpu", pin_memory=device.type == "cuda")
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=True)


def widened(words: torch.Tensor, dtype: str) -> torch.Tensor:
    """Return as int64 the integers of type `dtype` that the words hold."""
    wide, size = words.to(torch.int64), CARRIERS[dtype].itemsize
    return wide.bitwise_and_((1 << 8 * size) - 1) if dtype.startswith("u") and size < 8 else wide


@cache
def _streams_of(device: torch.device) -> list[Any]:
    """A fixed set for all loaders, since memory that is cached for one stream serves no other.

    Torch also deals streams from a small pool, so more of them could include one of the caller's.
    """
    count = _STREAMS * (device.type == "cuda")
    return [torch.cuda.Stream(device) for _ in range(count)]  # type: ignore[no-untyped-call]


@dataclass
class _Sent:
    """The memory of one block, which must outlast the work that the caller queues on it."""

    made_on: Any
    """The stream on which the user's functions ran, on the fetching thread."""
    tensors: list[torch.Tensor] = field(default_factory=list)
    stream: int | None = None
    """The handle of the caller's stream that they were last tied to."""
    late: bool = False
    """Whether something is left for the caller's thread to move."""
    normalized: bool = False


class DeviceDelivery(Delivery):
    def __init__(self, stage: Stage, device: torch.device, resident: Any) -> None:
        super().__init__()
        self._stage, self._device, self._resident = stage, device, resident
        self._normalize = stage.config.normalize
        self._streams, self._turns = _streams_of(device), itertools.count()
        if resident:
            self.block_bytes = min(self.block_bytes, resident.block_bytes)

    def enter_thread(self) -> None:
        # A new thread starts on GPU 0, where the user's functions would then open a context.
        if self._streams:
            torch.cuda.set_device(self._device)

    def send(self, block: Block, count: int) -> list[Any]:
        values = {}
        with self._sending() as sent:
            formed = self._resident.form(block) if self._resident else {}
            for name, value in block.items():
                if isinstance(value, Slab):
                    flat = formed.pop(name) if name in formed else self._copy(value)
                    values[name] = self._split(name, flat, value, sent)
                else:
                    values[name] = mapped(value, partial(self._moved, sent), (name,))
        return [(batch, sent) for batch in super().send(values, count)]

    def move(self, batch: Any) -> Any:
        with self._sending() as sent:
            batch = mapped(batch, partial(self._moved, sent))
        if self._normalize and not sent.normalized:
            self._not_normalized(self._normalize.field)
        return batch, sent

    def weigh(self, batches: Sequence[Any]) -> int:
        blocks = {id(sent): sent for _, sent in batches}.values()
        sizes = [each.nbytes for sent in blocks for each in sent.tensors]
        # A collate function's batch, which is a block of its own, may have parts on the host.
        whole = super().weigh([batch for batch, _ in batches]) if len(blocks) == len(batches) else 0
        return max(sum(sizes), whole)

    def receive(self, batch: Any) -> Any:
        batch, sent = batch
        if self._streams and _current_handle(self._device.index) != sent.stream:
            stream = torch.cuda.current_stream(self._device)
            sent.stream = stream.cuda_stream
            for tensor in sent.tensors:
                tensor.record_stream(stream)
            if sent.late:
                stream.wait_stream(sent.made_on)
        return mapped(batch, self._moved_late) if sent.late else batch

    def close(self) -> None:
        if self._resident:
            self._resident.release()

    @contextmanager
    def _sending(self) -> Iterator[_Sent]:
        """Queue work on a side stream of this rank's device, and leave only when it is done."""
        if not self._streams:
            yield _Sent(None)
            return
        sent = _Sent(torch.cuda.current_stream(self._device))
        stream = self._streams[next(self._turns) % len(self._streams)]
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            yield sent
            done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            done.record(stream)
            done.synchronize()

    def _copy(self, slab: Slab) -> torch.Tensor:
        dtype, narrow = slab.spans.field.dtype, _narrowed(slab)
        crossing = narrow.spans.field.dtype
        words = upload(
            narrow.gather, int(slab.bounds[-1]), CARRIERS[crossing].itemsize, self._device
        )
        return words.view(getattr(torch, dtype)) if crossing == dtype else widened(words, crossing)

    def _split(self, name: str, flat: Any, slab: Slab, sent: _Sent) -> list[Any]:
        """Cut with few calls, since each one gives up the GIL and must win it back.

        Plain views would share a version, so that changing one would fail another's backward.
        """
        shapes = slab.shapes
        finish = self._normalized if self._normalize and name == self._normalize.field else None
        # Images that are not in batches have channels first, and so cannot be joined on that axis.
        if shapes.shape[1] > (3 if finish else 0) and (shapes[:, 1:] == shapes[0, 1:]).all():
            whole = flat.view(int(shapes[:, 0].sum()), *shapes[0, 1:].tolist())
            sent.tensors.append(whole := finish(whole) if finish else whole)
            return list(whole.unsafe_split_with_sizes(shapes[:, 0].tolist()))
        parts = flat.unsafe_split_with_sizes(shapes.prod(axis=1).tolist())
        batches = [part.resize_(shape) for part, shape in zip(parts, shapes.tolist(), strict=True)]
        batches = list(map(finish, batches)) if finish else batches
        sent.tensors += batches if finish else [flat]
        return batches

    def _normalized(self, images: torch.Tensor) -> torch.Tensor:
        options = self._normalize
        assert options is not None
        channels = images.shape[-3] if images.dim() >= 3 else 0
        if images.dtype != torch.uint8 or not channels or len(options.mean) not in (1, channels):
            raise DataError(
                f'to_device cannot normalize "{options.field}": it takes uint8 images with '
                f"{len(options.mean)} channels first, not {images.dtype} {list(images.shape)}"
            )
        mean, std = np.array([options.mean, options.std], np.float32)[..., None, None]
        shift, scale = uploaded(np.stack([-mean / std, 1 / (255 * std)]), self._device)
        # Straight into the result's type, with no copy in float32.
        result = torch.empty_like(images, dtype=getattr(torch, options.dtype))
        return torch.addcmul(shift, images, scale, out=result)

    def _moved(self, sent: _Sent, value: Any, names: Names) -> Any:
        if moves_itself(value):
            # Its memory is out of reach, so it could not be tied to the caller's stream.
            sent.late = True
        elif isinstance(value, torch.Tensor):
            if self._streams and value.is_cuda:  # The user's kernels may still be writing it.
                torch.cuda.current_stream(self._device).wait_stream(sent.made_on)
            value = self._on_device(value)
            if self._normalize and self._normalize.field in names:
                value, sent.normalized = self._normalized(value), True
            sent.tensors.append(value)
        elif self._normalize and self._normalize.field in names and value is not None:
            self._not_normalized(self._normalize.field)
        return value

    def _not_normalized(self, name: str) -> None:
        message = f'finds no tensor named "{name}" in a batch, so normalizes nothing'
        help = "give the images as arrays; a collate function must return them under that key"
        self._stage.warn("not-normalized", message, help, "normalize")

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._streams and tensor.is_cpu:
            # Pinning keeps the strides, and so cannot write an expanded tensor.
            tensor = (tensor if tensor.is_contiguous() else tensor.clone()).pin_memory()
        # A copy to the host that does not block could be read before it has arrived.
        return tensor.to(self._device, non_blocking=bool(self._streams))

    def _moved_late(self, value: Any, names: Names) -> Any:
        moved = value.to(self._device) if moves_itself(value) else None
        return value if moved is None else moved  # Some move in place.


def _narrowed(slab: Slab) -> Slab:
    """Return a slab of int64 in the narrow type that it is stored in, where all of it fits that."""
    spans = slab.spans
    if spans.field.dtype != "int64":
        return slab
    codes = spans.pieces[:, CODE]
    present = np.bincount(codes, minlength=RAMP + 1)
    stored = present[:CONSTANT].nonzero()[0].tolist() or [CODES["int8"]]
    if present[RAMP] or len(stored) > 1 or not CODES["bool"] < stored[0] <= CODES["int32"]:
        return slab
    dtype = DTYPES[stored[0]]
    made, limits = np.append(spans.pieces[codes == CONSTANT, ADDRESS], slab.pad), np.iinfo(dtype)
    if made.min() < limits.min or made.max() > limits.max:
        return slab
    narrow = Spans(replace(spans.field, dtype=dtype), spans.pieces, spans.rows, spans.owners)
    return replace(slab, spans=narrow)
