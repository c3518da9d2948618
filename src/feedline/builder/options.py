"""Turn pydantic's complaints into diagnostics that say what to write instead."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from feedline.errors import Diagnostic, KeyPath, suggest

M = TypeVar("M", bound=BaseModel)

_KINDS = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
}
_BOUNDS = {
    "greater_than": "more than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "literal_error": "{expected}",
    "too_short": "at least {min_length} long",
    "too_long": "at most {max_length} long",
    "string_too_short": "at least {min_length} long",
}


def validate(
    model: type[M], data: Mapping[str, Any], at: KeyPath, subject: str
) -> tuple[M | None, list[Diagnostic]]:
    """Return the options at the key `at`, or else what is wrong with them."""
    try:
        return model.model_validate(data), []
    except ValidationError as error:
        by_path: dict[KeyPath, list[Any]] = {}
        for each in error.errors():
            by_path.setdefault(_path(data, each), []).append(each)
    found = []
    for path, errors in by_path.items():
        # Of a union's branches, the one that got furthest is the one that was meant.
        deeper = any(other[: len(path)] == path and other != path for other in by_path)
        if not (deeper and all(each["type"] in _BOUNDS | _KINDS for each in errors)):
            found.append(_explain(model, path, errors, at, subject))
    meant = {f.help.split('"')[1] for f in found if f.help.startswith("did you mean")}
    return None, [f for f in found if not (f.code == "missing-option" and f.path[-1] in meant)]


def _path(data: Any, error: Any) -> KeyPath:
    """Return an error's key, without the names that pydantic gives to a union's branches."""
    path: list[str | int] = []
    for part in error["loc"]:
        listed = isinstance(data, list) and isinstance(part, int) and part < len(data)
        if listed or (isinstance(data, Mapping) and part in data):
            path.append(part)
            data = data[part]
    return (*path, error["loc"][-1]) if error["type"] == "missing" else tuple(path)


def _explain(
    model: type[BaseModel], path: KeyPath, errors: list[Any], at: KeyPath, subject: str
) -> Diagnostic:
    name, first, where = ".".join(map(str, path)), errors[0], (*at, *path)
    owner = _owner(model, path[:-1])
    field = owner.model_fields.get(str(path[-1])) if path else None
    about = (field.description or "") if field else ""
    if first["type"] in ("extra_forbidden", "invalid_key"):
        help = suggest(path[-1], owner.model_fields, "Options")
        return Diagnostic("unknown-option", f'{subject} has no option "{name}"', help, where, True)
    if first["type"] == "missing":
        return Diagnostic("missing-option", f'{subject} needs "{name}"', about, where)
    if own := [each for each in errors if each["type"] not in _BOUNDS | _KINDS]:
        reason = re.sub(r"^(Value error|Assertion failed), ", "", own[0]["msg"])
        fault = f'has a bad "{name}"' if path else "has options that do not fit together"
        return Diagnostic("bad-value", f"{subject} {fault}", reason, where, not path)
    bounded = [each for each in errors if each["type"] not in (*_KINDS, "literal_error")]
    wanted = dict.fromkeys(
        _KINDS.get(each["type"]) or _BOUNDS[each["type"]].format(**each["ctx"])
        for each in bounded or errors
    )
    value = first["input"]
    if first["type"] == "literal_error" and isinstance(value, str):
        about = suggest(value, re.findall(r"'([^']*)'", first["ctx"]["expected"]), "Values")
    elif "text" in wanted and isinstance(value, int | float):
        about = "put it in quotes to keep it as text"
    given = "" if "storage_options" in path else f", not {_show(value)}"
    message = f'{subject} needs "{name}" to be {" or ".join(wanted)}{given}'
    return Diagnostic("bad-value", message.replace("'", '"'), about, where)


def _show(value: Any) -> str:
    if isinstance(value, Mapping | list):
        kind = "mapping" if isinstance(value, Mapping) else "list"
        return f"a {kind} of {len(value)}" if value else f"an empty {kind}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    from feedline.spec.source import mask

    return f'"{mask(value)[:60]}"' if isinstance(value, str) else str(value)[:60]


def _owner(model: type[BaseModel], path: KeyPath) -> type[BaseModel]:
    """Return the model that holds the options at a key."""
    for part in path:
        if field := model.model_fields.get(str(part)):
            model = next(_models(field.annotation), model)
    return model


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and not get_args(annotation):
        if issubclass(annotation, BaseModel):
            yield annotation
    for inner in get_args(annotation):
        yield from _models(inner)
