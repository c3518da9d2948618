"""What `run`, `plan` and `peek` share."""

from __future__ import annotations

import enum
import sys
from typing import Annotated

import typer

from feedline.builder import Graph
from feedline.reports.expect import expectation


class Format(enum.StrEnum):
    text = "text"
    json = "json"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
WorldSize = Annotated[
    int, typer.Option(metavar="N", min=1, max=2**20, help="The number of data-parallel ranks.")
]
Steps = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, help="Stop after so many steps. Default: expect.steps, or one epoch."
    ),
]


def horizon(graph: Graph, steps: int | None) -> int | None:
    """Return how many steps to take: as asked, or else as the spec's `expect` says."""
    expect = expectation(graph)
    return steps or (expect.steps if expect else None)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
