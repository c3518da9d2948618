"""What the engine asks of the few stages that have more to say than `Stage` has room for.

Each is a mixin, so that a plugin's own method of the same name is never taken for one of these.
`upstream.Lookups` and `batching.delivery.Delivers` are two more.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from feedline.contract.stage import Stage
from feedline.data.chunk import Chunk
from feedline.data.offsets import Ints

Job = Callable[[], object]
CACHE_REVISION = 1
"""Recorded in each new part of a cache. Raise it with a correction of what a stage computes."""


class Demands(Stage):
    def demand(self, names: set[str]) -> set[str]:
        """Learn which fields later stages plan with. Return those then needed of the inputs."""
        raise NotImplementedError


class Prepares(Stage):
    def jobs(self) -> Sequence[Job]:
        """Return slow work, such as indexing, to be done in parallel before `open`.

        A job that is a `functools.partial` of integers and text may be done on another machine,
        where those must name the same work. `open` then finds its result in the cache.
        """
        raise NotImplementedError


class Repeats(Stage):
    def passes(self, index: int) -> float | None:
        """Return how many passes of an input to read; None stays within the present one."""
        raise NotImplementedError


class Regroups(Stage):
    def without(self, chunk: Chunk, sources: Collection[int]) -> Chunk:
        """Return items of this stage with the references to some sources taken out.

        The result must not depend on editable options.
        """
        raise NotImplementedError


class Joins(Stage):
    other: Stage
    """A source that it takes values from, and that is not among its `inputs`."""

    def rows_of_other(self, samples: Chunk) -> Ints:
        """Return the row of `other` that each sample takes values from, or -1."""
        raise NotImplementedError


class Draws(Stage):
    """Takes its input's rows by number, from parts of its own, and leaves the input unread.

    Its state counts them under "drawn".
    """

    def parts(self) -> Mapping[str, int]:
        """Return the name and the rows of each part."""
        raise NotImplementedError

    def parts_of(self, samples: Chunk) -> Ints:
        """Return the number of each sample's part."""
        raise NotImplementedError


class Counts(Stage):
    def counts(self) -> Mapping[str, int]:
        """Return figures of this rank's work, for `stats` to give under the stage's name."""
        raise NotImplementedError


class Previews(Stage):
    """A source whose `identity` cannot stand for its data."""

    def preview(self) -> Mapping[str, int]:
        """Return a checksum for each field of its first sample that other ranks should match."""
        raise NotImplementedError


class Corrected(Stage):
    def corrections(self) -> Mapping[int, str]:
        """Say what was wrong before each `CACHE_REVISION`, if it may touch these options.

        For example `{1: "tool calls were left out"}`. A cache then warns of its older parts.
        The stage is open.
        """
        raise NotImplementedError


class CorrectedOrder(Corrected):
    """A stage whose corrections may change what the plan sees, such as lengths."""

    def touched(self, held: Sequence[Chunk], asked: Collection[str]) -> str | None:
        """Name a sample with a corrected result, among `held` and all that were computed so far.

        `asked` are the fields that the plan looks at.
        """
        raise NotImplementedError


class Stores(Stage):
    def revisions(self) -> Collection[int]:
        """Return the `CACHE_REVISION` of each stored part, with 0 for one that records none."""
        raise NotImplementedError


def check_passes(stage: Repeats, option: str) -> None:
    for at, each in enumerate(stage.inputs):
        if each.stream.streamed and (stage.passes(at) or 0) % 1 > 0:
            message = f'cannot read a fraction of "{each.name}", a stream whose size is not known'
            help = "give a whole number, and end the run with a take stage"
            raise stage.fault("needs-rows", message, help, option)
        if each.stream.endless and 0 < (stage.passes(at) or 0) < 1:
            message = f'cannot read a fraction of "{each.name}", which never ends'
            raise stage.fault("endless-input", message, "use a take stage", option)


def excludes(stage: Stage) -> bool:
    """Whether a stage leaves samples out by a list, which may be edited in place."""
    return stage.type_name == "filter" and getattr(stage.config, "exclude", None) is not None


def jobs_of(stage: Stage) -> Sequence[Job]:
    return stage.jobs() if isinstance(stage, Prepares) else ()
