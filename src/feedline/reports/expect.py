"""Hold the figures of a plan to the bounds under a spec's `expect`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce
from operator import getitem
from typing import TYPE_CHECKING, Any

from feedline.builder import Blueprint, Graph
from feedline.errors import Diagnostic, suggest
from feedline.spec.model import Bounds, Expect, ExpectedSource, Options
from feedline.spec.tree import dotted

if TYPE_CHECKING:
    from feedline.reports.figures import Figures


def expectation(graph: Graph) -> Expect | None:
    """Return the spec's `expect`, if it is about this output.

    It is about the default output. With no default, it is about each output that reads any of the
    sources that it names.
    """
    blueprint, expect = graph.blueprint, graph.blueprint.spec.expect
    if expect is None:
        return None
    if blueprint.spec.output is not None or len(blueprint.sinks) == 1:
        return expect if blueprint.choose(None) == graph.output.name else None
    named = expect.sources.keys() & {name for name, wires in blueprint.wires.items() if not wires}
    return expect if not named or named & {each.name for each in graph.sources} else None


def faults(blueprint: Blueprint, graphs: Iterable[Graph]) -> Iterator[Diagnostic]:
    """Yield what is wrong with the spec's `expect` whatever the data is, unlocated."""
    for path, bounds in _bounds(blueprint.spec.expect, ()):
        if bounds.min is not None and bounds.max is not None and bounds.min > bounds.max:
            least, most = _number(bounds.min, 15), _number(bounds.max, 15)
            message = f"{dotted(path)} can never be both at least {least} and at most {most}"
            help = 'swap "min" and "max", or change one of them'
            yield Diagnostic("bad-value", message, help, ("expect", *path, "min"))
    for graph in graphs:
        yield from _lacking_steps(graph)


def _lacking_steps(graph: Graph) -> list[Diagnostic]:
    expect = expectation(graph)
    if expect is None or expect.steps is not None or not graph.output.stream.endless:
        return []
    message = f'expect needs "steps", because the output "{graph.output.name}" is endless'
    help = "say how many steps to plan, such as steps: 10000"
    return [Diagnostic("missing-option", message, help, ("expect", "steps"))]


def check(graph: Graph) -> list[Diagnostic]:
    """Plan an open graph as far as its `expect` says, and return what breaks that, unlocated."""
    from feedline.reports.figures import figures_of  # Here, so that `validate` starts quickly.

    if (expect := expectation(graph)) is None:
        return []
    if lacking := _lacking_steps(graph):
        return lacking
    return broken(expect, figures_of(graph, steps=expect.steps), graph.left_out)


def broken(expect: Expect, figures: Figures, left_out: Iterable[str] = ()) -> list[Diagnostic]:
    nothing = dict.fromkeys(ExpectedSource.model_fields, 0)
    figures = {**figures, "sources": dict.fromkeys(left_out, nothing) | figures["sources"]}
    found = []
    for name in expect.sources:
        if name not in figures["sources"]:
            message = f'expect names "{name}", which is not a source of "{figures["output"]}"'
            help = suggest(name, figures["sources"], "Sources")
            key = ("expect", "sources", name)
            found.append(Diagnostic("unknown-source", message, help, key, True))
    for path, bounds in _bounds(expect, ()):
        if path[0] != "sources" or path[1] in figures["sources"]:
            found += _judge(path, bounds, figures)
    return found


def _bounds(wanted: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Bounds]]:
    if isinstance(wanted, Bounds):
        yield path, wanted
    elif isinstance(wanted, Options | dict):
        for key, each in dict(wanted).items():
            yield from _bounds(each, (*path, key))


def _judge(path: tuple[str, ...], bounds: Bounds, figures: Figures) -> Iterator[Diagnostic]:
    name, size = dotted(path), figures["world_size"]
    value: Any = reduce(getitem, path, figures)
    if value is None:
        message = f"expect bounds {name}, which cannot be known without reading the samples"
        help = "a cache stage makes computed lengths known to the plan; or take this bound out"
        yield Diagnostic("expect-unknown", message, help, ("expect", *path), True)
        return
    for side, limit, word in ("min", bounds.min, "least"), ("max", bounds.max, "most"):
        if limit is not None and (value < limit if side == "min" else value > limit):
            # Never rounded so far that it looks like the bound.
            shown = _number(value, 4) if _number(value, 4) != _number(limit, 4) else repr(value)
            message = f"{name} is {shown}, but is expected to be at {word} {_number(limit, 15)}"
            help = (
                f"that is over {figures['steps']:,} steps on {size} rank{'s' * (size > 1)}. "
                "Change the stages, or the bound if this is meant"
            )
            yield Diagnostic("expect-broken", message, help, ("expect", *path, side))


def _number(value: float, digits: int) -> str:
    return f"{int(value):,}" if value == int(value) else f"{value:.{digits}g}"
