from __future__ import annotations

import re
from collections.abc import Collection
from functools import partial

import numpy as np

from feedline.contract import Chunk, IndexedSource, register
from feedline.data.columns import Table
from feedline.data.fields import Field, Fields
from feedline.data.offsets import Array, Ints
from feedline.errors import DataError
from feedline.formats.arrays.array_files import read_arrays
from feedline.formats.arrays.tensors import PART_BYTES, Fill, Tensor, write_parts
from feedline.stages.sources._named import check_types
from feedline.storage.files import File
from feedline.storage.index.file import Unit
from feedline.storage.index.writer import Constant, IndexWriter

_NAME = re.compile(r"(.+?)_([0-9]{1,18})-([0-9]{1,18})(?![0-9]).*", re.DOTALL)
_AS_STORED = "label as stored"


@register("tensor_shards")
class TensorShards(IndexedSource):
    """Files named `GROUP_FIRST-LAST.*` that each hold one matrix, with a row for each sample.

    `label` is the last column, as int64 if it holds only whole numbers, and `features` the rest.
    `group` comes from the name. The files are `.npy`, safetensors, or torch's from Python or C++.

    Converted labels take 8 bytes a row in the cache. TorchScript code in a file is ignored.
    """

    fields: Fields = {"features": Field(), "label": Field(), "group": Field("text")}

    def wants(self, file: File) -> bool:
        return _NAME.fullmatch(file.name) is not None

    def units(self) -> list[Unit]:
        units: list[Unit] = []
        seen: dict[object, File] = {}
        for file in self.files():
            if (match := _NAME.fullmatch(file.name)) is None:
                raise DataError(
                    f"{file} is not named GROUP_FIRST-LAST, as in tagger_0-999.pt. Rename it, or "
                    "read it with type: arrays."
                )
            tag = (match[1], int(match[2]), int(match[3]))
            other = seen.setdefault((file.folder, tag), file)
            if other.path != file.path:
                raise DataError(f"{other} and {file} name the same rows. Narrow path to one.")
            units.append(Unit([file], tag=tag))
        return units

    def scan(self, unit: Unit, out: IndexWriter) -> None:
        (group, first, last), matrix = unit.tag, _matrix(unit.files[0])
        if len(matrix) != last - first + 1:
            raise DataError(
                f"{unit} has {len(matrix):,} rows, but its name says {last - first + 1:,}, "
                "counting both ends of the range. Rename it, or write it again."
            )
        width = matrix.shape[1] - 1
        features, label = matrix.columns(0, width), matrix.columns(width)
        step = PART_BYTES // 8
        parts = (label.values(low, low + step) for low in range(0, len(label), step))
        out.meta["whole"] = label.type_name == "int64" or all(map(_whole, parts))
        convert = out.meta["whole"] and label.type_name != "int64"
        fills: dict[str, Fill] = {
            "features": features.column,
            "label": partial(_as_int64, label) if convert else label.column,
            "group": lambda low, high: Constant(group),
            # Which of the two to deliver is known only once all files have been seen.
            _AS_STORED: label.column,
        }
        copied = features.copied_bytes + label.copied_bytes + 8 * convert
        write_parts(out, len(matrix), copied, fills)

    def open(self) -> None:
        super().open()
        columns, stored = self.store.columns, self.store.columns.pop(_AS_STORED)
        if not all(index.meta["whole"] for index in self.store.indexes):
            columns["label"] = stored
        self.fields = {name: column.field for name, column in columns.items()}
        check_types(self.store, "features")
        self._groups = np.array([unit.tag[0] for unit in self.store.units], object)

    def read_rows(self, rows: Ints, names: Collection[str] | None) -> Table:
        return {
            name: self._groups[self.files_of(rows)].tolist()
            if name == "group"
            else self.store.columns[name].read(rows)
            for name in (self.fields if names is None else names)
        }

    def values(self, chunk: Chunk, name: str) -> Array:
        if name == "group":
            return self._groups[self.files_of(chunk.row)]
        return super().values(chunk, name)


def _matrix(file: File) -> Tensor:
    found = read_arrays(file)
    for each in found.values():
        if isinstance(each, DataError):
            raise each
    tensors = [each for each in found.values() if isinstance(each, Tensor)]
    if len(tensors) != 1 or len(tensors[0].shape) != 2 or not tensors[0].shape[1]:
        held = ", ".join(f"{name or 'one'} of shape {each.shape}" for name, each in found.items())
        raise DataError(
            f"{file} must hold one matrix, whose last column is the label, but holds "
            f"{held[:300] or 'nothing'}. Other files are read by type: arrays."
        )
    tensors[0].check("the matrix")
    return tensors[0]


def _whole(values: Array) -> bool:
    if values.dtype.kind == "f":
        return bool(((np.rint(values) == values) & (np.abs(values) < np.float64(2**63))).all())
    return not values.size or int(values.max()) < 2**63


def _as_int64(label: Tensor, low: int, high: int) -> Array:
    return np.asarray(label.values(low, high), np.int64)
