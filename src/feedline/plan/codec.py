"""The saved form of a cursor, written and read. `docs/architecture.md` describes it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.data.chunk import ORIGIN, Chunk
from feedline.errors import StateError
from feedline.plan.cursor import Cursor
from feedline.plan.order import Order
from feedline.plan.planner import start
from feedline.plan.reader import Reader
from feedline.plan.snapshots import Epoch, Position, Revision, Snapshot
from feedline.util.keys import digest, random_key

FORMAT = "feedline-state"
VERSION = 1

Node = dict[str, Any]
_SOURCE = 0xFFFFFFFF


def save(cursor: Cursor, seed: int, sources: Sequence[str]) -> dict[str, Any]:
    """The keys are fixed and the values flat, which is what distributed checkpoints need."""
    encoder = _Encoder(sources)
    top = encoder.position(cursor.position)
    body = {"seed": seed, "edited": cursor.edited, "held": list(encoder.held), "top": top}
    if cursor.removed:
        body["removed"] = cursor.removed
    state = {
        "format": FORMAT,
        "version": VERSION,
        "epoch": cursor.epoch,
        "position": cursor.batches,
        "stages": json.dumps(body, separators=(",", ":")),
    }
    return {**state, "checksum": digest(state)}


def opened(state: Any) -> Node:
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


def wired(node: Node) -> tuple[str, ...]:
    """Name the inputs of a saved revision."""
    return tuple(node.get("wired") or (each["name"] for each in node.get("inputs", ())))


def revisions_in(node: Node) -> Iterator[Node]:
    """Yield the saved revisions of a tree, each after its inputs and its earlier ones."""
    for each in (*node.get("inputs", ()), *node.get("fresh", ())):
        yield from revisions_in(each)
    yield node
    if "next" in node:
        yield from revisions_in(node["next"])


class _Encoder:
    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = sources
        self.held: dict[str, int] = {}
        """The sources that saved references point to, which are numbered anew on each load."""

    def position(self, position: Position) -> Node:
        segment, offset = position
        snapshot, skip = segment.saved(offset)
        checked = skip and snapshot.revision.order.volatile
        parts = {
            "pass": snapshot.pass_,
            "lap": snapshot.lap,
            "position": snapshot.given,
            "ended": snapshot.ended,
            "reopened": snapshot.reopened,
            "skip": skip,
            "skipped": checked and _digest(segment.replayed(offset), self._sources),
            "state": self._value(snapshot.state),
            "dropped": [[*key, *counts] for key, counts in sorted(snapshot.dropped.items())],
            "inputs": [self.position(each) for each in snapshot.inputs],
        }
        filled = {key: each for key, each in parts.items() if each}
        return self._revision(snapshot.revision, False) | filled

    def _revision(self, revision: Revision, future: bool) -> Node:
        order = revision.order
        out: Node = {"name": order.name, "type": order.type_name, "options": order.signature()}
        if future:
            out["wired"] = revision.inputs
            out["fresh"] = [self._revision(each, True) for each in revision.fresh.values()]
            out["gone"] = sorted(self._sources[each] for each in revision.gone)
        if revision.next is not None:
            out["until"], out["next"] = revision.until, self._revision(revision.next, True)
        if revision.sizes:
            out["sizes"] = revision.sizes
        return out

    def _value(self, value: Any) -> Any:
        if isinstance(value, Chunk):
            names = [self._sources[each] for each in value.source.tolist()]
            ids = [self.held.setdefault(name, len(self.held)) for name in names]
            refs = value.refs.copy()
            refs[:, ORIGIN] = refs[:, ORIGIN] & ~_SOURCE | np.array(ids, np.int64)
            parts = {"$refs": refs.ravel(), "packs": value.packs, "batches": value.batches}
            return {key: each.tolist() for key, each in parts.items() if each is not None}
        if isinstance(value, np.ndarray):
            return {"$array": value.tolist(), "dtype": value.dtype.name}
        if isinstance(value, Mapping):
            if all(isinstance(key, str) for key in value):
                return {key: self._value(each) for key, each in value.items()}
            # JSON would turn the keys into text.
            return {"$items": [self._value(list(pair)) for pair in value.items()]}
        if isinstance(value, list | tuple):
            items = [self._value(each) for each in value]
            return items if isinstance(value, list) else {"$tuple": items}
        return value.item() if isinstance(value, np.generic) else value


class Decoder:
    """Makes the revisions of a saved tree, and from those its position, as often as is needed.

    `order_of` gives a stage under a revision's options, and `source_id` the number of a source.
    """

    def __init__(
        self, body: Node, order_of: Callable[[Node], Order], source_id: Callable[[str], int | None]
    ) -> None:
        self._top: Node = body["top"]
        self._revisions: dict[int, Revision] = {}
        nodes = list(revisions_in(self._top))
        for node in nodes:
            fresh = {each["name"]: self._revisions[id(each)] for each in node.get("fresh", ())}
            gone = frozenset(at for at in map(source_id, node.get("gone", ())) if at is not None)
            self._revisions[id(node)] = Revision(
                order_of(node), wired(node), fresh, gone, sizes=node.get("sizes", {})
            )
        for node in nodes:
            if "next" in node:
                revision = self._revisions[id(node)]
                revision.until = tuple(node["until"])
                revision.next = self._revisions[id(node["next"])]
        self._ids = np.array([source_id(name) for name in body["held"]], np.int64)
        self._windows: list[tuple[Node, Position]] = []

    def position(self, epoch: Epoch) -> Position:
        self._windows = []
        return self._position(self._top, epoch)

    def differing(self, sources: Sequence[str]) -> str | None:
        """Replay the open windows, and name a stage in whose window other items now come first."""
        for node, (segment, skip) in self._windows:
            if _digest(Reader(Position(segment)).peek(skip), sources) != node["skipped"]:
                return str(node["name"])
        return None

    def _position(self, node: Node, epoch: Epoch) -> Position:
        snapshot = Snapshot(
            *(epoch, self._revisions[id(node)], self._value(node.get("state", {}))),
            tuple(self._position(each, epoch) for each in node.get("inputs", ())),
            {(stage, why): (a, b) for stage, why, a, b in node.get("dropped", ())},
            *(node.get("pass", 0), node.get("lap", 0), node.get("position", 0)),
            ended=node.get("ended", False),
            reopened=node.get("reopened", 0),
        )
        position = start(snapshot, node.get("skip", 0))
        if "skipped" in node:
            self._windows.append((node, position))
        return position

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._value(each) for each in value]
        if not isinstance(value, dict):
            return value
        if "$array" in value:
            return np.array(value["$array"], value["dtype"])
        if "$refs" in value:
            refs = np.array(value["$refs"], np.int64).reshape(-1, 4)
            refs[:, ORIGIN] = refs[:, ORIGIN] & ~_SOURCE | self._ids[refs[:, ORIGIN] & _SOURCE]
            packs, batches = (
                value.get(key) and np.array(value[key]) for key in ("packs", "batches")
            )
            return Chunk(refs, packs, batches)
        if "$items" in value:
            return dict(self._value(value["$items"]))
        if "$tuple" in value:
            return tuple(self._value(value["$tuple"]))
        return {key: self._value(each) for key, each in value.items()}


def _digest(chunk: Chunk, sources: Sequence[str]) -> str:
    """Stand for some references, however their sources are numbered."""
    present, which = np.unique(chunk.source, return_inverse=True)
    keys = np.array([random_key(sources[each]) for each in present.tolist()], np.int64)
    refs = chunk.refs.copy()
    refs[:, ORIGIN] = refs[:, ORIGIN] & ~_SOURCE ^ keys[which]
    return hashlib.blake2b(refs.astype("<i8").tobytes(), digest_size=8).hexdigest()
