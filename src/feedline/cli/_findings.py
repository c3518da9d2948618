"""Render what validation found: for people, for programs, and as GitHub annotations."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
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
        merged: dict[Any, tuple[Diagnostic, list[str]]] = {}
        # Specs first: they know more of a fault in a fragment than the fragment does.
        for result in sorted(results, key=lambda result: result.kind != "spec"):
            for each in sorted(result.diagnostics, key=_place):
                same = (each.code, each.message, each.location or result.file)
                files = merged.setdefault(same, (each, []))[1]
                files += [result.file] * (result.kind == "spec" and result.file not in files)
        self.found = list(merged.values())
        self.errors = sum(each.severity == "error" for each, _ in self.found)
        self.warnings = len(self.found) - self.errors
        self.ok = not self.errors and not (strict and self.warnings)

    def summary(self) -> str:
        kinds = [result.kind for result in self.results]
        checked = [
            plural(kinds.count(kind), kind) for kind in ("spec", "fragment") if kind in kinds
        ]
        counts = {"error": self.errors, "warning": self.warnings}
        found = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
        strict = "" if self.ok or self.errors else ", which --strict does not allow"
        text = f"Checked {' and '.join(checked)}: {found or 'no faults'}{strict}."
        partly = " Wiring and data are checked only through a whole spec that uses a fragment."
        return text + partly * ("spec" not in kinds)

    def text(self) -> str:
        blocks = []
        for each, specs in self.found:
            at = each.location
            if at is not None:
                at = replace(at, file=at.file and printable(at.file), text=printable(at.text))
            message, help = printable(each.message), printable(each.help)
            block = str(replace(each, message=message, help=help, location=at))
            if note := self._note(each, specs):
                block += f"\n  note: {printable(note)}"
            blocks.append(block)
        return "\n\n".join([*blocks, self.summary()])

    def json(self, show: bool) -> str:
        files = [
            {"file": each.file, "kind": each.kind, "outputs": each.outputs}
            | ({"resolved": each.resolved} if show else {})
            for each in self.results
        ]
        report = {
            "version": JSON_VERSION,
            "ok": self.ok,
            "errors": self.errors,
            "warnings": self.warnings,
            "files": files,
            "diagnostics": [_record(each, specs) for each, specs in self.found],
        }
        # A spec may hold .inf or .nan, which JSON has no numbers for.
        report = json.loads(json.dumps(report, default=str), parse_constant=str)
        return json.dumps(report, indent=2)

    def github(self) -> str:
        lines = []
        for each, specs in self.found:
            at, text = each.location, [each.message]
            keys: dict[str, object] = {}
            if at is not None and at.file is not None:
                keys = {"file": _in_workspace(at.file), "line": at.line, "col": at.column}
                keys["endColumn"] = at.column + at.width - 1
            elif specs:
                keys["file"] = _in_workspace(specs[0])
                text[0] = f"{at or dotted(each.path)}: {each.message}"
            keys["title"] = f"feedline: {each.code}"
            text += [f"help: {each.help}"] * bool(each.help)
            text += [f"note: {note}"] if (note := self._note(each, specs)) else []
            properties = ",".join(
                f"{key}={_command(str(value)).replace(':', '%3A').replace(',', '%2C')}"
                for key, value in keys.items()
            )
            lines.append(f"::{each.severity} {properties}::{'%0A'.join(map(_command, text))}")
        return "\n".join([*lines, self.summary()])

    def _note(self, found: Diagnostic, specs: list[str]) -> str:
        """Name the specs that a fault was reached from, where its place does not."""
        file = found.location.file if found.location else None
        if len(self.results) == 1 or not specs or (len(specs) == 1 and _same(file, specs[0])):
            return ""
        return f"in {', '.join(specs[:3])}" + f" and {len(specs) - 3} more" * (len(specs) > 3)


def _same(file: str | None, other: str) -> bool:
    return file is not None and Path(file).resolve() == Path(other).resolve()


def _place(found: Diagnostic) -> tuple[str, int, int]:
    at = found.location
    return (at.file, at.line, at.column) if at and at.file else ("", 0, 0)


def _record(found: Diagnostic, specs: list[str]) -> dict[str, Any]:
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
        "specs": specs,
    }


def _command(text: str) -> str:
    return printable(text).replace("%", "%25")


def _in_workspace(file: str) -> str:
    """GitHub finds a file only by its path from the top of the repository."""
    path, top = Path(file).resolve(), Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    return path.relative_to(top).as_posix() if path.is_relative_to(top) else file
