"""Stages that rearrange consecutive windows of their input."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import ClassVar, Literal, Self

import numpy as np

from feedline.contract.bad_samples import sifted, where
from feedline.contract.declared import check_size, is_plugin
from feedline.contract.rounded import OnceRounded
from feedline.contract.stage import Stage
from feedline.data.chunk import Chunk
from feedline.data.offsets import Array, Ints
from feedline.data.stream import Stream
from feedline.data.widths import before_change
from feedline.errors import DataError
from feedline.plan.order import State
from feedline.plan.step import Step
from feedline.spec.model import Count
from feedline.util.keys import random_key

Window = Count | Literal["all"]

_OPENED = "opened by a new length"


def next_window(stage: Stage, step: Step, size: int) -> tuple[Chunk, bool]:
    """Return the state's "carry" with so many more items, and whether none may be held back.

    A window ends where the length of rows changes. The first item of the new length is read too,
    and opens the next, so that no edit can take away what ended this one.
    """
    state, reader = step.state, step.input
    carry: Chunk = state.pop("carry", Chunk.empty())
    drains = state.pop("drain", False)
    opened = state.pop(_OPENED, False)
    size = 0 if drains else max(size - len(carry) * opened, 0)
    if stage.context.widths_vary and stage.upstream.level != "samples":
        both = Chunk.concat([carry, reader.peek(size)])
        if (cut := before_change(both, stage.stream.level != stage.upstream.level)) < len(both):
            stop = max(cut + 1, len(carry))
            reader.skip(stop - len(carry))
            state["carry"], state[_OPENED] = both[cut:stop], True
            return both[:cut], True
    fresh = reader.read(size)
    return Chunk.concat([carry, fresh]), drains or len(fresh) < size


def put_back(stage: Stage, state: State, items: Chunk) -> None:
    """Have some of a stage's items taken apart, and grouped again as a window of their own."""
    held = [items.lowered(stage.upstream.level), state.get("carry", Chunk.empty())]
    state.update(carry=Chunk.concat(held), drain=True)


class Windowed(Stage):
    """A stage that reorders or batches its input, one window at a time.

    Write `arrange`, and give the options a `window`. Without one, the window is the whole input.
    One window stays in memory. A resume plans it again, and reads no sample. A window ends early,
    as a `last` one, where the length of packed rows changes.
    """

    regroup: ClassVar[frozenset[str]] = frozenset()
    """The editable options that make the rest of an open window go through `arrange` again."""

    def arrange(self, step: Step, window: Chunk, key: int, last: bool) -> Chunk:
        """Return a window's items, using `key` for any randomness.

        Unless it is the `last`, items may be put in `step.state["carry"]` for the next window.
        To give nothing, return `Chunk.empty()`.
        """
        raise NotImplementedError

    @property
    def window(self) -> int:
        size = getattr(self.config, "window", "all")
        return 2**62 if size == "all" else int(size)

    def describe(self) -> Stream:
        source = self.inputs[0]
        if self.window == 2**62:
            at = ("window",) if "window" in self.config.model_fields_set else ()
            sized = "window" in self.Config.model_fields
            if source.stream.endless:
                message = f'needs all of "{source.name}" at once, but that is endless'
                help = "set window to a number, or " * sized + "put this stage before what repeats"
                raise self.fault("endless-input", message, help, *at)
            if source.stream.blocks and sized:
                message = f'reorders all of "{source.name}", which undoes its shuffle by blocks'
                help = "set window to about the rows of one group of blocks"
                self.warn("undoes-blocks", message, help, *at)
        return replace(source.stream, blocks=source.stream.blocks and self.window < 2**62)

    def start(self, previous: State | None) -> State:
        return {"windows": 0}

    def plan(self, step: Step, count: int) -> Chunk | None:
        state = step.state
        drains = "drain" in state
        window, last = next_window(self, step, self.window)
        if not (len(window) or drains):
            return None
        state["windows"] = state.get("windows", 0) + 1
        if not len(window):
            return window
        key = random_key(step.key, state["windows"])
        items: Chunk | None = self.arrange(step, window, key, last)
        if state.get("carry", ()) is None:
            del state["carry"]
        if items is None and not last:
            # The planner would take that for the end, and the rest of the input would be lost.
            help = "return the window's items, or feedline.Chunk.empty() if it gives none"
            raise self.fault("bad-plugin", "returned None from arrange", help)
        if is_plugin(self) and isinstance(items, Chunk | None):
            check_size(self, len(window), len(items or ()) + len(state.get("carry", ())))
        return items

    def edit(self, before: Self, state: State, rest: Chunk) -> Chunk:
        old, new = before.config, self.config
        if not len(rest) or all(getattr(old, key) == getattr(new, key) for key in self.regroup):
            return rest
        put_back(self, state, rest)
        return Chunk.empty()

    def groups(self, step: Step, chunk: Chunk, name: str) -> tuple[Chunk, Ints, Ints]:
        """Return the sound items, their groups by a field in sorted order, and each one's size."""

        def ask(part: Chunk) -> Array:
            keys = part.firsts(self.upstream.values(part, name))
            kinds = set(map(type, keys.tolist())) if keys.dtype == object else ()
            if any(kind is type(None) or not issubclass(kind, Hashable) for kind in kinds):
                raise DataError(
                    f'{self} needs "{name}" to be text or a number. A filter stage can leave out '
                    "the other samples."
                )
            return keys

        keys, bad = sifted(self, chunk, ask)
        if bad.any():
            step.drop("bad", chunk.take(bad.nonzero()[0]), 0)
            chunk, keys = chunk.take((~bad).nonzero()[0]), keys[~bad]
        if keys.dtype == object:
            listed = keys.tolist()
            try:
                numbers = {key: at for at, key in enumerate(sorted(set(listed)))}
            except TypeError:
                item = chunk[int(np.argmin([type(key) is type(listed[0]) for key in listed])) :]
                raise DataError(
                    f'{self} needs "{name}" to be text in all samples, or a number in all. '
                    f"See {where(self, item)}."
                ) from None
            found = np.fromiter(map(numbers.__getitem__, listed), np.int64, len(listed))
            if isinstance(self, OnceRounded) and (old := self._as_released(keys)).dtype != object:
                self._note(len(np.unique(old)) < len(numbers))
        else:
            field = self.inputs[0].stream.fields.get(name)
            if field and field.dtype == "bfloat16" and keys.dtype == np.float32:
                keys = keys.view(np.int32)  # Saved states have these in the order of their bits.
            found = np.unique(keys, return_inverse=True)[1].astype(np.int64, copy=False)
        return chunk, found, np.bincount(found)
