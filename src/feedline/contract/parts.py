"""The keys of what is stored about samples, and whether what is stored still holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.contract.hooks import Corrected, Joins, excludes
from feedline.contract.indexed import IndexedSource
from feedline.contract.options import imported
from feedline.contract.source import Source
from feedline.contract.stage import Stage
from feedline.contract.transform import Transform
from feedline.data.chunk import Chunk
from feedline.errors import DataError
from feedline.storage import cache
from feedline.storage.index.file import Index, open_index
from feedline.util.code import code_digest, plugin_digest
from feedline.util.keys import digest

_ORDER = {"shuffle", "slice", "slice_seed"}


@dataclass
class Part:
    source: Source
    rows: range
    key: str
    code: str
    """A digest of the plugins that its values come through. The first key leaves it out."""
    index: Index | None = None

    def find(self, compute: Callable[[Chunk], object]) -> None:
        """Open the index, or move on to the key under which it must be built.

        An outdated index stays, since a run may use it; the one that follows has the next key.
        """
        while index := open_index(self.key):
            following = digest([self.key, self.code])
            retry = index.meta.get("retry", ())
            if index.meta.get("code", self.code) == self.code and not (
                retry and (open_index(following) or any(self._works(compute, at) for at in retry))
            ):
                break
            self.key = following
        self.index = index

    def _works(self, compute: Callable[[Chunk], object], at: int) -> bool:
        try:
            compute(Chunk.of(self.source.id, np.array([self.rows[at]])))
        except DataError:
            return False
        return True


def giving(path: Sequence[Stage]) -> list[Stage]:
    """Leave out the stages that only choose and order rows, which have no `read` of their own."""
    return [each for each in path if type(each).read is not Stage.read]


def code_of(path: Sequence[Stage]) -> str:
    """Cover joined data, and the plugins that give or change values apart from transforms."""
    code = plugin_digest(*(type(each) for each in giving(path) if not isinstance(each, Transform)))
    others = [each.other for each in path if isinstance(each, Joins)]
    joined = [_content(each) for each in others if isinstance(each, Source)]
    return digest([code, joined]) if joined else code


def content_key(stage: Stage, what: Any) -> str | None:
    """Return a key for something that follows from a stage's samples; None if they may change."""
    stages = [each for path in paths(stage) for each in path]
    stages += [each.other for each in stages if isinstance(each, Joins)]
    sources = [each for each in stages if isinstance(each, Source)]
    indexed = all(isinstance(each, IndexedSource) for each in sources)
    if stage.stream.costly or stage.stream.streamed or not indexed or any(map(excludes, stages)):
        return None
    steps: list[Any] = [[each.type_name, each.signature()] for each in stages]
    for _, options in (step for step, each in zip(steps, stages, strict=True) if not each.inputs):
        options.pop("shuffle", None)
    return digest([what, steps, code_of(stages), list(map(_content, sources))])


def _content(source: Source) -> str:
    return digest([code_of([source]), [part.key for part in cut(source, "", "")]])


def doubts(path: Sequence[Stage], indexes: Sequence[Index]) -> Iterator[str]:
    """Yield what may be wrong in parts that an earlier release stored."""
    oldest = min((index.meta.get("revision", 0) for index in indexes), default=math.inf)
    for stage in giving(path):
        for revision, fault in stage.corrections().items() if isinstance(stage, Corrected) else ():
            if oldest < revision:
                yield f"{stage} has since been corrected: {fault}"
    if oldest < 1 and code_of(path):
        yield "it did not note the code of the plugins before the cache, which may have changed"
    if any(index.meta["bad"] and "revision" not in index.meta for index in indexes):
        yield "it stored rows as bad even if only a disk or a file had failed"


def paths(stage: Stage) -> Iterator[list[Stage]]:
    """Yield the stages from each source up to this one."""
    if not stage.inputs:
        yield [stage]
    for each in stage.inputs:
        for path in paths(each):
            yield [*path, stage]


def cut(source: Source, recipe: str, code: str) -> Iterator[Part]:
    """Cut a source into parts, by its data alone, so that every machine makes the same list."""
    options = source.config.model_dump(
        mode="json",
        exclude=_ORDER | (source.incidental - {"fields"}),
        exclude_defaults=True,
    )
    types = {name: str(field) for name, field in source.stream.fields.items()}
    shared = [recipe, source.type_name, options, types]
    if isinstance(target := getattr(source.config, "target", None), str):
        folder = source.context.folder(("stages", source.name, "target"))
        shared.append(code_digest(target, imported(source, target, "target"), folder))
    units = [(source.identity(), 0, source.rows or 0)]
    by_file = type(source).read_rows is IndexedSource.read_rows
    if isinstance(source, IndexedSource) and by_file:
        # A file's rows depend on it alone, so adding a file computes only that one.
        ends = source.store.unit_bounds.tolist()
        # A unit may be known by its index file alone, which shards of equal lengths share.
        keys = [
            digest([index.key, *map(cache.content_digest, unit.files)])
            for unit, index in zip(source.store.units, source.store.indexes, strict=True)
        ]
        units = list(zip(keys, ends, ends[1:], strict=False))
    if isinstance(source, IndexedSource) and (folders := source._partitions):
        # Equal files in two folders give different samples.
        units = [
            (digest([key, folders.of(at) if by_file else folders.digest]), first, last)
            for at, (key, first, last) in enumerate(units)
        ]
    common = digest(shared)
    for identity, first, last in units:
        size = max(16 * math.isqrt(last - first), 1024)
        for start in range(first, last, size):
            key = digest([common, identity, last - first, start - first, size])
            yield Part(source, range(start, min(start + size, last)), key, code)
