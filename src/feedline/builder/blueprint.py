"""Check a spec's options and wiring, and keep what is sound for building outputs from."""

from __future__ import annotations

import graphlib
import os
import traceback
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from feedline.builder.catalogue import spare
from feedline.builder.codes import PLUGIN, refusal
from feedline.builder.options import validate
from feedline.contract import registry
from feedline.contract.hooks import Joins
from feedline.contract.stage import Stage, StageConfig
from feedline.errors import Diagnostic, KeyPath, SpecError, suggest
from feedline.spec.document import Document
from feedline.spec.model import Runner, Spec
from feedline.spec.source import STORAGE_OPTIONS, mask
from feedline.util import imports

MOST_DEPTH = 48
SHORTEST_SECRET = 8
"""A shorter storage option, such as a region, may stand in other text by chance."""


@dataclass(frozen=True)
class Node:
    stage: type[Stage]
    config: StageConfig


class Blueprint:
    """A spec, checked as far as that needs no stage objects. Faults are in `diagnostics`."""

    def __init__(self, document: Document, ignore: Iterable[str] = ()) -> None:
        self.document = document
        self.diagnostics: list[Diagnostic] = []
        written = document.data.get("ignore")
        listed = [*ignore, *(written if isinstance(written, list) else ())]
        self.ignored = frozenset(str(code).removeprefix(PLUGIN) for code in listed)
        """The codes of the warnings that are not given."""
        self.nodes: dict[str, Node] = {}
        """The stages whose own options are sound."""
        self.types: dict[str, type[Stage]] = {}
        """The class of each stage whose type is known, sound or not."""
        self.wires: dict[str, list[tuple[KeyPath, str]]] = {}
        self.tangled: set[str] = set()
        """The stages whose inputs must not be followed: they form a cycle, or too long a chain."""
        self._seen: set[Hashable] = set()
        self._unread = {each.path for each in document.diagnostics if each.path and not each.on_key}
        for each in document.diagnostics:
            self._add(each)
        self.spec = self._top()
        self._plugins_sound = self._import_plugins()
        for name, options in self.spec.stages.items():
            self._find_type(name, options)
        for name in self.types:
            self._check_options(name)
        self._check_wires()
        self._check_names()
        self.sinks = self._sinks()
        """The stages that no other reads, apart from a catalogue's spare sources."""

    def folder(self, key: KeyPath) -> Path:
        """Return where a relative path that is written at this key starts."""
        document = self.document
        if key and document.overridden(key):
            return document.launch
        if self.spec.root is None:
            return document.folder
        base = document.launch if document.overridden(("root",)) else document.folder
        return base / os.path.expanduser(self.spec.root)  # noqa: PTH111 (Path's can raise)

    @property
    def plugin_folders(self) -> list[Path]:
        return [self.folder(()), self.document.launch]

    def report(self, found: Iterable[Diagnostic]) -> None:
        """Add findings, apart from repeats and those about a value that could not be read."""
        for each in map(self.document.located, found):
            if not any(each.path[: end + 1] in self._unread for end in range(len(each.path))):
                message, help = self.hidden(each.message), self.hidden(each.help)
                self._add(replace(each, message=message, help=help))

    def _add(self, found: Diagnostic) -> None:
        ignored = found.severity == "warning" and found.code in self.ignored
        if not ignored and (same := self.document.identity(found)) not in self._seen:
            self._seen.add(same)
            self.diagnostics.append(found)

    def hidden(self, text: str) -> str:
        """Star out any storage option's value, which a library's error may well quote."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    @cached_property
    def _secrets(self) -> list[str]:
        return sorted(set(_storage_values(self.document.data, False)), key=len, reverse=True)

    @property
    def errors(self) -> list[Diagnostic]:
        return [each for each in self.diagnostics if each.severity == "error"]

    def raise_errors(self) -> None:
        if self.errors:
            raise SpecError(*self.errors)

    def _sinks(self) -> list[str]:
        read = {name for wires in self.wires.values() for _, name in wires}
        unread = [name for name in self.spec.stages if name not in read]
        unnamed = [n for n in unread if n != self.spec.output and n not in self.spec.runner.outputs]
        entries = spare(unnamed, self.types, self.wires, self.document)
        return [name for name in unread if name not in entries] or unread

    @property
    def outputs(self) -> list[str]:
        """Every stage that the spec treats as an output."""
        named = [*filter(None, [self.spec.output]), *self.sinks, *self.spec.runner.outputs]
        return [name for name in dict.fromkeys(named) if name in self.spec.stages]

    def choose(self, output: str | None) -> str:
        """Return the stage to iterate."""
        name = self.spec.output if output is None else output
        if name is None and len(self.sinks) == 1:
            return self.sinks[0]
        if name is not None and name in self.spec.stages:
            return name
        if name is None:
            message = f"the spec has several outputs: {', '.join(self.sinks)}"
            help = 'choose one with "output:" in the spec, --output, or load(..., output=...)'
            found = Diagnostic("ambiguous-output", message, help, ("stages",), True)
        else:
            help = suggest(name, self.spec.stages, "Stages")
            found = Diagnostic(
                "unknown-output", f'there is no stage "{name}"', help, ("stages",), True
            )
        raise SpecError(self.document.located(found))

    def _top(self) -> Spec:
        data = self.document.data
        spec, found = validate(Spec, data, (), "the spec", self._top_home)
        self.report(found)
        if isinstance(root := data.get("root"), str) and "://" in root:
            message = 'the spec needs "root" to be a local folder, not a URL'
            help = "put the URL in vars, and start each path with ${vars.NAME}/"
            self.report([Diagnostic("bad-value", message, help, ("root",))])
        if spec is not None:
            return spec
        # The stages are still worth checking.
        faulty = {each.path[0] for each in found if each.path}
        sound = {key: data[key] for key in Spec.model_fields if key in data and key not in faulty}
        stages = data.get("stages")
        stages = stages if isinstance(stages, dict) else {}
        named = {name: options for name, options in stages.items() if isinstance(name, str)}
        return Spec.model_validate({**sound, "stages": {"": None}}).model_copy(
            update={"stages": named}
        )

    def _top_home(self, key: str) -> str:
        value = self.document.data.get(key)
        if isinstance(value, dict) and "type" in value:
            return 'if this is a stage, indent it under "stages"'
        if isinstance(value, dict) and "stages" in value:
            return (
                f"if the spec is under this key, pass --key {key}; if it comes from a config "
                'group, start that file with "# @package _global_"'
            )
        return _general_home(key)

    def _stage_home(self, name: str, key: str) -> str:
        value = self.spec.stages[name].get(key)
        if isinstance(value, dict) and "type" in value:
            return f'if this is a stage, indent it as much as "{name}"'
        if key in ("input", "inputs") and self.types[name].kind == "source":
            return "a source reads data, not another stage"
        if key in self._owners and key not in ("input", "inputs"):
            return f'"{key}" is an option of stage "{self._owners[key]}"'
        return _general_home(key)

    @cached_property
    def _owners(self) -> dict[str, str]:
        """The first stage that has each option."""
        stages = reversed(self.types.items())
        return {key: name for name, stage in stages for key in stage.Config.model_fields}

    def _import_plugins(self) -> bool:
        sound = True
        for at, module in enumerate(self.spec.plugins):
            try:
                imports.load(module, self.plugin_folders)
            except (Exception, SystemExit) as error:
                message = f'the plugin "{module}" cannot be imported: {failure(error)}'
                help = "name a module that is installed or is next to the spec, without .py"
                if not f"{module}.".startswith(f"{getattr(error, 'name', None)}."):
                    help = "fix the module, or install what it needs"
                self.report([Diagnostic("bad-plugin", message, help, ("plugins", at))])
                sound = False
        return sound

    def _find_type(self, name: str, options: Any) -> None:
        at, subject = ("stages", name), f'stage "{name}"'
        if not isinstance(options, dict):
            help = "write its options as a mapping, such as {type: batch, input: rows, size: 32}"
            help = f"{home}; else {help}" if (home := _general_home(name)) else help
            self.report([Diagnostic("bad-stage", f"{subject} is not a mapping", help, at)])
            return
        self.wires[name] = _written_wires(options)
        if not isinstance(kind := options.get("type"), str):
            help = _general_home(name) or suggest("", registry.names(), "Types")
            message = f'{subject} needs a "type"' + " that is a name" * ("type" in options)
            self.report([Diagnostic("missing-type", message, help, (*at, "type"))])
        elif stage := self._lookup(kind, subject, at):
            self.types[name] = stage
            self.report(registry.stages.shadowing(stage, (*at, "type")))
            if stage.kind == "source":
                self.wires[name] = []

    def _check_options(self, name: str) -> None:
        stage, at = self.types[name], ("stages", name)
        subject = f'stage "{name}" (type {stage.type_name})'
        options = {key: value for key, value in self.spec.stages[name].items() if key != "type"}
        config = None
        try:
            config, found = validate(
                stage.Config, options, at, subject, partial(self._stage_home, name)
            )
        except Exception as error:
            found = [crashed(name, stage, error)]
        self.report(found)
        if config is not None:
            self.nodes[name], self.wires[name] = Node(stage, config), config.wires()

    def _lookup(self, kind: str, subject: str, at: KeyPath) -> type[Stage] | None:
        try:
            stage = registry.lookup(kind, self.plugin_folders)
        except (Exception, SystemExit) as error:
            message = f'the plugin for type "{kind}" is broken: {failure(error)}'
            help = "fix or reinstall the package that provides it"
            self.report([Diagnostic("bad-plugin", message, help, (*at, "type"))])
            return None
        if stage is None and self._plugins_sound:
            message = f'{subject} has the unknown type "{kind}"'
            help = suggest(kind, registry.names(), "Types")
            self.report([Diagnostic("unknown-type", message, help, (*at, "type"))])
        return stage

    def _check_wires(self) -> None:
        stages = self.spec.stages
        for name, wires in self.wires.items():
            for key, other in wires:
                if other not in stages:
                    message = f'stage "{name}" reads "{other}", which is not a stage'
                    # Comparing thousands of names with thousands would take minutes.
                    few = len(self.diagnostics) * len(stages) < 50_000
                    help = suggest(other, stages.keys() - {name}, "Stages") if few else ""
                    path = ("stages", name, *key)
                    self.report(
                        [Diagnostic("unknown-input", message, help, path, key[-1] == other)]
                    )
                    self.nodes.pop(name, None)
        edges = {name: [other for _, other in wires] for name, wires in self.wires.items()}
        while True:
            try:
                order = list(graphlib.TopologicalSorter(edges).static_order())
                break
            except graphlib.CycleError as error:
                cycle = error.args[1]
            key = next(key for key, other in self.wires[cycle[1]] if other == cycle[0])
            message = f"stages feed each other in a cycle: {' -> '.join(cycle)}"
            help = "data flows one way, from the sources to the output"
            self.report([Diagnostic("cycle", message, help, ("stages", cycle[1], *key))])
            self.tangled.update(cycle)
            for name in cycle:
                edges.pop(name, None)
                self.nodes.pop(name, None)
        depths: dict[str, int] = {}
        for name in order:
            depths[name] = 1 + max((depths[other] for other in edges.get(name, ())), default=0)
            if depths[name] > MOST_DEPTH:
                self.tangled.add(name)
                self.nodes.pop(name, None)
            if depths[name] == MOST_DEPTH + 1:
                message = f'stage "{name}" ends a chain of over {MOST_DEPTH} stages'
                help = "give one mixer many inputs, in place of a chain of mixers"
                self.report([Diagnostic("too-deep", message, help, ("stages", name), True)])

    def _check_names(self) -> None:
        spec = self.spec
        named: list[tuple[KeyPath, str]] = [
            (("runner", "outputs", n), n) for n in spec.runner.outputs
        ]
        named += [(("output",), spec.output)] if spec.output is not None else []
        for path, name in named:
            if spec.stages and name not in spec.stages:
                message, help = f'there is no stage "{name}"', suggest(name, spec.stages, "Stages")
                self.report([Diagnostic("unknown-output", message, help, path, len(path) > 1)])
        for at, code in enumerate(spec.ignore):
            if refused := refusal(code):
                self.report([Diagnostic("unknown-code", *refused, ("ignore", at))])
        others = {name for name, stage in self.types.items() if stage.kind != "source"}
        joins = (name for name, stage in self.types.items() if issubclass(stage, Joins))
        others |= {other for name in joins for key, other in self.wires[name] if key == ("other",)}
        sources = spec.stages.keys() - others
        for name in spec.expect.sources if spec.expect else ():
            if name not in sources:
                message = f'expect names "{name}", which is not a source'
                help, path = suggest(name, sources, "Sources"), ("expect", "sources", name)
                self.report([Diagnostic("unknown-source", message, help, path, True)])


def failure(error: BaseException) -> str:
    """Say in one line what a plugin's code raised."""
    return mask(" ".join(f"{type(error).__name__}: {error}".split()))


def crashed(name: str, stage: type[Stage], error: Exception) -> Diagnostic:
    """Report what a plugin's stage raised. In a built-in stage it is a bug, and is raised again."""
    if stage.__module__.startswith("feedline."):
        raise error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f'stage "{name}" (type {stage.type_name}) failed in its own code: {failure(error)}'
    help = f"fix the plugin {stage.__module__}; this was raised at {frame.filename}:{frame.lineno}"
    return Diagnostic("bad-plugin", message, help, ("stages", name, "type"))


def _storage_values(value: Any, inside: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _storage_values(each, inside or bool(STORAGE_OPTIONS.fullmatch(key)))
    elif isinstance(value, list):
        for each in value:
            yield from _storage_values(each, inside)
    elif inside and isinstance(value, str) and len(value) >= SHORTEST_SECRET:
        yield value


def _general_home(key: str) -> str:
    if key in Runner.model_fields:
        return f'"{key}" goes directly under "runner"'
    return f'"{key}" goes at the top level of the spec' if key in Spec.model_fields else ""


def _written_wires(options: dict[str, Any]) -> list[tuple[KeyPath, str]]:
    """Read the wiring of a stage whose options are faulty, to find the graph's faults too."""
    one, many, weights = (options.get(key) for key in ("input", "inputs", "weights"))
    wires: list[tuple[KeyPath, Any]] = [(("input",), one)]
    wires += (
        [(("inputs", at), name) for at, name in enumerate(many)] if isinstance(many, list) else []
    )
    if isinstance(weights, dict) and options.get("type") != "blend_by":
        wires += [(("weights", name), name) for name in weights]
    wires += [(("other",), options.get("other"))] * (options.get("type") == "join")
    return [(key, name) for key, name in wires if isinstance(name, str)]
