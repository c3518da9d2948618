"""Some seconds of a recording or a video."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from feedline.errors import DataError


@dataclass(frozen=True, slots=True)
class Segment:
    offset: Any = None
    duration: Any = None
    """In seconds. It may reach past the end."""

    def check(self) -> None:
        for name, value in (("offset", self.offset), ("duration", self.duration)):
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise DataError(f"its {name} must be a number of seconds, but is {value!r:.50}")

    def bounds(self, origin: float) -> tuple[float, float]:
        """Return its start and end on a clock that shows `origin` where the file starts."""
        start = origin + (self.offset or 0)
        return start, math.inf if self.duration is None else start + self.duration
