"""The public surface, as one line for each fact. A release may add lines, and never lose one."""

import importlib
import inspect
import json
import re
from enum import Enum
from pathlib import Path
from typing import get_args, get_type_hints

import typer

import feedline
from feedline.cli import COMMANDS
from feedline.contract import registry
from feedline.contract.upstream import Upstream
from feedline.contract.writer import Part
from feedline.plan.reader import Reader
from feedline.plan.step import Generator
from feedline.spec.model import Spec

REPO = Path(__file__).parents[2]
MODULES = [
    "feedline",
    "feedline.testing",
    "feedline.integrations",
    "feedline.integrations.megatron",
]
TRAINERS = ["feedline.integrations.lightning", "feedline.integrations.transformers"]

# The members that the manual names. A loader's are all public.
MEMBERS = {
    feedline.Stage: "accepts asks close describe edit editable fault need open path_of plan start"
    " warn",
    feedline.Source: "identity open read_rows",
    feedline.FileSource: "fields samples suffixes",
    feedline.Field: "__init__",
    feedline.Writer: "check encode finish keeps need rows_per_file write",
    Part: "name",
    Generator: "permutation uniform",
    feedline.Mixer: "choose edit matched record start",
    feedline.Windowed: "arrange",
    feedline.Transform: "fingerprint open reads removes writes",
    feedline.Chunk: "batched take totals",
    feedline.Step: "drop generator key",
    Reader: "peek read",
    Upstream: "sizes values",
    feedline.Loader: " ".join(name for name in vars(feedline.Loader) if name[0] != "_")
    + " __enter__ __exit__ __iter__ __len__",
}
BOUNDS = "minimum maximum exclusiveMinimum exclusiveMaximum minItems maxItems minLength maxLength"


def call(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"python {name} requires ({', '.join(required)})"
    for at, each in enumerate(parameters):
        place = f"at {at}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"python {name} takes {each.name}{default}, {place}"


def names(modules):
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                yield from call(name, value)
                continue
            yield f"python {name} is a class"
            if module.__name__ in TRAINERS:
                yield from call(name, value.__init__)
            for base in value.__mro__[1:]:
                if base.__name__ in {*feedline.__all__, "Exception", "UserWarning"}:
                    yield f"python {name} extends {base.__name__}"


def members():
    for owner, listed in MEMBERS.items():
        for member in listed.split():
            value, name = getattr(owner, member), f"{owner.__name__}.{member}"
            yield from call(name, value) if callable(value) else [f"python {name} is a value"]


def options(name, model):
    schema = model.model_json_schema()

    def walk(name, node):
        if "default" in node:
            yield f"{name} = {json.dumps(node['default'])}"
        if "$ref" in node:
            yield from walk(name, schema["$defs"][node["$ref"].rpartition("/")[2]])
        elif choices := node.get("anyOf") or node.get("allOf"):
            for each in choices:
                yield from walk(name, each)
        elif "enum" in node or "const" in node:
            for each in node.get("enum") or [node["const"]]:
                yield f"{name} takes {json.dumps(each)}"
        elif "properties" in node:
            yield f"{name} requires ({', '.join(sorted(node.get('required', ())))})"
            for key, each in node["properties"].items():
                yield from walk(f"{name}.{key}", each)
        else:
            bounds = [f", {key} {node[key]:g}" for key in BOUNDS.split() if key in node]
            yield f"{name} takes {node.get('type', 'anything')}{''.join(bounds)}"
            for key in ("items", "additionalProperties"):
                if isinstance(inner := node.get(key), dict) and inner:
                    yield from walk(f"{name}.*", inner)

    return walk(name, schema)


def built_in():
    stages = {name: registry.lookup(name) for name in registry.names()}
    return {name: each for name, each in stages.items() if each.__module__.startswith("feedline.")}


def flags():
    app, functions = typer.Typer(), {}
    for name in COMMANDS:
        functions[name] = importlib.import_module(f"feedline.cli.{name}").command
        app.command(name)(functions[name])
    for name, command in typer.main.get_command(app).commands.items():
        hints = get_type_hints(functions[name])
        spelt = {p.name: p.opts[0] if p.opts[0][0] == "-" else f"argument {at}"
                 for at, p in enumerate(command.params)}  # fmt: skip
        required = sorted(spelt[each.name] for each in command.params if each.required)
        yield f"command {name} requires ({', '.join(required)})"
        for each in command.params:
            flag = f"command {name} {spelt[each.name]}"
            yield f"{flag} = {json.dumps(getattr(each.default, 'value', each.default))}"
            for kind in get_args(hints[each.name]) or [hints[each.name]]:
                if isinstance(kind, type) and issubclass(kind, Enum):
                    yield from (f'{flag} takes "{choice.value}"' for choice in kind)
                elif kind is not type(None):
                    word = {int: "integer", bool: "no value"}.get(kind, "text")
                    many = each.multiple or each.nargs != 1
                    yield f"{flag} takes {word}{', repeated' * many}"


def codes():
    """Return the diagnostic codes that the manual lists. Another test finds them in the source."""
    page = (REPO / "docs/reference/codes.md").read_text("utf-8")
    return set(re.findall(r"(?m)^\| `([a-z-]+)` \|", page))


def facts():
    """Return all but the trainers' facts, which need their libraries."""
    found = {*names(MODULES), *members(), *options("spec", Spec), *flags()}
    found.update(f'command export --format takes "{name}"' for name in registry.writers.built_in)
    for name, stage in built_in().items():
        found.update(options(f"stage {name}", stage.Config))
    return found | {f"code {code}" for code in codes()}
