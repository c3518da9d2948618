from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
import pydantic

from feedline.contract import (
    Chunk,
    Count,
    InputConfig,
    Layout,
    Lookups,
    Step,
    Stream,
    Window,
    Windowed,
    register,
)
from feedline.contract.bad_samples import sifted
from feedline.contract.lengths import check_path, check_values
from feedline.contract.scheduled import IN_ORDER, Entry, Scheduled
from feedline.data import offsets
from feedline.data.chunk import LENGTH, WHOLE
from feedline.data.columns import Table
from feedline.data.fields import find
from feedline.data.offsets import Array, Ints
from feedline.data.per_token import ids_by_field
from feedline.stages.bucketizers import _lengths
from feedline.stages.bucketizers._cut_labels import check_cut


class BudgetEntry(Entry):
    budget: float = pydantic.Field(gt=0, description="The budget from there on.")


@register("bucketize")
class Bucketize(Lookups, Scheduled, Windowed):
    """Batch samples of similar length, up to a budget on the padded size.

    Each window is sorted by length, stably, and filled into batches greedily. Its last batch, if
    there is room left in that, joins the next window.
    """

    class Config(InputConfig):
        budget: float = pydantic.Field(
            gt=0, description="The most that a batch may cost, in units of length_field."
        )
        length_field: str | list[str] = pydantic.Field(
            "input_ids",
            min_length=1,
            description="A sequence field or a number field; or several, whose costs add.",
        )
        window: Window = pydantic.Field(
            10_000, description="Samples sorted together; 1 never sorts."
        )
        mode: Literal["padding", "clipping"] = pydantic.Field(
            "padding",
            description="padding costs longest x count. clipping costs shortest x count, and "
            "crops every sample to the shortest.",
        )
        shuffle_batches: bool = pydantic.Field(True, description="Shuffle each window's batches.")
        max_samples: Count | None = pydantic.Field(None, description="The most samples in a batch.")
        pad_to_multiple: Count = pydantic.Field(
            1, description="Pad lengths to a multiple of this, inside the budget."
        )
        too_long: Literal["error", "drop", "truncate"] = pydantic.Field(
            "error", description="What happens to a sample that alone exceeds the budget."
        )
        aligned: list[str] | None = pydantic.Field(None, description=_lengths.ALIGNED)
        schedule: Annotated[list[BudgetEntry], IN_ORDER] = pydantic.Field(
            [], description="Later budgets, in order of `at`, which counts batches."
        )

        @pydantic.model_validator(mode="after")
        def _check_mode(self) -> Self:
            several = 1 if isinstance(self.length_field, str) else len(self.length_field)
            if self.mode == "clipping" and (several > 1 or self.pad_to_multiple > 1):
                raise ValueError("mode: clipping takes one length_field, and no pad_to_multiple")
            least = min([self.budget, *(each.budget for each in self.schedule)])
            if least < self.pad_to_multiple * several and self.pad_to_multiple > 1:
                raise ValueError("the budget has no room for even one sample, once it is padded")
            return self

    kind = "bucketizer"
    accepts = ("samples",)
    scheduled = "budget"
    regroup = frozenset({"max_samples"})
    editable = regroup | {"budget", "schedule", "window", "too_long", "shuffle_batches"}
    examples = (
        {"budget": 40, "window": 8, "schedule": [{"at": 3, "budget": 25}]},
        {"budget": 10, "window": 1, "too_long": "truncate", "pad_to_multiple": 2},
        {"budget": 10, "window": "all", "mode": "clipping", "too_long": "drop"},
    )

    def describe(self) -> Stream:
        if self.config.pad_to_multiple > 2**26:
            message, help = f"pads rows beyond the limit of {2**26:,}", "8, 64 and 128 are usual"
            raise self.fault("bad-value", message, help, "pad_to_multiple")
        config = self.config
        for name in self.asks():
            field = self.need(name, "length_field")
            check_path(self, name, "length_field")
            if self._cuts and field.kind not in _lengths.UNTYPED and not field.shape:
                option = "mode" if config.mode == "clipping" else "too_long"
                message = f'cannot cut samples by "{name}", which is {field} and not a sequence'
                help = "use mode: padding, with too_long: drop or error"
                raise self.fault("bad-field", message, help, option)
        _lengths.check_aligned(self)
        # Emptied in place, since each phase of a schedule is a copy of the stage.
        self._unchecked = self.asks()
        stream = super().describe()
        fields = _lengths.measured(stream.fields, [*self.asks(), *self._aligned])
        return replace(stream, level="batches", size=None, fields=fields)

    def asks(self) -> list[str]:
        names = self.config.length_field
        return [names] if isinstance(names, str) else list(names)

    def open(self) -> None:
        if self.config.too_long == "error" and not self.stream.slow:
            for chunk in self.upstream.candidates():
                self.under(max(self.settings()))._check_fit(
                    chunk, self._costs(sifted(self, chunk, self._measure)[0]).sum(axis=1)
                )

    def give(self, step: Step, count: int) -> Chunk | None:
        if self.window > 1 or "drain" in step.state:
            return Windowed.plan(self, step, count)
        # Unsorted, many batches can be filled at once. The sample that closes the last is kept.
        carry = step.state.pop("carry", Chunk.empty())
        ahead = step.input.peek(max(min(step.input.ready(), 16 * count + 256), len(carry), 1))
        if not len(ahead):
            step.input.finish()
            return self.arrange(step, carry, 0, True) if len(carry) else None
        both = Chunk.concat([carry, ahead])
        _, lengths, places = self._fit(None, both)
        bounds = self._fill(lengths)
        if (closed := min(len(bounds) - 2, count)) > 0:
            both = both[: max(places[bounds[closed]] + 1, len(carry))]
        step.input.skip(len(both) - len(carry))
        both, lengths, _ = self._fit(step, both)
        bounds = bounds[: max(closed, 0) + 1]
        step.state["carry"] = both[bounds[-1] :]
        return self._batches(step, both, lengths, bounds)

    def arrange(self, step: Step, window: Chunk, key: int, last: bool) -> Chunk:
        from feedline.kernels.random import shuffle_runs

        window, lengths, _ = self._fit(step, window)
        if self.window > 1 and len(window):
            total = lengths.sum(axis=1)
            # NumPy sorts 16-bit keys by radix, several times faster.
            small = total.dtype.kind != "f" and total.max() < 2**16
            order = np.argsort(total.astype(np.uint16) if small else total, kind="stable")
            window, lengths = window.take(order), lengths[order]
        bounds = self._fill(lengths)
        if not last and len(window):
            tail = lengths[bounds[-2] :]
            if len(self._fill(np.concatenate([tail, tail[-1:]]))) == 2:
                bounds, step.state["carry"] = bounds[:-1], window[bounds[-2] :]
        batches = self._batches(step, window, lengths, bounds)
        if self.config.shuffle_batches and self.window > 1 and len(batches):
            return batches.take(shuffle_runs(key, 0, np.array([0, len(batches)])))
        return batches

    def read(self, chunk: Chunk, names: Collection[str] | None) -> Table:
        table, caps = self.upstream.read(chunk, names), chunk.refs[:, LENGTH]
        first, *others = self.asks()
        if (caps != WHOLE).any():
            caps = np.where(caps < 0, 2**61, caps)
            # Unless the spec says otherwise, labels beside a decoder's ids are the decoder's.
            ids = ids_by_field((*self.stream.fields, *table), (first,))
            own = [n for n in self._aligned if self.config.aligned or ids.get(n, first) == first]
            cut = _lengths.matching(self, table, first, own)
            cut |= _lengths.matching(self, table, "", others)
            if self.config.too_long == "truncate":
                check_cut(self, chunk.lowered("samples"), table, caps)
            table |= _lengths.per_token_cut(self, chunk, table | cut, caps, cut)
            table |= {name: each.crop(0, caps) for name, each in cut.items()}
        elif self.config.aligned:
            _lengths.matching(self, table, first, self._aligned)
        return table

    def sizes(self, chunk: Chunk, name: str) -> Array:
        sizes, caps = self.upstream.sizes(chunk, name), chunk.refs[:, LENGTH]
        if (name in self.asks() or name in self._aligned) and (caps != WHOLE).any():
            return np.where(caps == WHOLE, sizes, np.minimum(sizes, caps))
        return sizes

    def tokens(self, chunk: Chunk) -> Ints:
        if not (names := self._sequences):
            return self.upstream.tokens(chunk)
        return sum(self.sizes(chunk, name) for name in names).astype(np.int64, copy=False)  # type: ignore[union-attr]

    def layout(self, layout: Layout) -> Layout:
        return replace(
            layout,
            lengths=tuple(self.asks()),
            aligned=tuple(self._aligned if self._sequences else self.config.aligned or ()),
            multiple=self.config.pad_to_multiple,
        )

    @property
    def _cuts(self) -> bool:
        return bool(self.config.mode == "clipping" or self.config.too_long == "truncate")

    @property
    def _aligned(self) -> list[str]:
        if not isinstance(self.config.length_field, str) and self.config.aligned is None:
            return []
        return _lengths.aligned_fields(self, self.asks()[0])

    @property
    def _sequences(self) -> list[str]:
        fields = {name: find(self.stream.fields, name) for name in self.asks()}
        return [
            name
            for name, field in fields.items()
            if field and (field.shape or (field.kind == "unknown" and name.endswith("input_ids")))
        ]

    def _measure(self, chunk: Chunk) -> Array:
        unchecked, self._unchecked[:] = self._unchecked[:], []
        for name in unchecked:
            check_values(self, chunk, name, "length_field")
        return np.stack([self.sizes(chunk, name) for name in self.asks()], axis=1)

    def _costs(self, lengths: Array) -> Array:
        multiple = self.config.pad_to_multiple
        return lengths if multiple == 1 else -(-lengths // multiple) * multiple

    def _fill(self, lengths: Array) -> Ints:
        from feedline.kernels.packing import fill_batches

        config, costs = self.config, self._costs(lengths)
        # An empty sequence still takes a row, or a batch of them would grow without end.
        if costs.dtype.kind != "f" and costs.shape[1] == 1:
            costs = np.maximum(costs, config.pad_to_multiple)
        costs = np.ascontiguousarray(costs, np.float64)
        return fill_batches(
            costs, config.budget, config.max_samples or 0, config.mode == "clipping"
        )

    def _check_fit(self, chunk: Chunk, costs: Array) -> None:
        if len(over := (costs > self.config.budget).nonzero()[0]):
            limit = f"budget of {self.config.budget:g}"
            raise _lengths.too_long_error(self, chunk, over[0], costs[over[0]], limit)

    def _fit(self, step: Step | None, chunk: Chunk) -> tuple[Chunk, Array, Ints]:
        """Apply `too_long`. Return the samples left, their lengths, and their places in `chunk`.

        With no `step`, it only looks ahead, and so neither counts nor refuses long samples.
        """
        config, places = self.config, np.arange(len(chunk))
        lengths, bad = sifted(self, chunk, self._measure)
        costs = self._costs(lengths).sum(axis=1)
        over = costs > config.budget
        # Clipping to an empty sample would empty its whole batch.
        empty = (costs == 0) & (config.mode == "clipping") & ~bad
        if not (over | empty | bad).any():
            return chunk, lengths, places
        if config.too_long == "error" and step:
            self._check_fit(chunk, costs)
        if config.too_long == "truncate" and over.any():
            caps = np.where(over, self._caps(lengths), chunk.refs[:, LENGTH])
            before, chunk = lengths.sum(), chunk.spans(places, 0 * places, caps)
            lengths = np.where(over[:, None], np.minimum(lengths, caps[:, None]), lengths)
            if step:
                step.drop("truncated", Chunk.empty(), int(before - lengths.sum()))
        gone = over & (config.too_long == "drop")
        if step:
            for reason, mask in (("too_long", gone), ("empty", empty)):
                lost = chunk.take(mask.nonzero()[0])
                step.drop(reason, lost, int(self.tokens(lost).sum()))
            step.drop("bad", chunk.take(bad.nonzero()[0]), 0)
        places = (~(gone | empty | bad)).nonzero()[0]
        return chunk.take(places), lengths[places], places

    def _caps(self, lengths: Array) -> Ints:
        """Return for each sample the greatest length to which all its fields can be cut to fit."""
        multiple = self.config.pad_to_multiple
        costs, count = np.sort(self._costs(lengths), axis=1), lengths.shape[1]
        # With the k shortest fields left whole, the others share what remains of the budget.
        whole = np.cumsum(costs, axis=1) - costs
        caps = ((self.config.budget - whole) // (count - np.arange(count))).max(axis=1)
        return (caps // multiple * multiple).astype(np.int64)  # type: ignore[no-any-return]

    def _batches(self, step: Step, chunk: Chunk, lengths: Array, bounds: Ints) -> Chunk:
        if len(bounds) < 2:
            return Chunk.empty()
        chunk, lengths = chunk[: bounds[-1]], lengths[: bounds[-1], 0]
        if self.config.mode == "clipping":
            shortest = np.repeat(np.minimum.reduceat(lengths, bounds[:-1]), offsets.sizes(bounds))
            step.drop("clipped", Chunk.empty(), int((lengths - shortest).sum()))
            places = np.arange(len(chunk))
            chunk = chunk.spans(places, 0 * places, shortest)
        return chunk.batched(bounds)
