"""Where a run delivers some samples, from the plan alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.builder import Graph
from feedline.contract.source import Source
from feedline.data.chunk import LENGTH, START, WHOLE, Chunk
from feedline.data.offsets import Ints
from feedline.plan.cursor import Cursor
from feedline.runner.all_ranks import AllRanks
from feedline.runner.ranks import Ranks

FORMAT = "feedline-find"
VERSION = 1

Entry = dict[str, Any]


class Search(NamedTuple):
    """Looks for rows of `source` among the samples of the sources `among`."""

    source: Source
    among: Sequence[int]
    rows: Callable[[Chunk], Ints]
    """Gives for each sample the wanted row that it holds, or -1."""


def deliveries(
    graph: Graph, searches: Sequence[Search], start: Cursor, steps: int | None
) -> dict[str, Any]:
    """Plan from `start` for `steps`, or to the end of the epoch. Return what `find` prints."""
    route = np.full(len(graph.context.sources), -1)
    for number, search in enumerate(searches):
        route[list(search.among)] = number
    world_size, origin = graph.context.world_size, start.batches
    ranks = Ranks(0, world_size, graph.context.runner.uneven)
    # Apart from the caller's cursor, which would keep every segment after it alive.
    schedule = AllRanks(graph, start.skipping(0), ranks, steps)
    # Under lanes a rank keeps its batches, wherever a resume has put the steps.
    shift = origin if graph.output.stream.lanes else 0
    found, batches = [], 0
    while stretch := schedule.next(2**62):
        for item, entry in _hits(stretch.chunk, searches, route):
            step, rank = divmod(batches + item, world_size)
            place = {"step": origin // world_size + step, "rank": (rank + shift) % world_size}
            found.append(place | entry)
        batches += stretch.span
    return {
        "format": FORMAT,
        "version": VERSION,
        "output": graph.output.name,
        "world_size": world_size,
        "epoch": start.epoch,
        "first_step": origin // world_size,
        "steps": -(-batches // world_size),
        "epoch_ends": schedule.ended,
        "found": sorted(found, key=lambda each: (each["step"], each["rank"])),
    }


def described(source: Source, row: int, at: int, start: int, length: int) -> Entry:
    """`at` is the row of the batch. `span` is the part of the sample there, if it may be cut."""
    file, within = source.where(row)
    return {
        "at": at,
        "source": source.name,
        "file": None if file == source.name else file,
        "row": within,
        "span": None if length == WHOLE else [start, start + length],
    }


def _hits(chunk: Chunk, searches: Sequence[Search], route: Ints) -> Iterator[tuple[int, Entry]]:
    """Yield each wanted reference, after the number of its batch in the chunk."""
    samples, which = chunk.lowered("samples"), route[chunk.source]
    rows, looked = np.full(len(samples), -1), (which >= 0).nonzero()[0]
    looked = looked[np.argsort(which[looked], kind="stable")]
    for part in np.split(looked, np.diff(which[looked]).nonzero()[0] + 1) if len(looked) else ():
        rows[part] = searches[which[part[0]]].rows(samples.take(part))
    hits = (rows >= 0).nonzero()[0]
    items, places = _within(chunk.batches, _within(chunk.packs, hits)[0])
    columns = items, which[hits], rows[hits], places, *chunk.refs[hits][:, [START, LENGTH]].T
    for item, number, *rest in zip(*(each.tolist() for each in columns), strict=True):
        yield item, described(searches[number].source, *rest)


def _within(bounds: Ints | None, members: Ints) -> tuple[Ints, Ints]:
    """Return each member's group, and its place there."""
    if bounds is None:
        return members, np.zeros_like(members)
    groups = np.searchsorted(bounds, members, side="right") - 1
    return groups, members - bounds[groups]
