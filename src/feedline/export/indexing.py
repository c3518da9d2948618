"""Do one of a graph's slow jobs in another process, into the cache that all of them share."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

from feedline.builder import Graph
from feedline.builder.jobs import run_jobs
from feedline.builder.portable import portable, rebuilt
from feedline.contract.hooks import Job
from feedline.errors import DataError, Warnings
from feedline.storage import cache


def job_name(job: Job) -> str | None:
    """Return what a job is known by in every process, or None if it can only be done here.

    `Graph.open` gives each as `partial(function, stage, own)`; see `Stage.jobs` for the rest.
    """
    assert isinstance(job, partial)
    stage, own = job.args
    if isinstance(own, partial) and not own.keywords:  # noqa: SIM102
        if all(isinstance(each, int | str) for each in own.args):
            return repr((stage.name, getattr(own.func, "__name__", ""), *own.args))
    return None


@contextmanager
def shared_cache() -> Iterator[Path]:
    """Put a file in the cache, by which a worker knows that it sees the same folder."""
    proof = cache.cache_folder() / f"shared-{os.urandom(8).hex()}"
    with cache.published(proof):
        pass
    try:
        yield proof
    finally:
        proof.unlink(missing_ok=True)


class _Reached(Exception):
    pass


class Indexer:
    """Does the jobs of one round of `Graph.open`, by name."""

    def __init__(self, graph: Graph, number: int, proof: Path) -> None:
        self._recipe, self._number, self._proof = portable(graph), number, proof
        self._jobs: dict[str | None, Job] | None = None

    def __call__(self, name: str) -> Warnings:
        """Return all that the stages have warned of in this process."""
        if self._jobs is None:
            if not self._proof.exists():
                raise DataError(
                    f"a worker does not see the cache folder {self._proof.parent}. Set "
                    "FEEDLINE_CACHE to a folder that every node reaches at the same path."
                )
            self._graph = rebuilt(*self._recipe)
            self._jobs = self._list()
        # A stage lists only missing work, so a job that is not listed has been done.
        if job := self._jobs.get(name):
            job()
        return self._graph.context.warnings

    def _list(self) -> dict[str | None, Job]:
        rounds, found = count(), {}

        def run(jobs: Sequence[Job]) -> None:
            if next(rounds) == self._number:
                found.update({job_name(job): job for job in jobs})
                raise _Reached
            run_jobs(jobs)

        with suppress(_Reached):
            self._graph.open(run)
        return found
