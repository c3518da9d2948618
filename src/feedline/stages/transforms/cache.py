from __future__ import annotations

import errno
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pydantic

from feedline.contract import (
    Chunk,
    IndexedSource,
    InputConfig,
    Lookups,
    Source,
    Step,
    Stream,
    register,
)
from feedline.contract.bad_samples import blamed, check_allowed, plan_sound, skip_or_raise
from feedline.contract.hooks import Demands, Job, Joins, Prepares, Stores
from feedline.contract.indexed import remember
from feedline.contract.parts import Part, code_of, cut, doubts, giving, paths
from feedline.contract.upstream import partition
from feedline.data import columns
from feedline.data.columns import Table
from feedline.data.directory import Located
from feedline.data.fields import ANY, Field, Fields, find, unify
from feedline.data.offsets import Array, Ints
from feedline.data.values import joined_keys, keys_of
from feedline.errors import DataError, StateError
from feedline.stages.transforms._stored import Stored, fill, system_error
from feedline.storage import cache
from feedline.storage.index.file import Index, build_index, open_index
from feedline.util.keys import digest

_FORMAT = 1
# These say nothing of the sample, and so must never be stored as its fault.
_PASSING = (ImportError, MemoryError, ConnectionError, TimeoutError)
_MACHINE = {errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.ENOMEM}


@register("cache")
class Cache(Lookups, Demands, Prepares, Stores):
    """Run the transforms before it once, and keep their results on disk.

    It stores values by source row, for all rows, and never an order: shuffles, slices and filters
    before it act on every pass, and changing them computes nothing again.
    """

    class Config(InputConfig):
        version: int | str = pydantic.Field(
            0, description="Change it to compute again, after a change that the cache cannot see."
        )

    kind = "transform"
    accepts = ("samples",)
    planned = False

    _saved: dict[str, Any] | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._stored: dict[int, Stored] = {}
        self._recipes: dict[int, str] = {}
        self._held: dict[str, Field] = {}
        self._shared: dict[str, Field] = {}
        """The held fields that a source may store in another type."""
        self._bad_rows = 0

    def describe(self) -> Stream:
        stream = self.inputs[0].stream
        for path in paths(self.inputs[0]):
            for stage in path:
                if getattr(stage, "random", False):
                    message = f"would freeze the random draws of {stage}"
                    raise self.fault("random-before-cache", message, "put that after the cache")
            if path[0].stream.unsized:
                message = f'stores values by row, but "{path[0].name}" can only be read in order'
                help = "give that source something with __len__ and __getitem__"
                if path[0].stream.streamed:
                    help = (
                        "use lanes in place of the cache, or write the results with feedline export"
                    )
                raise self.fault("needs-rows", message, help)
        dropping = self._bad_rows and self.context.runner.on_error == "skip"
        return replace(stream, fields=self._fields(), size=None if dropping else stream.size)

    def demand(self, names: set[str]) -> set[str]:
        held = {name for name in names if name == ANY or self._takes(name)}
        self.planned = bool(held)
        return names - held

    def jobs(self) -> Sequence[Job]:
        self._parts: list[Part] = []
        self._names = self._chosen()
        if not self._names:
            return ()
        # What a mix leaves out of "all fields" must not be missing when that mix is mended.
        lost = [name for name, field in self.inputs[0].stream.fields.items() if field.clash]
        names = [*self._names, lost] if lost and ANY in self._names else self._names
        for source, *path in paths(self.inputs[0]):
            assert isinstance(source, Source)
            steps = [[each.type_name, each.signature()] for each in giving(path)]
            steps += self._own_steps()
            recipe = self._recipes[source.id] = digest([_FORMAT, self.config.version, steps])
            self._parts += cut(source, digest([recipe, names]), code_of([source, *path]))
        for part in self._parts:
            part.find(self._compute)
        return [partial(self._build, at) for at, part in enumerate(self._parts) if not part.index]

    def open(self) -> None:
        indexes: dict[int, list[Index]] = {each: [] for each in self._recipes}
        for at, part in enumerate(self._parts):
            indexes[part.source.id].append(part.index or self._build(at))
        for each, found in indexes.items():
            source, self._stored[each] = self.context.sources[each], Stored(found)
            if isinstance(source, IndexedSource):
                remember(source, f"cache {self._recipes[each]}", self._stored[each].store)
        for path in paths(self.inputs[0]):
            for doubt in doubts(path, indexes.get(path[0].source_ids[0], ())):
                message = f"uses values that an earlier release stored, and {doubt}"
                self.warn("stale-cache", message, "change its version to compute them again")
        self._held = self._held_fields()
        self._bad_rows = sum(len(stored.bad) for stored in self._stored.values())
        self.planned = self.planned or bool(self._bad_rows)
        if self._bad_rows and not self.inputs[0].stream.costly:
            for chunk in self.upstream.candidates():
                for at, error in self._faults(chunk).items():
                    skip_or_raise(self, chunk[at : at + 1], error)

    def revisions(self) -> set[int]:
        return {part.index.meta.get("revision", 0) for part in self._parts if part.index}

    def signature(self) -> dict[str, Any]:
        if self._saved is not None:
            return self._saved
        found = {"content": sorted(set(self._recipes.values()))}
        return {**found, "bad_rows": self._bad_rows} if self._bad_rows else found

    def stand_in(self, signature: dict[str, Any]) -> None:
        """Stand in for a cache that has left the spec, with what it stored."""
        self._saved, self._bad_rows = signature, signature.get("bad_rows", 0)

    def plan(self, step: Step, count: int) -> Chunk | None:
        if not self._bad_rows:
            return super().plan(step, count)
        return plan_sound(self, step, count, self._faults)

    def candidates(self) -> Iterator[Chunk]:
        for chunk in self.upstream.candidates():
            bad = list(self._faults(chunk)) if self._bad_rows else []
            yield chunk.take(np.delete(np.arange(len(chunk)), bad)) if bad else chunk

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        if not self._held:
            return self.upstream.read(chunk, names)
        names = self.stream.fields if names is None else names
        passed = [name for name in names if name not in self._held]
        table = self.upstream.read(chunk, passed) if passed else {}
        parts, places = self._split(chunk)
        for name in self._held.keys() & names:
            shared = self._shared.get(name)
            found = [columns.widened(stored.read(part.row, name), shared) for stored, part in parts]
            joined = columns.mixed(found)
            table[name] = joined if places is None else columns.take(joined, places)
        return {name: table[name] for name in names}

    def sizes(self, chunk: Chunk, name: str) -> Array:
        return self._ask(chunk, name, Stored.sizes, self.upstream.sizes)

    def located(self, name: str) -> Mapping[int, Located] | None:
        found = {
            each: self._of(each).located(name) for each in self.source_ids if name in self._held
        }
        sound = {each: where for each, where in found.items() if where}
        return sound if len(sound) == len(self.source_ids) else None

    def values(self, chunk: Chunk, name: str) -> Array:
        def keys(stored: Stored, rows: Ints, name: str) -> Array:
            return keys_of(stored.read(rows, name))

        return self._ask(chunk, name, keys, self.upstream.values)

    def tokens(self, chunk: Chunk) -> Ints:
        def count(stored: Stored, rows: Ints, name: str) -> Array:
            return stored.sizes(rows, name) if stored.fields[name].shape else 0 * rows

        return self._ask(chunk, "input_ids", count, lambda part, _: self.upstream.tokens(part))

    # What is stored, which `measure` answers in its own way.

    def _fields(self) -> Fields:
        known = self.inputs[0].stream.fields
        fields = {name: replace(field, computed_by=None) for name, field in known.items()}
        if self._held:
            fields = {name: field for name, field in fields.items() if name != ANY} | self._held
        return fields

    def _chosen(self) -> list[str]:
        if not (names := [name for name in self.inputs[0].stream.fields if self._takes(name)]):
            message = "has nothing to store, since no field of its input is computed"
            self.warn("useless-cache", message, "put it after a transform, or remove it")
        return names

    def _own_steps(self) -> list[Any]:
        return []

    def _takes(self, name: str) -> bool:
        """Whether a field is stored here. What a file holds already stays there."""
        field = find(self.inputs[0].stream.fields, name)
        if field is None or field.clash:
            return False
        sources = [self.context.sources[each] for each in self.source_ids]
        return bool(field.computed_by) or not all(isinstance(s, IndexedSource) for s in sources)

    def _held_fields(self) -> dict[str, Field]:
        filled = [stored.fields for stored in self._stored.values() if stored.fields]
        declared, held = self.inputs[0].stream.fields, {}
        for name in dict.fromkeys(name for fields in filled for name in fields):
            if not all(name in fields for fields in filled):
                held[name] = Field(clash=f'"{name}" is computed for only some inputs of {self}')
            elif name in declared and declared[name].kind != "unknown":
                held[name] = replace(declared[name], computed_by=None)
            else:
                held[name] = reduce(lambda a, b: unify(a, b) or Field(), (f[name] for f in filled))
            # A source is stored in the type that it had in the first mix that it was cached for.
            if held[name].dtype or len({fields.get(name) for fields in filled}) > 1:
                self._shared[name] = held[name]
        return held

    def _build(self, at: int) -> Index:
        part = self._parts[at]
        rows = Chunk.of(part.source.id, np.arange(part.rows.start, part.rows.stop))
        write = partial(fill, rows=rows, read=self._compute, on_bad=self._on_bad, code=part.code)
        part.index = build_index(part.key, write)
        if part.index.meta.get("code", part.code) != part.code:
            # A process with other code took the key first.
            part.find(self._compute)
        return part.index or self._build(at)

    def _compute(self, rows: Chunk) -> Table:
        if ANY not in self._names:
            return self.upstream.read(rows, self._names)
        return {n: column for n, column in self.upstream.read(rows, None).items() if self._takes(n)}

    def _on_bad(self, row: Chunk, error: DataError, count: int) -> None:
        """Stop now if the run would fail on this row anyway, so that nothing is stored."""
        source, runner = self.context.sources[row.source[0]], self.context.runner
        path = next(path for path in paths(self.inputs[0]) if path[0] is source)
        reached = source.config.slice is None and not any(
            stage.type_name in ("filter", "take", "blend_by")
            or (isinstance(stage, Joins) and stage.config.missing == "drop")
            for stage in path
        )
        error = blamed(self, row, error)
        if reached:
            check_allowed(error, count, runner)
        # A server that failed now may answer next time.
        failed = getattr(system_error(error), "errno", None) in _MACHINE
        if failed or error.transient or isinstance(error.__cause__, _PASSING):
            raise error from error.__cause__

    def _faults(self, chunk: Chunk) -> dict[int, DataError]:
        found, sources, rows = {}, chunk.source, chunk.row
        for source in np.unique(sources).tolist():
            stored = self._of(source)
            for at in ((sources == source) & np.isin(rows, stored.bad)).nonzero()[0].tolist():
                again = f'Stage "{self.name}" stored this; change its version to try again.'
                found[at] = DataError(f"{stored.why(int(rows[at]))}\n  {again}")
        return dict(sorted(found.items()))

    def _split(self, chunk: Chunk) -> tuple[list[tuple[Stored, Chunk]], Ints | None]:
        sources = chunk.source
        if len(sources) and sources.min() == sources.max():
            return [(self._of(int(sources[0])), chunk)], None
        parts, places = partition(chunk, sources)
        return [(self._of(source), part) for source, part in parts], places

    def _ask(
        self,
        chunk: Chunk,
        name: str,
        held: Callable[[Stored, Ints, str], Array],
        passed: Callable[[Chunk, str], Array],
    ) -> Array:
        if not len(chunk) or not (name in self._held or self._saved):
            return passed(chunk, name)
        parts, places = self._split(chunk)
        found = [
            held(stored, part.row, name) if name in stored.fields else passed(part, name)
            for stored, part in parts
        ]
        return found[0] if places is None else joined_keys(found)[places]

    def _of(self, source: int) -> Stored:
        if source not in self._stored:
            self._stored[source] = self._recalled(self.context.sources[source])
        return self._stored[source]

    def _recalled(self, source: Source) -> Stored:
        """Find what was stored for a source that has left the spec."""
        known = cache.recall("sources", source.signature()["data"]["digest"]) or {}
        roles = [r for each in self.signature()["content"] if (r := f"cache {each}") in known]
        indexes = [open_index(key) for key in known[roles[0]]] if len(roles) == 1 else [None]
        if None in indexes:
            raise StateError(
                f"{source} is no longer in the spec, and the state's open windows need what "
                f"{self} stored for it. Keep it with weight 0, and remove it at a later resume."
            )
        return Stored(list(filter(None, indexes)))
