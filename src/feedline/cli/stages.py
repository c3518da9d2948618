"""`feedline stages`: the stage types and their options, from the stages' own declarations."""

from __future__ import annotations

import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import typer

from feedline.cli._catalog import Entry, Plugins, catalog
from feedline.cli._showing import as_yaml
from feedline.spec.model import Runner, Spec

_KINDS = ("source", "mixer", "blender", "permuter", "bucketizer", "transform", "loader")
_NOUNS = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}
_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


class Format(StrEnum):
    text = "text"
    markdown = "markdown"


class Option(NamedTuple):
    name: str
    values: str
    default: str
    meaning: str


def command(
    type: Annotated[
        str | None, typer.Argument(metavar="[TYPE]", help="Show the options of this type.")
    ] = None,
    format: Annotated[
        Format, typer.Option(help="With markdown, print a reference page of all options.")
    ] = Format.text,
    plugins: Plugins = None,
) -> None:
    """List the stage types, or show the options of one."""
    entries = catalog(plugins, type)
    if format is Format.markdown:
        lines = _section(entries[0], []) if type else _page(entries)
    else:
        lines = _details(entries[0]) if type else _listing(entries)
    print("\n".join(lines).strip())


def _by_kind(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    kinds = dict.fromkeys([*_KINDS, *(entry.kind for entry in entries)])
    groups = {f"{kind.title()}s": [e for e in entries if e.kind == kind] for kind in kinds}
    return {title: group for title, group in groups.items() if group}


def _wrapped(text: str, first: str) -> str:
    width = max(min(shutil.get_terminal_size().columns, 100), len(first) + 20)
    filled = textwrap.fill(text, width, initial_indent=first, subsequent_indent=" " * len(first))
    return filled or first.rstrip()


def _listing(entries: Sequence[Entry]) -> Iterator[str]:
    width = max(len(entry.name) for entry in entries)
    for title, group in _by_kind(entries).items():
        yield f"\n{title}"
        yield from (_wrapped(entry.summary, f"  {entry.name:<{width}}  ") for entry in group)
    yield "\nFor the options of one: feedline stages TYPE"


def _details(entry: Entry) -> Iterator[str]:
    yield f"{entry.name} ({entry.kind})\n\n{entry.doc}\n\nOptions"
    for name, values, default, meaning in _options(entry.schema, entry.schema):
        note = f"default {default}" if default not in ("", "required") else default
        yield f"  {name}: {values.replace('`', '')}" + f" ({note})" * bool(note)
        yield from [_wrapped(meaning, " " * 6)] if meaning else []


def _page(entries: Sequence[Entry]) -> Iterator[str]:
    yield "# Stage reference\n"
    yield "This page is what `feedline stages --format markdown` prints; `make docs` rewrites it.\n"
    yield "| Kind | Types |\n|---|---|"
    groups = _by_kind(entries)
    for title, group in groups.items():
        yield f"| {title} | {', '.join(f'[`{e.name}`](#{e.name})' for e in group)} |"
    for title, model in (("Top-level keys", Spec), ("Runner options", Runner)):
        schema = model.model_json_schema()
        yield f"\n## {title}"
        yield from _table([each for each in _options(schema, schema) if "." not in each.name])
    for title, group in groups.items():
        yield f"\n## {title}"
        # Options that most of a kind have, word for word, are told once.
        options = [list(_options(entry.schema, entry.schema)) for entry in group]
        common = [
            option
            for option in dict.fromkeys(each for own in options for each in own)
            if option.name != "input"
            and sum(option in own for own in options) > max(len(group) * 2 // 3, 2)
        ]
        if common:
            yield f"\nOptions that {title.lower()} share:"
            yield from _table(common)
        for entry in group:
            yield from _section(entry, common)


def _section(entry: Entry, common: Sequence[Option]) -> Iterator[str]:
    yield f"\n### {entry.name}\n\n{entry.doc}"
    options = list(_options(entry.schema, entry.schema))
    yield from _table([option for option in options if option not in common])
    if shared := [f"`{o.name}`" for o in options if o in common and "." not in o.name]:
        yield f"\nShared options: {', '.join(shared)}."


def _table(options: Sequence[Option]) -> Iterator[str]:
    if options:
        yield "\n| Option | Values | Default | Meaning |\n|---|---|---|---|"
    for name, values, default, meaning in options:
        default = default if default in ("", "required") else f"`{default}`"
        # Outside code spans, these signs would be read as markup.
        values, meaning = (
            re.sub(r"(`[^`]*`)|[*<\[]", lambda m: m[1] or f"\\{m[0]}", " ".join(text.split()))
            for text in (values.replace("<=", "≤").replace(">=", "≥"), meaning)
        )
        cells = (cell.replace("|", "\\|") for cell in (f"`{name}`", values, default, meaning))
        yield f"| {' | '.join(cells)} |"


def _options(schema: dict[str, Any], root: dict[str, Any], prefix: str = "") -> Iterator[Option]:
    for name, option in schema.get("properties", {}).items():
        default = option.get("default")
        shown = "" if default in (None, [], {}) else as_yaml(default, inline=True)
        if name in schema.get("required", ()):
            shown = "required" if not prefix else ""
        yield Option(prefix + name, _values(option, root), shown, option.get("description", ""))
        for step, inner in _nested(option, root) if prefix.count(".") < 3 else ():
            yield from _options(inner, root, f"{prefix}{name}{step}.")


def _resolved(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(schema, dict):
        return {}
    return root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _nested(schema: Any, root: dict[str, Any], at: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the groups of options inside a value, each with the key that leads to it."""
    schema = _resolved(schema, root)
    if "properties" in schema:
        yield at, schema
    for each in schema.get("anyOf", ()):
        yield from _nested(each, root, at)
    for key, step in (("items", ".N"), ("additionalProperties", ".NAME")):
        if key in schema:
            yield from _nested(schema[key], root, at + step)


def _values(schema: Any, root: dict[str, Any]) -> str:
    schema = _resolved(schema, root)
    if "anyOf" in schema:
        each = (_values(one, root) for one in schema["anyOf"] if one.get("type") != "null")
        return " or ".join(dict.fromkeys(each))
    if "enum" in schema or "const" in schema:
        choices = schema.get("enum") or [schema["const"]]
        return ", ".join(f"`{as_yaml(each, inline=True)}`" for each in choices)
    if schema.get("type") == "array":
        fixed = schema.get("minItems", 0) == schema.get("maxItems")
        count = f"{schema['minItems']} x " if fixed else ""
        return f"list of {count}{_inner(schema.get('items'), root)}"
    if schema.get("type") == "object":
        if "properties" in schema:
            return f"`{{{', '.join(schema['properties'])}}}`"
        values = schema.get("additionalProperties")
        return f"mapping to {_inner(values, root)}" if isinstance(values, dict) else "mapping"
    # Bounds that only keep a number within 64 bits tell a reader nothing.
    bounds = [
        f"{sign} {schema[k]:,}" for k, sign in _BOUNDS.items() if schema.get(k, 2**62) < 2**62
    ]
    return f"{_NOUNS.get(schema.get('type', ''), 'any')} {' and '.join(bounds)}".strip()


def _inner(schema: Any, root: dict[str, Any]) -> str:
    text = _values(schema, root)
    return f"({text})" if " " in text and not text.startswith("`{") else text
