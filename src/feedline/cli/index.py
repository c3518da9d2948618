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
from feedline.util.words import plural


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
    from feedline.contract.file_source import FileSource

    names = output or Blueprint(read(spec, overrides or (), key=key)).outputs
    chosen: list[str | None] = [*names] or [None]
    graphs = [build(spec, overrides or (), output=name, key=key) for name in chosen]
    open_all(graphs, engine)
    stages = (stage for graph in graphs for stage in graph.stages)
    for name, source in {each.name: each for each in stages if isinstance(each, Source)}.items():
        told = "unsized, so it has no index" if source.rows is None else f"{source.rows:,} rows"
        if isinstance(source, FileSource) and source.streamed:
            size = sum(unit.files[0].size for unit in source.listed)
            files = plural(len(source.listed), "file")
            told = f"streamed, so it needs no index ({files}, {size:,} bytes)"
        print(f"{name}: {told}")
    print(f"The cache is in {cache_folder()}")
