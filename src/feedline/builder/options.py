"""Turn pydantic's complaints into diagnostics that say what to write instead."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from feedline.errors import Diagnostic, KeyPath, suggest
from feedline.spec.source import STORAGE_OPTIONS, mask
from feedline.spec.tree import dotted, typed

M = TypeVar("M", bound=BaseModel)

_KINDS = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "int_parsing_size": "a smaller number",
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

_PYTHON_TYPES = ("tuple_type", "set_type", "frozen_set_type", "is_instance_of")
_NOT_IN_YAML = ", which YAML cannot hold. In the plugin, declare it as a list, a str or a Literal"


def validate(
    model: type[M],
    data: Mapping[str, Any],
    at: KeyPath,
    subject: str,
    home: Callable[[str], str] = lambda key: "",
) -> tuple[M | None, list[Diagnostic]]:
    """Return the options at the key `at`, or else what is wrong with them.

    `home` says where else in the spec an unknown key would be right, if anywhere.
    """
    try:
        return model.model_validate(data), []
    except ValidationError as error:
        by_path: dict[KeyPath, list[Any]] = {}
        for each in error.errors():
            by_path.setdefault(_path(data, each), []).append(each)
    parents = {path[:end] for path in by_path for end in range(len(path))}
    found, meant = [], set()
    for path, errors in by_path.items():
        owner, where = _owner(model, path[:-1]), (*at, *path)
        field = owner.model_fields.get(str(path[-1])) if path else None
        about = (field.description or "") if field else ""
        kinds = {each["type"] for each in errors}
        if kinds & {"extra_forbidden", "invalid_key"}:
            key = str(path[-1])
            help = suggest(key, owner.model_fields, "Options")
            if close := re.match(r'did you mean "(\w+)"', help):
                meant.add((*where[:-1], close[1]))
            misspelt = difflib.get_close_matches(key, owner.model_fields, cutoff=0.85)
            elsewhere = home(key) if len(path) == 1 and not misspelt else ""
            if hint := _key_hint(key, errors[0]["input"]) or elsewhere:
                help = f"{hint}. {help.removeprefix(f'{close[0]}? ') if close else help}"
            message = f'{subject} has no option "{mask(dotted(path))}"'
            found.append(Diagnostic("unknown-option", message, help, where, True))
        elif "missing" in kinds:
            message = f'{subject} needs "{dotted(path)}"'
            found.append(Diagnostic("missing-option", message, about, where))
        elif own := [each for each in errors if each["type"] not in _BOUNDS | _KINDS]:
            advice = _NOT_IN_YAML if own[0]["type"] in _PYTHON_TYPES else ""
            found.append(_refused(own[0]["msg"] + advice, data, path, at, subject))
        # Of a union's branches, the one that got furthest is the one that was meant.
        elif path not in parents:
            message, help = _mismatch(errors, dotted(path), _owner(model, path))
            found.append(Diagnostic("bad-value", f"{subject} {message}", help or about, where))
    return None, [f for f in found if not (f.code == "missing-option" and f.path in meant)]


def _path(data: Any, error: Any) -> KeyPath:
    """Return an error's key, without the names that pydantic gives to a union's branches."""
    path: list[str | int] = []
    for part in error["loc"]:
        listed = isinstance(data, list) and isinstance(part, int) and part < len(data)
        if listed or (isinstance(data, Mapping) and part in data):
            path.append(part)
            data = data[part]
    return (*path, error["loc"][-1]) if error["type"] == "missing" else tuple(path)


def _key_hint(key: str, value: Any) -> str:
    """Explain a key that is really a piece of a value, which `{...}` cut in the wrong place."""
    if value is not None:
        return ""
    if re.match(r"\w+[:=]", key):
        return "write KEY: VALUE, with a space after the colon"
    return "write numbers without commas, as 10000 or 10_000" if key.isdigit() else ""


def _refused(
    said: str, data: Mapping[str, Any], path: KeyPath, at: KeyPath, subject: str
) -> Diagnostic:
    """Report what one of the options' own validators raised."""
    reason = mask(re.sub(r"^(Value error|Assertion failed), ", "", said))
    if path:
        return Diagnostic("bad-value", f'{subject} has a bad "{dotted(path)}"', reason, at + path)
    # The first option that the reason names may come from another file, or from an override.
    named = [word for word in re.findall(r"\w+", reason) if word in data and word != "input"]
    fault = f'cannot use its "{named[0]}"' if named else "is not complete"
    fault = "has options that do not fit together" if len(set(named)) > 1 else fault
    return Diagnostic("bad-value", f"{subject} {fault}", reason, (*at, *named[:1]), True)


def _mismatch(errors: list[Any], name: str, inner: type[BaseModel]) -> tuple[str, str]:
    """Say what a value should have been and, where its look tells, how to write that."""
    value = errors[0]["input"]
    bounded = [each for each in errors if each["type"] not in (*_KINDS, "literal_error")]
    if bounded and value in ("", [], {}) and bounded[0]["ctx"].get("min_length") == 1:
        return f'has an empty "{name}"', ""
    wanted = dict.fromkeys(_wanted(each, inner) for each in bounded or errors)
    message = f'needs "{name}" to be {" or ".join(wanted)}'
    if STORAGE_OPTIONS.search(name) or mask(f"{name}: x") != f"{name}: x":
        return message, ""
    choices = re.findall(r'"([^"]*)"', " ".join(wanted))
    return f"{message}, not {_show(value)}", _value_hint(value, name, set(wanted), choices)


def _wanted(error: Any, inner: type[BaseModel]) -> str:
    if error["type"] == "model_type":
        keys = list(inner.model_fields)
        return f"a mapping like {{{', '.join(f'{key}: ...' for key in keys[:2])}}}"
    if error["type"] in _KINDS:
        return _KINDS[error["type"]]
    return _BOUNDS[error["type"]].format(**error["ctx"]).replace("'", '"').removesuffix(".0")


def _value_hint(value: Any, name: str, wanted: set[str], choices: list[str]) -> str:
    if value is None:
        return "give it a value, or leave the key out"
    if name == "input" and isinstance(value, list):
        return "this stage reads one input; join several with a mixer, such as concat or blend"
    if wanted == {"a mapping"} and isinstance(value, list):
        return "give each entry a name, as NAME: ..., in place of a dash or brackets"
    if "text" in wanted and isinstance(value, int | float):
        return "put it in quotes to keep it as text"
    if not isinstance(value, str):
        return ""
    numeric = not wanted.isdisjoint({"a whole number", "a number"})
    if "true or false" in wanted and value.lower() in ("yes", "no", "on", "off", "y", "n"):
        return "only true and false are booleans"
    if (numeric or "true or false" in wanted) and isinstance(typed(value), int | float):
        return "drop the quotes; for an environment variable, write ${oc.decode:${oc.env:NAME}}"
    if numeric and re.match(r"[-+]?\.?\d", value):
        return "write a plain number, such as 10, 10_000, 0.5 or 1e6, with no leading zero or unit"
    if close := difflib.get_close_matches(value.lower(), choices, n=1):
        return f'did you mean "{close[0]}"?'
    return "put it in brackets, even if there is only one" if "a list" in wanted else ""


def _show(value: Any) -> str:
    if isinstance(value, Mapping | list):
        kind = "mapping" if isinstance(value, Mapping) else "list"
        return f"a {kind} of {len(value)}" if value else f"an empty {kind}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, str):
        return f'the text "{mask(value)[:60]}"'
    return str(value)[:60] if isinstance(value, int | float) else f"a {type(value).__name__}"


def _owner(model: type[BaseModel], path: KeyPath) -> type[BaseModel]:
    """Return the model that holds the options at a key."""
    for part in path:
        if field := model.model_fields.get(str(part)):
            model = next(_models(field.annotation), model)
    return model


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    plain = isinstance(annotation, type) and not get_args(annotation)
    if plain and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _models(inner)
