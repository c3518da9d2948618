"""What is known of a stage's output without planning any of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from feedline.data.chunk import Level
from feedline.data.fields import Fields


@dataclass(frozen=True)
class Stream:
    """The description that a stage gives of its output, before and after data is opened."""

    level: Level
    fields: Fields
    size: int | None = None
    """The number of items in one pass, where it is known without planning."""
    endless: bool = False
    unsized: bool = False
    """Whether only reading the data tells where it ends."""
    costly: bool = False
    """Whether planning reads or computes samples, and so should not run far ahead."""
    blocks: bool = False
    """Whether the order keeps to a few files at a time."""
    streamed: bool = False
    """Whether a source before it has `stream: true`."""
    ahead: int = 256
    """Where planning is costly: the most samples to plan at a time. Later stages keep to it."""
    lanes: int = 0
    """After a lanes stage, its count."""
    computes: bool = False
    """Whether planning runs code on each sample, which costs more than reading a stream."""

    @property
    def slow(self) -> bool:
        """Whether planning reads or computes samples, if only to find where they end."""
        return self.costly or self.unsized

    def computed(self) -> Stream:
        """Describe the same items after code that the plan must run on each."""
        return replace(self, costly=True, computes=True, ahead=min(self.ahead, Stream.ahead))


@dataclass(frozen=True)
class Layout:
    """How rows become a batch. Each stage from a source to the output may add to it."""

    width: int | None = None
    """The length of packed rows; None where rows are samples."""
    padded: bool = False
    """Whether packed rows may be shorter than `width`."""
    overlap: int = 0
    boundaries: Literal["rows", "flat"] | None = None
    multiple: int = 1
    """Length fields are padded to a multiple of this."""
    lengths: tuple[str, ...] = ()
    """The fields that were measured, and so vary in length."""
    aligned: tuple[str, ...] = ()
    """The fields that match the first of `lengths`, step for step."""
    single: str | None = None
    """A field with one value for the whole batch."""
    variable: tuple[str, ...] = ()
    """Computed fields to pad whatever their first values look like."""
    pad_values: Mapping[str, float] = field(default_factory=dict)
    pad_left: bool = False
    dtypes: Mapping[str, str] = field(default_factory=dict)
    labels: Literal["copy", "shift"] | None = None
    source_ids: bool = False
    function: Callable[[list[dict[str, Any]]], Any] | None = None
    """Makes the batch from a list of samples, in place of all the above."""
    pictures: tuple[str, ...] = ()
    """Decoded fields that are stacked where their shapes agree, and never padded unasked."""
    last_width: int | None = None
    """The length that packed rows have at the end of any schedule."""
    align: int = 1
    """Each document in a packed row is padded to a multiple of this."""
    carried: tuple[str, ...] = ()
    """Fields that hold a list for each packed row, with a value for each document."""
