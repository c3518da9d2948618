"""Values as bytes, to send to a process of ours or to keep where nobody can change them."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from feedline.data.values import is_tensor

# Larger values, such as images, take long to copy and soon push each other out of a memo.
_MOST_BYTES, _MEAN_BYTES = 1 << 20, 32 << 10


class _Pickler(pickle.Pickler):
    """Not that of multiprocessing, which would send tensors through shared memory."""

    def reducer_override(self, value: Any) -> Any:
        if not _is_plain_tensor(value):
            return NotImplemented
        # A tensor's own pickle is slow, and holds all the memory that it is a view of.
        with suppress(RuntimeError, TypeError):
            return sys.modules["torch"].from_numpy, (value.numpy(),)
        return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(5)


def pickled(value: Any) -> memoryview:
    _Pickler(out := io.BytesIO(), 5).dump(value)
    return out.getbuffer()


class _Freezer(pickle.Pickler):
    """Takes only what `copied` copies whole, so no code of users runs. Builtins skip the method."""

    def reducer_override(self, value: Any) -> Any:
        if value is _thawed_array:
            return NotImplemented
        if tensor := _is_plain_tensor(value):
            value = value.numpy()
        plain = type(value) is np.ndarray and value.dtype.kind in "biuf"
        # A read-only array may be a view of a buffer that is filled again.
        own = plain and (value.flags.writeable or type(value.base) is bytes)
        if not own or value.nbytes > _MOST_BYTES:
            raise TypeError
        return _thawed_array, (value.tobytes(), value.dtype.str, value.shape, tensor)


def _thawed_array(data: bytes, dtype: str, shape: tuple[int, ...], tensor: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return sys.modules["torch"].from_numpy(array) if tensor else array


def _is_plain_tensor(value: Any) -> bool:
    return is_tensor(value) and type(value) is sys.modules["torch"].Tensor


def frozen(values: Iterable[Any]) -> list[bytes] | None:
    """Return each value as bytes for `thawed`, unless some are large or more than plain data."""
    found, room, freezer = [], _MOST_BYTES, _Freezer(out := io.BytesIO(), 5)
    with suppress(TypeError, RuntimeError):
        for value in values:
            freezer.dump(value)
            if (room := room + _MEAN_BYTES - out.tell()) < 0:
                return None
            found.append(out.getvalue())
            freezer.clear_memo()
            out.seek(0)
            out.truncate()
        return found
    return None


thawed = pickle.loads
