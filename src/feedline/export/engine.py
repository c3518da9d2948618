"""What runs the independent parts of the work."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import Protocol

from feedline.builder import Graph
from feedline.contract.writer import Part
from feedline.export.settings import EngineName
from feedline.export.worker import Worker, Written


class Engine(Protocol):
    def open(self, graph: Graph) -> None:
        """Open a graph, building the indexes and caches that it lacks."""

    def write(
        self,
        worker: Worker,
        parts: Iterable[Part],
        size: tuple[int, int] | None,
        advance: Callable[[int], None],
    ) -> Generator[Written]:
        """Write the parts, in any order, telling `advance` of the rows done.

        `size` is the number of the parts and of their rows, where that is known.
        """


def engine_for(name: EngineName) -> Engine:
    if name == EngineName.ray:
        from feedline.export.cluster import Cluster

        return Cluster()
    from feedline.export.local import Local

    return Local()
