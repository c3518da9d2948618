"""`feedline validate`: check specs, with no data unless it is asked for."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from feedline.cli._checking import Request, Result, check_fragment, check_spec
from feedline.cli._findings import Findings
from feedline.cli._shared import Key
from feedline.cli._showing import as_yaml
from feedline.errors import Diagnostic, Location
from feedline.spec.config_tree import SUFFIXES
from feedline.spec.fragment import holds_key, is_fragment, is_part
from feedline.util.words import printable


class Format(StrEnum):
    text = "text"
    json = "json"
    github = "github"


def command(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH|OVERRIDE",
            help="Specs, or folders to search for them; and Hydra overrides, applied to each.",
        ),
    ],
    data: Annotated[
        bool, typer.Option("--data", help="Also check files, fields, lengths and `expect`.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    show: Annotated[
        bool, typer.Option("--show", help="Print each resolved spec. Findings go to stderr.")
    ] = False,
    format: Annotated[Format, typer.Option(help="How to report.")] = Format.text,
    output: Annotated[
        str | None, typer.Option(metavar="NAME", help="Check only this stage as the output.")
    ] = None,
    key: Key = None,
) -> None:
    """Check specs, and report every fault. Opens no data without --data."""
    overrides = tuple(each for each in arguments if _is_override(each))
    paths = [each for each in arguments if each not in overrides]
    if not paths:
        raise typer.BadParameter("name a spec or a folder, as well as overrides")
    whole: dict[str, bool] = {}
    results = []
    for path in map(os.path.expanduser, paths):
        if not Path(path).is_dir():
            whole[os.path.normpath(path)] = key is not None or not _is_part_only(path)
        else:
            found = dict(_search(path, key))
            whole |= {file: is_spec for file, is_spec in found.items() if file not in whole}
            # A check that passes because it found nothing to check is worse than none.
            results += [] if found else [_no_specs(path)]
    request = Request(overrides, output, key, data, show, alone=len(whole) == 1)
    results += [
        check_spec(file, request) if is_spec else check_fragment(file)
        for file, is_spec in whole.items()
    ]
    findings = Findings(results, strict)
    if format is Format.json:
        print(findings.json(show))
    else:
        for result in results if show else ():
            if result.resolved is not None:
                header = f"--- # {printable(result.file)}\n" * (len(results) > 1)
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


def _search(folder: str, key: str | None) -> Iterator[tuple[str, bool]]:
    """Yield a folder's specs and fragments, each with whether it is a whole spec."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not _is_foreign(Path(parent, name)))
        for name in sorted(names):
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                file = os.path.normpath(Path(parent, name))
                if holds_key(file, key) if key else not is_fragment(file):
                    yield file, True
                elif is_part(file):
                    yield file, False


def _is_foreign(folder: Path) -> bool:
    """Hidden folders hold Hydra's records of past runs, and environments hold others' files."""
    hidden = folder.name.startswith(".") or folder.name in ("node_modules", "site-packages")
    return hidden or os.path.lexists(folder / "pyvenv.cfg")


def _no_specs(folder: str) -> Result:
    help = 'a spec is a .yaml file with "stages:" at its top; for one under a key, pass --key'
    found = Diagnostic("no-specs", "the folder holds no spec", help, location=Location(folder))
    return Result(folder, "spec", [found])
