"""The promises that every stage must keep."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from itertools import islice
from typing import Any

from feedline.builder import Graph, build
from feedline.contract import registry
from feedline.contract.hooks import Draws
from feedline.contract.stage import Stage
from feedline.data.chunk import Chunk
from feedline.errors import SpecError
from feedline.plan.codec import merge_states
from feedline.plan.reader import Reader
from feedline.runner.loader import Loader
from feedline.runner.schedule import start_of
from feedline.testing._inputs import LANES, in_lanes, spec_around

_MOST_STEPS = 120
# Each resume is followed for _NEAR steps at least, and one in _WHOLE always to the end.
_NEAR, _WHOLE = 6, 11


def check_stage(stage: type[Stage] | str, options: Mapping[str, Any] | None = None) -> None:
    """Raise `AssertionError` unless a registered stage keeps the contract.

    The stage must give the same items for any chunking, worker count and world size. It must resume
    at every step, and never lose or repeat a sample. The same holds in lanes, unless the stage is
    refused there.

    `options` default to each of the class's `examples`. A source needs options that name small
    data. Other stages get the inputs `in0`, `in1` and `in2`, whose samples have the fields
    `input_ids`, `label` and `text`, and `image` too with `field: image`. They also get packed rows
    and batches if they take those.
    """
    found = registry.lookup(stage) if isinstance(stage, str) else stage
    if found is None or registry.lookup(found.type_name) is not found:
        raise ValueError(f"{stage!r} is not a registered stage")
    for example in found.examples if options is None else [options]:
        refusals = []
        levels = found.accepts[:1] if found.kind == "source" else found.accepts
        for level in levels:
            spec = spec_around(found, example, level)
            try:
                (graph := build(spec)).open()
            except SpecError as error:
                refusals.append(error)
                continue
            subject = f"{found.type_name} with {dict(example)}, on {level}"
            _Check(spec, subject).run()
            # Lanes do the same to every level, so one is enough.
            for early in (True, False) if len(refusals) == levels.index(level) else ():
                try:
                    build(laned := in_lanes(spec, graph.output.stream.level, early)).open()
                except SpecError:
                    continue
                _Check(laned, f"{subject}, in {LANES} lanes").run_lanes()
                break
        if len(refusals) == len(levels):
            raise refusals[0]


class _Check:
    def __init__(self, spec: dict[str, Any], subject: str) -> None:
        self.spec, self.subject = spec, subject

    def run(self) -> None:
        expected, states = self._walk(self._loader())
        self._expect(bool(expected), "gives nothing")
        for chunk, workers in [(1, 0), (5, 1), (1 << 16, 3)]:
            items, others = self._walk(self._loader(chunk, workers))
            how = f"when planning {chunk} at a time, with {workers} workers"
            self._expect(items == expected, f"gives other items {how}")
            self._expect(others == states, f"saves other states {how}")
        if len(expected) < _MOST_STEPS and not self._graph(1, 0).output.stream.unsized:
            told = len(self._loader())
            self._expect(told == len(expected), f"tells {told} items, but gives {len(expected)}")
        self._ranks(expected)
        self._resume(expected, states)
        self._accounts()

    def run_lanes(self) -> None:
        expected, states = self._walk(self._loader())
        self._expect(self._walk(self._loader(1, 2)) == (expected, states), "depends on chunking")
        stop = len(expected) // (2 * LANES) * LANES
        loaders = [self._loader(rank=rank, size=LANES) for rank in range(LANES)]
        walks = [self._walk(loader, stop // LANES) for loader in loaders]
        for rank, (items, _) in enumerate(walks):
            self._expect(items == expected[rank:stop:LANES], f"gives other items as rank {rank}")
        merged = merge_states(saved[-1] for _, saved in walks)
        self._expect(merged == states[stop], "saves other states when its lanes run apart")
        for rank in range(2):
            with self._loader(3, rank=rank, size=2) as loader:
                loader.load_state_dict(json.loads(json.dumps(states[stop + 1])))
                rest = expected[stop + 1 :][(rank - stop - 1) % 2 :: 2]
                self._expect(list(map(_plain, loader)) == rest, "gives other items when resumed")
        self._once(start_of(self._graph(4, 0), 0).read(len(expected))[0])

    def _once(self, chunk: Chunk) -> None:
        opened = Counter(map(tuple, chunk.refs[chunk.opens, :2].tolist()))
        self._expect(
            max(opened.values(), default=1) == 1, "gives a sample twice in one pass of its source"
        )

    def _ranks(self, expected: list[Any]) -> None:
        for size in (2, 3):
            for rank in range(size):
                wanted = expected[rank::size]
                items, _ = self._walk(self._loader(rank=rank, size=size), _MOST_STEPS // size)
                self._expect(items == wanted, f"gives other items as rank {rank} of {size}")

    def _resume(self, expected: list[Any], states: list[Any]) -> None:
        with self._loader(3) as loader:
            for step, state in enumerate(states):
                loader.load_state_dict(json.loads(json.dumps(state)))
                self._expect(loader.state_dict() == state, f"changes the state of step {step}")
                items = map(_plain, islice(loader, _MOST_STEPS - step))
                rest, met = list(islice(items, _NEAR)), step + _NEAR
                # Back at a state of the unbroken run, the resume from that one covers the rest.
                if step % _WHOLE and met < len(expected) and loader.state_dict() == states[met]:
                    rest += expected[met:]
                else:
                    rest += items
                self._expect(rest == expected[step:], f"gives other items when resumed at {step}")

    def _accounts(self) -> None:
        graph = self._graph(4, 0)
        reader = Reader(start_of(graph, 0).positions[0])
        chunk = reader.read(10 * _MOST_STEPS)
        self._once(chunk)
        if graph.output.stream.streamed:
            return  # Its size is not known.
        copies = math.prod(s.config.copies or 1 for s in graph.stages if s.type_name == "repeat")
        opened = Fraction(int(chunk.opens.sum()), copies)
        taken = held = 0
        drawing = {stage.name for stage in graph.stages if isinstance(stage, Draws)}
        sizes = {source.name: source.stream.size or 0 for source in graph.sources}
        for snapshot, rest in reader.position.all_drawn():
            held += int(rest.opens.sum() + snapshot.state.get("carry", Chunk.empty()).opens.sum())
            if snapshot.revision.order.name in drawing:
                taken += snapshot.state["drawn"]
            if not snapshot.inputs:
                taken += snapshot.pass_ * sizes[snapshot.revision.order.name] + snapshot.given
        dropped = sum(samples for samples, _ in reader.position.drops().values())
        self._expect(
            taken == opened + dropped + held,
            f"reads {taken} samples, but gives {opened}, drops {dropped} and holds {held}",
        )

    def _graph(self, chunk: int, workers: int) -> Graph:
        graph = build({**self.spec, "runner": {"workers": workers, "uneven": "keep"}})
        graph.chunk = chunk
        graph.open()
        return graph

    def _loader(
        self, chunk: int = 1 << 16, workers: int = 0, rank: int = 0, size: int = 1
    ) -> Loader:
        return Loader(self._graph(chunk, workers), rank, size)

    @staticmethod
    def _walk(loader: Loader, steps: int = _MOST_STEPS) -> tuple[list[Any], list[Any]]:
        with loader:
            items, states = [], [loader.state_dict()]
            for item in islice(loader, steps):
                items.append(_plain(item))
                states.append(loader.state_dict())
        return items, states

    def _expect(self, holds: bool, fault: str) -> None:
        if not holds:
            raise AssertionError(f"{self.subject}: {fault}")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    # As text, so that NaN equals itself.
    return (str(value.dtype), repr(value.tolist())) if hasattr(value, "dtype") else repr(value)
