"""The contract that every stage, built in or not, is written against."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic

from feedline.contract.upstream import Node
from feedline.data.chunk import Chunk, Level
from feedline.data.fields import ANY, Field, find
from feedline.data.stream import Layout, Stream
from feedline.errors import Diagnostic, KeyPath, SpecError, Warnings, suggest
from feedline.plan.order import State
from feedline.plan.step import Step
from feedline.spec.model import Options, RunnerOptions
from feedline.storage.paths import Finder


@dataclass(frozen=True)
class Consumer:
    """The stage that reads another, as the spec has it."""

    name: str
    type_name: str
    config: Any


@dataclass
class Context:
    """What a stage may know of the spec around it."""

    seed: int
    runner: RunnerOptions
    folder: Callable[[KeyPath], Path]
    """Where a relative path written at this key of the spec starts."""
    lanes: int = 1
    """How many copies of the plan share out the sources. Final once the graph is built."""
    world_size: int = 1
    """For warnings only: the order never depends on it."""
    warnings: Warnings = field(default_factory=dict)
    """By stage and code."""
    announce: Callable[[], None] = lambda: None
    """Shows new warnings now. Else they come with the next batch, on the caller's thread."""
    stages: list[Any] = field(default_factory=list)
    """Every stage of the output, once all are built."""
    sources: list[Any] = field(default_factory=list)
    """Every source, by its id."""
    consumers: dict[str, Consumer] = field(default_factory=dict)
    """By the name of the stage that each reads."""
    skipped: set[str] = field(default_factory=set)
    """Where the samples are that planning found bad."""
    heads: dict[str, str] = field(default_factory=dict)
    """The commit at which this load found each branch on the Hub, so that its sources agree."""
    widths_vary: bool = False
    """Whether a schedule or an edit changes the length of packed rows, which then tell theirs."""


class StageConfig(Options):
    """The options of a stage, apart from `type`."""

    def wires(self) -> list[tuple[KeyPath, str]]:
        """Return each input's name, with the key at which it is written."""
        return []


class InputConfig(StageConfig):
    input: str = pydantic.Field(description="The stage that feeds this one.")

    def wires(self) -> list[tuple[KeyPath, str]]:
        return [(("input",), self.input)]


class Stage(Node):
    """The base class of all stages. By default it passes on the items of its one input.

    A stage keeps no position of its own. `plan` works on the state and the readers in its `step`,
    and may be called again from any earlier one, on any thread. Resume, seeking and ranks follow.
    """

    Config: ClassVar[type[StageConfig]] = InputConfig
    config: Any
    type_name = ""
    kind: ClassVar[str] = "permuter"
    accepts: ClassVar[tuple[Level, ...]] = ("samples", "rows", "batches")
    """The levels of items that it takes."""
    editable: ClassVar[frozenset[str]] = frozenset()
    """The options that may differ in a resume with `allow_changes`."""
    incidental: ClassVar[frozenset[str]] = frozenset()
    """The options that cannot change the order, and so may always differ."""
    examples: ClassVar[Sequence[Mapping[str, Any]]] = ({},)
    """Options, without the wiring, that `check_stage` tries."""

    planned = True
    """Whether the stage takes part in the plan. Most transforms do not."""

    def __init__(self, name: str, config: Any, inputs: Sequence[Stage], context: Context) -> None:
        super().__init__(name, inputs)
        self.config = config
        self.inputs = list(inputs)
        self.context = context

    # Before the run.

    def describe(self) -> Stream:
        """Describe the output from the inputs' streams, or raise `self.fault`. Opens no data."""
        stream = self.inputs[0].stream
        return stream if type(self).plan is Stage.plan else replace(stream, size=None)

    def asks(self) -> Collection[str]:
        """Name the fields that `plan` looks at."""
        return ()

    def open(self) -> None:
        """Get ready to plan and read. The inputs are open, and `describe` is called again."""

    def close(self) -> None:
        """Release files and memory. The stage may be read again later."""

    def signature(self) -> dict[str, Any]:
        """Return, JSON-safe, all that decides the order, for saved states to be checked against."""
        skipped = {"input", *self.incidental}
        return dict(self.config.model_dump(mode="json", exclude=skipped, exclude_defaults=True))

    # The plan.

    def start(self, previous: State | None) -> State:
        """Return the state at the start of a pass. `previous` is the last pass's, in this epoch.

        A state holds JSON values, arrays and chunks. Keep the items that were read but
        not yet given under "carry".
        """
        return {}

    def plan(self, step: Step, count: int) -> Chunk | None:
        """Return the next items, perhaps none yet, or None at the end.

        Give at most `count`, unless one indivisible window gives more; the order must not depend
        on `count`. Read from the inputs just what these items need, and all that shaped them.
        """
        chunk = step.input.read(count)
        return chunk if len(chunk) else None

    def edit(self, before: Self, state: State, rest: Chunk) -> Chunk:
        """Take over from the same stage with other options, changing `state` to match.

        `rest` is what was left of its open window. Return what should still be given as it is.
        """
        return rest

    # The batch. `read` is inherited.

    def layout(self, layout: Layout) -> Layout:
        """Add to how the rows that pass through here become a batch."""
        return layout

    # Helpers for the methods above.

    def fault(self, code: str, message: str, help: str = "", *option: str | int) -> SpecError:
        """Make an error about this stage, or about the option at the key `option`."""
        return SpecError(self._finding(code, message, help, option))

    def warn(self, code: str, message: str, help: str = "", *option: str | int) -> None:
        """Warn the user, once for each code. It may be called at any time, on any thread."""
        found = replace(self._finding(code, message, help, option), severity="warning")
        self.context.warnings.setdefault((self.name, code), found)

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

    def path_of(self, option: str, *inner: str | int) -> str:
        """Return an option that is a path, made absolute. `inner` picks from a list or mapping."""
        value = reduce(lambda held, key: held[key], inner, getattr(self.config, option))
        folder = self.context.folder(("stages", self.name, option, *inner))
        return Finder.absolute(value, folder)

    def _finding(self, code: str, message: str, help: str, option: KeyPath) -> Diagnostic:
        said = f"{Stage.__str__(self)} {message}"
        return Diagnostic(code, said, help, ("stages", self.name, *option), not option)

    def __str__(self) -> str:
        return f'stage "{self.name}" (type {self.type_name})'
