"""The examples in a page of the manual."""

import re
import shlex
from dataclasses import dataclass

from support.recipes import REPO

PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted((REPO / "docs").rglob("*.md"))]
FENCE = re.compile(r"(?ms)^( *)```(\w*)\n(.*?)^\1```$")


@dataclass(frozen=True)
class Block:
    language: str
    line: int
    text: str

    @property
    def code(self):
        """The text, moved down so that a traceback's line numbers are those of the page."""
        return "\n" * self.line + self.text


def blocks(page, *languages):
    text = page.read_text("utf-8")
    return [
        Block(match[2], text.count("\n", 0, match.start()) + 1, dedent(match[3], match[1]))
        for match in FENCE.finditer(text)
        if match[2] in languages
    ]


def dedent(text, indent):
    return re.sub(f"(?m)^{indent}", "", text)


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def specs(page):
    # The files of a Hydra tree are tested together.
    whole = (block for block in blocks(page, "yaml") if not block.text.startswith("# configs/"))
    return [block for block in whole if re.search(r"(?m)^stages:", block.text)]


def commands(page, program, inline=True):
    """Return the words after `program`, for each of its commands in a page."""
    found = blocks(page, "sh", "bash", "console", "text", "yaml", "")
    lines = [line for block in found for line in block.text.replace("\\\n", " ").splitlines()]
    if inline:
        lines += [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", prose(page))]
    start = re.compile(rf"(?:^ *|\$ |run: |&& )(?:\w+=\S+ )*(?:\S*/bin/)?{program} +([^|&]*)")
    return [shlex.split(rest, comments=True) for line in lines for rest in start.findall(line)]
