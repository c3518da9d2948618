"""The last step of a fetch: from columns that are laid out but not yet copied, to tensors."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.data import offsets
from feedline.data.columns import CACHED_BYTES, CARRIERS, Spans
from feedline.data.offsets import Array, Ints
from feedline.data.values import is_tensor
from feedline.util.threads import new_lock


@dataclass(frozen=True, slots=True)
class Slab:
    """One tensor of each batch in a block. Gathered, they lie end to end."""

    spans: Spans
    shapes: Ints
    """A line for each batch."""
    pads: Ints | None = None
    pad: float = 0
    left: bool = False

    @property
    def bounds(self) -> Ints:
        """The offsets of the batches among the elements."""
        return offsets.from_sizes(self.shapes.prod(axis=1))

    def gather(self, to: int) -> None:
        size = int(self.shapes.prod(axis=1).sum()) * CARRIERS[self.spans.field.dtype].itemsize
        self.spans.gather(to, self.pads, self.pad, self.left, size > CACHED_BYTES)


Block = Mapping[str, Slab | list[Any]]
"""Several batches, key by key. A list holds each batch's finished value."""


def bytes_in(value: Any, depth: int = 6) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if is_tensor(value):  # A sparse one has no `nbytes`.
        return int(value.numel() * value.element_size())
    # Asked of the class, since a dict that offers its keys as attributes may raise KeyError.
    if hasattr(type(value), "nbytes") and isinstance(size := getattr(value, "nbytes", None), int):
        return size
    if not depth:
        return 8
    if isinstance(value, list | tuple) and len(value) > 16:
        some = value[:: len(value) // 8]
        return sum(bytes_in(each, depth - 1) for each in some) * len(value) // len(some)
    if isinstance(value, Mapping):
        value = value.values()
    elif not isinstance(value, list | tuple):
        slots = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
        value = [getattr(value, name, None) for name in slots]
    return 8 + sum(bytes_in(each, depth - 1) for each in value)


class Buffers:
    """Hands out memory again once nothing refers to it, since fresh pages are slow to touch."""

    _MOST = 64

    def __init__(self) -> None:
        self._buffers: list[Array] = []
        self._lock = new_lock()

    def take(self, size: int) -> Array:
        if size < 1 << 16:
            return np.empty(size, np.uint8)
        with self._lock:
            buffers = self._buffers
            for at in reversed(range(len(buffers))):
                # Two references are the list's and the argument's; every view adds one.
                if size <= len(buffers[at]) <= 4 * size and sys.getrefcount(buffers[at]) == 2:
                    buffers.append(buffers.pop(at))
                    break
            else:
                idle = [at for at in range(len(buffers)) if sys.getrefcount(buffers[at]) == 2]
                if len(idle) > 8 or len(buffers) >= self._MOST:
                    del buffers[idle[0] if idle else 0]
                buffers.append(np.empty(size + size // 8 + 64, np.uint8))
            start = -buffers[-1].ctypes.data % 64
            start *= start + size <= len(buffers[-1])
            return buffers[-1][start : start + size]

    def clear(self) -> None:
        with self._lock:
            self._buffers.clear()


class Delivery:
    """Makes batches in the host's memory. A GPU loader extends this."""

    block_bytes = 32 << 20
    """About how much to gather at a time."""

    def __init__(self) -> None:
        self._buffers = Buffers()

    def enter_thread(self) -> None:
        """Prepare a fetching thread that has just started."""

    def send(self, block: Block, count: int) -> list[Any]:
        """Return the `count` batches of a block. Runs on a fetching thread."""
        # Key by key, which is several times quicker than a `dict(zip(...))` for each batch.
        batches: list[dict[str, Any]] = [{} for _ in range(count)]
        for name, value in block.items():
            made = self.tensors(value) if isinstance(value, Slab) else value
            for batch, each in zip(batches, made, strict=True):
                batch[name] = each
        return batches

    def tensors(self, slab: Slab) -> Sequence[Any]:
        import torch

        dtype, bounds, shapes = slab.spans.field.dtype, slab.bounds.tolist(), slab.shapes
        flat = self._buffers.take(bounds[-1] * CARRIERS[dtype].itemsize).view(CARRIERS[dtype])
        slab.gather(flat.ctypes.data)
        if (shapes == shapes[0]).all():
            arrays = list(flat.reshape(len(shapes), *shapes[0].tolist()))
        else:
            places = zip(bounds, bounds[1:], shapes.tolist(), strict=False)
            arrays = [flat[start:stop].reshape(shape) for start, stop, shape in places]
        # A storage for each, so that saving or sharing one batch does not take its whole block.
        tensors = list(map(torch.from_numpy, arrays))
        return [each.view(torch.bfloat16) for each in tensors] if dtype == "bfloat16" else tensors

    def move(self, batch: Any) -> Any:
        """Deliver what a collate function made. Runs on a fetching thread."""
        return batch

    def weigh(self, batches: Sequence[Any]) -> int:
        """Return about how many bytes some finished batches hold."""
        return sum(map(bytes_in, batches))

    def receive(self, batch: Any) -> Any:
        """Return a batch to the caller, on the caller's thread."""
        return batch

    def close(self) -> None:
        """Release memory. The delivery may be used again later."""
        self._buffers.clear()


class Delivers:
    """For a stage whose output has a way of its own from blocks to tensors."""

    def delivery(self) -> Delivery | None:
        raise NotImplementedError
