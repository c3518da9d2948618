"""The two ways to choose a config: in a defaults list, and on the command line."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from feedline.spec.source import Mark
from feedline.spec.tree import Fault


@dataclass(eq=False)
class Unchosen(Fault):
    """A group's choice is `???`."""

    group: str = ""


@dataclass(frozen=True)
class Entry:
    """One item of a defaults list: a config's name, or a group with its choice."""

    name: str
    at: Mark | None
    package: str | None = None
    is_group: bool = False
    options: str | list[str] | None = None
    optional: bool = False
    override: bool = False

    def configs(self) -> list[str]:
        if not self.is_group:
            return [] if self.name == "_self_" else [self.name]
        options = [self.options] if isinstance(self.options, str) else self.options or []
        return [f"{self.name}/{option}" for option in options]


@dataclass(frozen=True)
class Override:
    sign: str
    key: str
    text: str | None
    """What follows the `=`, if there is one."""
    value: Any
    at: Mark

    def options(self) -> str | list[str] | None:
        """The value as a choice from a config group."""
        if isinstance(self.value, list):
            return [str(option) for option in self.value]
        return self.value if isinstance(self.value, str | None) else str(self.text).strip()


def quoted(option: str) -> str:
    """Write an option as an override must have it, such as `'lr=3e-4'`."""
    return option if re.fullmatch(r"[\w./+-]+", option, re.ASCII) else repr(option)
