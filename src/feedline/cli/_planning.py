"""What `run`, `plan`, `peek` and `find` share."""

from __future__ import annotations

import enum
from typing import Annotated

import typer

from feedline.builder import Graph
from feedline.reports.expect import expectation


class Format(enum.StrEnum):
    text = "text"
    json = "json"


def _if_given(context: typer.Context, value: int) -> int | None:
    """The flag's own default gives way to `expect.world_size`."""
    source = context.get_parameter_source("world_size")
    return None if source is None or source.name == "DEFAULT" else value


FormatOption = Annotated[Format, typer.Option("--format", help="Choose the form of the result.")]
WorldSize = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        max=2**20,
        show_default=False,
        callback=_if_given,
        help="Use this many data-parallel ranks. The default is expect.world_size, or 1.",
    ),
]
Steps = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help="Stop after so many steps. The default is expect.steps, or one epoch.",
    ),
]


def horizon(graph: Graph, steps: int | None) -> int | None:
    """Return how many steps to take: as asked, or else as the spec's `expect` says."""
    expect = expectation(graph)
    return steps or (expect.steps if expect else None)


def endless(graph: Graph) -> typer.BadParameter:
    return typer.BadParameter(
        f'the output "{graph.output.name}" is endless, so say how many steps to plan, as in '
        "--steps 10000",
        param_hint="--steps",
    )
