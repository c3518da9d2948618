"""The engine that hands parts and indexing to a running Ray cluster.

Ray places the tasks, and runs again those whose worker died. Each is safe to run twice.
"""

from __future__ import annotations

import logging
import os
import pickle
import re
import socket
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any
from urllib.parse import urlsplit

from feedline.builder import Graph
from feedline.builder.jobs import run_jobs
from feedline.contract.hooks import Job
from feedline.contract.writer import Part
from feedline.errors import FeedlineError
from feedline.export.indexing import Indexer, job_name, shared_cache
from feedline.export.progress import progress
from feedline.export.worker import Means, Worker, Written
from feedline.spec.source import mask
from feedline.storage.cache import cache_folder

_RETRIES = 5
_COLOURS = re.compile(r"\x1b\[\d+m")

_held: dict[str, Any] = {}
"""In a Ray worker: the callable of the present run, which keeps its opened data."""


class Cluster:
    def __init__(self) -> None:
        address = _address()
        try:
            import ray
        except ImportError:
            raise FeedlineError('--engine ray needs Ray: pip install "feedline[ray]"') from None
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise FeedlineError(
                f"cannot join the Ray cluster at {mask(address)}: {error}"
            ) from None
        self._ray = ray
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_call)

    def open(self, graph: Graph) -> None:
        rounds = count()

        def run(jobs: Sequence[Job]) -> None:
            number, named = next(rounds), [(job_name(job), job) for job in jobs]
            if names := [(name,) for name, _ in named if name]:
                with shared_cache() as proof, progress("Indexing", len(names), "jobs") as advance:
                    for warnings in self._map(Indexer(graph, number, proof), names, advance):
                        graph.announce(warnings)
                        advance(1)
            run_jobs([job for name, job in named if not name])

        graph.open(run)

    def write(
        self,
        worker: Worker,
        parts: Iterable[Part],
        size: tuple[int, int] | None,
        advance: Callable[[int], None],
    ) -> Generator[Written]:
        for receipt, warnings in self._map(partial(_on_one_core, worker), zip(parts), advance):
            advance(receipt.rows + len(receipt.skipped))
            yield receipt, warnings

    def _map(
        self, function: Any, calls: Iterable[tuple[Any, ...]], advance: Callable[[int], None]
    ) -> Generator[Any]:
        """Yield the results as they come, holding back calls that the cluster has no room for."""
        ray, waiting = self._ray, iter(calls)
        shared = os.urandom(8).hex(), ray.put(pickle.dumps(function)), str(cache_folder())
        pending: list[Any] = []
        try:
            while True:
                # More than fit, so that no core waits and a cluster that can grow sees a need to.
                room = int(1.25 * ray.cluster_resources().get("CPU", 0)) + 4
                while len(pending) < room and (call := next(waiting, None)):
                    # Pickled here, since Ray would deliver read-only arrays, which kernels refuse.
                    pending.append(self._task.remote(*shared, pickle.dumps(call, 4)))
                if not pending:
                    return
                ray.wait(pending, timeout=1)
                done, pending = ray.wait(pending, num_returns=len(pending), timeout=0)
                advance(0)
                for result in ray.get(done):
                    if isinstance(result, FeedlineError):
                        raise result
                    yield result
        except ray.exceptions.RayError as error:
            raise FeedlineError(
                f"Ray could not finish a task. Running the command again goes on from what is "
                f"done.\n{mask(_COLOURS.sub('', str(error)))}"
            ) from None
        finally:
            for each in pending:
                ray.cancel(each, force=True)


def _on_one_core(worker: Worker, part: Part) -> Written:
    with ThreadPoolExecutor(1) as pool:
        return worker(part, Means(pool, 2))


def _call(run: str, function: bytes, cache: str, arguments: bytes) -> Any:
    os.environ["FEEDLINE_CACHE"] = cache
    os.environ.setdefault("RAYON_NUM_THREADS", "1")
    if run not in _held:
        _held.clear()
        _held[run] = pickle.loads(function)
    try:
        return _held[run](*pickle.loads(arguments))
    except FeedlineError as error:
        # Returned, since Ray would wrap a raised one in a traceback.
        return error


def _address() -> str:
    """Return where the cluster is. Given none, or `local`, Ray would start one."""
    address = os.environ.get("RAY_ADDRESS", "").strip()
    if address in ("", "local") or address.startswith("http"):
        raise FeedlineError(
            "--engine ray joins a running cluster. Set RAY_ADDRESS to its head's HOST:PORT, or "
            "to auto on one of its nodes."
        )
    with suppress(ValueError):
        found = urlsplit(address if "://" in address else f"//{address}")
        if found.hostname and found.port:
            # Ray itself would go on trying for minutes.
            try:
                socket.create_connection((found.hostname, found.port), timeout=10).close()
            except OSError as error:
                cause = error.strerror or error
                raise FeedlineError(
                    f"no Ray cluster answers at {mask(address)} (RAY_ADDRESS): {cause}"
                ) from None
    return address
