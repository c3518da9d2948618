"""The saved form of a cursor, written and read. `docs/inside/architecture.md` describes it."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from feedline.data.chunk import HELD, ORIGIN, Chunk, Saved
from feedline.data.widths import WIDTH
from feedline.errors import StateError
from feedline.plan.cursor import Cursor
from feedline.plan.left_out import LeftOut
from feedline.plan.order import Order
from feedline.plan.planner import start
from feedline.plan.reader import Reader
from feedline.plan.snapshots import Epoch, Position, Revision, Snapshot
from feedline.util.keys import digest, random_key

FORMAT = "feedline-state"
VERSION = 2

Node = dict[str, Any]
_KEYS = {"format": str, "version": int, "epoch": int, "position": int, "stages": str}
_SOURCE = 0xFFFFFFFF
_TAGS = frozenset({"$array", "$refs", "$items", "$tuple"})


def save(
    cursor: Cursor,
    seed: int,
    sources: Sequence[str],
    laned: Revision | None,
    version: int,
    corrected: Node,
) -> dict[str, Any]:
    """The keys are fixed and the values flat, which is what distributed checkpoints need.

    Under lanes, "stages" only describes the plan `laned`, and each lane has a key of its own.
    """
    lanes = {lane: Encoder(sources).tree(each) for lane, each in cursor.positions.items()}
    tree = {"lanes": cursor.lanes, "top": _described(laned)} if laned else lanes.pop(0)
    notes = {"removed": cursor.removed, "steered": cursor.steered, "corrected": corrected}
    body = {"seed": seed, "edited": cursor.edited, **tree, **_filled(notes)}
    try:
        return _written(cursor, version, body, lanes)
    except TypeError as error:
        trees = [body] if not laned else lanes.values()
        nodes = (node for each in trees for node in revisions_in(each["top"]))
        name = next((node["name"] for node in nodes if not _is_json(node.get("state"))), None)
        if name is None:
            raise
        raise StateError(
            f'the state of stage "{name}" cannot be saved: {error}. It may hold only JSON values, '
            "NumPy arrays and chunks."
        ) from None


def _is_json(value: Any) -> bool:
    with suppress(TypeError):
        return bool(_text(value))
    return False


def _written(cursor: Cursor, version: int, body: Node, lanes: Mapping[int, Node]) -> Node:
    state = {
        "format": FORMAT,
        "version": version,
        "epoch": cursor.epoch,
        "position": cursor.batches,
        "stages": _text(body),
    }
    state["checksum"] = digest(state)
    for lane, tree in lanes.items():
        saved = json.loads(_text({**_heading(state), "lane": lane, **tree}))
        state[f"lane_{lane}"] = _text({**saved, "checksum": digest(saved)})
    return state


def opened(state: Any) -> Node:
    """Check that a state is whole and of a known version, and return its body."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise StateError("this is not a Feedline state. Pass what loader.state_dict() returned.")
    if isinstance(version := state.get("version"), int) and not 1 <= version <= VERSION:
        raise StateError(
            f"the state has version {version}, but this Feedline reads up to version {VERSION}. "
            "Upgrade Feedline."
        )
    for key, kind in _KEYS.items():
        if not isinstance(state.get(key), kind):
            raise StateError(f'the state is damaged: "{key}" is missing or of another type')
    if state.get("checksum") != digest({key: state[key] for key in _KEYS}):
        raise StateError("the state is damaged or was edited: its checksum does not match")
    return dict(json.loads(state["stages"]))


def is_key(name: str) -> bool:
    """Whether a state may have this key."""
    return name in _KEYS or name == "checksum" or name.startswith("lane_")


def lanes_in(state: Mapping[str, Any], wanted: Iterable[int]) -> dict[int, Node]:
    """Return the trees of those of the lanes that a state has, checked against the rest of it."""
    found, heading = {}, _heading(state)
    for lane in wanted:
        if (key := f"lane_{lane}") not in state:
            continue
        try:
            saved = found[lane] = json.loads(state[key])
            whole = saved.pop("checksum") == digest(saved)
        except (TypeError, ValueError, KeyError, AttributeError):
            whole = False
        if not whole:
            raise StateError(f'the state is damaged or was edited: "{key}" fails its checksum')
        for name, value in {**heading, "lane": lane}.items():
            if saved.get(name) != value:
                raise StateError(
                    f'"{key}" does not belong to the rest of the state: its {name} is '
                    f"{saved.get(name)}, not {value}. All ranks must save at the same step."
                )
    return found


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the states that all ranks took at one step into one, which any rank can load.

    Raises `StateError` if a lane is missing, or if the states are of different steps or runs.
    """
    if isinstance(states, Mapping) or not (states := list(states)):
        raise StateError("merge_states takes a list of states, with one from each rank")
    lanes, merged = range(opened(states[0]).get("lanes", 0)), dict[str, Any]()
    for state in states:
        opened(state)
        for key in (*_KEYS, "checksum", *(f"lane_{lane}" for lane in lanes_in(state, lanes))):
            if merged.setdefault(key, state[key]) != state[key]:
                how = f"{key}: {merged[key]} and {state[key]}" if _KEYS.get(key) is int else key
                raise StateError(
                    f"the states differ in their {how}. All ranks must load the same spec and "
                    "data, and save at the same step."
                )
    if missing := [lane for lane in lanes if f"lane_{lane}" not in merged]:
        raise StateError(f"the states lack {lane_names(missing)}. Give the state of every rank.")
    return merged


def lane_names(lanes: Sequence[int]) -> str:
    more = f" and {len(lanes) - 20} more" * (len(lanes) > 20)
    return ", ".join(f"lane_{lane}" for lane in lanes[:20]) + more


def _heading(state: Mapping[str, Any]) -> Node:
    """Return what ties a lane to its state."""
    return {key: state[key] for key in ("version", "epoch", "position")} | _digests(state["stages"])


@lru_cache(maxsize=1)
def _digests(stages: str) -> Node:
    nodes = revisions_in(json.loads(stages)["top"])
    listings = [each["options"].get("data") for each in nodes if not wired(each)]
    return {"listing": digest(listings), "spec": digest(stages)}


def _named(order: Order) -> Node:
    return {"name": order.name, "type": order.type_name, "options": order.signature()}


def _described(revision: Revision) -> Node:
    return {**_named(revision.order), "inputs": list(map(_described, revision.fresh.values()))}


def _filled(node: Node) -> Node:
    return {key: each for key, each in node.items() if each}


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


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


def _left_out(position: Position, top: Node) -> Node:
    """Return what lists left out of the items that a resume plans again.

    The size of a pass of which a fraction is read rests on the lists too, so it is kept as well.
    """
    epoch = position.segment.snapshot.epoch
    if not (records := epoch.left_out):
        return {}
    drawn = {each.revision.order.name: each for each, _ in position.all_drawn()}
    lists, sizes = {}, {}
    for node in revisions_in(top):
        name, first_pass = node["name"], node.get("pass", 0)
        last = drawn.get(name)
        if name in records and name not in lists:
            first = first_pass, node.get("state", {}).get("seen", 0)
            stop = (last.pass_, last.state.get("seen", 0)) if last else records[name].settled
            lists[name] = records[name].saved(first, stop)
        for pass_ in range(first_pass, last.pass_ + bool(last.given)) if last else ():
            if (key := f"{pass_} {name}") in epoch.sizes:
                sizes[key] = epoch.sizes[key]
    return {"lists": lists, "sizes": sizes}


class Encoder:
    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = sources
        self.held: dict[str, int] = {}
        """The sources that saved references point to, which are numbered anew on each load."""

    def tree(self, position: Position) -> Node:
        top = self.position(position)
        lists = _filled({"left_out": _left_out(position, top)})
        return {"held": list(self.held), "top": top, **lists}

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
        return self._revision(snapshot.revision, False) | _filled(parts)

    def _revision(self, revision: Revision, future: bool) -> Node:
        out = _named(revision.order)
        if future:
            out["wired"] = revision.inputs
            out["fresh"] = [self._revision(each, True) for each in revision.fresh.values()]
            out["gone"] = sorted(self._sources[each] for each in revision.gone)
        if revision.next is not None:
            out["until"], out["next"] = revision.until, self._revision(revision.next, True)
        return out | _filled({"sizes": revision.sizes})

    def _value(self, value: Any) -> Any:
        if isinstance(value, Chunk):
            names = [self._sources[each] for each in value.source.tolist()]
            ids = [self.held.setdefault(name, len(self.held)) for name in names]
            refs = value.refs.copy()
            refs[:, ORIGIN] = refs[:, ORIGIN] & ~_SOURCE | np.array(ids, np.int64)
            parts = {"$refs": refs.ravel(), "packs": value.packs, "batches": value.batches}
            parts[WIDTH] = value.extras.get(WIDTH)
            out = {key: each.tolist() for key, each in parts.items() if each is not None}
            pairs = zip(value.extras.get(HELD, ()), value.row.tolist(), strict=False)
            held = [each.saved(row) if hasattr(each, "saved") else None for each, row in pairs]
            return {**out, HELD: held} if any(held) else out
        if isinstance(value, np.ndarray):
            # An empty list does not tell its inner axes.
            shape = {"shape": value.shape} if value.ndim > 1 and not value.size else {}
            return {"$array": value.tolist(), "dtype": value.dtype.name, **shape}
        if isinstance(value, Mapping):
            if all(isinstance(key, str) for key in value) and _TAGS.isdisjoint(value):
                return {key: self._value(each) for key, each in value.items()}
            # JSON would turn the keys into text, or they would pass for one of these tags.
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
        self._left_out: Node = body.get("left_out", {})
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
        self.leaves: dict[str, Position] = {}
        """Where each source is, in the last position that was made."""

    def before(self, revision: Revision) -> Revision | None:
        return next((each for each in self._revisions.values() if each.next is revision), None)

    def position(self, epoch: Epoch, edited: bool = False) -> Position:
        """Once `edited`, the revisions that have ended hold the sizes that were saved."""
        self._windows, lists = [], self._left_out.get("lists", {})
        left_out = {name: LeftOut(lists.get(name)) for name in (*epoch.left_out, *lists)}
        epoch = replace(epoch, left_out=left_out)
        epoch.sizes.update({} if edited else self._left_out.get("sizes", {}))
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
        if not snapshot.inputs:
            self.leaves[node["name"]] = position
        if "skipped" in node:
            self._windows.append((node, position))
        return position

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._value(each) for each in value]
        if not isinstance(value, dict):
            return value
        if "$array" in value:
            # NumPy names an array of text by its bits, and does not read that name.
            dtype = re.sub(r"^str(\d*)", lambda bits: f"U{int(bits[1] or 0) // 32}", value["dtype"])
            array = np.array(value["$array"], dtype)
            return array.reshape(value.get("shape", array.shape))
        if "$refs" in value:
            refs = np.array(value["$refs"], np.int64).reshape(-1, 4)
            refs[:, ORIGIN] = refs[:, ORIGIN] & ~_SOURCE | self._ids[refs[:, ORIGIN] & _SOURCE]
            packs, batches = (
                value.get(key) and np.array(value[key]) for key in ("packs", "batches")
            )
            # One for each block, so that it is read once.
            saved = {_text(each): Saved(each) for each in value.get(HELD, ())}
            held = np.array([saved[_text(each)] for each in value.get(HELD, ())], object)
            chunk = Chunk(refs, packs, batches, {HELD: held} if saved else None)
            return chunk.with_extra(WIDTH, np.array(value[WIDTH])) if value.get(WIDTH) else chunk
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
