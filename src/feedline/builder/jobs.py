"""Do the stages' slow work, such as indexing, on all cores."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from feedline.contract.stage import Job
from feedline.util.cpus import usable_cpus


def run_jobs(jobs: Sequence[Job]) -> None:
    """Run the jobs, showing progress if they take a while. Raise the first one's error."""
    pending = iter(_in_turn(list(enumerate(jobs))))
    done: list[int] = []
    errors: dict[int, BaseException] = {}

    def work() -> None:
        for at, job in pending:
            if errors:
                return
            try:
                job()
            except BaseException as error:
                errors[at] = error
            done.append(at)

    # Daemons, so that Ctrl-C need not wait for a large file. A cut job leaves no index behind.
    count = min(len(jobs), usable_cpus() + 1)
    threads = [
        threading.Thread(target=work, name="feedline-index", daemon=True) for _ in range(count)
    ]
    with ExitStack() as stack:
        stack.callback(errors.setdefault, len(jobs), KeyboardInterrupt())
        for thread in threads:
            thread.start()
        progress = None
        for thread in threads:
            thread.join(1)
            while thread.is_alive():
                if progress is None and os.environ.get("LOCAL_RANK", "0") == "0":
                    from rich.console import Console
                    from rich.progress import MofNCompleteColumn, Progress

                    parts = *Progress.get_default_columns(), MofNCompleteColumn()
                    progress = stack.enter_context(Progress(*parts, console=Console(stderr=True)))
                    task = progress.add_task("Indexing", total=len(jobs))
                thread.join(0.1)
                if progress is not None:
                    progress.update(task, completed=len(done))
        if errors:
            raise errors[min(errors)]


def _in_turn(jobs: list[tuple[int, Job]]) -> list[tuple[int, Job]]:
    """Start each rank of a machine elsewhere, or all would queue for the same few files."""
    rank, ranks = (os.environ.get(name, "") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    first = (
        len(jobs) * int(rank) // max(int(ranks), 1) if rank.isdecimal() and ranks.isdecimal() else 0
    )
    return jobs[first:] + jobs[:first]
