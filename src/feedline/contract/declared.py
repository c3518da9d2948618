"""Check what a plugin declares, and hold its results to that. Later stages and kernels trust it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, get_args

from feedline.contract.stage import Stage
from feedline.data.chunk import Chunk, Level
from feedline.data.columns import DTYPES, Table
from feedline.data.fields import Field, Fields
from feedline.data.stream import Stream
from feedline.data.values import as_declared
from feedline.util.words import plural

_KINDS = ("text", "bytes", "object", "unknown")
_LEVELS = get_args(Level)


def is_plugin(stage: Stage) -> bool:
    return not type(stage).__module__.startswith("feedline.")


def described(stage: Stage) -> Stream:
    if is_plugin(stage):
        _check_names(stage)
    stream = stage.describe()
    if not isinstance(stream, Stream) or stream.level not in _LEVELS:
        found = f'the level "{stream.level}"' if isinstance(stream, Stream) else f"{stream!r:.60}"
        help = "return super().describe(), changed with dataclasses.replace. Levels: "
        raise stage.fault("bad-plugin", f"describes {found}", help + ", ".join(_LEVELS))
    return stream


def check_name(stage: Stage, name: str) -> None:
    """The output's name may change, since no other stage looks for it."""
    if stage.name != name and name in stage.context.consumers:
        stage.name, help = name, "give your attribute another name"
        raise stage.fault("bad-plugin", "sets self.name, by which the spec knows it", help)


def _check_names(stage: Stage) -> None:
    """Only a warning, since the method that a name hides may never be called."""
    base = next(each for each in type(stage).__mro__ if each.__module__.startswith("feedline."))
    for name, method in inspect.getmembers(base, inspect.isfunction):
        is_property = isinstance(getattr(type(stage), name), property | cached_property)
        own = None if is_property else getattr(stage, name)
        if name.startswith("__") or getattr(own, "__func__", own) is method:
            continue
        wanted = list(inspect.signature(method).parameters)[1:]
        if name.startswith("_") or not _takes(own, len(wanted)):
            message = f'has its own "{name}", which hides the method {name}({", ".join(wanted)})'
            help = f"give it another name, unless it is meant to replace that of {base.__name__}"
            stage.warn("hidden-method", message, help)


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def check_fields(stage: Stage, fields: Any) -> None:
    help = (
        'map each name to a type such as feedline.Field("text"), or to '
        'feedline.Field("array", "int64", (None,)) for integers of any length'
    )
    if not isinstance(fields, Mapping):
        raise stage.fault("bad-plugin", f"declares a {type(fields).__name__} as its fields", help)
    for name, field in fields.items():
        if fault := _fault_of(field):
            raise stage.fault("bad-plugin", f'declares "{name}" {fault}', help)


def _fault_of(field: Any) -> str | None:
    if not isinstance(field, Field):
        return f"as {field!r:.60}, which is not a Field"
    if field.kind != "array":
        return None if field.kind in _KINDS else f"with the unknown kind {field.kind!r}"
    if not isinstance(field.dtype, str) or field.dtype not in DTYPES:
        return f"with the dtype {field.dtype!r}, which is not the name of a type of number"
    if not isinstance(field.shape, tuple) or any((size or 0) < 0 for size in field.shape):
        return f"with the shape {field.shape!r}, which is not a tuple of sizes and None"
    return None


def conformed(table: Table, fields: Fields) -> Table:
    """Give lists of numbers the types that were declared for them."""
    return table | {
        name: as_declared(column, field, name)
        for name, column in table.items()
        if isinstance(column, list) and column and (field := fields.get(name))
        if field.kind == "array" and None not in field.shape[1:]
    }


def check_planned(stage: Stage, chunk: Chunk) -> None:
    rows = "samples" if chunk.packs is None else "rows"
    if (level := rows if chunk.batches is None else "batches") != stage.stream.level:
        message = f"gives {level}, but describes {stage.stream.level}"
        help = (
            "a stage that makes batches returns chunk.batched(offsets), and its describe returns "
            'dataclasses.replace(super().describe(), level="batches", size=None)'
        )
        raise stage.fault("bad-plugin", message, help)


def check_size(stage: Stage, taken: int, given: int) -> None:
    """Only a warning, since a loop that never asks for the length is not harmed."""
    size = stage.stream.size
    if taken != given and size is not None and size == stage.inputs[0].stream.size:
        message = f"turned {plural(taken, 'item')} into {given:,}, so len(loader) is wrong"
        help = "return dataclasses.replace(super().describe(), size=None) from describe"
        stage.warn("wrong-size", message, help)


def json_safe(stage: Stage, method: str, value: Any) -> Any:
    """Return what a method gave for a state or a key to hold."""
    try:
        json.dumps(value)
    except (TypeError, ValueError) as error:
        message = f"returned a value from {method} that cannot be saved: {error}"
        raise stage.fault("bad-plugin", message, "return text, such as a hexdigest()") from None
    return value
