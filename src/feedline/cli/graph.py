"""`feedline graph`: draw how a spec's stages are wired."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import typer

from feedline.builder import Blueprint, assemble
from feedline.cli._shared import Key, Overrides, SpecPath
from feedline.cli._showing import as_yaml, without_secrets
from feedline.spec.read import read
from feedline.util.words import printable, shortened


class Format(StrEnum):
    text = "text"
    mermaid = "mermaid"
    dot = "dot"


@dataclass(frozen=True)
class Box:
    id: str
    title: str
    options: list[str]
    gives: str
    inputs: dict[str, str]
    """Each input's name, with its weight if it has one."""


def command(
    spec: SpecPath,
    overrides: Overrides = None,
    format: Annotated[Format, typer.Option(help="Choose the form of the drawing.")] = Format.text,
    output: Annotated[
        str | None, typer.Option(metavar="NAME", help="Draw only what feeds this stage.")
    ] = None,
    key: Key = None,
) -> None:
    """Draw the stages of every output. It opens no data."""
    with redirect_stdout(sys.stderr):
        blueprint = Blueprint(read(spec, overrides or (), key=key, offline=True))
        outputs = blueprint.outputs
        if output is not None and not blueprint.errors:
            outputs = [blueprint.choose(output)]
        graphs = [assemble(blueprint, name) for name in outputs]
    blueprint.raise_errors()
    for found in blueprint.diagnostics:
        print(found, file=sys.stderr)
    gives = {
        stage.name: "endless " * stage.stream.endless + stage.stream.level
        for graph in filter(None, graphs)
        for stage in graph.stages
    }
    boxes = _boxes(blueprint, outputs, gives)
    if format is Format.text:
        print("\n\n".join("\n".join(_tree(boxes, name)) for name in outputs))
    else:
        print("\n".join((_mermaid if format is Format.mermaid else _dot)(boxes)))


def _boxes(blueprint: Blueprint, outputs: list[str], gives: dict[str, str]) -> dict[str, Box]:
    written = without_secrets(blueprint)["stages"]
    boxes: dict[str, Box] = {}

    def add(name: str) -> None:
        if name in boxes:
            return
        for _, other in blueprint.wires[name]:
            add(other)
        options = dict(written[name])
        wired = {key[0] for key, _ in blueprint.wires[name]} - {"schedule"}
        weights = options.get("weights") if blueprint.wires[name] else None
        weights = weights if isinstance(weights, dict) else {}
        shown = [
            shortened(printable(f"{key}: {as_yaml(value, inline=True)}"))
            for key, value in options.items()
            if key not in ("type", "storage_options", *wired) and value is not weights
        ]
        inputs = {other: str(weights.get(other, "")) for _, other in blueprint.wires[name]}
        title = printable(f"{name} ({options['type']})")
        boxes[name] = Box(f"n{len(boxes)}", title, shown, gives.get(name, ""), inputs)

    for name in outputs:
        add(name)
    return boxes


def _tree(boxes: dict[str, Box], name: str, weight: str = "") -> Iterator[str]:
    box = boxes[name]
    gives = f" -> {box.gives}" * bool(box.gives)
    yield f"{f'{weight} x ' * bool(weight)}{box.title}{gives}  {', '.join(box.options)}".rstrip()
    for at, (other, weight) in enumerate(box.inputs.items(), 1):
        first, rest = ("└─ ", "   ") if at == len(box.inputs) else ("├─ ", "│  ")
        for number, line in enumerate(_tree(boxes, other, weight)):
            yield (rest if number else first) + line


def _edges(boxes: dict[str, Box]) -> Iterator[tuple[str, str, str]]:
    for box in boxes.values():
        for other, weight in box.inputs.items():
            label = " x ".join(filter(None, [weight, boxes[other].gives]))
            yield boxes[other].id, box.id, label


def _mermaid(boxes: dict[str, Box]) -> Iterator[str]:
    def label(*lines: str) -> str:
        # Mermaid reads HTML and Markdown in labels, so all but the plainest signs are entities.
        sign = r"[^\w .,:/()-]|(?<![^\W_])_|_(?![^\W_])|^[-.]|(?<=\d)[.)](?= )|:(?=\S)"
        return "<br/>".join(re.sub(sign, lambda m: f"#{ord(m[0])};", line) for line in lines)

    yield "flowchart TD"
    for box in boxes.values():
        yield f'  {box.id}["{label(box.title, *box.options)}"]'
    for start, end, text in _edges(boxes):
        yield f'  {start} -->|"{label(text)}"| {end}' if text else f"  {start} --> {end}"


def _dot(boxes: dict[str, Box]) -> Iterator[str]:
    def label(*lines: str) -> str:
        return "\\n".join(
            re.sub(r'["\\]', r"\\\g<0>", line).replace("&", "&amp;") for line in lines
        )

    yield "digraph feedline {"
    yield "  node [shape=box, style=rounded];"
    for box in boxes.values():
        yield f'  {box.id} [label="{label(box.title, *box.options)}"];'
    for start, end, text in _edges(boxes):
        yield f'  {start} -> {end} [label=" {label(text)}"];'
    yield "}"
