from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from feedline.cli._planning import Format, FormatOption, Steps, WorldSize, endless, horizon
from feedline.cli._shared import Key, Output, Overrides, SpecPath, opened
from feedline.cli._state import StateFile, start_from
from feedline.reports import searches, tables
from feedline.reports.finding import deliveries
from feedline.util.words import printable


def command(
    spec: SpecPath,
    overrides: Overrides = None,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="Look for samples of this source.")
    ] = None,
    row: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Look for this row of a file, as peek numbers it."),
    ] = None,
    file: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Look only in this file. The end of its path is enough. The default is each file.",
        ),
    ] = None,
    where: Annotated[
        str | None,
        typer.Option(
            metavar="EXPRESSION",
            help="Look for the samples for which this holds, such as \"id == 'a7'\". It sees them "
            "at the first stage that has all its fields. Sources without them are passed over.",
        ),
    ] = None,
    steps: Steps = None,
    world_size: WorldSize = 1,
    epoch: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Search this epoch, from 0, and not the state's."),
    ] = None,
    state: StateFile = None,
    form: FormatOption = Format.text,
    output: Output = None,
    key: Key = None,
) -> None:
    """Tell at which steps, and on which ranks, a sample is delivered.

    It is peek backwards. A sample that is cut into spans has a line for each. Copies in filler
    batches are not listed.
    """
    if where is not None and (row, file) != (None, None):
        raise typer.BadParameter("--where cannot go with --row or --file")
    if where is None and None in (source, row):
        raise typer.BadParameter("give --source and --row, as feedline peek shows them, or --where")
    with opened(spec, overrides, output, key, world_size) as graph:
        named = None if source is None else searches.source_named(graph, source)
        if named and row is not None:
            wanted = [searches.by_row(graph, named, row, file)]
        else:
            wanted = searches.by_expression(graph, where or "", named)
        if (steps := horizon(graph, steps)) is None and graph.output.stream.endless:
            raise endless(graph)
        found = deliveries(graph, wanted, start_from(graph, state, epoch), steps)
    print(json.dumps(found, indent=2) if form is Format.json else _text(found))


def _text(result: dict[str, Any]) -> str:
    head = f"{printable(result['output'])}: searched {tables.headline(result)}"
    if not result["found"]:
        more = " To look further, raise --steps." * (not result["epoch_ends"])
        return f"{head}\n\nNo such sample is delivered there.{more}"
    return f"{head}\n\n{tables.samples(result['found'], ('step', 'rank'))}"
