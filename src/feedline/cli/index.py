"""`feedline index`: build indexes and fill `cache` stages ahead of a run."""

from __future__ import annotations

from feedline.cli._shared import Key, Output, Overrides, SpecPath, open_graph
from feedline.storage.cache import cache_folder


def command(
    spec: SpecPath, overrides: Overrides = None, output: Output = None, key: Key = None
) -> None:
    """Index the data and fill the cache stages, so that a run starts at once."""
    graph = open_graph(spec, overrides, output, key)
    for source in graph.sources:
        print(f"{source.name}: " + ("no index" if source.rows is None else f"{source.rows:,} rows"))
    print(f"The cache is in {cache_folder()}")
