"""What every format's reader of blocks is asked, and what it gives."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.data.fields import Fields
from feedline.data.offsets import Ints
from feedline.formats.tables.rows import Rows
from feedline.storage.passing import Passing


@dataclass(frozen=True)
class Section:
    """A stretch of a file's bytes that can be read without what comes before it."""

    index: int
    start: int
    stop: int
    first_row: int
    by_line: bool
    """Whether it can also be entered at any byte."""


@dataclass(frozen=True)
class Request:
    file: Passing
    section: Section
    size: int
    """A block ends at the first row border at or after so many bytes of content."""
    fields: Collection[str] | None
    types: Fields | None
    """The fields of the stream's first block; None while that is being read."""
    bookmark: Any = None
    span: tuple[int, int] | None = None


@dataclass(frozen=True)
class Cut:
    """A block as it was parsed, with the types that its own values suggest."""

    parts: Sequence[Rows]
    first: int
    digest: str
    next: Any
    reached: int
    starts: Ints | None = None
    data: bytes = b""
    """What the columns that are `InFile` point into."""


def digest_of(pieces: Iterable[Any]) -> str:
    found = hashlib.sha256()
    for piece in pieces:
        found.update(piece)
    return found.hexdigest()[:16]
