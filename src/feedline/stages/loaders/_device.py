"""Copy blocks to a device: gathered straight into pinned memory, and sent on a side stream."""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from feedline.batching.delivery import Block, Delivery, Slab
from feedline.contract import Stage
from feedline.data.columns import ADDRESS, CARRIERS, CODE, CODES, CONSTANT, DTYPES, RAMP, Spans
from feedline.errors import DataError

if TYPE_CHECKING:
    from feedline.stages.loaders._resident import Resident
    from feedline.stages.loaders.to_device import Normalize

# Values travel as the signed integer of their width, on which torch can do everything.
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_STREAMS = 4


def find_device(stage: Stage) -> torch.device:
    wanted = stage.config.device
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted in ("auto", "cpu") and not count:
        return torch.device("cpu")
    if (index := torch.device(wanted.replace("auto", "cuda")).index) is None and count:
        # Asking torch before the program has chosen would open a context on GPU 0.
        chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        local = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or "0"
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


def widened(words: torch.Tensor, dtype: str) -> torch.Tensor:
    """Return as int64 the integers of type `dtype` that the words hold."""
    wide, size = words.to(torch.int64), CARRIERS[dtype].itemsize
    return wide.bitwise_and_((1 << 8 * size) - 1) if dtype.startswith("u") and size < 8 else wide


@dataclass
class _Sent:
    """The memory of one block, which must outlast the work that the caller queues on it."""

    tensors: list[torch.Tensor] = field(default_factory=list)
    stream: int | None = None
    """The handle of the caller's stream that they were last tied to."""


class DeviceDelivery(Delivery):
    block_bytes = 16 << 20

    def __init__(
        self, device: torch.device, normalize: Normalize | None, resident: Resident | None
    ) -> None:
        super().__init__()
        self._device, self._normalize, self._resident = device, normalize, resident
        # A fixed set, since memory that is cached for one stream serves no other.
        count = _STREAMS * (device.type == "cuda")
        self._streams = [torch.cuda.Stream(device) for _ in range(count)]  # type: ignore[no-untyped-call]
        self._turns = itertools.count()

    def enter_thread(self) -> None:
        # A new thread starts on GPU 0, where the user's functions would then open a context.
        if self._streams:
            torch.cuda.set_device(self._device)

    def send(self, block: Block, count: int) -> list[Any]:
        sent, values = _Sent(), {}
        with self._side_stream():
            slabs = {name: slab for name, slab in block.items() if isinstance(slab, Slab)}
            formed = self._resident.form(slabs) if self._resident else {}
            for name, slab in slabs.items():
                flat = formed[name] if name in formed else self._copy(slab)
                values[name] = self._split(name, flat, slab, sent)
        return [(batch, sent) for batch in super().send({**block, **values}, count)]

    def move(self, batch: Any) -> Any:
        sent = _Sent()
        with self._side_stream():
            return self._moved(batch, None, sent), sent

    def receive(self, batch: Any) -> Any:
        batch, sent = batch
        stream = torch.cuda.current_stream(self._device) if self._streams else None
        # By handle, since torch answers False to `stream != None`.
        if stream is not None and stream.cuda_stream != sent.stream:
            sent.stream = stream.cuda_stream
            for tensor in sent.tensors:
                tensor.record_stream(stream)
        return batch

    def close(self) -> None:
        if self._resident:
            self._resident.release()

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        """Queue work on this rank's device alone, and leave only when it is done."""
        if not self._streams:
            yield
            return
        stream = self._streams[next(self._turns) % len(self._streams)]
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            yield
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

    def _split(self, name: str, flat: torch.Tensor, slab: Slab, sent: _Sent) -> list[Any]:
        shapes = slab.shapes
        if (shapes == shapes[0]).all():
            wholes = [flat.view(len(shapes), *shapes[0].tolist())]
        else:
            parts = flat.split(shapes.prod(axis=1).tolist())  # type: ignore[no-untyped-call]
            wholes = [
                part.view(1, *shape) for part, shape in zip(parts, shapes.tolist(), strict=True)
            ]
        if self._normalize and name == self._normalize.field:
            sent.tensors += (wholes := [self._normalized(each) for each in wholes])
        else:
            sent.tensors.append(flat)
        # As plain views they would share a version, and changing one would fail another's backward.
        return [batch.data for whole in wholes for batch in whole.unbind()]

    def _normalized(self, images: torch.Tensor) -> torch.Tensor:
        options = self._normalize
        assert options is not None
        channels = images.shape[-3] if images.dim() >= 3 else 0
        if images.dtype != torch.uint8 or not channels or len(options.mean) not in (1, channels):
            raise DataError(
                f'to_device cannot normalize "{options.field}": it takes uint8 images with '
                f"{len(options.mean)} channels first, not {images.dtype} {list(images.shape)}"
            )
        mean, std = torch.tensor([options.mean, options.std], device=self._device)[..., None, None]
        return torch.addcmul(-mean / std, images, 1 / (255 * std)).to(getattr(torch, options.dtype))

    def _moved(self, value: Any, name: Any, sent: _Sent) -> Any:
        """Move the tensors of whatever a collate function made, keeping its containers' types."""
        if isinstance(value, torch.Tensor):
            if self._streams and value.is_cpu:
                value = value.pin_memory()
            value = value.to(self._device, non_blocking=True)
            if self._normalize and name == self._normalize.field:
                value = self._normalized(value)
            sent.tensors.append(value)
            return value
        if isinstance(value, torch.nn.utils.rnn.PackedSequence):
            # Its batch sizes must stay on the host.
            keys = ("data", "sorted_indices", "unsorted_indices")
            return value._replace(**self._moved({k: getattr(value, k) for k in keys}, name, sent))
        if isinstance(value, Mapping):
            moved = {key: self._moved(each, key, sent) for key, each in value.items()}
            if not isinstance(value, MutableMapping):
                return moved
            same = copy.copy(value)
            same.update(moved)
            return same
        if isinstance(value, list | tuple):
            items: Sequence[Any] = [self._moved(each, name, sent) for each in value]
            return getattr(type(value), "_make", type(value))(items)
        if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
            same = copy.copy(value)
            for key in value.__dataclass_fields__:
                object.__setattr__(same, key, self._moved(getattr(value, key), key, sent))
            return same
        return value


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
