from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import pydantic

from feedline.contract import Chunk, InputConfig, Lookups, Source, Stage, Step, Stream, register
from feedline.contract.aside import set_aside
from feedline.contract.bad_samples import bisected, sifted
from feedline.contract.hooks import Demands, Joins
from feedline.contract.options import need_key
from feedline.contract.sieving import sieve
from feedline.contract.stage import Context
from feedline.contract.upstream import read
from feedline.data.columns import Table
from feedline.data.fields import ANY, Field, find
from feedline.data.offsets import Array, Ints
from feedline.data.values import as_named
from feedline.errors import DataError, KeyPath, SpecError, suggest
from feedline.stages.transforms._keys import KeyIndex


@register("join")
class Join(Lookups, Demands, Joins):
    """Add to each sample the fields of the row of another source that has the same key.

    `input` decides the order, and a row of `other` is read only when it is delivered. The index of
    keys is built once, in the cache. A file's name, such as a.wav, matches the `__key__` a.
    """

    class Config(InputConfig):
        other: str = pydantic.Field(description="The source to add from. It holds each key once.")
        key: str = pydantic.Field(description="The input's key: text, bytes or a whole number.")
        other_key: str | None = pydantic.Field(None, description="Its name in other. Default: key.")
        missing: Literal["error", "drop"] = pydantic.Field(
            "error", description="A sample whose key other lacks is bad, or is left out."
        )

        def wires(self) -> list[tuple[KeyPath, str]]:
            return [*super().wires(), (("other",), self.other)]

    kind = "transform"
    accepts = ("samples",)
    planned = False
    other: Source
    incidental = frozenset({"other"})
    examples = ({"key": "text"}, {"key": "text", "missing": "drop"})

    def __init__(self, name: str, config: Any, inputs: Sequence[Stage], context: Context) -> None:
        super().__init__(name, config, inputs[:1], context)
        if not isinstance(other := inputs[1], Source):
            help = f'name the source itself, and put "{other.name}" after the join'
            raise self.fault("bad-value", "needs other to be a source", help, "other")
        self.other, self._other_key = set_aside(other), config.other_key or config.key

    def describe(self) -> Stream:
        stream, other, config = self.inputs[0].stream, self.other, self.config
        need_key(self, config.key, "key")
        if other.stream.unsized or other.stream.streamed:
            message = f'looks rows up in "{other.name}", which can only be read in order'
            raise self.fault("needs-rows", message, "only input may be a stream", "other")
        if not find(other.stream.fields, self._other_key):
            message = f'needs the key "{self._other_key}", which "{other.name}" does not have'
            help = suggest(self._other_key, other.stream.fields, "Fields")
            help = f"set other_key, or add the key to that source's fields; {help}"
            raise self.fault("unknown-field", message, help, "other")
        added = {
            n: f for n, f in other.stream.fields.items() if not n == config.key == self._other_key
        }
        if both := added.keys() & stream.fields.keys() - {ANY}:
            raise self._clash(min(both))
        fields = {**stream.fields, **added}
        if ANY in added and ANY in stream.fields:
            fields[ANY] = Field(computed_by=stream.fields[ANY].computed_by)
        self._added = added
        return replace(stream, fields=fields, size=None if self._drops else stream.size)

    def demand(self, names: set[str]) -> set[str]:
        # Which side has a field may show only once the data is open.
        self._asked, own = names, self.inputs[0].stream.fields.keys() - {ANY}
        self.planned = self._drops or any(find(self._added, n) or n == ANY for n in names - own)
        rest = names - (self._added.keys() - {ANY})
        return rest | {self.config.key} if self.planned else rest

    def open(self) -> None:
        self._index = KeyIndex(self.other, self._other_key)
        if ANY in self._added:
            message = f'cannot tell which fields "{self.other.name}" has'
            raise self.fault("unknown-field", message, "list them in its option fields", "other")
        self.planned = self._drops or bool(self._asked & {ANY, *self._added})
        self._check_keys()

    def signature(self) -> dict[str, Any]:
        other = {key: each for key, each in self.other.signature().items() if key != "shuffle"}
        return {**super().signature(), "other": {"type": self.other.type_name, **other}}

    def plan(self, step: Step, count: int) -> Chunk | None:
        if not self._drops:
            return super().plan(step, count)
        matched = partial(sifted, self, ask=lambda part: self.rows_of_other(part) >= 0)
        return sieve(self, step, count, matched, "unmatched")

    def candidates(self) -> Iterator[Chunk]:
        if not self._drops:
            yield from self.upstream.candidates()
        elif not self.stream.costly:
            for chunk in self.upstream.candidates():
                yield chunk.select(
                    sifted(self, chunk, lambda part: self.rows_of_other(part) >= 0)[0]
                )

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        theirs = [name for name in (self._added if names is None else names) if name in self._added]
        ours = None if names is None else [name for name in names if name not in self._added]
        table = self.upstream.read(chunk, ours) if ours is None or ours or not theirs else {}
        if names is None and (both := table.keys() & theirs):
            raise self._clash(min(both))
        # Where other has only keys, a whole sample must still have its match.
        if theirs or not self._added:
            table = table | read(self.other, self._matches(chunk), theirs)
        return table if names is None else {name: table[name] for name in names}

    def sizes(self, chunk: Chunk, name: str) -> Array:
        if name in self._added:
            return self.other.sizes(self._matches(chunk), name)
        return self.upstream.sizes(chunk, name)

    def values(self, chunk: Chunk, name: str) -> Array:
        if name in self._added:
            return self.other.values(self._matches(chunk), name)
        return self.upstream.values(chunk, name)

    def tokens(self, chunk: Chunk) -> Ints:
        if "input_ids" not in self._added:
            return self.upstream.tokens(chunk)
        rows = self.rows_of_other(chunk)
        return self.other.tokens(Chunk.of(self.other.id, rows.clip(0))) * (rows >= 0)

    def rows_of_other(self, samples: Chunk) -> Ints:
        keys = self._keys(samples)
        self._index.check(keys, self.config.key)
        return self._index.find(keys)

    @property
    def _drops(self) -> bool:
        return bool(self.config.missing == "drop")

    def _keys(self, samples: Chunk) -> Array:
        return as_named(self.upstream.values(samples, self.config.key))

    def _matches(self, chunk: Chunk) -> Chunk:
        if ((rows := self.rows_of_other(chunk)) < 0).any():
            key = self._keys(chunk).tolist()[rows.argmin()]
            raise DataError(
                f"{self}: the key {key!r:.80} matches no {self._index}. To leave such samples "
                "out, set missing: drop."
            )
        return Chunk.of(self.other.id, rows)

    def _check_keys(self) -> None:
        """Look until one key matches, which is nearly always the first."""
        name, size = self.config.key, 8
        seen: list[Any] = []
        for chunk in self.upstream.candidates():
            while len(chunk):
                some, chunk, size = chunk[:size], chunk[size:], min(2 * size, 1 << 16)
                for _, _, keys in bisected(self._keys, some):
                    if not isinstance(keys, DataError):
                        self._index.check(keys, name)
                        if (self._index.find(keys) >= 0).any():
                            return
                        seen = seen or keys[:1].tolist()
        if seen:
            message = f'finds no "{name}", such as {seen[0]!r:.80}, among the {self._index}'
            help = "check key and other_key, and that both sides spell keys the same way"
            if not self.stream.unsized:
                raise self.fault("no-match", message, help, "key")
            self.warn("no-match", f"{message}, in the first block of its input", help, "key")

    def _clash(self, name: str) -> SpecError:
        message = (
            f'gets the field "{name}" from both "{self.inputs[0].name}" and "{self.other.name}"'
        )
        help = "leave it out with `fields` on one source, or rename it before the join"
        return self.fault("field-clash", message, help, "other")
