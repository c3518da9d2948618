"""The object that a training loop iterates."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, NoReturn, Self

from feedline.builder import Graph, build
from feedline.builder.portable import portable, rebuilt
from feedline.contract.bad_samples import skip
from feedline.data.chunk import Chunk
from feedline.errors import DataError, SpecError
from feedline.plan.cursor import Cursor
from feedline.plan.order import add_drops
from feedline.runner.fetch import Fetched, Fetcher
from feedline.runner.prefetch import Pace, Prefetcher
from feedline.runner.ranks import Ranks, confirm, find_ranks
from feedline.runner.restore import restore, save
from feedline.runner.schedule import Schedule, check_steps, dealt, start_of
from feedline.runner.stats import Stats, bad_rows, left_over
from feedline.runner.steering import schedule_entry, with_weights
from feedline.runner.tally import Tally
from feedline.runner.wrappers import DIRECTLY, refuse_wrappers, warn
from feedline.spec.read import SpecLike
from feedline.util.garbage import uncollected


def load(
    spec: SpecLike,
    overrides: Sequence[str] = (),
    *,
    output: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    group: Any = None,
) -> Loader:
    """Check a spec, open its data, and return a loader.

    `overrides` are texts such as `"stages.batches.size=64"`. `output` names the stage to iterate. A
    wrong spec raises `SpecError`, and missing or damaged files raise `DataError`.

    `rank` and `world_size` are data-parallel. If you leave them out, they come from `group`, then
    from torch.distributed, then from the launcher's variables. Otherwise they are 0 and 1.
    """
    rank, world_size, assumed = find_ranks(rank, world_size, group)
    graph = build(spec, overrides, output=output)
    graph.tell, graph.context.world_size = warn, world_size
    graph.open()
    return Loader(graph, rank, world_size, assumed)


class Loader:
    """Iterate it to get this rank's batches. `feedline.load` makes one, and `with` closes it."""

    _chosen: bool

    def __init__(
        self, graph: Graph, rank: int = 0, world_size: int = 1, assumed: str | None = None
    ) -> None:
        self._graph = graph
        self._ranks = Ranks(rank, world_size, graph.context.runner.uneven, assumed)
        try:
            self._fetcher = Fetcher(graph)
        except SpecError as error:
            raise graph.located(error) from None
        self._pace, self._stats = Pace.of(graph.context.runner.workers), Stats(graph)
        self._skipped: set[str] = set()
        self._prefetcher: Prefetcher | None = None
        self._steered: Prefetcher | None = None
        """What `set_weights` has stopped, if nothing else has happened since."""
        self._block: Fetched | None = None
        self._given = 0
        self._total: int | None = None
        self._go(start_of(graph, 0, self._ranks))
        if graph.tell is None:
            graph.tell_from_now(warn)

    @property
    def epoch(self) -> int:
        """The epoch in progress. Once a loop has reached the end, it is the next epoch."""
        return self._cursor.epoch

    @property
    def step(self) -> int:
        """The number of steps that this rank has taken in the epoch, as `seek` counts them."""
        size = self._ranks.size
        return -((self._resumed.batches % size - self._here().batches) // size)

    @property
    def rank(self) -> int:
        """This process's data-parallel rank."""
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return self._ranks.size

    @property
    def sources(self) -> list[str]:
        """The names of the sources. A batch's `source_id` is an index into this list."""
        return [source.name for source in self._graph.sources]

    def __iter__(self) -> Iterator[Any]:
        """Start the next epoch.

        After `set_epoch`, `seek` or `load_state_dict`, start from that place instead. An endless
        output goes on from where it stopped.
        """
        prefetcher = self._start()
        receive = self._fetcher.delivery.receive
        try:
            prefetcher.start()
            while block := self._next_block(prefetcher):
                batches, skipped = block.batches, block.skipped
                for at in range(len(batches)):
                    if skipped and at in skipped:
                        self._skip(skipped[at])
                    # Only what the caller has been handed counts, however far the threads are.
                    batch, batches[at], self._given = receive(batches[at]), None, at + 1
                    yield batch
                    if prefetcher.stopped:
                        prefetcher = self._go_on(prefetcher)
                        break
                else:
                    if block.error is not None:
                        raise block.error
            self._end_epoch(prefetcher.schedule)
        except GeneratorExit:
            # A loop that is left open ends at exit, already stopped, when globals may be gone.
            raise
        except SpecError as error:
            raise self._graph.located(error) from error.__cause__
        except DataError:
            self._failed = True
            raise
        finally:
            if not prefetcher.stopped:
                prefetcher.stop()

    def __len__(self) -> int:
        """Return this rank's steps in this epoch, which may cost one planning pass.

        Raises `TypeError` if the output is endless or its size is unknown.
        """
        stream = self._graph.output.stream
        if stream.endless or stream.unsized:
            why = (
                "is endless" if stream.endless else "reads a stream or an iterable of unknown size"
            )
            raise TypeError(f'the output "{self._graph.output.name}" {why}, so it has no length')
        if self._total is None:
            here = self._here()
            if here.limit is not None:
                self._total = max(here.limit, here.batches)
            else:
                known = stream.size is not None and not (here.edited or here.steered)
                self._total = stream.size if known else here.skipping(2**62).batches
        assert self._total is not None
        return self._steps(self._total - self._shift(self._total))

    def __getitem__(self, index: object) -> NoReturn:
        """A DataLoader or a trainer that took the loader for a dataset gets here."""
        raise TypeError(f"a Feedline loader is not a dataset, and has no items. {DIRECTLY}")

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. If you just loaded a state of that epoch, stay there."""
        if (epoch := operator.index(epoch)) < 0:
            raise ValueError(f"an epoch cannot be negative, but is {epoch}")
        if epoch != self.epoch or not (self._chosen or self._graph.output.stream.endless):
            self._leave_for(epoch)

    def seek(self, step: int) -> None:
        """Go to a step of this epoch, by planning up to it. No sample is read."""
        if (step := operator.index(step)) < 0:
            raise ValueError(f"a step cannot be negative, but is {step}")
        size, origin = self._ranks.size, self._resumed.batches
        if origin and step < max(origin // size, 1):
            if step and self._cursor.edited:
                raise ValueError(
                    f"step {step} is before the edit of the spec or its weights in this epoch"
                )
            self._begin(self.epoch)
        target, here = step * size + self._resumed.batches % size, self._here()
        start = here if here.batches <= target else self._resumed
        found = start.skipping(target - start.batches)
        if (total := found.batches) < target:
            # Under `uneven: keep`, rank 0 has the most steps, and every rank may seek as far.
            steps = replace(self._ranks, rank=0).steps(total - self._shift(total))
            if step > steps:
                raise ValueError(f"step {step} is past the end of the epoch, which has {steps}")
        self._move(found)

    def set_weights(self, stage: str, weights: Mapping[str, float]) -> dict[str, Any] | None:
        """Give a mixer new weights from here on, in place of its `weights` and `schedule`.

        Name every input, and call it on all ranks at the same step. Saved states keep the weights.
        Returns the `schedule` entry that gives this epoch the same order. With lanes or `linear`
        there is no such entry, and it returns None.
        """
        graph, running, chosen = self._graph, self._prefetcher or self._steered, self._chosen
        steered = with_weights(graph, self._here(), stage, weights)
        cursor = restore(graph, self.state_dict(), True, self._ranks, steered)
        self._go(cursor)
        self._steered, self._chosen = running, chosen
        return schedule_entry(graph, cursor, stage)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that you were given, as a JSON-safe dict.

        It is the same on all ranks. With lanes, each rank has only a part: see `merge_states`.
        """
        return self._bookmark()()

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool = False) -> None:
        """Go on from a saved state. If that raises a `StateError`, the loader is unchanged.

        With `allow_changes`, the spec may have other weights, inputs or batch sizes than before.
        """
        cursor = restore(self._graph, state, allow_changes, self._ranks)
        self._graph.announce()
        self._go(cursor)

    def stats(self) -> dict[str, float]:
        """Return this rank's counts and times since the loader was made, as flat numbers."""
        pending = self._block.stretch.real[: self._given] if self._block else Chunk.empty()
        dropped = add_drops(bad_rows(self._graph), self._here().drops())
        found = self._stats.flat(pending, dropped, self._fetcher.clock.seconds)
        found["batches"] += self._given - len(pending)
        return found

    def close(self) -> None:
        """Stop the threads and release memory. The loader keeps its position."""
        self._halt()
        self._fetcher.delivery.close()
        self._graph.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        name, ranks = self._graph.output.name, self._ranks
        return f'<Loader of "{name}", rank {ranks.rank} of {ranks.size}, epoch {self.epoch}>'

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (portable(self._graph), self._ranks, self.state_dict(), self._chosen)

    def _bookmark(self) -> Callable[[], dict[str, Any]]:
        """Note the position at almost no cost. Calling the result gives its state, at any time."""
        return partial(save, self._graph, self._here())

    def _here(self) -> Cursor:
        if self._block is None or not self._given:
            return self._cursor
        stretch = self._block.stretch
        return stretch.start.after(min(self._given * self._ranks.size, stretch.span))

    def _steps(self, batches: int) -> int:
        """Return this rank's steps through so many batches, from where it resumed."""
        return dealt(self._graph, self._ranks, self._resumed.batches).steps(batches)

    def _shift(self, total: int) -> int:
        """Return by how many batches a state from another world size has put the steps back."""
        return self._resumed.batches % self._ranks.size if self._resumed.batches < total else 0

    def _begin(self, epoch: int) -> None:
        self._go(start_of(self._graph, epoch, self._ranks, self._cursor.steered))

    def _go(self, cursor: Cursor) -> None:
        """Take up another epoch or a loaded state."""
        self._move(cursor)
        # Apart from the stream that is read, or it would keep every segment of the epoch alive.
        self._resumed = cursor.skipping(0)
        self._total = None

    def _leave_for(self, epoch: int) -> None:
        """Give up the rest of this epoch, keeping the count of what it has dropped so far."""
        self._halt()
        if not self._chosen:
            self._stats.dropped = add_drops(self._stats.dropped, self._cursor.drops())
        self._begin(epoch)

    def _move(self, cursor: Cursor) -> None:
        self._halt()
        self._cursor, self._chosen, self._failed = cursor, True, False

    def _halt(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.stop()
        self._prefetcher = self._steered = None
        self._settle()

    def _settle(self) -> None:
        """Fold what was handed out of the present block into the position and the counts."""
        if (block := self._block) is None:
            return
        stats, stretch, given = self._stats, block.stretch, self._given
        whole = block.tally if given == len(stretch.chunk) else None
        stats.tally += (tally := whole or Tally.of(self._graph, stretch.real[:given]))
        stats.repeats += given - tally.batches
        self._cursor, self._block, self._given = self._here(), None, 0

    def _start(self) -> Prefetcher:
        refuse_wrappers(self._ranks.size, self._graph.blueprint.ignored)
        with uncollected():
            import torch  # noqa: F401 (so that no fetching thread is the first to import it)

        self._halt()
        if not (self._chosen or self._graph.output.stream.endless):
            if self._failed:
                message = f"stopped at a bad batch, and now skips the rest of epoch {self.epoch}"
                help = (
                    "to go on with an epoch, call loader.seek(loader.step + 1) before iterating "
                    "again; or set runner.on_error: skip"
                )
                self._graph.output.warn("abandoned-epoch", message, help)
                self._graph.announce()
            self._leave_for(self.epoch + 1)
        self._chosen = False
        limit = self._graph.context.runner.prefetch
        schedule = Schedule(self._graph, self._cursor, self._ranks)
        self._prefetcher = Prefetcher(schedule, self._fetcher, self._pace, limit)
        return self._prefetcher

    def _go_on(self, stopped: Prefetcher) -> Prefetcher:
        """Let a loop go on after `set_weights`, which alone may stop it in the middle."""
        if stopped is not self._steered:
            raise RuntimeError(
                "this iterator is stale: the loader was closed, moved or iterated again. Call "
                "iter(loader) for a new one."
            )
        self._chosen = True
        (prefetcher := self._start()).start()
        return prefetcher

    def _next_block(self, prefetcher: Prefetcher) -> Fetched | None:
        self._ranks = confirm(self._ranks, self._graph.blueprint.ignored)
        start = perf_counter()
        block = prefetcher.get()
        self._stats.waited += perf_counter() - start
        if prefetcher.stopped:
            raise RuntimeError("the loader was closed or moved while a batch was awaited")
        self._settle()
        self._graph.announce()
        self._block = block
        return block

    def _skip(self, errors: list[DataError]) -> None:
        for error in errors:
            skip(error, self._skipped, self._graph.context.runner, "replaced by filler")
            self._stats.skipped += 1

    def _end_epoch(self, schedule: Schedule) -> None:
        graph = self._graph
        if self._resumed.batches == 0:
            check_steps(graph, schedule)
        uneven = left_over(graph, schedule.left_over)
        self._stats.dropped = add_drops(self._stats.dropped, schedule.cursor.drops(), uneven)
        self._begin(self.epoch + 1)


def _unpack(recipe: tuple[Any, ...], ranks: Ranks, state: Any, chosen: bool) -> Loader:
    """Open the data again in another process, and go on from the same place."""
    graph = rebuilt(*recipe)
    graph.open()
    loader = Loader(graph, ranks.rank, ranks.size, ranks.assumed)
    loader.load_state_dict(state)
    loader._chosen = chosen
    return loader
