"""A spec as plain data, together with where its parts came from."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from feedline.errors import Diagnostic, KeyPath, Location


@dataclass(frozen=True)
class Document:
    """A composed, overridden and resolved spec that has not been validated yet."""

    data: dict[str, Any]
    folder: Path
    """The default `root`: the primary file's folder, or the launch folder."""
    launch: Path
    """Where the program was started, which is where paths typed in overrides start."""
    locate: Callable[[KeyPath, bool], Location | None] = lambda path, on_key: None
    """Where the value (or the key) at a path, or else its nearest parent, was written."""
    diagnostics: tuple[Diagnostic, ...] = ()
    """Findings that did not stop the reading, such as duplicate keys."""
    overridden: Callable[[KeyPath], bool] = lambda path: False
    """Whether the value at a path, or the start of an interpolated text, is from an override."""
    templates: Mapping[str, str] = field(default_factory=dict)
    """For each stage that `each` wrote out, the name that it has in the spec."""

    def located(self, found: Diagnostic) -> Diagnostic:
        if found.location is not None:
            return found
        at = self.locate(found.path, found.on_key)
        if at and at.file and found.part:
            text, start, end = found.part
            if (first := at.text.find(text, at.column - 1)) >= 0:
                at = replace(at, column=first + start + 1, width=max(end - start, 1))
        return replace(found, location=at)

    def identity(self, found: Diagnostic) -> Hashable:
        """Return what is equal for repeats of a finding, as when one line gives many stages."""
        path = found.path
        message, name = found.message, str(found.path[1]) if found.path[1:] else ""
        if found.path[:1] == ("stages",) and name in self.templates and found.severity == "error":
            message = message.replace(f'stage "{name}"', f'stage "{self.templates[name]}"')
            message = re.sub(r'(?<=weights)\.[^"]*', "", message)
            message = self.templates[name] if found.code == "unknown-input" else message
            path = ("stages", self.templates[name], *path[2:])
        return found.code, message, found.location or path
