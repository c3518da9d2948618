"""Read a source's files in blocks, with no index and nothing on disk."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from feedline.contract import sample_files
from feedline.contract.block import Block
from feedline.contract.indexed import IndexedSource
from feedline.data.fields import Field, Fields
from feedline.data.offsets import Ints
from feedline.errors import DataError
from feedline.formats.streamed import lines
from feedline.formats.streamed.cuts import Cut, Request, Section
from feedline.storage.files import File
from feedline.storage.index.file import Unit
from feedline.storage.passing import MOST_AHEAD, Passing
from feedline.util.threads import new_lock

__all__ = ["Block", "BlockSource"]

_MOST_BAD_AT_START = 10_000
_MOST_NUMBERED = 4
# A block ends a little after its size, and one request should bring all of the first.
_SLACK = 1 << 16
_lock = new_lock()


class BlockSource(IndexedSource):
    """For a `FileSource` that can be streamed. Write `cuts`, unless it has `samples`.

    A block ends at the first row border at or after `block_bytes` of content, or with its section.
    Each format says what its content is.
    """

    typed_files: ClassVar[bool] = False
    """Whether a file states its columns' types, so that one which differs is refused whole."""
    type_advice: ClassVar[str] = (
        "Fix the value, leave the field out with the option fields, or do without stream: true"
    )

    first_names: tuple[str, ...] = ()
    """All the fields of a stream's first block, whether or not they are read."""

    _first: Block | None = None
    _block_fields: Fields | None = None
    _numbered: tuple[tuple[File, Ints], ...] = ()

    # What a format provides.

    def cuts(self, unit: Unit, request: Request) -> Iterator[Cut]:
        """Yield the blocks that are asked for. By default, cut what `samples` yields."""
        return sample_files.cuts(request, self.samples, self._declared, self.suffixes)

    def is_by_line(self, file: Passing) -> bool:
        return False

    def line_starts(self, data: bytes) -> Ints:
        """Return where the rows start in whole lines of a file that `is_by_line`."""
        raise NotImplementedError

    # What a stream asks.

    @property
    def block_bytes(self) -> int:
        return int(self.config.block_bytes)

    @property
    def streamed(self) -> bool:
        return bool(getattr(self.config, "stream", False))

    def stream_fields(self, units: Sequence[Unit], needed: Sequence[str] | None = None) -> Fields:
        """Return the fields of the first block that has a good row. All later ones get those.

        If it lacks one of those `needed` (by default, the option `fields`), return the names of all
        that it has, for the error.
        """
        if (block := self.first_block(units)) is None:
            return self.fields
        self.first_names = tuple(block.names)
        if set((self.config.fields or ()) if needed is None else needed) - set(block.fields):
            return {name: block.fields.get(name, Field()) for name in block.names}
        guessed = () if self.typed_files else block.fields.keys() - self._declared.keys()
        # Lists that are all empty say nothing of what later ones hold.
        unknown = dict.fromkeys(filter(block.has_only_empty_lists, guessed), Field("object"))
        self._block_fields = fields = {**block.fields, **unknown}
        block.conform(fields, self.typed_files, self.type_advice)
        return fields

    def sections(self, unit: Unit) -> list[Section]:
        """Return the sections, which tile a unit's bytes."""
        with closing(self.passing(unit)) as file:
            if file.listed not in self._by_line:
                self._by_line[file.listed] = self.is_by_line(file)
        return [Section(0, 0, file.size, 0, self._by_line[file.listed])]

    def blocks_of(
        self,
        unit: Unit,
        section: Section,
        bookmark: Any = None,
        span: tuple[int, int] | None = None,
    ) -> Generator[Block, None, None]:
        """Yield a section's blocks, from its start or from a block's `next`.

        With `span`, a section that is `by_line` gives the rows whose first byte lies in it.
        """
        assert span is None or section.by_line
        types = self._block_fields
        with closing(self.passing(unit, self.block_bytes + _SLACK)) as file:
            request = Request(
                file, section, self.block_bytes, self.config.fields, types, bookmark, span
            )
            for cut in self.cuts(unit, request):
                block = Block(cut, unit, self.decode)
                del cut
                if types is not None:
                    block.conform(types, self.typed_files, self.type_advice)
                yield block
                del block

    def line_numbers(self, unit: Unit, starts: Ints) -> Ints:
        """Return the numbers of the rows that start at these bytes, by reading up to there."""
        listed, last = unit.files[0], int(starts.max(initial=0))
        known = dict(self._numbered).get(listed, np.empty(0, np.int64))
        if not len(known) or known[-1] < last:
            found = [known[:0]]
            with closing(self.passing(unit, MOST_AHEAD // 4)) as file:
                for each in lines.row_starts(file, self.line_starts):
                    found.append(each)
                    # Twice as far, so that asking for one row after another stays cheap.
                    if len(each) and each[-1] >= 2 * last:
                        break
            known = np.concatenate(found)
            with _lock:
                others = [each for each in self._numbered if each[0] != listed]
                self._numbered = (*others[1 - _MOST_NUMBERED :], (listed, known))
        return np.searchsorted(known, starts)

    def line_places(self, unit: Unit, numbers: Ints) -> Ints:
        """Return the bytes at which rows start, by reading up to there. The numbers ascend."""
        found = [numbers[:0]]
        with closing(self.passing(unit, MOST_AHEAD // 4)) as file:
            for starts in lines.row_starts(file, self.line_starts):
                found.append(starts[numbers[numbers < len(starts)]])
                if not len(numbers := numbers[len(found[-1]) :] - len(starts)):
                    break
        return np.concatenate(found)

    # For a format to use.

    def passing(self, unit: Unit, ahead: int = 0) -> Passing:
        return Passing.of(unit.files[0], self._keeps, ahead)

    def listing(self, file: File) -> bytes:
        """Read a small file that names the data files."""
        passing = self.streamed and not self._keeps
        return b"".join(file.pieces(0, file.size)) if passing else file.read()

    @cached_property
    def _by_line(self) -> dict[File, bool]:
        return {}

    @property
    def _keeps(self) -> bool:
        return self.context.runner.cache_limit is not None

    def first_block(self, units: Sequence[Unit]) -> Block | None:
        self._declared = vars(self).get("_declared", self.fields)
        self._first, self._block_fields, passed = None, None, 0
        for unit in units:
            for section in self.sections(unit):
                with closing(self.blocks_of(unit, section)) as blocks:
                    for block in blocks:
                        if len(block.bad) < block.count:
                            self._first = block
                            return block
                        if (passed := passed + block.count) > _MOST_BAD_AT_START:
                            raise DataError(
                                f"{unit}, row {block.first}: {block.bad[0]}\n  None of the first "
                                f"{passed:,} rows can be read. Check the stage's type and options."
                            )
        return None
