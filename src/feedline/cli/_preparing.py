"""What `index` and `export` share: several outputs, opened on an engine."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Annotated

import typer

from feedline.builder import Graph
from feedline.cli._shared import note
from feedline.export.settings import EngineName

if TYPE_CHECKING:
    from feedline.export.engine import Engine

EngineOption = Annotated[
    EngineName,
    typer.Option(help="Work on this machine's cores, or on the Ray cluster at RAY_ADDRESS."),
]


def open_all(graphs: Sequence[Graph], name: EngineName) -> Engine:
    """Start an engine, and open the graphs with it. Warnings go to stderr, once each."""
    from feedline.export.engine import engine_for

    engine = engine_for(name)
    tell = cache(note)
    for graph in graphs:
        graph.tell = tell
        engine.open(graph)
    return engine
