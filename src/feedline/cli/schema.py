"""`feedline schema`: a JSON Schema of specs, for editors."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from feedline.cli._catalog import Entry, Plugins, catalog
from feedline.spec.model import Spec

_LATER = {"type": "string", "pattern": r"\$\{|^\?\?\?$|^<[\w.-]+>$"}


def command(plugins: Plugins = None) -> None:
    """Print a JSON Schema of specs, with every installed stage type."""
    print(json.dumps(spec_schema(catalog(plugins)), indent=2))


def spec_schema(entries: Sequence[Entry]) -> dict[str, Any]:
    """Describe a spec as it is written: before composition, and with its interpolations."""
    top = Spec.model_json_schema()
    schema = _plain(top, top.get("$defs", {}))
    options, required = [], []
    for entry in entries:
        own = _plain(entry.schema, entry.schema.get("$defs", {}))
        own["description"] = entry.doc
        own["properties"] = {"type": True, **own.get("properties", {})}
        typed = {"properties": {"type": {"const": entry.name}}, "required": ["type"]}
        if needed := own.pop("required", None):
            required.append({"if": typed, "then": {"required": needed}})
        options.append({"if": typed, "then": own})
    names = [{"const": entry.name, "description": entry.summary} for entry in entries]
    kind = {"description": "The stage's type.", "anyOf": [*names, _LATER]}
    stage = {"type": "object", "properties": {"type": kind}, "allOf": options}
    schema["properties"] |= {
        "stages": _or_later(
            {
                "description": top["properties"]["stages"]["description"],
                "type": "object",
                "additionalProperties": _or_later(stage),
            }
        ),
        "defaults": {"description": "A Hydra defaults list.", "type": "array"},
        "hydra": {"description": "Hydra's own settings.", "type": "object"},
    }
    for name in ("vars", "each", "ignore"):
        schema["properties"][name]["anyOf"].append({"type": "null"})
    # What a file leaves out may come from the files in its defaults list, or from a template.
    whole = {"minProperties": 1, "additionalProperties": {"required": ["type"], "allOf": required}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Feedline spec",
        "if": {"not": {"anyOf": [{"required": ["defaults"]}, {"required": ["each"]}]}},
        "then": {"required": schema.pop("required"), "properties": {"stages": whole}},
        **schema,
    }


def _plain(schema: Any, definitions: dict[str, Any], inside: tuple[str, ...] = ()) -> Any:
    """Put definitions in place, since each stage has its own, and allow `${...}` for any value."""
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        # Options that contain themselves are checked to one level.
        known = {} if name in inside else definitions[name]
        schema, inside = known | schema, (*inside, name)
    dropped = ("$defs", "$ref", "title", "discriminator")
    plain = {key: value for key, value in schema.items() if key not in dropped}
    if "anyOf" in plain and "minLength" in plain:
        plain["minItems"] = plain["minLength"]  # pydantic means it for a union's lists too.
    for key, value in plain.items():
        if key == "properties":
            plain[key] = {n: _or_later(_plain(s, definitions, inside)) for n, s in value.items()}
        elif key in ("items", "additionalProperties"):
            plain[key] = _or_later(_plain(value, definitions, inside))
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            plain[key] = [_plain(each, definitions, inside) for each in value]
    return plain


def _or_later(schema: Any) -> Any:
    if not isinstance(schema, dict) or not schema:
        return schema
    hints = {key: schema.pop(key) for key in ("description", "default") if key in schema}
    return {
        **hints,
        "anyOf": [
            *(schema["anyOf"] if len(schema) == 1 and "anyOf" in schema else [schema]),
            _LATER,
        ],
    }
