"""Find the columns in a parsed pickle: NumPy's arrays, torch's tensors, lists and single values."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline.formats.arrays.pickles import Bytes, Call, Name, text_of
from feedline.formats.arrays.python_columns import Listed, Repeated
from feedline.formats.arrays.tensors import MOST_AXES, PART_BYTES, Extent, Tensor

MOST_DEPTH = 64

_NUMPY = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(\w+)")
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
# What one value costs of the budget that keeps shared references from multiplying without end.
_NODE = 16


class Unpickled:
    """Turns inert values into columns. `tensor` builds what a torch file's calls stand for."""

    def __init__(
        self, extent: Extent, tensor: Callable[[Call], Tensor | None] = lambda call: None
    ) -> None:
        self._extent, self._tensor, self._file = extent, tensor, extent.file
        self._budget = 64 * max(extent.size, extent.file.size) + PART_BYTES
        self._known: dict[int, tuple[Any, Any, int, int]] = {}
        self._deepest = 0

    def columns(self, top: Any, name: str = "") -> dict[str, Any]:
        """Return columns as `read_arrays` does. A value that is not a dict is called `name`."""
        try:
            top = self._shallow(top)
            if isinstance(top, tuple):
                top = {f"item{at}": each for at, each in enumerate(top)}
            elif isinstance(top, list) and top and all(isinstance(each, dict) for each in top):
                self._spend(_NODE * sum(map(len, top)))
                keys = dict.fromkeys(key for each in top for key in each)
                self._spend(len(keys) * len(top))
                top = {key: [each.get(key) for each in top] for key in keys}
            if not isinstance(top, dict):
                return {name: self._column(top, name)}
            prefix = f"{name}." if name else ""
            named = self._named(top)
            return {prefix + key: self._column(each, prefix + key) for key, each in named.items()}
        except _DAMAGE as error:
            raise DataError(f"{self._file} holds a damaged pickle: {error}") from None

    def _column(self, value: Any, name: str) -> Any:
        try:
            value = self._shallow(value)
            if isinstance(value, Tensor) and value.shape:
                return value
            if not isinstance(value, list | tuple):
                return Repeated(self._extent, self._plain(value, 0))
            if value and all(isinstance(each, Bytes) for each in value):
                self._spend(sum(len(each.data) for each in value))
                return Listed(self._extent, list(value))
            return Listed(self._extent, [self._plain(each, 1) for each in value])
        except DataError as error:
            return DataError(f'{error} Leave "{name}" out with `fields`.' if name else str(error))

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise DataError(f"{self._file} expands to over 64 times its size, which is the limit.")

    def _named(self, values: dict[Any, Any]) -> dict[str, Any]:
        if len(named := {self._key(key): each for key, each in values.items()}) < len(values):
            raise ValueError("two keys of a dict are the same as text")
        return named

    def _key(self, key: Any) -> str:
        key = self._shallow(key) if isinstance(key, Call) and _NUMPY.match(key.path) else key
        if isinstance(key, Tensor) and not key.shape:
            key = str(key.view().item())
        if not isinstance(key, str):
            raise DataError(f"{self._file} holds a dict whose keys are not text or numbers.")
        return key

    def _plain(self, value: Any, depth: int) -> Any:
        """Return a value as Python's own types and NumPy arrays."""
        if value is None or isinstance(value, int | float | str):
            self._spend(_NODE + (len(value) if isinstance(value, str) else 0))
            return value
        # What is shared is converted once, but paid for each time.
        if (known := self._known.get(id(value))) is None:
            before, above, self._deepest = self._budget, self._deepest, depth
            self._spend(_NODE)
            found = self._converted(self._shallow(value), depth) if depth <= MOST_DEPTH else None
            cost, height = before - self._budget, self._deepest - depth
            known = self._known[id(value)] = value, found, cost, height
            self._budget, self._deepest = before, above
        _, found, cost, height = known
        self._spend(cost)
        if depth + height > MOST_DEPTH:
            self._known.clear()
            raise DataError(f"{self._file} is nested over {MOST_DEPTH} deep, which is the limit.")
        self._deepest = max(self._deepest, depth + height)
        return found

    def _converted(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            self._spend(16 * _NODE + math.prod(value.shape) * value.dtype.itemsize)
            return value.values()
        if isinstance(value, Bytes):
            self._spend(len(value.data))
            return text_of(value) if value.old and Listed.is_text(value) else bytes(value.data)
        if isinstance(value, dict):
            self._spend(sum(len(key) for key in value if isinstance(key, str)))
            return {key: self._plain(each, depth + 1) for key, each in self._named(value).items()}
        if isinstance(value, list | tuple):
            return [self._plain(each, depth + 1) for each in value]
        return self._plain(value, depth)

    def _shallow(self, value: Any) -> Any:
        """Return what a call would have made, if it is one of those that only rebuild data."""
        for _ in range(MOST_DEPTH):
            if not isinstance(value, Call | Name):
                return value
            if isinstance(value, Name) or (made := self._rebuilt(value)) is value:
                break
            value = made
        raise DataError(
            f"{self._file} holds an object that only running code can make ({value.path}), and "
            "Feedline runs no code from data. If you trust the file, load it with type: python."
        )

    def _rebuilt(self, call: Call) -> Any:
        path, args = call.path, call.args
        match (found := _NUMPY.fullmatch(path)) and found[1]:
            case "_reconstruct" if args[0] == Name("numpy.ndarray"):
                return self._array(*call.state[-4:])
            case "_frombuffer":
                array = self._array(args[2], args[1], text_of(args[3]) == "F", args[0])
                return array if args[4:] in ((), (None,)) else _transposed(array, args[4])
            case "scalar":
                return self._array((), args[0], False, args[1])
        if path == "_codecs.encode" and text_of(args[1]) == "latin1":
            self._spend(len(args[0]))
            return Bytes(args[0].encode("latin-1"), None)
        if path in ("__builtin__.bytes", "builtins.bytes") and not args:
            return Bytes(b"", None)
        if path == "torch._utils._rebuild_parameter" or path.startswith("torch.jit._pickle."):
            return args[0]
        if path.startswith("__torch__.") and isinstance(call.state, dict):
            # A module of C++ or TorchScript, whose code is in other files, which are never read.
            own = {"training", "_is_full_backward_hook"}
            self._spend(_NODE * len(call.state))
            return {key: each for key, each in call.state.items() if key not in own}
        made = self._tensor(call)
        return call if made is None else made

    def _array(self, shape: Any, kind: Call, by_columns: Any, data: Any) -> Any:
        code, order = text_of(kind.args[0]), text_of(kind.state[1])
        if not isinstance(shape, tuple) or len(shape) > MOST_AXES:
            raise ValueError("an array has no shape")
        if not all(type(size) is int and 0 <= size < 2**62 for size in shape):
            raise ValueError("an array has no shape")
        if code[0] == "O" and isinstance(data, list) and len(data) == math.prod(shape):
            self._spend(len(data))
            for size in shape[:0:-1] if data else ():
                data = [data[at : at + size] for at in range(0, len(data), size)]
            return data if shape else data[0]
        if not re.fullmatch(r"[biufUS]\d{1,9}", code) or order not in ("<", ">", "|", "="):
            raise DataError(
                f"{self._file} holds an array of the type {code:.20}, which is not read."
            )
        if isinstance(data, Call) and not _NUMPY.match(data.path):
            data = self._rebuilt(data)
        dtype = np.dtype(order + code)
        if len(data.data) != math.prod(shape) * dtype.itemsize:
            raise ValueError("an array's size does not match its shape")
        if data.start is None:
            extent = Extent(self._file, len(data.data), unpack=lambda: [data.data])
            return Tensor.packed(extent, dtype, shape, bool(by_columns))
        return Tensor.packed(self._extent, dtype, shape, bool(by_columns), offset=data.start)


def _transposed(array: Tensor, axes: tuple[int, ...]) -> Tensor:
    if not all(type(axis) is int for axis in axes) or sorted(axes) != list(range(len(array.shape))):
        raise ValueError("an array's axes do not match its shape")
    shape, strides = (tuple(each[axis] for axis in axes) for each in (array.shape, array.strides))
    return replace(array, shape=shape, strides=strides)
