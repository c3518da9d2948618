"""Find every fault in one file."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from feedline.builder import Blueprint, Graph, assemble
from feedline.builder.blueprint import crashed
from feedline.builder.jobs import run_jobs
from feedline.builder.lints import lints
from feedline.cli._showing import literal, without_secrets
from feedline.contract.hooks import jobs_of
from feedline.contract.stage import Stage
from feedline.errors import DataError, Diagnostic, SpecError
from feedline.spec.document import Document
from feedline.spec.fragment import read_fragment
from feedline.spec.read import read
from feedline.spec.source import mask


@dataclass(frozen=True)
class Request:
    overrides: tuple[str, ...] = ()
    output: str | None = None
    key: str | None = None
    data: bool = False
    show: bool = False
    alone: bool = True
    """Whether no other spec is checked in this run."""


@dataclass
class Result:
    file: str
    kind: Literal["spec", "fragment"]
    diagnostics: list[Diagnostic]
    outputs: list[str] = field(default_factory=list)
    resolved: dict[str, Any] | None = None


def check_spec(file: str, request: Request) -> Result:
    try:
        document = read(file, request.overrides, key=request.key, offline=not request.data)
    except SpecError as error:
        return Result(file, "spec", list(error.diagnostics))
    if not request.alone and (request.data or document.data.get("plugins")):
        # Modules that one spec imports must not stand in for those that the next one names.
        from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

        with ProcessPoolExecutor(1) as pool:
            try:
                return pool.submit(check_spec, file, replace(request, alone=True)).result()
            except BrokenExecutor:
                message = "the process that checked this spec died"
                help = "validate it alone; the code that it names may crash, or run out of memory"
                found = Diagnostic("bad-plugin", message, help, ("plugins",), True)
                return Result(file, "spec", [document.located(found)])
    # What a plugin prints must not end up in a report that a program reads.
    with redirect_stdout(sys.stderr):
        return _check(file, document, request)


def check_fragment(file: str) -> Result:
    """Report what is wrong in a part of a spec whatever it is composed with."""
    try:
        document = read_fragment(Path(file))
    except SpecError as error:
        return Result(file, "fragment", list(error.diagnostics))
    found = [each for each in document.diagnostics if each.code != "missing-value"]
    found += [
        each
        for each in Blueprint(document).diagnostics
        if each.path[:1] in (("stages",), ("runner",), ("expect",)) and len(each.path) > 1
        if each.code == "unknown-option"
        or (each.code == "bad-value" and not each.on_key)
        # Any other type may come from the plugins of the spec that uses this part.
        or (each.code == "unknown-type" and each.help.startswith("did you mean"))
    ]
    return Result(file, "fragment", found)


def _check(file: str, document: Document, request: Request) -> Result:
    blueprint = Blueprint(document)
    outputs = blueprint.outputs
    if request.output is not None and blueprint.spec.stages:
        outputs = []
        try:
            outputs = [blueprint.choose(request.output)]
        except SpecError as error:
            blueprint.report(error.diagnostics)
    graphs = {name: graph for name in outputs if (graph := assemble(blueprint, name))}
    if not blueprint.errors:
        if request.output is None:
            blueprint.report(lints(blueprint, graphs))
        _check_expect(blueprint, graphs)
    if request.data and not blueprint.errors:
        for graph in graphs.values():
            with closing(graph):
                _check_data(graph)
    shown = without_secrets(blueprint) if request.show else None
    shown = literal(shown) if shown and not document.diagnostics else shown
    return Result(file, "spec", blueprint.diagnostics, outputs, shown)


def _check_expect(blueprint: Blueprint, graphs: dict[str, Graph]) -> None:
    if blueprint.spec.expect is not None and blueprint.spec.expect.steps is None:
        from feedline.reports import expect

        # With no steps to go by, an endless output is refused before anything is planned.
        for graph in graphs.values():
            blueprint.report(expect.check(graph) if graph.output.stream.endless else ())


def _check_data(graph: Graph) -> None:
    from feedline.cli._first_rows import look_at_first_rows
    from feedline.reports import expect
    from feedline.reports.figures import figures_of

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
        source.open()
        source.describe()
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
