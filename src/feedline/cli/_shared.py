"""The arguments that most commands take, and opening a spec from them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from feedline.builder import Graph, build
from feedline.errors import SpecError
from feedline.spec.read import Piped


def spec_named(path: str) -> str:
    """Take - to be a composed config on standard input."""
    if path != "-":
        return path
    piped = Piped("<stdin>")
    piped.content = sys.stdin.buffer.read()
    return piped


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


@contextmanager
def opened(
    spec: str,
    overrides: Sequence[str] | None,
    output: str | None,
    key: str | None,
    world_size: int | None = None,
) -> Iterator[Graph]:
    """Open an output's data. Warnings go to stderr, and faults get their place in the spec."""
    graph = build(spec, overrides or (), output=output, key=key)
    graph.tell = note
    graph.run_on(world_size)
    graph.open()
    try:
        yield graph
    except SpecError as error:
        raise graph.located(error) from error.__cause__
    finally:
        graph.close()


def note(text: object) -> None:
    print(text, file=sys.stderr, flush=True)
