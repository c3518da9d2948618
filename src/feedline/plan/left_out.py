"""What a stage left out by a list. The list may be edited, so a state keeps what a replay needs."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from feedline.data.offsets import Mask

Place = tuple[int, int]
"""A pass of the stage, and a number of its input's items in that pass."""


class LeftOut:
    """The record of one stage, in one lane's epoch."""

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self.settled: Place = tuple(saved["until"]) if saved else (0, 0)
        """Before here, the record decides, and not the list."""
        self._places: dict[int, array[int]] = defaultdict(partial(array, "q"))
        for pass_, places in saved["places"] if saved else ():
            self._places[pass_].extend(places)

    def decided(self, pass_: int, first: int, listed: Mask) -> Mask:
        """Return which items are left out, from the `first` on, given which are listed now."""
        if (pass_, first) < self.settled:
            stop = self.settled[1] if pass_ == self.settled[0] else first + len(listed)
            listed = listed.copy()
            listed[: stop - first] = False
            listed[self._between(pass_, first, min(stop, first + len(listed))) - first] = True
        if listed.any():
            known, places = self._places[pass_], first + listed.nonzero()[0]
            known.extend(places[places > (known[-1] if known else -1)].tolist())
        return listed

    def saved(self, first: Place, stop: Place) -> dict[str, Any]:
        places = []
        for pass_ in sorted(each for each in list(self._places) if first[0] <= each <= stop[0]):
            low, high = first[1] * (pass_ == first[0]), stop[1] if pass_ == stop[0] else 2**62
            if len(found := self._between(pass_, low, high)):
                places.append([pass_, found.tolist()])
        return {"until": list(stop), "places": places}

    def _between(self, pass_: int, low: int, high: int) -> Any:
        known = self._places.get(pass_, array("q"))
        return np.array(known[bisect_left(known, low) : bisect_left(known, high)], np.int64)
