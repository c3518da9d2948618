"""Show how far long work has come, on stderr: a bar on a terminal, and lines in a log."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

_SECONDS_A_LINE = 10


@contextmanager
def progress(doing: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Give a function to call with each further count."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        columns, counted = Progress.get_default_columns(), f"{{task.completed:,.0f}} {unit}"
        with Progress(*columns, counted, console=Console(stderr=True)) as bar:
            task = bar.add_task(doing, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, shown = 0, monotonic()

    def show() -> None:
        of = "" if total is None else f" of {total:,}"
        print(f"{doing}: {done:,}{of} {unit}", file=sys.stderr, flush=True)

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if monotonic() - shown > _SECONDS_A_LINE:
            shown = monotonic()
            show()

    yield advance
    show()
