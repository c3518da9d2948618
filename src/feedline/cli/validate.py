"""`feedline validate`: check specs, with no data unless it is asked for."""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from feedline.builder.codes import refusal
from feedline.cli._checking import Request, Result, check_base, check_fragment, check_spec
from feedline.cli._findings import Findings
from feedline.cli._shared import Key, spec_named
from feedline.cli._showing import as_yaml
from feedline.errors import Diagnostic, Location
from feedline.spec.config_tree import walk
from feedline.spec.fragment import is_base, is_fragment, is_part, is_whole, spec_keys
from feedline.spec.memo import remembering
from feedline.util.words import printable


class Format(StrEnum):
    text = "text"
    json = "json"
    github = "github"


def command(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH|OVERRIDE...",
            help="Give specs, folders to search, or - for standard input. Hydra overrides apply "
            "to each spec.",
        ),
    ],
    data: Annotated[
        bool, typer.Option("--data", help="Also check files, fields, lengths and `expect`.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    show: Annotated[
        bool, typer.Option("--show", help="Print each resolved spec. Findings go to stderr.")
    ] = False,
    format: Annotated[Format, typer.Option(help="Choose the form of the report.")] = Format.text,
    output: Annotated[
        str | None, typer.Option(metavar="NAME", help="Check only this stage as the output.")
    ] = None,
    key: Key = None,
    all_choices: Annotated[
        bool,
        typer.Option(
            "--all-choices", help="Also check each choice of each config group, and each overlay."
        ),
    ] = False,
    multirun: Annotated[
        bool,
        typer.Option("--multirun", "-m", help="Check each run of a sweep, such as seed=1,2."),
    ] = False,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE", help="Do not give this warning. It may be repeated."),
    ] = None,
    world_size: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=2**20,
            help="With --data, check for this many ranks. The default is expect.world_size, or 1.",
        ),
    ] = None,
) -> None:
    """Check specs, and report every problem. It opens no data without --data."""
    overrides = tuple(each for each in arguments if _is_override(each))
    paths = [each for each in dict.fromkeys(arguments) if each not in overrides]
    if not paths:
        raise typer.BadParameter("name a spec or a folder, as well as overrides")
    codes = tuple(code.strip() for each in ignore or () for code in each.split(","))
    if refused := next(filter(None, map(refusal, codes)), None):
        raise typer.BadParameter("\n  help: ".join(refused), param_hint="--ignore")
    with remembering():
        whole, results = _files(paths, key)
        options = (output, key, data, show, codes, world_size, multirun, all_choices)
        request = Request(overrides, *options, alone=len(whole) == 1)
        tried: set[tuple[Path, str]] = set()
        for file, is_spec in whole.items():
            results += check_spec(file, request, tried) if is_spec else [check_fragment(file)]
            if key and not is_spec and is_base(Path(file).resolve()):
                results += check_base(file, request)
    results = _without_misfits(results)
    findings = Findings(results, strict)
    if format is Format.json:
        print(findings.json(show))
    else:
        for result in results if show else ():
            if result.resolved is not None:
                name = printable(" ".join([result.file, *result.choices]))
                header = f"--- # {name}\n" * (len(results) > 1)
                print(header + as_yaml(result.resolved), end="")
        report = findings.text() if format is Format.text else findings.github()
        print(report, file=sys.stderr if show else sys.stdout)
    raise typer.Exit(0 if findings.ok else 1)


def _is_override(argument: str) -> bool:
    """A path may hold = too, as the folders of a Hydra sweep do."""
    marked = "=" in argument or argument.startswith(("+", "~"))
    return marked and not argument.startswith("~/") and not os.path.lexists(argument)


def _is_part_only(file: str) -> bool:
    return is_part(file) and is_fragment(file)


def _files(paths: list[str], key: str | None) -> tuple[dict[str, bool], list[Result]]:
    """Return whether each file to check is a whole spec, and the folders that lack a spec."""
    whole: dict[str, bool] = {}
    folders: dict[str, dict[str, bool]] = {}
    for path in map(os.path.expanduser, paths):
        if path == "-":
            whole[spec_named(path)] = True
        elif not Path(path).is_dir():
            whole[os.path.normpath(path)] = key is not None or not _is_part_only(path)
        else:
            found = folders[path] = dict(_search(path, key))
            whole |= {file: is_spec for file, is_spec in found.items() if file not in whole}
    # A check that passes because it found nothing to check is worse than none.
    lacking = []
    for folder, found in folders.items():
        if not found or not any(whole.values()):
            keys = [each for file in walk(Path(folder)) for each in spec_keys(file)]
            if keys or key or not found:
                lacking.append(_no_specs(folder, key, keys))
    return whole, lacking


def _search(folder: str, key: str | None) -> Iterator[tuple[str, bool]]:
    """Yield a folder's specs and fragments, each with whether it is a whole spec."""
    for file in walk(Path(folder)):
        if (whole := is_whole(file, key)) or is_part(file):
            yield os.path.normpath(file), whole


def _no_specs(folder: str, key: str | None, keys: list[str]) -> Result:
    help = 'a spec is a .yaml file with "stages:" at its top; for one under a key, pass --key'
    if keys:
        nearest = (difflib.get_close_matches(key or "", keys, 1) or keys)[0]
        help = f'"stages" is under "{nearest}": pass --key {nearest}'
        help = help if nearest else '"stages" is at the top of a file: leave out --key'
    message = "the folder holds no spec" + f' under the key "{key}"' * bool(key)
    found = Diagnostic("no-specs", message, help, location=Location(folder))
    return Result(folder, "folder", [found])


def _without_misfits(results: list[Result]) -> list[Result]:
    """An overlay that overrides one spec's groups says nothing of a spec that lacks them."""

    def misfit(result: Result) -> bool:
        overlay = any(each.startswith("+") for each in result.choices)
        return overlay and any(each.code == "unused-group" for each in result.diagnostics)

    fitting = {result.choices for result in results if not misfit(result)}
    return [result for result in results if not (misfit(result) and result.choices in fitting)]
