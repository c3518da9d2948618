"""Notice where 0.1.0, which made floats of some large keys, planned another order."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from feedline.contract.hooks import CorrectedOrder
from feedline.data.chunk import Chunk
from feedline.data.fields import Field, find
from feedline.data.offsets import Array

ROUNDED = "it took large whole numbers that are one float for the same key"


class OnceRounded(CorrectedOrder):
    """Goes by the one field that it asks for. A resume plans again, which may set `_differs`."""

    _differs = False

    def corrections(self) -> Mapping[int, str]:
        return {1: ROUNDED} if self._from_code() else {}

    def touched(self, held: Sequence[Chunk], asked: Collection[str]) -> str | None:
        return f'"{min(self.asks())}"' if self._differs else None

    def _note(self, differs: object) -> None:
        if differs:
            self._differs = True

    def _key_field(self) -> Field:
        return find(self.inputs[0].stream.fields, min(self.asks())) or Field()

    def _from_code(self) -> bool:
        field = self._key_field()
        # Behind a cache, only a mix rounded them.
        return bool(field.computed_by) or (field.kind == "unknown" and len(self.source_ids) > 1)

    def _as_released(self, keys: Array) -> Array:
        """Numbers from users' code, and those mixed with them, had to share one NumPy type."""
        computed = keys.dtype == object and self._from_code()
        if not (computed and all(isinstance(key, int | float) for key in keys)):
            return keys
        found = np.array(keys.tolist())
        sources = (self.context.sources[at].stream.fields for at in self.source_ids)
        unsigned = any(field.dtype == "uint64" for each in sources for field in each.values())
        return found.astype(float) if unsigned and found.dtype.kind == "i" else found
