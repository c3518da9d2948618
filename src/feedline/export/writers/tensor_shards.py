"""`GROUP_FIRST-LAST.pt`: one tensor a file, whose last column is the label."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from feedline.contract import Stage, register
from feedline.contract.upstream import lookups, partition
from feedline.contract.writer import Part, Unfit, Writer, stem
from feedline.data.chunk import Chunk
from feedline.data.columns import Spans, Table
from feedline.data.fields import ANY
from feedline.data.offsets import Array, Ints
from feedline.errors import DataError

_BAD_GROUP = re.compile(r'^$|^\.|_\d+-\d|[/\\:*?"<>|\x00-\x1f\ud800-\udfff]')
_LONGEST_GROUP = 200


@register("tensor_shards")
class TensorShards(Writer):
    names = r".*_\d+-\d+\.\w+"
    keeps = ("features", "label", "group")

    def check(self, parts: Mapping[str, Iterable[Part]]) -> None:
        self.need("features")
        self.need("label")

    def groups(self, output: Stage, rows: Chunk) -> Iterator[tuple[str, Chunk]]:
        fields = output.stream.fields
        if "group" not in fields and (
            ANY not in fields or "group" not in output.read(rows[:1], None)
        ):
            yield stem(output.name), rows
            return
        numbers: dict[str, int] = {}
        values = rows.firsts(lookups(output).values(rows, "group")).tolist()
        codes = {value: numbers.setdefault(str(value), len(numbers)) for value in _distinct(values)}
        names = list(numbers)
        for code, found in partition(rows, np.array(list(map(codes.get, values))))[0]:
            name = names[code]
            if _BAD_GROUP.search(name) or len(name.encode()) > _LONGEST_GROUP:
                where = output.context.sources[found.source[0]].at(int(found.row[0]))
                raise DataError(
                    f"{where}: the group {name[:_LONGEST_GROUP]!r} cannot be the start of a "
                    "file's name. Change it with a map stage."
                )
            yield name, found

    def encode(self, table: Table, numbers: Ints) -> Array:
        features, label = (_widened(self.numbers(table, name)) for name in ("features", "label"))
        if len(features.field.shape) != 1 or label.field.shape:
            raise Unfit(
                "features must be a row of numbers and label a single number, but they are "
                f"{features.field} and {label.field}"
            )
        if (widths := features.lengths).min() != widths.max():
            raise Unfit(f"features has from {widths.min()} to {widths.max()} values, not one width")
        values, labels = features.flat().reshape(len(widths), widths[0]), label.flat()
        # Torch can do next to nothing with the wider unsigned types.
        dtypes = [values.dtype] * (values.dtype.name not in ("uint16", "uint32"))
        dtypes += [np.dtype("float32")] * (values.dtype == np.float16)
        dtypes += [np.result_type(values.dtype, labels.dtype, np.int64)]
        with np.errstate(all="ignore"):
            for dtype in dtypes:
                if _holds(dtype, labels) and _holds(dtype, values):
                    return np.column_stack([values.astype(dtype), labels.astype(dtype)])
        raise Unfit(f"no type holds both features ({values.dtype}) and the label {labels[0]}")

    def write(self, part: Part, pieces: Iterator[Array], folder: Path) -> dict[str, Any]:
        import torch

        if not (arrays := list(pieces)):
            return {}
        if len(widths := {array.shape[1] - 1 for array in arrays}) > 1:
            raise Unfit(
                f'in the group "{part.group}", features has from {min(widths)} to {max(widths)} '
                "values, not one width"
            )
        matrix = np.concatenate(arrays)
        if not all(_holds(matrix.dtype, array) for array in arrays):
            raise Unfit(f'in the group "{part.group}", no type holds all features and labels')
        if len(self.settings.outputs) > 1:
            (folder := folder / stem(part.output)).mkdir()
        name = f"{part.group}_{part.first}-{part.first + len(matrix) - 1}.pt"
        # Given a path, torch would put the file's name inside it, and hide why a write failed.
        with (folder / name).open("wb") as out:
            try:
                torch.save(torch.from_numpy(matrix), out)
            except RuntimeError as error:
                raise error.__context__ or error from None
        return {"group": part.group}


def _distinct(values: list[object]) -> Iterator[object]:
    try:
        found = dict.fromkeys(values)
    except TypeError:
        found = {None: None}
    if not all(isinstance(value, str | int) for value in found):
        raise DataError('the field "group" must hold text or a whole number in every sample')
    return iter(found)


def _widened(column: Spans) -> Spans:
    return column.cast("float32") if column.field.dtype == "bfloat16" else column


def _holds(dtype: np.dtype[np.generic], values: Array) -> bool:
    if values.dtype == dtype:
        return True
    cast = values.astype(dtype)
    same = np.array_equal(cast.astype(values.dtype), values, equal_nan=True)
    return same and np.array_equal(cast < 0, values < 0)
