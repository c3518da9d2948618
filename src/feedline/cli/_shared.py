"""The arguments that most commands take, and opening a spec from them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import typer

from feedline.builder import Graph, build
from feedline.spec.read import Piped


def spec_named(path: str) -> str:
    """Take - to be a composed config on standard input."""
    if path != "-":
        return path
    piped = Piped("<stdin>")
    piped.content = sys.stdin.buffer.read()
    return piped


class Unnamed(int):
    """The world size of a command that was given none."""


SpecPath = Annotated[
    str,
    typer.Argument(
        metavar="SPEC",
        help="Name a YAML spec, or - for standard input.",
        callback=spec_named,
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[OVERRIDES]...", help="Give Hydra overrides, such as seed=1."),
]
Output = Annotated[str | None, typer.Option(metavar="NAME", help="Use this stage as the output.")]
Key = Annotated[
    str | None, typer.Option(metavar="PATH", help="The spec is under this key of its config.")
]


def open_graph(
    spec: str,
    overrides: Sequence[str] | None,
    output: str | None,
    key: str | None,
    world_size: int | None = None,
) -> Graph:
    """Build an output and open its data. Warnings go to stderr."""
    graph = build(spec, overrides or (), output=output, key=key)
    graph.tell = partial(print, file=sys.stderr)
    graph.run_on(None if isinstance(world_size, Unnamed) else world_size)
    graph.open()
    return graph
