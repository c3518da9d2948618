"""What `torch.save` and C++'s `torch::save` write, read without torch and without running code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline.formats.arrays.pickle_columns import Unpickled
from feedline.formats.arrays.pickles import STORED, Call, parse, text_of
from feedline.formats.arrays.tensors import MOST_AXES, Extent, Tensor
from feedline.storage.files import File

OLD_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
"""Near the start of a file from before torch 1.6, which is not a ZIP archive."""

_STORAGES = {
    "Bool": "?",
    "Byte": "u1",
    "Char": "i1",
    "Short": "i2",
    "Int": "i4",
    "Long": "i8",
    "Half": "f2",
    "Float": "f4",
    "Double": "f8",
    "BFloat16": "i2",
    "ComplexFloat": "c8",
    "ComplexDouble": "c16",
}
_TYPES = {
    **{f"torch.{name}Storage": code for name, code in _STORAGES.items()},
    **{f"torch.uint{8 * size}": f"u{size}" for size in (2, 4, 8)},
}
_REBUILDS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}


def read_zip(members: Mapping[str, Extent], pickle: str) -> dict[str, Any]:
    """Return the columns of an archive, given the name of its `data.pkl`."""
    top = pickle.removesuffix("data.pkl")
    order = members[f"{top}byteorder"].head(8) if f"{top}byteorder" in members else b"little"

    def tensor(call: Call) -> Tensor | None:
        return _tensor(call, lambda key: members[f"{top}data/{key}"], order == b"big")

    return Unpickled(members[pickle], tensor).columns(parse(members[pickle])[0])


def read_old(file: File) -> dict[str, Any]:
    """Five pickles, of which the last two hold the value and its storages' keys; then those."""
    whole, values, at = Extent(file, file.size, 0), [], 0
    stored: list[Call] = []
    for _ in range(5):
        value, at = parse(whole, at, stored)
        values.append(value)
    extents = {}
    try:
        kinds = {text_of(each.args[0][2]): each.args[0][1].path for each in stored}
        for key in map(text_of, values[4]):
            count = int.from_bytes(whole.memory[at : at + 8].tobytes(), "little")
            extents[key] = Extent(file, count * _dtype(file, kinds[key]).itemsize, at + 8)
            if (at := at + 8 + extents[key].size) > file.size:
                raise ValueError("it is cut short")
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise DataError(f"{file} is a damaged torch file: {error}") from None
    return Unpickled(whole, lambda call: _tensor(call, extents.__getitem__)).columns(values[3])


def _dtype(file: File, path: str) -> np.dtype[Any]:
    if (code := _TYPES.get(path.replace(".cuda.", "."))) is None:
        raise DataError(f"{file} holds a tensor of the type {path}, which is not read.")
    return np.dtype(code)


def _tensor(call: Call, storage: Callable[[str], Extent], big: bool = False) -> Tensor | None:
    if call.path not in _REBUILDS or call.args[0].path != STORED:
        return None
    stored, offset, shape, strides, *rest = call.args[:8]
    _, kind, key, _, _, *view = stored.args[0][:6]
    extent = storage(text_of(key))
    if call.path.endswith("_v3"):
        kind = rest.pop(2)
    if any(view) or any(rest[2:]):
        raise DataError(f"{extent.file} holds a view that is not read. Save tensor.clone().")
    dtype = _dtype(extent.file, kind.path).newbyteorder(">" if big else "<")
    if len(strides) > MOST_AXES or not all(type(each) is int for each in (offset, *strides)):
        raise ValueError("a tensor's strides are not whole numbers")
    strides = tuple(stride * dtype.itemsize for stride in strides)
    halves = "BFloat16" in kind.path
    return Tensor(extent, dtype, tuple(shape), strides, offset * dtype.itemsize, halves)
