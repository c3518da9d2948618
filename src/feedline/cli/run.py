from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from time import perf_counter

import typer

from feedline.builder import Graph
from feedline.cli._planning import Format, FormatOption, Steps, WorldSize, horizon
from feedline.cli._shared import Key, Output, Overrides, SpecPath, note, opened
from feedline.reports import tables
from feedline.reports.figures import Figures, Ledger
from feedline.runner.all_ranks import fetch_all
from feedline.runner.tally import Tally
from feedline.util.garbage import uncollected
from feedline.util.words import plural, printable

_LOG_SECONDS = 5.0


def command(
    spec: SpecPath,
    overrides: Overrides = None,
    steps: Steps = None,
    world_size: WorldSize = 1,
    form: FormatOption = Format.text,
    output: Output = None,
    key: Key = None,
) -> None:
    """Read batches with no model, and report the rate, the mix, padding and drops.

    With --world-size, this one process fetches the batches of all the ranks.
    """
    with opened(spec, overrides, output, key, world_size) as graph:
        limit = horizon(graph, steps)
        if graph.output.stream.endless and steps is None:
            until = "Ctrl-C" if limit is None else f"step {limit:,}, as expect.steps says"
            note(
                f'The output "{printable(graph.output.name)}" is endless, so this runs until '
                f"{until}. Set a length with --steps."
            )
        figures = _drain(graph, limit)
    if form is Format.json:
        print(json.dumps(figures, indent=2))
    else:
        print(tables.text(figures, _timing(figures)))
    if figures["run"]["interrupted"]:
        raise typer.Exit(130)


def _drain(graph: Graph, steps: int | None) -> Figures:
    with uncollected():
        import torch  # noqa: F401 (so that no fetching thread is the first to import it)

    ledger, size = Ledger(graph, steps), graph.output.stream.size
    total = steps if size is None else min(ledger.schedule.ranks.steps(size), steps or size)
    started, first, skipped, interrupted = perf_counter(), None, 0, False
    latest = started
    try:
        with (
            _progress(total, graph.context.world_size) as show,
            closing(fetch_all(graph, ledger.schedule)) as blocks,
        ):
            for block in blocks:
                ledger.add(block.stretch, block.tally)
                skipped += sum(map(len, block.skipped.values()))
                latest = perf_counter()
                first = first or (latest, ledger.tally)
                show(ledger.tally)
    except KeyboardInterrupt:
        interrupted = True
        note("Interrupted.")
    figures = ledger.figures(interrupted)
    # The first batch waits for kernels to load, which says nothing of the rate of a long run.
    since, before = first or (latest, ledger.tally)
    now, seconds = ledger.tally, latest - since
    counts = {
        "batches": now.batches - before.batches,
        "samples": int((now.samples - before.samples).sum()),
        "tokens": int((now.tokens - before.tokens).sum()) if figures["tokens"] else None,
    }
    figures["run"] = {
        "seconds": latest - started,
        "first_batch_seconds": since - started,
        "per_second": {
            k: v / seconds if seconds and v is not None else None for k, v in counts.items()
        },
        "skipped": skipped,
        "interrupted": interrupted,
    }
    return figures


def _timing(figures: Figures) -> tables.Rows:
    run = figures["run"]
    rates = [f"{_short(rate)} {unit}/s" for unit, rate in run["per_second"].items() if rate]
    rows = [
        ["skipped", f"{plural(run['skipped'], 'bad sample')}, replaced by filler"],
        [
            "time",
            f"{run['seconds']:.2f} s, with {run['first_batch_seconds']:.2f} s to the first batch",
        ],
        ["rate", ", ".join(reversed(rates)) or "too few batches to measure"],
    ]
    return rows if run["skipped"] else rows[1:]


def _short(value: float) -> str:
    for size, letter in (1e9, "B"), (1e6, "M"):
        if value >= size:
            return f"{value / size:.2f}{letter}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@contextmanager
def _progress(total: int | None, world_size: int) -> Iterator[Callable[[Tally], None]]:
    """Show a bar on a terminal, and elsewhere a line now and then."""

    def status(tally: Tally) -> str:
        done = f"step {tally.batches // world_size:,}" + (f" of {total:,}" if total else "")
        tokens = int(tally.tokens.sum())
        return f"{done}, {tally.samples.sum():,} samples" + f", {tokens:,} tokens" * bool(tokens)

    if not sys.stderr.isatty():
        due = 0.0

        def log(tally: Tally) -> None:
            nonlocal due
            if (now := perf_counter()) >= due:
                due = now + _LOG_SECONDS
                note(status(tally))

        yield log
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = BarColumn(20), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=total)
        yield lambda tally: bar.update(
            task, completed=tally.batches // world_size, description=status(tally)
        )
