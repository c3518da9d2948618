"""Send a loader to another process, which opens the data again and goes on from the same place."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from feedline.builder import Blueprint, Graph, assemble
from feedline.errors import KeyPath
from feedline.runner.ranks import Ranks
from feedline.spec.document import Document

if TYPE_CHECKING:
    from feedline.runner.loader import Loader


def portable(graph: Graph) -> tuple[Any, ...]:
    """Return plain values from which `rebuilt` makes the same graph, without reading the spec."""
    document = graph.blueprint.document
    typed = {key for key in _keys(document.data, ()) if document.overridden(key)}
    return (document.data, document.folder, document.launch), typed, graph.output.name


def rebuilt(plain: Any, typed: set[KeyPath], output: str) -> Graph:
    blueprint = Blueprint(Document(*plain, overridden=typed.__contains__))  # type: ignore[misc]
    graph = assemble(blueprint, output)
    blueprint.raise_errors()
    assert graph is not None
    return graph


def pack_up(graph: Graph, ranks: Ranks, state: dict[str, Any], chosen: bool) -> tuple[Any, ...]:
    return _unpack, (portable(graph), ranks, state, chosen)


def _unpack(recipe: tuple[Any, ...], ranks: Ranks, state: Any, chosen: bool) -> Loader:
    from feedline.runner.loader import Loader

    graph = rebuilt(*recipe)
    graph.open()
    loader = Loader(graph, ranks.rank, ranks.size, ranks.assumed)
    loader.load_state_dict(state)
    loader._chosen = chosen
    return loader


def _keys(data: Any, at: KeyPath) -> list[KeyPath]:
    if not isinstance(data, dict | list):
        return [at]
    pairs = data.items() if isinstance(data, dict) else enumerate(data)
    return [key for name, value in pairs for key in _keys(value, (*at, name))]
