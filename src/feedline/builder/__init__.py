"""From a spec to a checked graph of stages."""

from __future__ import annotations

from collections.abc import Sequence

from feedline.builder.blueprint import Blueprint
from feedline.builder.graph import Graph, assemble, checked_graph
from feedline.spec.read import SpecLike, read

__all__ = ["Blueprint", "Graph", "assemble", "build"]


def build(
    spec: SpecLike,
    overrides: Sequence[str] = (),
    *,
    output: str | None = None,
    key: str | None = None,
    offline: bool = False,
) -> Graph:
    """Return the graph of one output, with no data opened, or raise every fault found."""
    blueprint = Blueprint(read(spec, overrides, key=key, offline=offline))
    if blueprint.errors:
        for name in blueprint.outputs:
            assemble(blueprint, name)
        blueprint.raise_errors()
    return checked_graph(blueprint, blueprint.choose(output))
