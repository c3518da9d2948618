"""The text that values were written in, and how it is shown without its secrets."""

from __future__ import annotations

import re
from functools import cached_property
from typing import NamedTuple

from feedline.errors import Location

# Loose on purpose: a misspelt key is just the line that an error will show.
STORAGE_OPTIONS = re.compile(r"sto\w*[-_ ]?op\w*", re.IGNORECASE)
_SECRET_NAME = (
    r"secret|passw|credential|(?:api|access|account)[-_]?key|"
    r"(?:\b|(?:sas|session|auth|access|hf)_)token\b"
)
_SECRETS = [
    re.compile(r"://[^\s/:@]*:([^\s/]+)@"),
    re.compile(r"://[^\s?]{0,2000}\?(?=[^\s=]{0,200}=)([^\s\"']+)"),
    re.compile(
        rf"""(?:{_SECRET_NAME})[\w-]{{0,40}}["']?\s*[:=]\s*("[^"]*"|'[^']*'|[^\s,}}]+)""",
        re.IGNORECASE,
    ),
]
LINE_BREAK = re.compile("\r\n|[\n\r\x85\u2028\u2029]")


def _starred(text: str, start: int, end: int) -> str:
    return text[:start] + "*" * len(text[start:end]) + text[end:]


def mask(text: str) -> str:
    """Star out URL passwords, URL queries and values with a secret's name. Columns stay put."""
    for pattern in _SECRETS:
        for match in pattern.finditer(text):
            text = _starred(text, *match.span(1))
    return text


class Source:
    """A file's text, or one override (`file` is None)."""

    def __init__(self, file: str | None, text: str) -> None:
        self.file = file
        self.text = text
        self.parsed = False
        self.secrets: dict[int, set[Mark]] = {}

    @cached_property
    def lines(self) -> list[str]:
        return LINE_BREAK.split(self.text)

    def shown(self, line: int) -> str:
        if self.file is None:
            return self._shown_override()
        text = self.lines[line] if line < len(self.lines) else ""
        for at in self.secrets.get(line, ()):
            start = at.column if at.line == line else len(text) - len(text.lstrip())
            text = _starred(text, start, at.end_column if at.end_line == line else len(text))
        if not self.parsed and text:
            text = _starred(text, self._guess_secret_start(line), len(text))
        return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", mask(text))

    def _shown_override(self) -> str:
        key, equals, value = self.text.partition("=")
        if found := STORAGE_OPTIONS.search(key):
            return f"{key}=***" if equals else re.sub(r"[:\s].*", "***", key, flags=re.DOTALL)
        if found := STORAGE_OPTIONS.search(value):
            return mask(f"{key}={value[: found.end()]}") + ":***"
        return f"{mask(key)}=***" if self.secrets else mask(self.text)

    def _guess_secret_start(self, line: int) -> int:
        """Where storage options may start on a line of a file that does not parse."""
        text = self.lines[line]
        if found := STORAGE_OPTIONS.search(text):
            return found.end() + 1
        # The indentation may be the very fault, so anything since the last `type:` counts.
        for above in reversed(self.lines[: line + 1]):
            if STORAGE_OPTIONS.search(above):
                key = re.match(r"\s*([\w-]+: )?", text)
                return key.end() if key else 0
            if re.search(r"\btype:", above):
                break
        return len(text)


class Mark(NamedTuple):
    """A stretch of a source. Lines and columns count from 0."""

    source: Source
    line: int = 0
    column: int = 0
    end_line: int = 0
    end_column: int = 0

    def hide(self) -> None:
        for line in range(self.line, self.end_line + 1):
            self.source.secrets.setdefault(line, set()).add(self)

    def written(self) -> str:
        return self.source.lines[self.line][self.column : self.end_column]

    def location(self) -> Location:
        text = self.source.shown(self.line)
        if self.source.file is None:
            return Location(None, width=len(text), text=text)
        end = self.end_column if self.end_line == self.line else len(text.rstrip())
        width = max(end - self.column, 1)
        return Location(self.source.file, self.line + 1, self.column + 1, width, text)
