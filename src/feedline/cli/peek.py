from __future__ import annotations

import json
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from feedline.builder import Graph
from feedline.cli._planning import Format, FormatOption, WorldSize
from feedline.cli._shared import Key, Output, Overrides, SpecPath, opened
from feedline.cli._state import StateFile, start_from, too_early
from feedline.data import offsets
from feedline.data.chunk import LENGTH, START, Chunk
from feedline.reports import tables
from feedline.reports.finding import described
from feedline.runner.fetch import Fetcher
from feedline.runner.ranks import Ranks
from feedline.runner.schedule import Schedule, Stretch
from feedline.util.words import plural, printable, shortened

FORMAT = "feedline-peek"
VERSION = 1


def command(
    spec: SpecPath,
    overrides: Overrides = None,
    step: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="Show this step of the epoch, from 0, and not the next one."
        ),
    ] = None,
    rank: Annotated[int, typer.Option(metavar="R", min=0, help="Show this rank, from 0.")] = 0,
    world_size: WorldSize = 1,
    epoch: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Show this epoch, from 0, and not the state's."),
    ] = None,
    state: StateFile = None,
    form: FormatOption = Format.text,
    output: Output = None,
    key: Key = None,
) -> None:
    """Show one batch: its fields, and the file and row that each sample came from."""
    with opened(spec, overrides, output, key, world_size) as graph:
        world_size = graph.context.world_size
        if rank >= world_size:
            message = f"rank {rank} needs a --world-size of over {rank}: give that of the run"
            raise typer.BadParameter(message, param_hint="--rank")
        ranks = Ranks(rank, world_size, graph.context.runner.uneven)
        stretch = _find(graph, ranks, step, epoch, state)
        fetcher = Fetcher(graph)
        fetched = fetcher.fetch(stretch)
        batches = [fetcher.delivery.receive(each) for each in fetched.batches]
        found = {
            "format": FORMAT,
            "version": VERSION,
            "output": graph.output.name,
            "epoch": stretch.start.epoch,
            "step": stretch.start.batches // world_size,
            "rank": rank,
            "world_size": world_size,
            "filler": stretch.repeat,
            "fields": _fields(batches[0]) if batches else None,
            "samples": _samples(graph, stretch.chunk),
            "skipped": [str(error) for error in fetched.skipped.get(0, ())],
        }
        print(json.dumps(found, indent=2) if form is Format.json else _text(found), flush=True)
        if fetched.error is not None:
            raise fetched.error


def _find(
    graph: Graph, ranks: Ranks, step: int | None, epoch: int | None, state: Path | None
) -> Stretch:
    """Plan up to a step, which is numbered as `Loader.seek` numbers it."""
    cursor = start_from(graph, state, epoch, ranks)
    first = cursor.batches // ranks.size
    if (step := first if step is None else step) < first:
        raise too_early(cursor, ranks.size, "--step")
    schedule = Schedule(graph, cursor.skipping(min((step - first) * ranks.size, 2**62)), ranks)
    if (stretch := schedule.next(1)) is None:
        steps = first + ranks.steps(schedule.cursor.batches - cursor.batches)
        raise typer.BadParameter(
            f"step {step:,} is past the end of epoch {cursor.epoch}, in which rank {ranks.rank} "
            f"has {plural(steps, 'step')}, counted from 0. For a later one, give --epoch",
            param_hint="--step",
        )
    return stretch


def _fields(batch: Any) -> dict[str, dict[str, Any]]:
    """A collate function may give anything, so what is not a mapping is shown by position."""
    if not isinstance(batch, Mapping):
        batch = dict(enumerate(batch)) if isinstance(batch, list | tuple) else {"batch": batch}
    return {str(name): _field(value) for name, value in batch.items()}


def _field(value: Any) -> dict[str, Any]:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        kind, shape = str(value.dtype).removeprefix("torch."), list(value.shape)
        value = value.reshape(-1)[:7].tolist() if shape else value.tolist()
        if shape and "float" in kind:
            value = [float(f"{each:.4g}") for each in value]
    else:
        kind, shape = type(value).__name__, [len(value)] if isinstance(value, list) else []
    return {"type": kind, "shape": shape, "starts": shortened(reprlib.repr(value))}


def _samples(graph: Graph, batch: Chunk) -> list[dict[str, Any]]:
    places = np.arange(batch.row_count)
    if batch.packs is not None:
        places = np.repeat(places, offsets.sizes(batch.packs))
    columns = batch.source, batch.row, places, *batch.refs[:, [START, LENGTH]].T
    return [
        described(graph.sources[number], *rest)
        for number, *rest in zip(*(each.tolist() for each in columns), strict=True)
    ]


def _text(found: dict[str, Any]) -> str:
    head = "{output}: step {step:,} of epoch {epoch}, on rank {rank} of {world_size}".format(
        **found
    )
    parts = [printable(head)]
    if found["filler"]:
        parts.append("This batch is filler: it only completes the last step.")
    if found["fields"] is None:
        parts.append("The batch cannot be read. It would hold these samples:")
    else:
        fields = [[name, *map(str, each.values())] for name, each in found["fields"].items()]
        parts.append(tables.table([["field", "type", "shape", "starts with"], *fields], range(4)))
    parts.append(tables.samples(found["samples"]))
    parts += [f"Replaced by filler: {printable(each)}" for each in found["skipped"]]
    return "\n\n".join(parts)
