"""The arguments that most commands take, and opening a spec from them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import typer

from feedline.builder import Graph, build

SpecPath = Annotated[str, typer.Argument(metavar="SPEC", help="A YAML spec.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[OVERRIDES]...", help="Hydra overrides, such as stages.batches.size=8."
    ),
]
Output = Annotated[str | None, typer.Option(metavar="NAME", help="The stage to use as the output.")]
Key = Annotated[
    str | None, typer.Option(metavar="PATH", help="The key of a spec inside a larger config.")
]


def open_graph(
    spec: str, overrides: Sequence[str] | None, output: str | None, key: str | None
) -> Graph:
    """Build an output and open its data. Warnings go to stderr."""
    graph = build(spec, overrides or (), output=output, key=key)
    graph.tell = partial(print, file=sys.stderr)
    graph.open()
    return graph
