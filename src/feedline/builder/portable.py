"""Send a graph to another process, which builds it again without reading the spec."""

from __future__ import annotations

from typing import Any

from feedline.builder.blueprint import Blueprint
from feedline.builder.graph import Graph, checked_graph
from feedline.errors import KeyPath
from feedline.spec.document import Document


def portable(graph: Graph) -> tuple[Any, ...]:
    """Return plain values from which `rebuilt` makes the same graph, without reading the spec."""
    document = graph.blueprint.document
    typed = {key for key in _keys(document.data, ()) if document.overridden(key)}
    return (document.data, document.folder, document.launch), typed, graph.output.name


def rebuilt(plain: Any, typed: set[KeyPath], output: str) -> Graph:
    blueprint = Blueprint(Document(*plain, overridden=typed.__contains__))  # type: ignore[misc]
    return checked_graph(blueprint, output)


def _keys(data: Any, at: KeyPath) -> list[KeyPath]:
    if not isinstance(data, dict | list):
        return [at]
    pairs = data.items() if isinstance(data, dict) else enumerate(data)
    return [key for name, value in pairs for key in _keys(value, (*at, name))]
