"""Warn of what tokenizing finds, also in a run that reads its results from a cache."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from feedline.contract import Chunk, Stage
from feedline.contract.bad_samples import bisected, where
from feedline.contract.order import feeding
from feedline.data.offsets import Mask
from feedline.errors import DataError
from feedline.stages.transforms._tokenizing.findings import Finding
from feedline.storage import cache
from feedline.util.keys import digest
from feedline.util.threads import new_lock

FIRST_ROWS = 32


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

        with suppress(Exception):
            self._key = digest(list(filter(None, map(_values_of, feeding(stage)))))
            if (noted := cache.recall("tokenized", self._key)) is None:
                first = next(stage.upstream.candidates(), Chunk.empty())[:FIRST_ROWS]
                answers = [each for *_, each in bisected(check, first)] if len(first) else []
                if None in answers:
                    self._note({})
            for source, row in (noted or {}).values():
                with suppress(DataError):
                    check(Chunk.of(stage.source_ids[source], np.array([row])))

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
        if (kept := self._kept.get(source)) is not None and not kept[row]:
            return None
        self.seen[kind] = where(self._stage, item)
        if source in self._stage.source_ids:
            self._note({kind: [self._stage.source_ids.index(source), row]})
        return self.seen[kind]

    @cached_property
    def _kept(self) -> dict[int, Mask]:
        """Mark the rows that filters let through, where that is known. A cache computes all."""
        stage = self._stage
        types, stream = {each.type_name for each in feeding(stage)}, stage.inputs[0].stream
        known = stream.level == "samples" and not stream.slow
        if not known or "filter" not in types or "take" in types:
            return {}
        kept = {at: np.zeros(stage.context.sources[at].rows, bool) for at in stage.source_ids}
        for chunk in stage.upstream.candidates():
            for source in np.unique(chunk.source).tolist():
                kept[source][chunk.row[chunk.source == source]] = True
        return kept

    def _note(self, rows: dict[str, list[int]]) -> None:
        if self._key:
            with self._lock:
                known = cache.recall("tokenized", self._key)
                if (after := {**(known or {}), **rows}) != known:
                    cache.note("tokenized", self._key, after)


def _values_of(stage: Stage) -> Any:
    """What decides the rows and their values. A cache serves every order, so notes must too."""
    if not stage.inputs:
        return stage.signature().get("data"), list(stage.stream.fields)
    return stage.signature() if stage.kind == "transform" or stage.type_name == "filter" else None
