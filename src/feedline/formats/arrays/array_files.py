"""Files of arrays, told apart by content: `.npy`, `.npz`, safetensors and torch's."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline.formats.arrays import npy, torch_files, zips
from feedline.formats.arrays.pickle_columns import Unpickled
from feedline.formats.arrays.pickles import parse
from feedline.formats.arrays.python_columns import Repeated
from feedline.formats.arrays.tensors import Extent, Tensor
from feedline.storage.files import File

MOST_HEADER_BYTES = 1 << 24

_SAFETENSORS = {
    "BOOL": "?",
    "BF16": "<i2",
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}


def read_arrays(file: File, pickles: bool = False) -> dict[str, Any]:
    """Return a file's arrays by name; that of a lone array is "".

    A value is a `Tensor`, `Listed` or `Repeated`, or the `DataError` to raise if it is wanted.
    With `pickles`, a file of no other kind is taken for a pickle.
    """
    head = file.read(0, 32)
    if head.startswith(npy.MAGIC):
        return _npy(Extent(file, file.size, 0), "")
    if head[8:9] == b"{" and not any(head[5:8]):
        return _safetensors(file, int.from_bytes(head[:8], "little"))
    if head.startswith(zips.MAGIC):
        members = zips.members(file)
        for name in members:
            if name.partition("/")[2] == "data.pkl":
                return torch_files.read_zip(members, name)
            if name.partition("/")[2] == "model.json":
                raise DataError(f"{file} is from torch 1.2 or earlier. Save it with a newer one.")
        found: dict[str, Any] = {}
        for name, extent in members.items():
            if name.lower().endswith(".npy") and not name.startswith("__MACOSX/"):
                found.update(_npy(extent, name[:-4]))
        return found
    if torch_files.OLD_MAGIC in head:
        return torch_files.read_old(file)
    if pickles:
        whole = Extent(file, file.size, 0)
        top, end = parse(whole)
        if whole.memory[end : end + 64].tobytes().strip():
            raise DataError(f"{file} goes on after its pickle ends. Save one batch in each file.")
        return Unpickled(whole).columns(top)
    raise DataError(
        f"{file} is not a NumPy, safetensors or torch file: it starts with {head[:12]!r}. "
        "Token ids with no header are read by type: tokens, and pickles by type: pickle_batches."
    )


def _npy(extent: Extent, name: str) -> dict[str, Any]:
    file = extent.file
    header = npy.read_header(extent.head(npy.HEAD), f"{name}.npy in {file}" if name else file)
    if header.dtype.hasobject:
        return Unpickled(extent).columns(parse(extent, header.start)[0], name)
    if (size := header.start + header.count * header.dtype.itemsize) != extent.size:
        raise DataError(
            f"{file} has {extent.size:,} bytes for an array whose header describes {size:,}. "
            "It is cut short or damaged, or several arrays were saved into it."
        )
    whole = Tensor.packed(
        extent, header.dtype, header.shape, header.by_columns, offset=header.start
    )
    if header.dtype.names is None:
        return {name: _column(whole)}
    return {
        f"{name}.{each}" if name else each: _column(whole.member(each))
        for each in header.dtype.names
    }


def _column(array: Tensor) -> Tensor | Repeated:
    return array if array.shape else Repeated(array.extent, array.values())


def _safetensors(file: File, size: int) -> dict[str, Any]:
    if size > min(file.size - 8, MOST_HEADER_BYTES):
        raise DataError(
            f"{file} is cut short or damaged: it has {file.size:,} bytes, and states a header of "
            f"{size:,}. The limit for a header is {MOST_HEADER_BYTES:,}."
        )
    found: dict[str, Any] = {}
    data = Extent(file, file.size - 8 - size, 8 + size)
    try:
        for name, entry in json.loads(file.read(8, size)).items():
            if name == "__metadata__":
                continue
            kind, shape, (low, high) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
            if kind not in _SAFETENSORS:
                found[name] = DataError(
                    f'"{name}" in {file} has the type {kind}, which is not read'
                )
                continue
            dtype = np.dtype(_SAFETENSORS[kind])
            array = Tensor.packed(data, dtype, shape, offset=low, bfloat16=kind == "BF16")
            found[name] = _column(array)
            if high - low != math.prod(shape) * dtype.itemsize:
                raise ValueError(f'the size of "{name}" does not match its shape')
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DataError(f"{file} has a damaged safetensors header: {error}") from None
    return found
