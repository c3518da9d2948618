"""What all transforms share: they run at fetch, and only for the fields that are wanted."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.contract.bad_samples import plan_sound
from feedline.contract.declared import check_fields, conformed, is_plugin, json_safe
from feedline.contract.early import Early, distinct
from feedline.contract.hooks import Demands
from feedline.contract.stage import InputConfig, Stage
from feedline.contract.stalls import followed, watched
from feedline.contract.upstream import Lookups, checked
from feedline.data import columns, samples
from feedline.data.chunk import LENGTH, START, WHOLE, Chunk
from feedline.data.columns import Table, unpacked
from feedline.data.copies import RefillError, collected
from feedline.data.fields import ANY, Field, Fields, find
from feedline.data.offsets import Array, Ints
from feedline.data.stream import Stream
from feedline.errors import DataError, FeedlineError
from feedline.plan.step import Step
from feedline.util.code import code_digest
from feedline.util.keys import random_key


class Transform(Lookups, Demands):
    """Computes fields from fields, a row at a time, on the rank that needs the row.

    Write `apply`, and name the fields in `reads` and `writes` so that the plan can use the others
    without running it. A result must depend only on the sample, the options and `rng`.
    """

    class Config(InputConfig):
        pass

    kind = "transform"
    planned = False

    _early: Early | None = None
    _content: Any = None

    # What a transform provides.

    def reads(self) -> Collection[str] | None:
        """Name the fields that it is given. None means all."""
        return None

    def writes(self) -> Collection[str] | Fields | None:
        """Name the fields that it returns, or map them to their types; None replaces the sample."""
        return None

    def removes(self) -> Collection[str]:
        """Name the fields of the input that go no further."""
        return ()

    apply: Callable[..., Mapping[str, Any]]
    """`apply(self, sample)` returns the written fields. With a parameter `rng` too, it is handed
    the sample's NumPy generator. It is called on several threads at once."""

    def compute(self, table: Table, chunk: Chunk) -> Table:
        """Return the written fields of many rows. Write this if that beats `apply` on each."""
        generators = map(samples.generator, self.seeds(chunk)) if self.random else None

        def applied(sample: dict[str, Any]) -> dict[str, Any]:
            rng = {"rng": next(generators)} if generators else {}
            return samples.checked(self.apply(sample, **rng))

        given = followed(samples.of(table, chunk.row_count))
        return samples.table(collected(applied, given, str(self), copy=not may_refill(self)))

    @property
    def random(self) -> bool:
        """Whether a sample's result differs from epoch to epoch."""
        return hasattr(self, "apply") and takes_rng(self.apply)

    def fingerprint(self) -> Any:
        """Return, JSON-safe, what decides the results apart from the input and the options."""
        kind = type(self)
        return code_digest(f"{kind.__module__}:{kind.__qualname__}", getattr(self, "apply", None))

    # For a transform to use.

    def seeds(self, chunk: Chunk) -> list[int]:
        """Return a key for each row, made of the seed, this stage, the epoch and the sample."""
        rows, sources = chunk.lowered("rows"), self.context.sources
        places = (rows.source, rows.visit, rows.row, rows.refs[:, START] * (rows.packs is not None))
        return [
            random_key(self.context.seed, self.name, sources[source].name, *place)
            for source, *place in zip(*(rows.firsts(each).tolist() for each in places), strict=True)
        ]

    # The stage contract.

    def describe(self) -> Stream:
        stream = self.inputs[0].stream
        reads, writes, removes = self.reads(), self.writes(), self.removes()
        for method, names in ("reads", reads), ("writes", writes), ("removes", removes):
            if isinstance(names, str) and len(names) > 1:
                message = f"returned text from {method}, and not a list of names"
                raise self.fault("bad-plugin", message, f"return [{names!r}]")
        # Whole batches that were mixed may differ, and each is read with its own fields.
        every = [] if stream.level == "batches" else [n for n in stream.fields if n != ANY]
        for name in every if reads is None else reads:
            self.need(name, *self._option_naming(name))
        if not isinstance(writes, Mapping):
            writes = dict.fromkeys([ANY] if writes is None else writes, Field())
        elif is_plugin(self):
            check_fields(self, writes)
        self._written = {name: replace(f, computed_by=self.name) for name, f in writes.items()}
        self._gone = set(removes) - self._written.keys()
        kept = {} if ANY in writes else stream.fields
        fields = {name: f for name, f in (kept | self._written).items() if name not in self._gone}  # type: ignore[operator]
        if not self.planned:
            return replace(stream, fields=fields)
        size = stream.size if self.context.runner.on_error == "raise" else None
        return replace(stream.computed(), fields=fields, size=size)

    def demand(self, names: set[str]) -> set[str]:
        if not (forced := {name for name in names if name == ANY or self._writes(name)}):
            return names
        self.planned, self._early = True, Early(self, self.results, forced)
        what = "all its fields" if ANY in forced else ", ".join(f'"{n}"' for n in sorted(forced))
        message = f"must run on every sample, on every rank, since the order depends on {what}"
        help = "put lanes after the batching stage, so that the ranks share the work"
        if not self.stream.streamed:
            help = f"put a cache stage after it, which runs it once; or {help}"
        if ANY in self._written and "writes" in self.Config.model_fields:
            help += "; or, if it leaves those alone, list the fields that it changes in writes"
        self.warn("forced-transform", message, help)
        reads = self.reads()
        return (names - (forced - {ANY})) | set([ANY] if reads is None else reads)

    def signature(self) -> dict[str, Any]:
        if self._content is None:
            self._content = json_safe(self, "fingerprint", self.fingerprint())
        return {**super().signature(), "content": self._content}

    def plan(self, step: Step, count: int) -> Chunk | None:
        if self._early:
            self._early.begin(step.epoch)
        if self._early is None or self.context.runner.on_error == "raise":
            return super().plan(step, count)
        return plan_sound(self, step, count, self._early.faults)

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        passed = None if names is None else [name for name in names if not self._writes(name)]
        if names is not None and len(passed or ()) == len(names):
            return self.upstream.read(chunk, names)
        if self.stream.level != "samples" or (chunk.refs[:, LENGTH] == WHOLE).all():
            return self._read(chunk, names, passed)
        # Packed rows name a long document many times over.
        once, places = distinct(chunk)
        table = self._read(once, names, passed)
        return {name: columns.take(column, places) for name, column in table.items()}

    def sizes(self, chunk: Chunk, name: str) -> Array:
        if self._as_planned(name):
            return self.upstream.sizes(chunk, name)
        return (self._early or Early(self, self.results, {name})).sizes(chunk, name)

    def values(self, chunk: Chunk, name: str) -> Array:
        if self._as_planned(name):
            return self.upstream.values(chunk, name)
        return (self._early or Early(self, self.results, {name})).values(chunk, name)

    def tokens(self, chunk: Chunk) -> Ints:
        if self.stream.level != "samples" or not self._writes("input_ids"):
            return self.upstream.tokens(chunk)
        return self._early.tokens(chunk) if self._early else np.zeros(len(chunk), np.int64)

    def results(self, chunk: Chunk, given: Table | None = None) -> Table:
        """Run the transform, and check what it returns. Any failure is a `DataError`."""
        if given is None:
            given = self.upstream.read(chunk, self.reads())
        try:
            if lacking := [name for name in self.reads() or () if name not in given]:
                raise DataError(f'the sample has no field "{lacking[0]}"')
            with watched(self, chunk):
                made = self.compute({n: unpacked(each) for n, each in given.items()}, chunk)
                # In here, since a column may be a generator that has yet to run.
                made = checked(self, made, chunk.row_count)
            made = conformed(made, self._written) if is_plugin(self) else made
        except DataError as error:
            named = str(error).startswith(str(self))
            raise error.reworded(str(error) if named else f"{self}: {error}") from error.__cause__
        except FeedlineError as error:
            if self._early and isinstance(error, RefillError):
                self._early.shares = True
            raise
        except Exception as error:
            raise DataError(f"{self} raised {type(error).__name__}: {error}") from error
        if ANY not in self._written and chunk.row_count:
            self._check(made)
        return made

    def _read(self, chunk: Chunk, names: Collection[str] | None, passed: list[str] | None) -> Table:
        known, reads = self.inputs[0].stream.fields, self.reads()
        if passed is None and ANY not in self.stream.fields:
            passed = [name for name in self.stream.fields if name not in self._written]
        elif ANY in self._written:
            passed = []
        if self._early and passed is not None and (made := self._early.recall(chunk)):
            table = self.upstream.read(chunk, passed) if passed else {}
        else:
            wanted = None if reads is None or passed is None else [*reads, *passed]
            if wanted is not None and ANY not in known:
                wanted = [name for name in known if name in wanted]
            table = self.upstream.read(chunk, wanted)
            given = table if reads is None else {n: table[n] for n in reads if n in table}
            made = self.results(chunk, given)
            if self._early:
                self._early.offer(chunk, made)
        if ANY not in self._written:
            made = {name: each for name, each in (table | made).items() if name not in self._gone}
        if lacking := [name for name in names or () if name not in made]:
            raise DataError(f'{self} gave no field "{lacking[0]}". It gave: {", ".join(made)}.')
        order = names if names is not None or ANY in self.stream.fields else self.stream.fields
        return made if order is None else {name: made[name] for name in order if name in made}

    def _check(self, made: Table) -> None:
        if lacking := self._written.keys() - made.keys():
            raise DataError(f'{self}: "{min(lacking)}" is listed in writes, but was not returned')
        if extra := made.keys() - self._written.keys():
            raise DataError(f'{self}: "{min(extra)}" was returned, but is not listed in writes')

    def _writes(self, name: str) -> bool:
        return name in self._written or ANY in self._written

    def _as_planned(self, name: str) -> bool:
        """After the plan has used a field, counts go by what it saw, and run no transform."""
        if not self._writes(name):
            return True
        return not self.planned and find(self.inputs[0].stream.fields, name) is not None

    def _option_naming(self, name: str) -> list[str]:
        return [key for key, value in self.config if key != "input" and value == name][:1]


def may_refill(stage: Stage) -> bool:
    """Whether a stage may hand on a buffer that it fills again. If not, it copies each result."""
    return not (isinstance(stage, Transform) and stage._early) or stage._early.shares


def takes_rng(function: Callable[..., Any]) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
