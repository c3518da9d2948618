"""Do the stages' slow work, such as indexing, on all cores."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from functools import partial

from feedline.contract.hooks import Job
from feedline.contract.indexed import IndexedSource
from feedline.util.cpus import usable_cpus
from feedline.util.threads import in_parallel

_DOWNLOADS = 8
"""Jobs that mostly wait for a server run at least this many at a time."""


def is_remote(stage: object) -> bool:
    if not isinstance(stage, IndexedSource):
        return False
    return "://" in f"{stage.config.path}{stage.context.folder(('stages', stage.name, 'path'))}"


def run_jobs(jobs: Sequence[Job]) -> None:
    """Run the jobs, showing progress if they take a while. Raise the first one's error."""
    done: list[object] = []
    # `Graph.open` gives each job as a partial function of its stage.
    stages = {id(stage): stage for job in jobs for stage in getattr(job, "args", ())[:1]}
    width = max(usable_cpus() + 1, _DOWNLOADS * any(map(is_remote, stages.values())))
    over = threading.Event()
    bar = threading.Thread(target=_show, args=(len(jobs), done, over), daemon=True)
    try:
        if jobs and os.environ.get("LOCAL_RANK", "0") == "0":
            bar.start()
        in_parallel([partial(_do, job, done) for job in _in_turn(jobs)], width)
    finally:
        over.set()
        if bar.is_alive():
            bar.join()


def _do(job: Job, done: list[object]) -> None:
    done.append(job())


def _show(total: int, done: list[object], over: threading.Event) -> None:
    if over.wait(1):
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    parts = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*parts, console=Console(stderr=True)) as progress:
        task = progress.add_task("Opening data", total=total)
        while not over.wait(0.1):
            progress.update(task, completed=len(done))
        progress.update(task, completed=len(done))


def _in_turn(jobs: Sequence[Job]) -> list[Job]:
    """Start each rank of a machine elsewhere, or all would queue for the same few files."""
    rank, ranks = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    first = (
        len(jobs) * int(rank) // max(int(ranks), 1) if rank.isdecimal() and ranks.isdecimal() else 0
    )
    return [*jobs[first:], *jobs[:first]]
