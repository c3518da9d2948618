"""What all mixers share: runs, passes, inputs that run out, and edits."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic

from feedline.contract.hooks import Repeats, check_passes
from feedline.contract.mixed_labels import with_labels
from feedline.contract.order import planned
from feedline.contract.stage import StageConfig
from feedline.data.chunk import Chunk
from feedline.data.fields import ANY, Field, Fields, find, unify
from feedline.data.offsets import Array, Ints, Mask
from feedline.data.stream import Stream
from feedline.errors import KeyPath, suggest
from feedline.plan.order import State
from feedline.plan.step import Step
from feedline.spec.model import Count

Passes = Annotated[float, pydantic.Field(gt=0)]


class Mixer(Repeats):
    """Takes items from several inputs. Write `choose`, which says whose turns come next.

    The state starts with "active", which marks the inputs that have not run out, and "turns",
    the number of turns so far.
    """

    class Config(StageConfig):
        inputs: list[str] = pydantic.Field(min_length=1, description="The stages to mix.")
        on_exhausted: Literal["stop", "continue", "repeat"] = pydantic.Field(
            "stop",
            description="When an input's turn comes and it has nothing left: end the mix, go on "
            "without that input, or start its next pass.",
        )
        max_passes: Passes | dict[str, Passes] | None = pydantic.Field(
            None,
            description="With repeat: the passes after which an input is left out, for all or "
            "by name. Fractions are allowed.",
        )
        run_length: Count = pydantic.Field(1, description="Items taken in a row in each turn.")

        def wires(self) -> list[tuple[KeyPath, str]]:
            return [(("inputs", at), name) for at, name in enumerate(self.inputs)]

        @pydantic.model_validator(mode="after")
        def _check_passes(self) -> Self:
            if self.max_passes is not None and self.on_exhausted != "repeat":
                raise ValueError("max_passes needs on_exhausted: repeat")
            return self

    kind = "mixer"
    editable = frozenset({"inputs", "on_exhausted", "max_passes", "run_length"})
    examples: ClassVar[Sequence[Mapping[str, Any]]] = (
        {},
        {"on_exhausted": "continue", "run_length": 2},
        {"on_exhausted": "repeat", "max_passes": 1.5},
    )

    def choose(self, step: Step, turns: int) -> Ints:
        """Return the inputs, by number, of up to `turns` turns, or none if the mix is over.

        Choose only active inputs. Some of the turns may not be taken, so keep counts in `record`.
        """
        raise NotImplementedError

    def record(self, step: Step, picks: Ints, chunk: Chunk) -> None:
        """Note in the state that `chunk` was given, each item from the input in `picks`."""

    def leave(self, step: Step, index: int) -> None:
        """Go on without an input that has run out."""
        step.state["active"][index] = False

    def lasting(self) -> Mask:
        """Mark the inputs that have turns for as long as they have items."""
        return np.ones(len(self.inputs), bool)

    def describe(self) -> Stream:
        streams, config = [stage.stream for stage in self.inputs], self.config
        self._check_inputs()
        check_passes(self, "max_passes")
        lasting = self.lasting().nonzero()[0].tolist()
        endless = [streams[at].endless or self.passes(at) == math.inf for at in lasting]
        sizes = [streams[at].size for at in lasting]
        whole = config.on_exhausted == "continue" and len(lasting) == len(streams)
        return Stream(
            streams[0].level,
            _shared_fields(with_labels(self)),
            sum(filter(None, sizes)) if whole and None not in sizes else None,
            endless=all(endless) if config.on_exhausted == "stop" else any(endless),
            unsized=any(stream.unsized for stream in streams),
            costly=any(stream.costly for stream in streams),
            computes=any(stream.computes for stream in streams),
            streamed=any(stream.streamed for stream in streams),
            blocks=any(stream.blocks for stream in streams),
            # The planner takes the least of all slow stages, so a quick input sets no limit here.
            ahead=max(stream.ahead for stream in streams),
        )

    def passes(self, index: int) -> float | None:
        if self.config.on_exhausted != "repeat":
            return None
        most = self.config.max_passes
        if isinstance(most, dict):
            most = most.get(self._names[index])
        return math.inf if most is None else float(most)

    def start(self, previous: State | None) -> State:
        return {"active": np.ones(len(self.inputs), bool), "turns": 0, "run": [0, 0]}

    def plan(self, step: Step, count: int) -> Chunk | None:
        state, run = step.state, self.config.run_length
        if "run" not in state:
            help = "return {**super().start(previous), ...}"
            raise self.fault("bad-plugin", "leaves the base class's state out of start", help)
        current, left = state["run"]
        if left:
            picks = np.full(min(left, count), current)
        else:
            if not state["active"].any() or not len(picks := self.__chosen(step, -(-count // run))):
                return None
            if run > 1:
                picks = picks[np.arange(min(count, len(picks) * run)) // run]
        if not (served := self._served(step, picks)):
            return self._exhausted(step, int(picks[0]), bool(left))
        picks = picks[:served]
        counts = np.bincount(picks)
        parts = {at: step.inputs[at].read(int(counts[at])) for at in counts.nonzero()[0].tolist()}
        chunk = Chunk.woven(parts, picks)
        self.record(step, picks, chunk)
        state["turns"] += 0 if left else -(-served // run)
        left = left - served if left else -served % run
        state["run"] = [int(picks[-1]), left]
        return chunk

    def edit(self, before: Self, state: State, rest: Chunk) -> Chunk:
        old = self.matched(before)
        # Inputs that are still spent leave again when their turn comes.
        state["active"] = np.ones(len(old), bool)
        # The run in progress ends, since its input may have gone or lost its weight.
        state["run"] = [int((old == state["run"][0]).argmax()), 0]
        return rest

    def matched(self, before: Self) -> Ints:
        """Return the number that each input had before an edit; -1 for a new one."""
        numbers = {planned(stage).name: at for at, stage in enumerate(before.inputs)}
        return np.array([numbers.get(planned(stage).name, -1) for stage in self.inputs], np.int64)

    @property
    def _names(self) -> list[str]:
        # Kept with the options that it came from, since a variant copies all attributes.
        if self.__dict__.get("_wired", (None,))[0] is not self.config:
            self._wired = self.config, [name for _, name in self.config.wires()]
        return self._wired[1]

    def __chosen(self, step: Step, turns: int) -> Ints:
        chosen: Any = self.choose(step, turns)
        given = np.atleast_1d([] if chosen is None else chosen)
        given = np.array(given.tolist()) if given.dtype == object else given
        whole = given.dtype.kind in "biu" or (given.dtype.kind == "f" and not (given % 1).any())
        picks = given.astype(np.int64) if whole and given.ndim == 1 else np.full(1, -1)
        # Negative numbers look large too.
        if picks.view(np.uint64).max(initial=0) >= len(self.inputs):
            raise self.__bad_choice(f"an input that is not one of 0 to {len(self.inputs) - 1}")
        return picks

    def _served(self, step: Step, picks: Ints) -> int:
        """Return how many of the picks come before the first that finds its input empty."""
        served, counts = len(picks), np.bincount(picks)
        for at in counts.nonzero()[0].tolist():
            if (have := step.inputs[at].available(int(counts[at]))) < counts[at]:
                served = min(served, int((picks == at).nonzero()[0][have]))
        return served

    def _exhausted(self, step: Step, index: int, in_run: bool) -> Chunk | None:
        if not step.state["active"][index]:
            raise self.__bad_choice(f"input {index}, which has run out")
        reader = step.inputs[index]
        reader.finish()
        if reader.empty and self.needs_items(index):
            raise self.empty_input(index)
        if self.config.on_exhausted == "stop":
            return None
        self.leave(step, index)
        step.state["turns"] += not in_run
        step.state["run"] = [index, 0]
        return Chunk.empty()

    def __bad_choice(self, what: str) -> Exception:
        help = 'choose must return numbers of inputs that step.state["active"] marks'
        return self.fault("bad-plugin", f"chose {what}", help)

    def needs_items(self, index: int) -> bool:
        """Whether it is an error for an input to have nothing at all."""
        return self.passes(index) == math.inf

    def empty_input(self, index: int) -> Exception:
        key, name = self.config.wires()[index]
        help = "check that input's path, slice and filters; or take it out of the mix"
        return self.fault("empty-input", f'mixes "{name}", which is empty', help, *key)

    def _warn_of_unread(self, shares: Array, mean_amount: Callable[[int], float]) -> None:
        """`shares` add up to 1, in a unit of which an input's items hold their mean amount."""
        live = shares.nonzero()[0].tolist()
        streams = {at: self.inputs[at].stream for at in live}
        known = all(each.size is not None and not each.costly for each in streams.values())
        if "on_exhausted" in self.config.model_fields_set or len(live) < 2 or not known:
            return
        sizes = np.array([(each.size or 0) * mean_amount(at) for at, each in streams.items()])
        lasts = sizes / shares[live]
        if sizes.any() and (unread := 1 - lasts.min() / sizes.sum()) > 0.1:
            first = self._names[live[lasts.argmin()]]
            message = f'ends when "{first}" runs out, leaving about {unread:.0%} of its data unread'
            help = "set on_exhausted: continue or repeat to read it all, or stop if this is meant"
            self.warn("unread-data", message, help)

    def _check_inputs(self) -> None:
        first, most = self.inputs[0], self.config.max_passes
        for (key, name), stage in zip(self.config.wires(), self.inputs, strict=True):
            if stage.stream.level != first.stream.level:
                message = (
                    f'mixes the {first.stream.level} of "{first.name}" with the '
                    f'{stage.stream.level} of "{name}"'
                )
                help = "pack or batch all of the inputs before the mix, or none"
                raise self.fault("wrong-level", message, help, *key)
        for name in most if isinstance(most, dict) else ():
            if name not in self._names:
                message = f'has max_passes for "{name}", which it does not mix'
                help = suggest(name, self._names, "Inputs")
                raise self.fault("unknown-input", message, help, "max_passes", name)


def _shared_fields(inputs: Mapping[str, Fields]) -> Fields:
    """Return the fields of mixed items. One that the inputs disagree on says why."""
    shared = {}
    for name in dict.fromkeys(name for fields in inputs.values() for name in fields):
        owner = next(stage for stage, fields in inputs.items() if name in fields)
        field: Field = inputs[owner][name]
        for stage, fields in inputs.items():
            other = find(fields, name)
            joined = field if name == ANY and other is None else other and unify(field, other)
            if joined is None:
                has = "missing" if other is None else other
                clash = f'the field "{name}" is {field} in "{owner}", but {has} in "{stage}"'
                field = replace(field, clash=clash)
                break
            field = joined
        shared[name] = field
    return shared
