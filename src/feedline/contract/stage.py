"""The contract that every stage, built in or not, is written against."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import pydantic

from feedline.contract.bad_samples import bisected
from feedline.contract.upstream import Upstream
from feedline.data.chunk import Chunk, Level
from feedline.data.columns import Table
from feedline.data.directory import Located
from feedline.data.fields import ANY, Field, find
from feedline.data.offsets import Array, Ints, Mask
from feedline.data.stream import Layout, Stream
from feedline.errors import DataError, Diagnostic, KeyPath, SpecError, suggest
from feedline.spec.model import Options, RunnerOptions
from feedline.util import imports
from feedline.util.clock import Clock

if TYPE_CHECKING:
    from feedline.batching.delivery import Delivery
    from feedline.plan.planner import Step

State = dict[str, Any]
Job = Callable[[], object]

_NOUNS = {"samples": "single samples", "rows": "packed rows", "batches": "batches"}


@dataclass
class Context:
    """What a stage may know of the spec around it."""

    seed: int
    runner: RunnerOptions
    folder: Callable[[KeyPath], Path]
    """Where a relative path written at this key of the spec starts."""
    warnings: list[Diagnostic] = field(default_factory=list)
    sources: list[Any] = field(default_factory=list)
    """Every source, by its id."""
    skipped: set[str] = field(default_factory=set)
    """Where the samples are that planning found bad."""


class StageConfig(Options):
    """The options of a stage, apart from `type`."""

    def wires(self) -> list[tuple[KeyPath, str]]:
        """Return each input's name, with the key at which it is written."""
        return []


class InputConfig(StageConfig):
    input: str = pydantic.Field(description="The stage that feeds this one.")

    def wires(self) -> list[tuple[KeyPath, str]]:
        return [(("input",), self.input)]


class Stage:
    """A node of the graph. By default it passes on the items of its one input.

    A stage keeps no position of its own. `plan` works on the state and the readers in its `step`,
    and may be called again from any earlier one, on any thread. Resume, seeking and ranks follow.
    """

    Config: ClassVar[type[StageConfig]] = InputConfig
    config: Any
    type_name = ""
    kind: ClassVar[str] = "permuter"
    accepts: ClassVar[tuple[Level, ...]] = ("samples", "rows", "batches")
    editable: ClassVar[frozenset[str]] = frozenset()
    """The options that may differ in a resume with `allow_changes`."""
    incidental: ClassVar[frozenset[str]] = frozenset()
    """The options that cannot change the order, and so may always differ."""
    examples: ClassVar[Sequence[Mapping[str, Any]]] = ({},)
    """Options, without the wiring, that `check_stage` tries."""

    planned = True
    """Whether the stage takes part in the plan. Most transforms do not."""
    stream: Stream

    def __init__(self, name: str, config: Any, inputs: Sequence[Stage], context: Context) -> None:
        self.name = name
        self.config = config
        self.inputs = list(inputs)
        self.context = context
        self.source_ids: list[int] = [each for stage in inputs for each in stage.source_ids]
        self.upstream = Upstream(inputs)
        self.clock = Clock()

    # Before the run.

    def describe(self) -> Stream:
        """Describe the output from the inputs' streams, or raise `self.fault`. Opens no data."""
        stream = self.inputs[0].stream
        return stream if type(self).plan is Stage.plan else replace(stream, size=None)

    def asks(self) -> Collection[str]:
        """Name the fields that `plan` looks at."""
        return ()

    def demand(self, names: set[str]) -> set[str]:
        """Learn which fields later stages plan with. Return those then needed of the inputs."""
        return names | set(self.asks())

    def jobs(self) -> Sequence[Job]:
        """Return slow work, such as indexing, to be done in parallel before `open`.

        A job that is a `functools.partial` of integers and text may be done on another machine,
        where those must name the same work. `open` then finds its result in the cache.
        """
        return ()

    def open(self) -> None:
        """Get ready to plan and read. The inputs are open, and `describe` is called again."""

    def close(self) -> None:
        """Release what reading took up. The stage may be read again later."""

    def signature(self) -> dict[str, Any]:
        """Return, JSON-safe, all that decides the order, for saved states to be checked against."""
        skipped = {"input", *self.incidental}
        return dict(self.config.model_dump(mode="json", exclude=skipped, exclude_defaults=True))

    # The plan.

    def start(self, previous: State | None) -> State:
        """Return the state at the start of a pass. `previous` is the last pass's, in this epoch.

        A state holds JSON values, arrays and chunks of samples. Keep samples that were read but
        not yet given under "carry".
        """
        return {}

    def passes(self, index: int) -> float | None:
        """Return how many passes of an input to read; None stays within the present one."""
        return None

    def plan(self, step: Step, count: int) -> Chunk | None:
        """Return the next items, perhaps none yet, or None at the end.

        Give at most `count`, unless one indivisible window gives more; the order must not depend
        on `count`. Read from the inputs just what these items need, and all that shaped them.
        """
        chunk = step.input.read(count)
        return chunk if len(chunk) else None

    def edit(self, before: Self, state: State, rest: Chunk) -> Chunk:
        """Take over from the same stage with other options, changing `state` to suit.

        `rest` is what was left of its open window. Return what should still be given as it is.
        """
        return rest

    def without(self, chunk: Chunk, sources: Collection[int]) -> Chunk:
        """Return items of this stage with the references to some sources taken out.

        The result must not depend on editable options.
        """
        gone = np.isin(chunk.source, list(sources))
        if not self.inputs or self.upstream.level != self.stream.level:
            return chunk.select(~gone)
        # Items that lose only a part go back to the stage that made them, to be made whole.
        lost, kept = chunk.totals(gone) > 0, chunk.totals(~gone) > 0
        parts, _ = self.upstream.split(chunk.take((lost & kept).nonzero()[0]))
        mended = [stage.without(part, sources) for stage, part in parts if len(part)]
        return Chunk.concat([chunk.take((~lost).nonzero()[0]), *mended])

    def candidates(self) -> Iterator[Chunk]:
        """Yield the samples that are known to reach this stage's output in some epoch."""
        return self.upstream.candidates()

    # Columns of this stage's output. See `Upstream` for what each returns.

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        return self.upstream.read(chunk, names)

    def sizes(self, chunk: Chunk, name: str) -> Array:
        return self.upstream.sizes(chunk, name)

    def values(self, chunk: Chunk, name: str) -> Array:
        return self.upstream.values(chunk, name)

    def tokens(self, chunk: Chunk) -> Ints:
        return self.upstream.tokens(chunk)

    def located(self, name: str) -> Mapping[int, Located] | None:
        """Say where each source keeps a field, if it comes through here just as it is stored."""
        if not self.inputs or (type(self).read, type(self).sizes) != (Stage.read, Stage.sizes):
            return None
        return self.upstream.located(name)

    def layout(self, layout: Layout) -> Layout:
        """Add to how the rows that pass through here become a batch."""
        return layout

    def delivery(self) -> Delivery | None:
        """Return what turns blocks into tensors, if this output has a way of its own."""
        return None

    # Helpers for the methods above.

    def imported(self, target: str, *option: str | int) -> Any:
        """Return the object that the option at the key `option` names, as `module:name`."""
        try:
            return imports.load(target, [self.context.folder(("stages", self.name, *option))])
        except Exception as error:
            message = f"cannot import {target}: {type(error).__name__}: {error}"
            help = "the module must be installed, or lie in the folder where paths start"
            raise self.fault("bad-import", message, help, *option) from error

    def fault(self, code: str, message: str, help: str = "", *option: str | int) -> SpecError:
        """Make an error about this stage, or about the option at the key `option`."""
        return SpecError(self._finding(code, message, help, option, "error"))

    def warn(self, code: str, message: str, help: str = "", *option: str | int) -> None:
        if (found := self._finding(code, message, help, option, "warning")) not in (
            self.context.warnings
        ):
            self.context.warnings.append(found)

    def need(self, name: str, *option: str | int) -> Field:
        """Return a field that every input must have, named by the option at the key `option`."""
        found = Field()
        for stage in self.inputs:
            fields = stage.stream.fields
            if (known := find(fields, name)) is None:
                message = f'needs the field "{name}", which "{stage.name}" does not have'
                help = suggest(name, fields.keys() - {ANY}, "Fields")
                hints = (self.context.sources[at].hint(name) for at in stage.source_ids)
                help += next(filter(None, hints), "")
                raise self.fault("unknown-field", message, help, *option)
            if known.clash:
                help = "give every input this field, with one type"
                raise self.fault("field-clash", f"needs a field, but {known.clash}", help, *option)
            found = known
        return found

    def need_key(self, name: str, *option: str | int) -> Field:
        """Return a field to group by, which must hold one value for each sample."""
        if (found := self.need(name, *option)).shape:
            message = f'cannot group by "{name}", which is a sequence: {found}'
            raise self.fault("bad-field", message, "name a field of text or numbers", *option)
        return found

    def skip_or_raise(self, item: Chunk, error: DataError) -> None:
        """Deal with a sample found bad while planning. If this returns, drop it as "bad"."""
        where = self.context.sources[item.source[0]].at(int(item.row[0]))
        message = str(error) if str(error).startswith(where) else f"{where}: {error}"
        if self.context.runner.on_error == "raise":
            raise DataError(message) from error.__cause__
        if where not in self.context.skipped:
            self.context.skipped.add(where)
            logging.getLogger("feedline").warning("dropped: %s", message)
        if len(self.context.skipped) > (limit := self.context.runner.max_errors):
            message += f"\n  That is more bad samples than runner.max_errors ({limit})."
            raise DataError(message) from error.__cause__

    def sifted(self, chunk: Chunk, ask: Callable[[Chunk], Array]) -> tuple[Array, Mask]:
        """Return `ask`'s answer for each item, and mark the bad items, whose answers are 0.

        Unless bad samples are skipped, it raises for the first. Drop them as "bad".
        """
        bad, answers = np.zeros(len(chunk), bool), []
        for at, item, found in bisected(ask, chunk) if len(chunk) else ():
            if isinstance(found, DataError):
                self.skip_or_raise(item, found)
                bad[at] = True
            else:
                answers.append(found)
        if len(answers) == 1 and not bad.any():
            return answers[0], bad
        sound = np.concatenate(answers or [ask(Chunk.empty())])
        filled = np.zeros((len(chunk), *sound.shape[1:]), sound.dtype)
        filled[~bad] = sound
        return filled, bad

    def check_levels(self) -> None:
        for (key, _), stage in zip(self.config.wires(), self.inputs, strict=True):
            if stage.kind == "loader":
                message = f'reads "{stage.name}", which delivers batches and so must come last'
                raise self.fault("wrong-level", message, f'put "{stage.name}" at the end', *key)
            if stage.stream.level not in self.accepts:
                wanted = " or ".join(_NOUNS[level] for level in self.accepts)
                message = f'takes {wanted}, but "{stage.name}" gives {_NOUNS[stage.stream.level]}'
                help = "stages go in this order: samples, then at most one pack, then one batching"
                raise self.fault("wrong-level", message, help, *key)

    def variant(self, config: Any, inputs: Sequence[Stage]) -> Self:
        """Return this stage as it was under earlier options, to replay the plan with."""
        other = copy.copy(self)
        other.config, other.inputs = config, list(inputs)
        return other

    def _finding(
        self, code: str, message: str, help: str, option: KeyPath,
        severity: Literal["error", "warning"],
    ) -> Diagnostic:  # fmt: skip
        message = f'stage "{self.name}" (type {self.type_name}) {message}'
        return Diagnostic(code, message, help, ("stages", self.name, *option), not option, severity)

    def __str__(self) -> str:
        return f'stage "{self.name}" (type {self.type_name})'


def planned_inputs(stage: Stage) -> list[Stage]:
    """Return the inputs as the plan sees them: through any transforms that take no part in it."""
    found = []
    for each in stage.inputs:
        while not each.planned:
            each = each.inputs[0]
        found.append(each)
    return found
