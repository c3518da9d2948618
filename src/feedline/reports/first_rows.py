"""Read the first rows of an output, so that its stages can warn of what only values show."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from feedline.builder import Graph
from feedline.contract.order import first_pass
from feedline.contract.upstream import read
from feedline.data.fields import ANY, Field, prefix_of
from feedline.errors import SpecError

_ROWS = 64


def look_at_first_rows(graph: Graph) -> None:
    """This needs neither torch nor a device. Only a missing extra is an error here."""
    streams = (stage.stream.fields for stage in graph.stages)
    if all(_stored_ids(name, field) for fields in streams for name, field in fields.items()):
        return
    fields, rows = graph.output.stream.fields, 0
    names = [name for name, field in fields.items() if not _stored_ids(name, field)]
    # Mixed batches have fields of their own.
    every = ANY in fields or len(graph.branches) > 1
    # What fails here may work where the run is, with its memory, its keys and its GPU.
    with _passed_over(graph):
        for chunk in first_pass(graph.output):
            for at in range(len(chunk)):
                with _passed_over(graph):
                    read(graph.output, chunk[at : at + 1], None if every else names)
                if (rows := rows + chunk[at : at + 1].row_count) >= _ROWS:
                    return


@contextmanager
def _passed_over(graph: Graph) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        found = error.diagnostics if isinstance(error, SpecError) else ()
        graph.blueprint.report(each for each in found if each.code == "missing-extra")


def _stored_ids(name: str, field: Field) -> bool:
    stored = field.kind == "array" and not field.computed_by
    return stored and prefix_of(name, "input_ids") is not None
