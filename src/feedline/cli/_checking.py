"""Check one file: a spec under each of its choices, or a fragment by itself."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from feedline.builder import Blueprint
from feedline.cli._showing import literal, without_secrets
from feedline.errors import Diagnostic, SpecError
from feedline.reports.validation import examine
from feedline.spec.document import Document
from feedline.spec.fragment import read_fragment
from feedline.spec.memo import remembering
from feedline.spec.read import Piped, read
from feedline.spec.source import Source
from feedline.spec.variants import Choices, all_choices, sweeps


@dataclass(frozen=True)
class Request:
    overrides: tuple[str, ...] = ()
    output: str | None = None
    key: str | None = None
    data: bool = False
    show: bool = False
    ignore: tuple[str, ...] = ()
    world_size: int | None = None
    multirun: bool = False
    all_choices: bool = False
    alone: bool = True
    """Whether no other spec is checked in this run."""


class Run(NamedTuple):
    overrides: Choices
    choices: Choices
    """Those of the overrides that tell this run from the spec's others."""
    whole: bool = True
    """False for a file that others include, and so may complete."""


@dataclass
class Result:
    file: str
    kind: Literal["spec", "fragment", "folder"]
    diagnostics: list[Diagnostic]
    outputs: list[str] = field(default_factory=list)
    resolved: dict[str, Any] | None = None
    choices: Choices = ()
    identities: dict[Diagnostic, Hashable] = field(default_factory=dict)
    """For each diagnostic, if the spec could be read, what its repeats share."""


def check_spec(file: str, request: Request, tried: set[tuple[Path, str]]) -> list[Result]:
    try:
        runs = list(_runs(file, request, tried))
    except SpecError as error:
        return [Result(file, "spec", list(error.diagnostics))]
    found = _check_runs(file, [run for run in runs if run.whole], request)
    return found + _check_bases(file, [run for run in runs if not run.whole], request)


def check_base(file: str, request: Request) -> list[Result]:
    """Check a config that others include. A program may start from it too."""
    return _check_bases(file, [Run(request.overrides, (), False)], request)


def _check_bases(file: str, runs: Sequence[Run], request: Request) -> list[Result]:
    """Keep the faults that are not for lack of something, since including files may hide them."""
    results = _check_runs(file, runs, replace(request, data=False, show=False, alone=False))
    sure = (replace(each, diagnostics=[*filter(_is_sure, each.identities)]) for each in results)
    return [each for each in sure if each.diagnostics]


def _is_sure(found: Diagnostic) -> bool:
    """Whether a fault in a part of a spec is one whatever that part is composed with."""
    return (
        found.path[:1] in (("stages",), ("runner",), ("expect",))
        and len(found.path) > 1
        and (
            found.code == "unknown-option"
            or (found.code == "bad-value" and not found.on_key)
            # Any other type may come from the plugins of the spec that uses this part.
            or (found.code == "unknown-type" and found.help.startswith("did you mean"))
        )
    )


def _check_runs(file: str, runs: Sequence[Run], request: Request) -> list[Result]:
    results: dict[Run, Result] = {}
    apart: dict[str, list[Run]] = {}
    alone = request.alone and len(runs) == 1
    for run in runs:
        document = _read(file, run, request)
        if isinstance(document, Result):
            results[run] = document
        elif not alone and (request.data or document.data.get("plugins")):
            # Modules that one spec imports must not stand in for those that the next one names.
            apart.setdefault(str(document.data.get("plugins")), []).append(run)
        else:
            results[run] = _check(file, document, request)
    for group in apart.values():
        results.update(zip(group, _in_a_process(file, group, request), strict=True))
    shown = {run: tuple(Source(None, each).shown(0) for each in run.choices) for run in runs}
    return [replace(results[run], choices=choices) for run, choices in shown.items()]


def check_fragment(file: str) -> Result:
    """Report what is wrong in a part of a spec whatever it is composed with."""
    try:
        document = read_fragment(Path(file))
    except SpecError as error:
        return Result(file, "fragment", list(error.diagnostics))
    found = [each for each in document.diagnostics if each.code != "missing-value"]
    found += filter(_is_sure, Blueprint(document).diagnostics)
    return Result(file, "fragment", found)


def _runs(file: str, request: Request, tried: set[tuple[Path, str]]) -> Iterator[Run]:
    given = request.overrides
    before = set(tried)
    for overrides, swept in sweeps(file, given) if request.multirun else [(given, ())]:
        varied, own = request.all_choices and not isinstance(file, Piped), set(before)
        found = all_choices(file, overrides, request.key, own) if varied else {(): True}
        for chosen, whole in found.items():
            yield Run((*chosen, *overrides), (*swept, *chosen), whole)
        tried |= own


def _read(file: str, run: Run, request: Request) -> Document | Result:
    try:
        return read(file, run.overrides, key=request.key, offline=not request.data)
    except SpecError as error:
        return Result(file, "spec", list(error.diagnostics))


def _in_a_process(file: str, runs: Sequence[Run], request: Request) -> list[Result]:
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    with ProcessPoolExecutor(1) as pool:
        try:
            return pool.submit(_check_all, file, runs, request).result()
        except BrokenExecutor:
            message = "the process that checked this spec died"
            help = "validate it alone; the code that it names may crash, or run out of memory"
            found = Diagnostic("bad-plugin", message, help, ("plugins",), True)
            document = _read(file, runs[0], request)
            found = document.located(found) if isinstance(document, Document) else found
            return [Result(file, "spec", [found])] * len(runs)


def _check_all(file: str, runs: Sequence[Run], request: Request) -> list[Result]:
    with remembering():
        documents = (_read(file, run, request) for run in runs)
        return [_check(file, d, request) if isinstance(d, Document) else d for d in documents]


def _check(file: str, document: Document, request: Request) -> Result:
    # What a plugin prints must not end up in a report that a program reads.
    with redirect_stdout(sys.stderr):
        blueprint = Blueprint(document, request.ignore)
        outputs = examine(blueprint, request.output, request.data, request.world_size)
    shown = without_secrets(blueprint) if request.show else None
    resolved = all(each.code in ("unused-var", "hydra-differs") for each in document.diagnostics)
    shown = literal(shown) if shown and resolved else shown
    found = blueprint.diagnostics
    identities = {each: document.identity(each) for each in found}
    return Result(file, "spec", found, outputs, shown, identities=identities)
