"""Warn of what tokenizing finds, also in a run that reads its results from a cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from feedline.contract import Chunk, Stage
from feedline.contract.bad_samples import bisected, where
from feedline.errors import DataError, FeedlineError
from feedline.stages.transforms._tokenizing.findings import Finding
from feedline.storage import cache
from feedline.util.keys import digest
from feedline.util.threads import new_lock

FIRST_ROWS = 32

_NOTES = "tokenized"


class Watch:
    """Notes in the cache folder which sample showed each fault. The next load looks at just those.

    So clean data needs no tokenizer after its first load, and a fault in a late row is not
    forgotten. Only rows are noted, never findings, which might have ceased to be true.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage, self._lock = stage, new_lock()
        self._key: str | None = None
        self.seen: dict[str, str] = {}
        """Where each kind of thing was first found."""

    def look(self, check: Callable[[Chunk], object]) -> None:
        """Run `check` on the first rows, or on those noted. Errors are left to the run."""
        stage = self._stage
        if stage.inputs[0].stream.level != "samples" or stage.inputs[0].stream.unsized:
            return

        def checked(chunk: Chunk) -> None:
            try:
                check(chunk)
            except FeedlineError:
                raise
            except Exception as error:
                raise DataError(str(error)) from error

        with suppress(FeedlineError):
            self._key = digest(list(_signatures(stage)))
            if (noted := cache.recall(_NOTES, self._key)) is None:
                first = next(stage.upstream.candidates(), Chunk.empty())[:FIRST_ROWS]
                answers = [each for *_, each in bisected(checked, first)] if len(first) else []
                if None in answers:
                    self._note({})
            for source, row in (noted or {}).values():
                with suppress(DataError):
                    checked(Chunk.of(stage.source_ids[source], np.array([row])))

    def tell(self, chunk: Chunk, at: int, finding: Finding) -> None:
        if place := self.saw(finding.code, chunk, at):
            option = [finding.option] if finding.option else []
            message = f"finds that {finding.what}. First seen at {place}"
            self._stage.warn(finding.code, message, finding.help, *option)

    def saw(self, kind: str, chunk: Chunk, at: int) -> str | None:
        """Name the sample in row `at`, if it is the first of its kind."""
        if kind in self.seen or at >= chunk.row_count:
            return None
        item = chunk.lowered("rows")[at : at + 1]
        source, row = int(item.source[0]), int(item.row[0])
        self.seen[kind] = where(self._stage, item)
        if source in self._stage.source_ids:
            self._note({kind: [self._stage.source_ids.index(source), row]})
        return self.seen[kind]

    def _note(self, rows: dict[str, list[int]]) -> None:
        if self._key:
            with self._lock:
                before = cache.recall(_NOTES, self._key)
                if (after := {**(before or {}), **rows}) != before:
                    cache.note(_NOTES, self._key, after)


def _signatures(stage: Stage) -> Iterator[Any]:
    # The columns that a source leaves out change no order, but may end a warning.
    yield stage.type_name, stage.signature(), [list(each.stream.fields) for each in stage.inputs]
    for each in stage.inputs:
        yield from _signatures(each)
