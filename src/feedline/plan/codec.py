"""The saved form of a position. `docs/architecture.md` describes it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.builder import Graph
from feedline.data.chunk import ORIGIN, Chunk
from feedline.errors import StateError
from feedline.plan.planner import Era, Place, saved
from feedline.runner.schedule import Cursor
from feedline.util.keys import digest

FORMAT = "feedline-state"
VERSION = 1

_SOURCE = 0xFFFFFFFF


def save(graph: Graph, cursor: Cursor, edited: bool) -> dict[str, Any]:
    """The keys are fixed and the values flat, which is what distributed checkpoints need."""
    writer = _Writer(graph)
    top = writer.place(cursor.place)
    body = {"seed": graph.context.seed, "edited": edited, "held": list(writer.held), "top": top}
    state = {
        "format": FORMAT,
        "version": VERSION,
        "epoch": cursor.epoch,
        "position": cursor.position,
        "stages": json.dumps(body, separators=(",", ":"), allow_nan=False),
    }
    return {**state, "checksum": digest(state)}


def opened(state: Any) -> dict[str, Any]:
    """Check that a state is whole and of a known version, and return its body."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise StateError("this is not a Feedline state. Pass what loader.state_dict() returned.")
    if (version := state.get("version")) != VERSION and isinstance(version, int):
        raise StateError(
            f"the state has version {version}, but this Feedline reads version {VERSION}. "
            "Upgrade Feedline."
        )
    kinds = {"format": str, "version": int, "epoch": int, "position": int, "stages": str}
    for key, kind in kinds.items():
        if not isinstance(state.get(key), kind):
            raise StateError(f'the state is damaged: "{key}" is missing or of another type')
    if state.get("checksum") != digest({key: state[key] for key in kinds}):
        raise StateError("the state is damaged or was edited: its checksum does not match")
    return dict(json.loads(state["stages"]))


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self._sources = graph.context.sources
        self.held: dict[str, int] = {}
        """The sources that saved references point to, which are numbered anew on each load."""

    def place(self, place: Place) -> dict[str, Any]:
        mark, skip = saved(place)
        parts = {
            "pass": mark.pass_,
            "lap": mark.lap,
            "position": mark.position,
            "ended": mark.ended,
            "reopened": mark.reopened,
            "skip": skip,
            "state": self._value(mark.state),
            "dropped": [[*key, *counts] for key, counts in sorted(mark.dropped.items())],
            "inputs": [self.place(each) for each in mark.inputs],
        }
        return {**self._era(mark.era, False), **{key: each for key, each in parts.items() if each}}

    def _era(self, era: Era, future: bool) -> dict[str, Any]:
        stage = era.stage
        out: dict[str, Any] = {"name": stage.name, "type": stage.type_name}
        out["options"] = stage.signature()
        if future:
            out["wired"] = era.inputs
            out["fresh"] = [self._era(each, True) for each in era.fresh.values()]
            out["gone"] = sorted(self._sources[each].name for each in era.gone)
        if era.next is not None:
            out["until"], out["next"] = era.until, self._era(era.next, True)
        if era.sizes:
            out["sizes"] = era.sizes
        return out

    def _value(self, value: Any) -> Any:
        if isinstance(value, Chunk):
            refs = value.refs.copy()
            names = [self._sources[each].name for each in value.source.tolist()]
            ids = [self.held.setdefault(name, len(self.held)) for name in names]
            refs[:, ORIGIN] = refs[:, ORIGIN] & ~_SOURCE | np.array(ids, np.int64)
            return {"$refs": refs.ravel().tolist()}
        if isinstance(value, np.ndarray):
            return {"$array": value.tolist(), "dtype": value.dtype.name}
        if isinstance(value, Mapping):
            return {key: self._value(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._value(each) for each in value]
        return value.item() if isinstance(value, np.generic) else value


def revived(value: Any, ids: Sequence[int]) -> Any:
    """Return a stage's saved state as the stage had it. `ids` are those of the held sources."""
    if isinstance(value, list):
        return [revived(each, ids) for each in value]
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        return np.array(value["$array"], value["dtype"])
    if "$refs" in value:
        refs = np.array(value["$refs"], np.int64).reshape(-1, 4)
        refs[:, ORIGIN] = (
            refs[:, ORIGIN] & ~_SOURCE | np.array(ids, np.int64)[refs[:, ORIGIN] & _SOURCE]
        )
        return Chunk(refs)
    return {key: revived(each, ids) for key, each in value.items()}
