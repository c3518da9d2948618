"""The errors that Feedline raises, and the located findings that a `SpecError` carries."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Location:
    """Where a key or value was written: in a file, or in an override (`file` is None)."""

    file: str | None
    line: int = 1
    column: int = 1
    width: int = 1
    text: str = ""
    """The line of the file, or the whole override."""

    def __str__(self) -> str:
        if self.file is None:
            return f'override "{self.text}"'
        return f"{self.file}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Diagnostic:
    """One error or warning about a spec.

    It has a stable `code`, a `message`, a `help` text, and a `severity` of "error" or "warning".
    `path` is the key that it is about, and `location` is where that key was written.
    """

    code: str
    message: str
    help: str = ""
    path: KeyPath = ()
    on_key: bool = False
    """Whether the key itself is at fault, rather than its value."""
    severity: Literal["error", "warning"] = "error"
    location: Location | None = None
    part: tuple[str, int, int] | None = None
    """The value's text, and the start and end of the characters in it that are at fault."""

    def __str__(self) -> str:
        at = self.location
        where = str(at) if at else ".".join(map(str, self.path)) or "spec"
        lines = [f"{where}: {self.severity}[{self.code}] {self.message}"]
        if at and at.file is not None and at.text:
            lines.append(f"{at.line:>5} | {at.text}")
            lines.append(f"{'':>5} | {' ' * (at.column - 1)}{'^' * max(at.width, 1)}")
        if self.help:
            lines.append(f"  help: {self.help}")
        return "\n".join(lines)


Warnings = dict[tuple[str, str], Diagnostic]
"""By stage and code."""


class FeedlineError(Exception):
    """The base class of errors in a spec, in data or in a saved state."""


class SpecError(FeedlineError):
    """The spec is wrong. `diagnostics` holds a `Diagnostic` for each problem."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


class DataError(FeedlineError):
    """A file or a sample is missing, damaged, or not what the spec says.

    `where` names the file and row, and `stage` the stage, where those are known. `transient` says
    that the cause is outside the data, as with a server that fails, so another try may work.
    """

    def __init__(self, *args: object, where: str = "", stage: str = "", transient: bool = False):
        super().__init__(*args)
        self.where, self.stage, self.transient = where, stage, transient

    def reworded(self, message: str) -> DataError:
        """Return the same error, with its fields and its cause, in other words."""
        other = DataError(message, where=self.where, stage=self.stage, transient=self.transient)
        other.__cause__ = self.__cause__
        return other

    def at(self, where: str, stage: str) -> DataError:
        """Return this error with its place, unless it has one already."""
        if self.where:
            return self
        other = self.reworded(str(self) if str(self).startswith(where) else f"{where}: {self}")
        other.where, other.stage = where, stage
        return other


class StateError(FeedlineError):
    """A saved state is damaged, or belongs to other data or another order."""


class FeedlineWarning(UserWarning):
    """The spec works, but probably not as meant."""


def suggest(word: object, choices: Iterable[str], noun: str) -> str:
    """Return help such as `did you mean "window"? Options: input, window`."""
    names = sorted(choices)
    word = str(word)
    close = (
        [name for name in names if name.lower() == word.lower()]
        or difflib.get_close_matches(word, names, n=1)
        or [name for name in names if name in word.lower().split("_")]  # size, for batch_size
    )
    listed = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    return (f'did you mean "{close[0]}"? ' if close else "") + f"{noun}: {listed or 'none'}"
