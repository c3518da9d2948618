"""Walk the batches of all ranks in one process, for `feedline plan` and `feedline run`."""

from __future__ import annotations

from collections.abc import Generator

from feedline.builder import Graph
from feedline.contract.bad_samples import skip
from feedline.data.chunk import Chunk
from feedline.plan.cursor import Cursor
from feedline.runner.fetch import Fetched, Fetcher
from feedline.runner.prefetch import Pace, Prefetcher
from feedline.runner.ranks import Ranks
from feedline.runner.schedule import Schedule, Stretch


class AllRanks(Schedule):
    """Gives every batch that some rank gets, once, in the global order, for up to `steps`."""

    def __init__(self, graph: Graph, cursor: Cursor, ranks: Ranks, steps: int | None) -> None:
        super().__init__(graph, cursor, ranks)
        self._steps_left = 2**62 if steps is None else steps
        self._held = Stretch(cursor, 0, Chunk.empty())

    def next(self, steps: int) -> Stretch | None:
        """Return up to so many batches, since one step of many ranks may not fit in memory."""
        held = self._held if self._held.span else self._whole_steps(steps)
        if held is None or not held.span:
            return None
        count = min(steps, held.span)
        self._held = Stretch(held.start.after(count), held.span - count, held.chunk[count:])
        return held if count == held.span else Stretch(held.start, count, held.chunk[:count])

    def before_last(self, most: int) -> int:
        """Return up to so many batches, in whole steps, after which there is still a step."""
        cursor, size = self.cursor, self.ranks.size
        left = 2**62 if cursor.limit is None else (cursor.limit - cursor.batches) // size
        return min(self._steps_left - 1, left - 1, most // size) * size

    def jump(self, cursor: Cursor) -> None:
        """Go on from a later step."""
        self._steps_left -= (cursor.batches - self.cursor.batches) // self.ranks.size
        self.cursor = cursor

    def _whole_steps(self, batches: int) -> Stretch | None:
        if self.ended or not self._steps_left:
            return None
        start, size = self.cursor, self.ranks.size
        chunk, span = self._read(min(-(-batches // size), self._steps_left))
        self._steps_left -= -(-span // size)
        if self.ended and self.ranks.uneven == "drop":
            chunk, self.left_over = chunk[: span // size * size], chunk[span // size * size :]
        return Stretch(start, len(chunk), chunk)


def fetch_all(graph: Graph, schedule: AllRanks) -> Generator[Fetched, None, None]:
    """Fetch and deliver the batches as a loader does, on its threads, and yield block by block."""
    fetcher, runner, size = Fetcher(graph), graph.context.runner, schedule.ranks.size
    prefetcher = Prefetcher(schedule, fetcher, Pace.of(runner.workers), runner.prefetch)
    origin = schedule.cursor.batches
    seen: list[set[str]] = [set() for _ in range(size)]
    try:
        prefetcher.start()
        while block := prefetcher.get():
            for at, errors in block.skipped.items():
                rank = (block.stretch.start.batches + at - origin) % size
                for error in errors:
                    skip(error, seen[rank], runner, "replaced by filler")
            if block.error is not None:
                raise block.error
            for batch in block.batches:
                fetcher.delivery.receive(batch)
            block.batches.clear()
            graph.announce()
            yield block
    finally:
        prefetcher.stop()
        fetcher.delivery.close()
