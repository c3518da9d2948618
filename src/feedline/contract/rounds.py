"""Read one lane's share of a stream in rounds: the next block of each open file, shuffled."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from feedline.contract.blocks import Block, BlockSource
from feedline.contract.shares import Piece, Stretch
from feedline.data.offsets import Ints
from feedline.errors import StateError
from feedline.plan.step import Generator as Random
from feedline.storage.index.file import Unit
from feedline.util.keys import random_key
from feedline.util.threads import PATIENCE, Background, in_parallel, new_lock

# A row's number is its file, then its row there; or, where a file was entered in the middle and
# that is not known, BY_BYTE and the byte at which it starts.
FILE_SHIFT = 42
BY_BYTE = 1 << 41


@dataclass(frozen=True)
class Open:
    """A file that is open, at one block."""

    at: int
    """Its place among the stretch's files."""
    file: int
    pieces: Sequence[Piece]
    """The block's own, and those still to come."""
    bookmark: Any
    block: Block

    def saved(self) -> list[Any]:
        return [self.at, self.pieces[0].section.index, self.bookmark, self.block.digest]

    def rows(self) -> tuple[Ints, Ints]:
        """Return the numbers of the lane's rows, and of the bad ones among them."""
        block, (section, span, parts, own) = self.block, self.pieces[0]
        rows = np.arange(block.first, block.first + block.count)
        mine = np.isin((rows - section.first_row) % parts, own) if parts > 1 else slice(None)
        if span and span[0] and block.starts is not None:
            rows = block.starts | BY_BYTE
        rows |= self.file << FILE_SHIFT
        return rows[mine], rows[list(block.bad)]


class Round:
    """The references to its rows hold it, so its blocks stay in memory just as long as they do."""

    def __init__(self, files: Sequence[Open], opened: int, key: int | None) -> None:
        self.files = {each.file: each for each in files}
        self.opened = opened
        """How many of the stretch's files have been opened."""
        nothing = np.empty(0, np.int64)
        rows, bad = zip((nothing, nothing), *[each.rows() for each in files], strict=True)
        self.rows: Ints = np.concatenate(rows)
        if key is not None:
            self.rows = self.rows[Random(key).permutation(len(self.rows))]
        self.bad = np.isin(self.rows, np.concatenate(bad))

    def saved(self, row: int) -> list[Any]:
        """Say where a row's block is, for a state that holds the row."""
        found = self.files[row >> FILE_SHIFT]
        span = found.pieces[0].span
        return [span and list(span), *found.saved()[1:]]


class Walk:
    """One pass of one lane. Each round follows from the last, so any can be read again."""

    def __init__(
        self,
        source: BlockSource,
        units: Sequence[Unit],
        stretch: Stretch,
        width: int,
        key: int | None,
    ) -> None:
        self.stretch = stretch
        self._source, self._units, self._width, self._key = source, units, width, key
        self._rounds: weakref.WeakValueDictionary[int, Round] = weakref.WeakValueDictionary()
        self._latest: Round | None = None
        self._ahead: tuple[int, Background[Round]] | None = None
        self._readers: dict[int, tuple[list[Any], Generator[Block, None, None]]] = {}
        """For each open file, the block that it gave last, and what gives the next."""
        self._process = os.getpid()
        self.lock = new_lock()
        """Hold it for any call, since two plans may walk the same pass."""

    def round(self, number: int, saved: Sequence[Any], opened: int) -> Round:
        """Return a round that has been reached, from what a state says of it."""
        if (found := self._rounds.get(number)) is None:
            self._take_back()
            files = _gathered([partial(self._reopen, *each) for each in saved])
            found = self._latest = self._made(number, files, opened)
        return found

    def following(self, number: int, saved: Sequence[Any], opened: int) -> Round:
        """Return the round after that one. It has no files at the end of the pass."""
        if self._ahead and self._ahead[0] == number and (ahead := self._take_back()):
            self._latest = ahead.result()
        elif (found := self._rounds.get(number + 1)) is not None:
            return found
        else:
            last = self.round(number, saved, opened)
            self._take_back()
            self._latest = self._next(number + 1, last)
        return self._latest

    def read_ahead(self, number: int, last: Round) -> None:
        """Start on the next round, so that the wait for a server is spent on other work."""
        if last is self._latest and self._ahead is None and self._process == os.getpid():
            self._ahead = number, Background(partial(self._next, number + 1, last))

    def close(self) -> None:
        if self._ahead and self._process == os.getpid():
            self._ahead[1].join(PATIENCE)

    def _take_back(self) -> Background[Round] | None:
        """Wait for the thread that reads ahead, which has the open files."""
        ahead, self._ahead = self._ahead, None
        if self._process != os.getpid():
            # That thread and its connections are the parent's.
            ahead, self._readers, self._process = None, {}, os.getpid()
        if ahead:
            ahead[1].join()
        return ahead and ahead[1]

    def _next(self, number: int, last: Round) -> Round:
        files = _gathered([partial(self._advance, each) for each in last.files.values()])
        opened, total = last.opened, len(self.stretch.files)
        while len(files) < self._width and opened < total:
            more = range(opened, opened := min(opened + self._width - len(files), total))
            files += _gathered([partial(self._open, at) for at in more])
        return self._made(number, files, opened)

    def _made(self, number: int, files: Sequence[Open], opened: int) -> Round:
        key = None if self._key is None else random_key(self._key, number)
        made = self._rounds[number] = Round(files, opened, key)
        self._readers = {file: each for file, each in self._readers.items() if file in made.files}
        return made

    def _pieces(self, at: int) -> list[Piece]:
        return self.stretch.pieces(at, self._source.sections(self._units[self.stretch.files[at]]))

    def _open(self, at: int) -> Open | None:
        return self._read(at, self._pieces(at), None, None)

    def _reopen(self, at: int, section: int, bookmark: Any, digest: str) -> Open:
        pieces = [each for each in self._pieces(at) if each.section.index >= section]
        found = self._read(at, pieces, bookmark, None)
        if found is None or found.saved() != [at, section, bookmark, digest]:
            raise changed(self._source, self._units[self.stretch.files[at]])
        return found

    def _advance(self, last: Open) -> Open | None:
        given, reader = self._readers.pop(last.file, (None, None))
        if last.block.next is None:
            return self._read(last.at, last.pieces[1:], None, None)
        return self._read(
            last.at, last.pieces, last.block.next, reader if given == last.saved() else None
        )

    def _read(
        self,
        at: int,
        pieces: Sequence[Piece],
        bookmark: Any,
        reader: Generator[Block, None, None] | None,
    ) -> Open | None:
        file = self.stretch.files[at]
        for number, (section, span, _, _) in enumerate(pieces):
            reader = reader or self._source.blocks_of(self._units[file], section, bookmark, span)
            if (block := next(reader, None)) is not None:
                found = Open(at, file, pieces[number:], bookmark, block)
                self._readers[file] = found.saved(), reader
                return found
            reader = bookmark = None
        return None


def changed(source: BlockSource, unit: Unit) -> StateError:
    return StateError(
        f"{source} reads other data: {unit} has its old size, but other content where the run had "
        "got to. Put the file back as it was."
    )


def _gathered(tasks: Sequence[Callable[[], Open | None]]) -> list[Open]:
    return list(filter(None, in_parallel(tasks)))
