"""Find every fault in one spec."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from feedline.builder import Blueprint, Graph, assemble
from feedline.builder.blueprint import crashed
from feedline.builder.graph import open_stage
from feedline.builder.jobs import run_jobs
from feedline.builder.lints import lints
from feedline.contract.hooks import jobs_of
from feedline.contract.stage import Stage
from feedline.errors import DataError, Diagnostic, SpecError
from feedline.reports import expect
from feedline.spec.read import SpecLike, read
from feedline.spec.source import mask


def validate(
    spec: SpecLike, overrides: Sequence[str] = (), *, output: str | None = None, data: bool = False
) -> list[Diagnostic]:
    """Return a spec's errors and warnings, as `feedline validate` finds them.

    All outputs are checked, unless one is named. No data is opened without `data`.
    """
    try:
        blueprint = Blueprint(read(spec, overrides, offline=not data))
    except SpecError as error:
        return list(error.diagnostics)
    examine(blueprint, output, data)
    return blueprint.diagnostics


def examine(
    blueprint: Blueprint, output: str | None, data: bool, world_size: int | None = None
) -> list[str]:
    """Add the faults of the outputs to the blueprint's diagnostics, and return their names."""
    outputs = blueprint.outputs
    if output is not None and blueprint.spec.stages:
        outputs = []
        try:
            outputs = [blueprint.choose(output)]
        except SpecError as error:
            blueprint.report(error.diagnostics)
    graphs = {name: graph for name in outputs if (graph := assemble(blueprint, name))}
    if not blueprint.errors:
        if output is None:
            blueprint.report(lints(blueprint, graphs))
        blueprint.report(expect.faults(blueprint, graphs.values()))
    if data and not blueprint.errors:
        for graph in graphs.values():
            graph.run_on(world_size)
            with closing(graph):
                _check_data(graph)
    return outputs


def _check_data(graph: Graph) -> None:
    from feedline.reports.figures import figures_of
    from feedline.reports.first_rows import look_at_first_rows

    blueprint = graph.blueprint
    if not _attempt(graph, graph.open):
        # Opening stops at the first fault, and the other sources may have their own.
        for source in graph.sources:
            if source.rows is None:
                _attempt(graph, partial(_open, source))
        return
    if expect.expectation(graph):
        _attempt(graph, lambda: blueprint.report(expect.check(graph)))
    else:
        _attempt(graph, lambda: figures_of(graph, steps=1))
    look_at_first_rows(graph)


def _open(source: Stage) -> None:
    try:
        run_jobs(jobs_of(source))
        open_stage(source)
    except DataError as error:
        raise error.at(str(source), source.name) from None


def _attempt(graph: Graph, work: Callable[[], object]) -> bool:
    """Do some work on the data. Report what goes wrong, at the stage that it is about."""
    try:
        work()
    except SpecError as error:
        graph.blueprint.report(error.diagnostics)
    except (DataError, OSError) as error:
        message, *help = (line.strip() for line in mask(str(error)).split("\n  "))
        named = error.stage if isinstance(error, DataError) else ""
        stage = next((each for each in graph.stages if each.name == named), graph.output)
        option = ["path"] if "path" in stage.Config.model_fields else []
        path = ("stages", stage.name, *option)
        graph.blueprint.report([Diagnostic("bad-data", message, " ".join(help), path, not option)])
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        modules = {frame.f_globals.get("__name__", "") for frame, _ in frames}
        plugins = {module for module in modules if not module.startswith("feedline.")}
        if not (blamed := [each for each in graph.stages if type(each).__module__ in plugins]):
            raise
        graph.blueprint.report([crashed(blamed[0].name, type(blamed[0]), error)])
    else:
        return True
    return False
