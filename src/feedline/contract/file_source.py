"""Sources that can read their files as they go, with no index: `stream: true`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pydantic

from feedline.contract.bad_samples import skip_or_raise
from feedline.contract.blocks import Block, BlockSource
from feedline.contract.hooks import Job
from feedline.contract.indexed import IndexedSource
from feedline.contract.rounds import BY_BYTE, FILE_SHIFT, Open, Round, Walk, changed
from feedline.contract.shares import Piece, Stretch
from feedline.contract.source import Blocks
from feedline.contract.upstream import partition
from feedline.data import columns
from feedline.data.chunk import HELD, Chunk, Saved
from feedline.data.columns import Table
from feedline.data.directory import Located
from feedline.data.offsets import Array, Ints
from feedline.data.stream import Stream
from feedline.errors import DataError, StateError
from feedline.plan.order import State
from feedline.plan.snapshots import Snapshot
from feedline.plan.step import Generator, Step
from feedline.spec.model import Size
from feedline.storage.index.file import Unit
from feedline.storage.passing import MOST_AHEAD
from feedline.storage.paths import Finder
from feedline.util.keys import digest
from feedline.util.words import printable

_MOST_FILES = 1 << 21
# Rows planned at a time. More gain little, and make a state slow to save.
_MOST_PLANNED = 1 << 14
# For each lane: the present pass, and those that a state or a look at the first rows goes back to.
_MOST_WALKS = 3
_INSTEAD = {
    "shuffle": "write shuffle: {blocks: 4}, and add a shuffle stage with a window after it",
    "slice": "give each split files of its own, and read the small ones without stream: true",
}


class FileSource(BlockSource):
    """A source that reads files. Write `samples`.

    Its files are indexed once, or with `stream: true` read in blocks as the run goes.
    """

    class Config(IndexedSource.Config):
        stream: bool = pydantic.Field(
            False, description="Read the files as the run goes, with no index. For large corpora."
        )
        block_bytes: Size = pydantic.Field(
            1 << 20, description="With stream: the content of a block, such as 4MiB."
        )

        @pydantic.model_validator(mode="after")
        def _check_stream(self) -> Self:
            if not self.stream and self.block_bytes != 1 << 20:
                raise ValueError("block_bytes needs stream: true")
            return self

    open_bytes = row_bytes = 0.0
    """About the memory that one lane's open blocks take, and one row in them."""
    guessed_rows = 1e6

    _pass_bytes = 0
    _listed: Sequence[Unit] | None = None

    @property
    def listed(self) -> Sequence[Unit]:
        return self._units

    # Before the run.

    def describe(self) -> Stream:
        if not self.streamed:
            return super().describe()
        for option, help in _INSTEAD.items():
            if (value := getattr(self.config, option)) and not isinstance(value, Blocks):
                message = f"cannot {option} all the rows of a stream, whose number is not known"
                raise self.fault("needs-rows", message, help, option)
        # Each stage may plan so far ahead. A few together stay within one round, and one pass.
        held = min(self._width * self.block_bytes / 4, self._pass_bytes / self.context.lanes)
        ahead = min(int(held / max(self.row_bytes, 1)) + 1, _MOST_PLANNED)
        return replace(super().describe(), unsized=True, costly=True, streamed=True, ahead=ahead)

    def jobs(self) -> Sequence[Job]:
        return [self._list] if self.streamed else super().jobs()

    def open(self) -> None:
        if not self.streamed:
            return super().open()
        if self._listed is None:
            self._list()
        if self.context.lanes > 1:
            self._check_shares()
        elif self.context.world_size > 1:
            message = f"is read in full by each of the {self.context.world_size} ranks"
            help = "put a lanes stage after the batching stage; or index small data, without stream"
            self.warn("no-lanes", message, help, "stream")
        return None

    def close(self) -> None:
        for walks in self._walks.values() if self._listed is not None else ():
            while walks:
                walks.popitem()[1].close()
        super().close()

    def identity(self) -> str:
        return self._identity if self.streamed else super().identity()

    def signature(self) -> dict[str, Any]:
        found = super().signature()
        if self.streamed and self.config.fields:
            # They decide where blocks end, and which rows are bad.
            found["fields"] = sorted(self.config.fields)
        if self.streamed and self.finder.commits:
            found["commits"] = dict(self.finder.commits)
        return found

    def list_as(self, signature: Mapping[str, Any]) -> Callable[[], None]:
        """List the commits that a saved run was reading. Return what undoes that."""
        now, saved = self.finder.commits, signature.get("commits", {})
        before = dict(vars(self))
        if any(saved.get(name, commit) != commit for name, commit in now.items()):
            limit = self.context.runner.cache_limit
            self.finder = Finder(
                self.config.storage_options, None if limit is None else int(limit), now | saved
            )
            try:
                self._list()
                if self.fields != before["fields"]:
                    raise StateError(
                        f"{self} has other fields now than in the commit that the run was reading. "
                        f"Write that commit in its path, as OWNER/NAME@{min(saved.values())}."
                    )
            except BaseException:
                vars(self).update(before)
                raise
        return lambda: vars(self).update(before)

    def _list(self) -> None:
        self._take_units(units := self.units())
        if len(units) > _MOST_FILES:
            raise DataError(
                f"it has {len(units):,} files, but a stream reads {_MOST_FILES:,} at most"
            )
        self._sizes = np.array([unit.files[0].size for unit in units], np.int64)
        self._identity = digest(self._sizes.tolist())
        self.fields = self.stream_fields(units, self._in_files(self.config.fields))
        if first := self._first:
            # The next block is read while this is in use, each from a window of its file.
            window = min(int(self._sizes.max()), MOST_AHEAD)
            self.open_bytes = self._width * (2 * first.nbytes + window)
            self._pass_bytes = max(int(self._sizes.sum()), first.nbytes)
            self.row_bytes = first.nbytes / first.count
            self.guessed_rows = self._pass_bytes / max(self.row_bytes, 1)
        self._walks: dict[int, dict[int, Walk]] = {}
        self._listed = units

    def _check_shares(self) -> None:
        lanes, total = self.context.lanes, max(int(self._sizes.sum()), 1)
        sections = self.sections(self._first.unit) if self._first else []
        if not sections or sections[0].by_line:
            return
        largest = max(each.stop - each.start for each in sections)
        whole = self._sizes if len(sections) == 1 else np.minimum(self._sizes, largest)
        if (times := float(np.ceil(whole / total * lanes) @ self._sizes) / total) > 1.5:
            message = (
                f"has too few files or row groups for {lanes} lanes, so each pass downloads and "
                f"unpacks its data about {times:.2g} times"
            )
            help = "cut it into more files, use fewer lanes, or index it, without stream: true"
            self.warn("few-files", message, help, "path")

    # The plan. The state has the round's number and blocks, and how many of its rows are left.

    def start(self, previous: State | None) -> State:
        return {"round": 0} if self.streamed else {}

    def plan(self, step: Step, count: int) -> Chunk | None:
        if not self.streamed:
            return super().plan(step, count)
        self._first = None
        with (walk := self._walk(step)).lock:
            return self._next_rows(walk, step, count)

    def _next_rows(self, walk: Walk, step: Step, count: int) -> Chunk | None:
        state = step.state
        if state.get("left"):
            current = walk.round(*_reached(state))
        else:
            if not (current := walk.following(*_reached(state))).files:
                return None
            blocks = [each.saved() for each in current.files.values()]
            number, left = state["round"] + 1, len(current.rows)
            state.update(round=number, blocks=blocks, opened=current.opened, left=left)
            self._check_keys(current)
        at = len(current.rows) - state["left"]
        rows, bad = current.rows[at : at + count], current.bad[at : at + count]
        chunk = self._chunk(rows[: max(bad.argmax(), 1)] if bad.any() else rows, current, step)
        state["left"] -= len(chunk)
        if 2 * state["left"] <= len(current.rows):
            walk.read_ahead(state["round"], current)
        if bad[:1].any():
            block, inside = self._block(current, chunk.row)
            skip_or_raise(self, chunk, DataError(block.bad[int(inside[0])]))
            step.drop("bad", chunk, 0)
            return Chunk.empty()
        return chunk

    def passes_read(self, snapshot: Snapshot) -> float:
        """Return the bytes that a lane has read, over those of its share."""
        if snapshot.ended or not snapshot.state["round"]:
            return snapshot.pass_ + snapshot.ended
        walk = self._walk(Step(snapshot))
        with walk.lock:
            current, stretch = walk.round(*_reached(snapshot.state)), walk.stretch
        sizes = [high - low for low, high in map(stretch.within, range(len(stretch.files)))]
        read = float(sum(sizes[: current.opened]))
        for each in current.files.values():
            low, high = each.pieces[0].section.start, each.pieces[-1].section.stop
            unread = high - each.block.reached
            if span := each.pieces[0].span:
                unread = span[1] - each.block.reached
            elif each.pieces[0].parts > 1:
                unread = unread * sizes[each.at] // max(high - low, 1)
            read -= min(max(unread, 0), sizes[each.at])
        return snapshot.pass_ + read / max(sum(sizes), 1)

    @property
    def _width(self) -> int:
        return int(self.config.shuffle.blocks) if self.config.shuffle else 1

    def _walk(self, step: Step) -> Walk:
        if only := step.epoch.only:
            if (walk := step.epoch.scratch.get(self.name)) is None:
                files = np.array([only[1]] * (only[0] == self.id), np.int64)
                walk = Walk(self, self._units, Stretch(self._sizes, files, 0, 1), 1, None)
            return step.epoch.scratch.setdefault(self.name, walk)  # type: ignore[no-any-return]
        walks = self._walks.setdefault(step.lane, {})
        if (walk := walks.pop(step.key, None)) is None:
            count, shuffled = len(self._units), bool(self.config.shuffle)
            order = Generator(step.shared_key).permutation(count) if shuffled else np.arange(count)
            stretch = Stretch(self._sizes, order, (step.lane - step.pass_) % step.lanes, step.lanes)
            walk = Walk(self, self._units, stretch, self._width, step.key if shuffled else None)
        walks[step.key] = walk
        for key in list(walks)[:-_MOST_WALKS]:
            walks.pop(key, None)
        return walk

    def _chunk(self, rows: Ints, held: Round, step: Step | None) -> Chunk:
        chunk = Chunk.of(self.id, rows, self.visit(step) if step else 0)
        return chunk.with_extra(HELD, np.full(len(rows), held, object))

    def _check_keys(self, current: Round) -> None:
        for each in current.files.values():
            if each.block.unknown:
                message = (
                    f'leaves out the key "{printable(each.block.unknown[0])}" in '
                    f"{self._units[each.file]}, which its first block does not have"
                )
                help = "name the fields to read in `fields`, or put a file that has them all first"
                self.warn("unknown-keys", message, help)

    # Columns.

    def _read_files(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        if not self.streamed:
            return super()._read_files(chunk, names)
        names = self.stream.fields if names is None else names
        parts, places = self._split(chunk)
        tables = [block.read(rows, names) for block, rows in parts]
        joined = {
            name: columns.concat([t[name] for t in tables]) if tables else [] for name in names
        }
        return joined if places is None else {n: columns.take(c, places) for n, c in joined.items()}

    def _sizes_in_files(self, chunk: Chunk, name: str) -> Array:
        if not self.streamed:
            return super()._sizes_in_files(chunk, name)
        parts, places = self._split(chunk)
        found = np.concatenate([block.sizes(rows, name) for block, rows in parts] or [chunk.row])
        return found if places is None else found[places]

    def located(self, name: str) -> Mapping[int, Located] | None:
        return None if self.streamed else super().located(name)

    def candidates(self) -> Iterator[Chunk]:
        if not self.streamed:
            yield from super().candidates()
        elif first := self._first:
            file, piece = self._units.index(first.unit), Piece(self.sections(first.unit)[0])
            held = Round([Open(0, file, [piece], None, first)], 0, None)
            yield self._chunk(held.rows[~held.bad], held, None)

    def files_of(self, rows: Ints) -> Ints:
        return rows >> FILE_SHIFT if self.streamed else super().files_of(rows)

    def where(self, row: int) -> tuple[str, int]:
        if not self.streamed:
            return super().where(row)
        unit, number = self._units[row >> FILE_SHIFT], row % BY_BYTE
        if row & BY_BYTE:
            number = int(self.line_numbers(unit, np.array([number]))[0])
        return str(unit), number

    def _split(self, chunk: Chunk) -> tuple[list[tuple[Block, Ints]], Ints | None]:
        """Split samples by block, as `partition` does."""
        from feedline.kernels.grouping import numbered

        if not len(chunk):
            return [], None
        held = chunk.extras[HELD]
        # The bytes of an array of objects are their addresses.
        addresses = np.frombuffer(held.tobytes(), np.intp).astype(np.int64)
        groups, firsts = numbered(addresses, chunk.row >> FILE_SHIFT)
        parts, places = partition(Chunk(chunk.refs), groups)
        return [self._block(held[firsts[at]], part.row) for at, part in parts], places

    def _block(self, held: Round | Saved, rows: Ints) -> tuple[Block, Ints]:
        """Return the one block that holds these samples, and their rows in it."""
        first, rows = int(rows[0]), rows & (BY_BYTE - 1)
        file = first >> FILE_SHIFT
        block = self._recalled(held, file) if isinstance(held, Saved) else held.files[file].block
        if first & BY_BYTE and block.starts is not None:
            return block, np.searchsorted(block.starts, rows)
        return block, rows - block.first

    def _recalled(self, held: Saved, file: int) -> Block:
        """Read the block of a sample that a saved state was holding back."""
        if held.found is None:
            unit, (span, index, bookmark, content) = self._units[file], held.where
            section = next(each for each in self.sections(unit) if each.index == index)
            with closing(self.blocks_of(unit, section, bookmark, span and tuple(span))) as blocks:
                if (block := next(blocks, None)) is None or block.digest != content:
                    raise changed(self, unit)
            held.found = block
        return held.found  # type: ignore[no-any-return]


def _reached(state: State) -> tuple[int, Sequence[Any], int]:
    return state["round"], state.get("blocks", ()), state.get("opened", 0)
