"""What the parsers of tables give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MOST_FIELDS = 100_000


class Doubt(NamedTuple):
    """A guess about a file that may have cost a row or changed a value, for a warning."""

    code: str
    message: str
    help: str


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a file."""

    count: int = 0
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The fields that were asked for, in any form that `IndexWriter.add` takes."""
    names: Sequence[str] = ()
    """All the fields that were seen."""
    bad: Sequence[tuple[int, str, str]] = ()
    """For each row that was left out: the good rows here before it, its place, and the cause."""
    block: bool = False
    """Whether a row group starts here."""
    doubts: Sequence[Doubt] = ()
    lines: Callable[[], list[int]] = list
    """In a CSV file, gives the line on which each row starts."""
