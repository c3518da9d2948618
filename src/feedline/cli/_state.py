"""Find a loader's state in a checkpoint, and the place in the plan where it resumes."""

from __future__ import annotations

import json
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from feedline.builder import Graph
from feedline.cli._checkpoint_folder import saved_in
from feedline.cli._shared import note
from feedline.errors import StateError
from feedline.plan import codec
from feedline.plan.cursor import Cursor
from feedline.runner.differences import differences, latest
from feedline.runner.ranks import Ranks
from feedline.runner.restore import restore
from feedline.runner.schedule import EVERY_LANE, start_of
from feedline.runner.steering import steered_graph
from feedline.util.words import printable

StateFile = Annotated[
    Path | None,
    typer.Option(
        "--state",
        metavar="PATH",
        help="Go on from a loader's state, allowing edits. It may be saved as JSON, by torch.save, "
        "or in a folder of torch.distributed.checkpoint.",
    ),
]

_HOW = "Save loader.state_dict() with json.dump or torch.save."


def _read_state(path: Path, graph: Graph) -> Mapping[str, Any]:
    """Return the state in a file or folder, which may be a whole checkpoint with several in it."""
    folder = os.path.isdir(path)  # noqa: PTH112 (Path's raises on a name that is too long)
    if not (found := _states_in(saved_in(path) if folder else _load(path))):
        beside = " If the trainer keeps it in a file there, such as meta.pt, name that file."
        raise StateError(f"{path} holds no Feedline state.{beside * folder} {_HOW}")
    try:
        own = [each for each in found if codec.opened(each)["top"]["name"] == graph.top.name]
    except StateError as error:
        raise StateError(f"{path}: {error}") from None
    if any(each["checksum"] != own[0]["checksum"] for each in own):
        raise StateError(
            f'{path} holds several different states of "{graph.output.name}". '
            "Save the one that is meant to a file of its own."
        )
    # Each rank may have saved its own lanes, under a key of its own.
    return {key: value for each in own or found[:1] for key, value in each.items()}


def resume(path: Path, graph: Graph, ranks: Ranks = EVERY_LANE) -> tuple[Cursor, list[str]]:
    """Return where a run would go on, and the edits since the state, which are also printed."""
    state = _read_state(path, graph)
    try:
        cursor = restore(graph, state, True, ranks)
    except StateError as error:
        raise StateError(f"{path}: {error}") from None
    graph.announce()
    body = codec.opened(state)
    steered = steered_graph(graph, cursor.steered)
    edits = [each.text for each in differences(steered, body["seed"], latest(body["top"]))]
    if edits:
        note(f"The spec has changed since {path}, so that run needs allow_changes=True:")
        note("\n".join(f"  - {printable(each)}" for each in edits))
    return cursor, edits


def start_from(
    graph: Graph, path: Path | None, epoch: int | None, ranks: Ranks = EVERY_LANE
) -> Cursor:
    """Return where a state goes on; or, with none or for a later epoch, the start of the epoch."""
    cursor = resume(path, graph, ranks)[0] if path else None
    if cursor is None or (epoch or 0) > cursor.epoch:
        return start_of(graph, epoch or 0, ranks, cursor.steered if cursor else None)
    if epoch not in (None, cursor.epoch):
        raise too_early(cursor, graph.context.world_size, "--epoch")
    return cursor


def too_early(cursor: Cursor, world_size: int, flag: str) -> typer.BadParameter:
    return typer.BadParameter(
        f"the state goes on from step {cursor.batches // world_size:,} of epoch {cursor.epoch}. "
        "For an earlier step, give an earlier state, or none, with the spec as it was then",
        param_hint=flag,
    )


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as stream:
            head = stream.read(2)
            if head != b"PK" and not head.startswith(b"\x80"):
                return json.loads(head + stream.read())
    except OSError as error:
        raise StateError(f"cannot read the state {path}: {error.strerror}. {_HOW}") from None
    except (ValueError, RecursionError) as error:
        raise StateError(f"{path} is not JSON, nor a file of torch.save: {error}") from None
    import torch

    try:
        # Mapped, so that the weights in a large checkpoint are never read.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=head == b"PK")
    except pickle.UnpicklingError:
        raise StateError(
            f"{path} holds objects that only running its code would rebuild, so it was not read. "
            "Save loader.state_dict() to a file of its own, with json.dump or torch.save."
        ) from None
    except Exception as error:
        raise StateError(f"{path} is damaged, or not a file of torch.save: {error}") from None


def _states_in(saved: Any) -> list[Mapping[str, Any]]:
    found, pending, seen = [], [saved], set()
    while pending:
        value = pending.pop()
        if not isinstance(value, Mapping | list | tuple) or id(value) in seen:
            continue
        seen.add(id(value))
        if not isinstance(value, Mapping):
            pending += value
        elif isinstance(kind := value.get("format"), str) and kind == codec.FORMAT:
            found.append(value)
        else:
            pending += value.values()
    return found
