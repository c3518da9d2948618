"""Stages with one option that a `schedule` changes as the epoch goes on."""

from __future__ import annotations

import bisect
import copy
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import pydantic

from feedline.contract.stage import Stage
from feedline.contract.windowed import put_back
from feedline.data.chunk import Chunk
from feedline.data.widths import untagged
from feedline.plan.order import State
from feedline.plan.step import Step
from feedline.spec.model import Natural, Options


class Entry(Options):
    at: Natural = pydantic.Field(description="Items that the stage has given in this epoch.")


def check_order(entries: Sequence[Any]) -> Sequence[Any]:
    points = [each.at for each in entries]
    if points != sorted(set(points)):
        raise ValueError("each entry of the schedule needs a greater `at` than the last")
    return entries


IN_ORDER = pydantic.AfterValidator(check_order)


class Scheduled(Stage):
    """Write `give` in place of `plan`. It sees the value that holds as the option's own.

    An entry acts as an edit would: what is left of an open window is grouped again. With a
    schedule, the state has "earlier", the items of other passes, and "given", those of this one.
    """

    scheduled: ClassVar[str]
    """The name of the option."""

    def give(self, step: Step, count: int) -> Chunk | None:
        raise NotImplementedError

    def settings(self) -> list[Any]:
        """Return the option's value, and then each entry's."""
        return [getattr(each, self.scheduled) for each in (self.config, *self.config.schedule)]

    def under(self, value: Any) -> Self:
        stage = copy.copy(self)
        stage.config = self.config.model_copy(update={self.scheduled: value})
        return stage

    def start(self, previous: State | None) -> State:
        state, old = super().start(previous), previous or {}
        if self.config.schedule:
            state |= {"earlier": old.get("earlier", 0) + old.get("given", 0), "given": 0}
        return state

    def plan(self, step: Step, count: int) -> Chunk | None:
        if not self.config.schedule:
            return self.give(step, count)
        parts, now = [], step.state["earlier"] + step.position
        while True:
            value, room = self._phase(now)
            chunk = self.under(value).give(step, min(count, room))
            if chunk is None:
                return None
            parts.append(chunk[:room])
            now += len(parts[-1])
            if len(chunk) <= room:
                step.state["given"] = now - step.state["earlier"]
                return Chunk.concat(parts)
            # The rest is grouped again within this call, so that no state has to hold it.
            put_back(self, step.state, untagged(chunk[room:]))

    def rescheduled(self, before: Self, state: State, rest: Chunk, pass_: int, given: int) -> Chunk:
        """Do as `edit` does, for the option and its schedule, after so many items of a pass."""
        if self.config.schedule and pass_ and "earlier" not in state:
            message = "has a new schedule, whose `at` counts from the start of the present pass"
            help = "earlier passes were not counted. Put the repeat before this stage in a new run"
            self.warn("late-schedule", message, help, "schedule")
        earlier = state.pop("earlier", 0)
        now, (own, *_), (old, *_) = earlier + given, self.settings(), before.settings()
        if own != old and own != self._phase(now)[0] == before._phase(now)[0]:
            message = f"has a new {self.scheduled} that does nothing: its schedule has replaced it"
            help = f"edit the entry that holds, or add one with at: {now * self.context.lanes}"
            self.warn("ignored-edit", message, help, "schedule")
        # The open window stays as it is, up to the first item for which the value now differs.
        points = [at for at in (now, *self.points(), *before.points()) if at >= now]
        differing = [at - now for at in points if self._phase(at)[0] != before._phase(at)[0]]
        if len(rest) > (room := min(differing, default=len(rest))):
            put_back(self, state, untagged(rest[room:]))
        state.pop("given", None)
        if self.config.schedule:
            state |= {"earlier": earlier, "given": given + len(rest[:room])}
        return rest[:room]

    def points(self) -> list[int]:
        """Return after how many items of one lane each entry holds."""
        return [-(-each.at // self.context.lanes) for each in self.config.schedule]

    def _phase(self, now: int) -> tuple[Any, int]:
        """Return the value after so many items of one lane, and for how many more it holds."""
        points = self.points()
        at = bisect.bisect_right(points, now)
        return self.settings()[at], points[at] - now if at < len(points) else 2**62
