"""Render what validation found: for people, for programs, and as GitHub annotations."""

from __future__ import annotations

import json
import os
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from feedline.cli._checking import Result
from feedline.errors import Diagnostic
from feedline.spec.tree import dotted
from feedline.util.words import plural, printable

JSON_VERSION = 1


class Findings:
    """The results of all files. A fault in a file that several specs share counts once."""

    def __init__(self, results: Sequence[Result], strict: bool) -> None:
        self.results = results
        merged: dict[Hashable, tuple[Diagnostic, list[Result]]] = {}
        # Specs first: they know more of a fault in a fragment than the fragment does.
        for result in sorted(results, key=lambda result: result.kind != "spec"):
            for each in sorted(result.diagnostics, key=_place):
                same = result.identities.get(each) or (each.code, each.message, each.location)
                key = same if each.location else (same, result.file)
                _, runs = merged.setdefault(key, (each, []))
                runs += [result] * (result.kind == "spec")
        self.found = list(merged.values())
        self.specs = len({each.file for each in results if each.kind == "spec"})
        self.choices = sum(bool(each.choices) for each in results)
        self.errors = sum(each.severity == "error" for each, _ in self.found)
        self.warnings = len(self.found) - self.errors
        self.ok = not self.errors and not (strict and self.warnings)

    def summary(self) -> str:
        fragments = sum(result.kind == "fragment" for result in self.results)
        checked = [plural(self.specs, "spec"), plural(self.choices, "choice")]
        checked += [plural(fragments, "fragment")] * bool(fragments)
        counts = {"error": self.errors, "warning": self.warnings}
        found = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
        strict = "" if self.ok or self.errors else ", which --strict does not allow"
        text = (
            f"Checked {', '.join(checked[:-1])} and {checked[-1]}: {found or 'no faults'}{strict}."
        )
        partly = " Wiring and data are checked only through a whole spec that uses a fragment."
        return text + partly * (fragments > 0 and not self.specs)

    def text(self) -> str:
        blocks = []
        for each, runs in self.found:
            at = each.location
            if at is not None:
                at = replace(at, file=at.file and printable(at.file), text=printable(at.text))
            message, help = printable(each.message), printable(each.help)
            block = str(replace(each, message=message, help=help, location=at))
            if note := self._note(each, runs):
                block += f"\n  note: {printable(note)}"
            blocks.append(block)
        return "\n\n".join([*blocks, self.summary()])

    def json(self, show: bool) -> str:
        files = [
            {
                "file": each.file,
                "kind": each.kind.replace("folder", "spec"),
                "outputs": each.outputs,
            }
            | ({"choices": each.choices} if each.choices else {})
            | ({"resolved": each.resolved} if show else {})
            for each in self.results
        ]
        report = {
            "version": JSON_VERSION,
            "ok": self.ok,
            "errors": self.errors,
            "warnings": self.warnings,
            "specs": self.specs,
            "choices": self.choices,
            "files": files,
            "diagnostics": [_record(each, runs) for each, runs in self.found],
        }
        # A spec may hold .inf or .nan, which JSON has no numbers for.
        report = json.loads(json.dumps(report, default=str), parse_constant=str)
        return json.dumps(report, indent=2)

    def github(self) -> str:
        lines = []
        for each, runs in self.found:
            at, text = each.location, [each.message]
            keys: dict[str, object] = {}
            if at is not None and at.file is not None:
                keys = {"file": _in_workspace(at.file), "line": at.line, "col": at.column}
                keys["endColumn"] = at.column + at.width - 1
            elif runs:
                keys["file"] = _in_workspace(runs[0].file)
                text[0] = f"{at or dotted(each.path)}: {each.message}"
            keys["title"] = f"feedline: {each.code}"
            text += [f"help: {each.help}"] * bool(each.help)
            text += [f"note: {note}"] if (note := self._note(each, runs)) else []
            properties = ",".join(
                f"{key}={_command(str(value)).replace(':', '%3A').replace(',', '%2C')}"
                for key, value in keys.items()
            )
            lines.append(f"::{each.severity} {properties}::{'%0A'.join(map(_command, text))}")
        return "\n".join([*lines, self.summary()])

    def _note(self, found: Diagnostic, runs: list[Result]) -> str:
        """Name the specs and the choices that lead to a fault, where its place does not."""
        file, specs = found.location.file if found.location else None, _specs(runs)
        obvious = len(specs) == 1 and _same(file, specs[0])
        several = len({each.file for each in self.results}) > 1
        notes = [f"in {_some(specs)}"] if several and specs and not obvious else []
        choices = [run.choices for run in runs]
        if runs and all(choices):
            shared = [each for each in choices[0] if all(each in other for other in choices)]
            if shared or len(runs) < sum(each.file in specs for each in self.results):
                listed = [" ".join(each) for each in ([shared] if shared else choices)]
                notes.append(f"with {_some(list(dict.fromkeys(listed)))}")
        return ", ".join(notes)


def _specs(runs: list[Result]) -> list[str]:
    return list(dict.fromkeys(run.file for run in runs))


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _same(file: str | None, other: str) -> bool:
    return file is not None and Path(file).resolve() == Path(other).resolve()


def _place(found: Diagnostic) -> tuple[str, int, int]:
    at = found.location
    return (at.file, at.line, at.column) if at and at.file else ("", 0, 0)


def _record(found: Diagnostic, runs: list[Result]) -> dict[str, Any]:
    at = found.location
    placed = at if at and at.file is not None else None
    return {
        "severity": found.severity,
        "code": found.code,
        "message": found.message,
        "help": found.help,
        "key": dotted(found.path),
        "file": placed and placed.file,
        "line": placed and placed.line,
        "column": placed and placed.column,
        "override": at.text if at and not placed else None,
        "specs": _specs(runs),
        "choices": [run.choices for run in runs] if all(run.choices for run in runs) else [],
    }


def _command(text: str) -> str:
    return printable(text).replace("%", "%25")


def _in_workspace(file: str) -> str:
    """GitHub finds a file only by its path from the top of the repository."""
    path, top = Path(file).resolve(), Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    return path.relative_to(top).as_posix() if path.is_relative_to(top) else file
