"""Likely mistakes that show only in a spec as a whole, and not in any one output."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterator, Mapping
from itertools import product
from pathlib import PurePath
from typing import Any

from feedline.builder.blueprint import Blueprint
from feedline.builder.graph import Graph
from feedline.errors import Diagnostic, KeyPath
from feedline.storage.paths import Finder


def lints(blueprint: Blueprint, graphs: Mapping[str, Graph]) -> list[Diagnostic]:
    """Return the warnings for a spec with no errors, given the graphs of all its outputs."""
    return [*_loose_ends(blueprint, graphs), *_leaks(blueprint, graphs)]


def _warning(code: str, message: str, help: str, *path: str | int) -> Diagnostic:
    return Diagnostic(code, message, help, path, len(path) < 3, "warning")


def _loose_ends(blueprint: Blueprint, graphs: Mapping[str, Graph]) -> Iterator[Diagnostic]:
    spec = blueprint.spec
    batched = {name for name, graph in graphs.items() if graph.output.stream.level == "batches"}
    meant = batched | {spec.output, *spec.runner.outputs}
    unused = [name for name in blueprint.sinks if name in graphs and batched and name not in meant]
    for name in unused:
        message = f'stage "{name}" is not read by any other, and is not batched'
        help = (
            "name it as another stage's input, or delete it. If it is an output, list it: "
            f"runner: {{outputs: {{{name}: {{}}}}}}"
        )
        yield _warning("unused-stage", message, help, "stages", name)
    outputs = [name for name in blueprint.sinks if name not in unused]
    if spec.output is None and len(outputs) > 1:
        message = f"the spec has several outputs, and names none as its default: {_listed(outputs)}"
        help = f'add "output: {outputs[0]}", or every command and load() must choose one'
        yield _warning("ambiguous-output", message, help, "stages")
    read = {other: name for name, wires in blueprint.wires.items() for _, other in wires}
    if spec.output in read and spec.output not in batched and batched:
        message = (
            f'the output "{spec.output}" is not batched, though "{read[spec.output]}" reads it'
        )
        help = f"the stages after it will not run. Batched outputs: {_listed(sorted(batched))}"
        yield Diagnostic("early-output", message, help, ("output",), severity="warning")


def _leaks(blueprint: Blueprint, graphs: Mapping[str, Graph]) -> Iterator[Diagnostic]:
    """Find splits of the same files, for different outputs, that share rows."""
    users: dict[str, set[str]] = {}
    for output, graph in graphs.items():
        for source in graph.sources:
            users.setdefault(source.name, set()).add(output)
    configs: dict[str, Any] = {name: blueprint.nodes[name].config for name in users}
    for first, second in _on_the_same_files(blueprint, users):
        one, other = configs[first], configs[second]
        if users[first] & users[second] or not (one.slice or other.slice):
            continue
        (a, b), (c, d) = one.slice or (0, 1), other.slice or (0, 1)
        at: KeyPath = ("stages", second if other.slice else first, "slice")
        trained = blueprint.spec.output in users[first] | users[second]
        if (a, b, one.slice_seed) == (c, d, other.slice_seed) and not trained:
            continue  # One held-out split, delivered in two ways.
        if max(a, c) < min(b, d):
            help = "give them slices that only touch, such as [0, 0.99] and [0.99, 1]"
        elif one.slice_seed != other.slice_seed:
            help = "give them the same slice_seed, so that both are cut from one order"
        else:
            continue
        message = f'stages "{first}" and "{second}" split the same data, but share rows'
        yield _warning("overlapping-slices", message, help, *at)


def _on_the_same_files(blueprint: Blueprint, sources: Container[str]) -> list[tuple[str, str]]:
    """Pair sources of one type where a path of one is, or takes in, a path of the other."""
    order = {name: at for at, name in enumerate(blueprint.nodes)}
    readers: dict[tuple[str, PurePath], list[str]] = {}
    for name, node in blueprint.nodes.items():
        path = getattr(node.config, "path", None) if name in sources else None
        for at, each in enumerate(path if isinstance(path, list) else filter(None, [path])):
            folder = blueprint.folder(("stages", name, "path", *[at] * isinstance(path, list)))
            whole = os.path.normpath(Finder.absolute(str(each), folder))
            place = PurePath(re.sub(r"(/\*+)+$|\.(bin|idx)$", "", whole))
            readers.setdefault((node.stage.type_name, place), []).append(name)
    pairs = {
        (name, other) if order[name] < order[other] else (other, name)
        for (kind, place), names in readers.items()
        for wider in (place, place.parent / f"*{place.suffix}", *place.parents)
        for name, other in product(names, readers.get((kind, wider), ()))
    }
    return sorted(pairs)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:10]) + ", ..." * (len(names) > 10)
