"""`feedline index`: build indexes and fill `cache` stages ahead of a run."""

from __future__ import annotations

from typing import Annotated

import typer

from feedline.builder import Blueprint, build
from feedline.cli._preparing import EngineOption, open_all
from feedline.cli._shared import Key, Overrides, SpecPath
from feedline.contract.source import Source
from feedline.export.settings import EngineName
from feedline.spec.read import read
from feedline.storage.cache import cache_folder


def command(
    spec: SpecPath,
    overrides: Overrides = None,
    output: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Prepare only this output. It may be repeated."),
    ] = None,
    engine: EngineOption = EngineName.local,
    key: Key = None,
) -> None:
    """Index the data and fill the cache stages, so that a run starts at once."""
    names = output or Blueprint(read(spec, overrides or (), key=key)).outputs
    chosen: list[str | None] = [*names] or [None]
    graphs = [build(spec, overrides or (), output=name, key=key) for name in chosen]
    open_all(graphs, engine)
    stages = (stage for graph in graphs for stage in graph.stages)
    sources = {stage.name: stage.rows for stage in stages if isinstance(stage, Source)}
    for name, rows in sources.items():
        print(f"{name}: " + ("unsized, so it has no index" if rows is None else f"{rows:,} rows"))
    print(f"The cache is in {cache_folder()}")
