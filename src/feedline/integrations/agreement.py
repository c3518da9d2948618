"""Check that the ranks of a job hold one pipeline. Nothing else makes them talk."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from feedline.contract.hooks import Previews
from feedline.errors import StateError
from feedline.integrations._shared import from_all_ranks
from feedline.runner.steering import steered_graph
from feedline.util.keys import digest

if TYPE_CHECKING:
    from feedline.runner.loader import Loader

Facts = dict[str, dict[str, Any]]
"""For the loader and for each stage, the values on which ranks must agree."""

_LOADER = "the loader"
_MOST_SHOWN = 8


def check_ranks(loader: Loader, group: Any = None) -> None:
    """Raise a `StateError` on every rank if their loaders disagree. It says what differs.

    Compares the spec, the data and the position, and checks that each process has a share of its
    own. Every member of `group`, the data-parallel group (by default, all processes), must call it.
    Of a `python` source it also reads the first sample, and warns if that differs.
    """
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        if loader.world_size == 1:
            return
        raise RuntimeError("ranks cannot be compared until torch.distributed is initialised")
    state = loader.state_dict()
    lanes = {key: digest(value)[:8] for key, value in state.items() if key.startswith("lane_")}
    mine = dist.get_rank(), (loader.rank, loader.world_size), _facts(loader, state), lanes
    gathered = from_all_ranks(mine, group)
    lines = [
        *_unshared({process: share for process, share, _, _ in gathered}),
        *_unequal({process: facts for process, _, facts, _ in gathered}),
    ]
    # Places inside windows mean nothing to a reader, so they are told only when all else agrees.
    lines = [each for each in lines if not each.startswith(f"{_LOADER}: checksum")] or lines
    lines = lines or _some([*_unequal_lanes({process: own for process, _, _, own in gathered})])
    if lines:
        raise StateError("the ranks' loaders differ:" + "".join(f"\n  - {each}" for each in lines))
    for stage in loader._graph.stages:
        if isinstance(stage, Previews):
            _compare_samples(stage, from_all_ranks(stage.preview(), group))
    loader._graph.announce()


def _compare_samples(stage: Previews, previews: list[Mapping[str, int]]) -> None:
    """Only a warning, since the order may be the same and a value drawn at random."""
    for name in sorted(set.intersection(*map(set, previews))):
        if len({each[name] for each in previews}) > 1:
            message = (
                f'begins with another "{name}" on some ranks. Feedline gives each rank a share of '
                "it, so if it is split by rank already, most samples are lost"
            )
            help = "return all the data, in one order, on every rank"
            stage.warn("split-by-rank", message, help, "target")


def _facts(loader: Loader, state: dict[str, Any]) -> Facts:
    graph = steered_graph(loader._graph, loader._cursor.steered)
    runner = graph.context.runner
    facts: Facts = {
        _LOADER: {
            "output": graph.output.name,
            "seed": graph.context.seed,
            "runner.uneven": runner.uneven,
            "runner.on_error": runner.on_error,
            "epoch": state["epoch"],
            "position": state["position"],
            "checksum of the state": state["checksum"],
        }
    }
    for stage in graph.stages:
        # Each rank has a device of its own.
        options = {} if stage.kind == "loader" else stage.signature()
        if "args" in options:  # A function's arguments may hold credentials.
            options["args"] = f"<digest {digest(options['args'])[:8]}>"
        inputs = [each.name for each in stage.inputs]
        facts[f'stage "{stage.name}"'] = {"type": stage.type_name, "inputs": inputs, **options}
    return facts


def _unshared(shares: dict[int, tuple[int, int]]) -> Iterator[str]:
    size = len(shares)
    if sorted(shares.values()) != [(rank, size) for rank in range(size)]:
        taken = _spread({process: f"{rank} of {of}" for process, (rank, of) in shares.items()})
        yield (
            f"the {size} processes do not take one share of the data each, but {taken}. Give "
            "feedline.load and check_ranks the same data-parallel group"
        )


def _unequal(facts: dict[int, Facts]) -> Iterator[str]:
    for subject in dict.fromkeys(subject for each in facts.values() for subject in each):
        if lacking := [process for process, each in facts.items() if subject not in each]:
            yield f"{subject} is missing on {_named(lacking)}"
            continue
        for key in dict.fromkeys(key for each in facts.values() for key in each[subject]):
            values = {process: _shown(each[subject], key) for process, each in facts.items()}
            if len(set(values.values())) > 1:
                yield f"{subject}: {key} is {_spread(values)}"


def _unequal_lanes(lanes: dict[int, dict[str, str]]) -> Iterator[str]:
    """Each rank has only some lanes, so a lane is compared among those that follow it."""
    followers: dict[str, dict[int, str]] = {}
    for process, own in lanes.items():
        for lane, checksum in own.items():
            followers.setdefault(lane, {})[process] = checksum
    for lane, values in followers.items():
        if len(set(values.values())) > 1:
            yield f"{_LOADER}: checksum of {lane} is {_spread(values)}"


def _shown(values: dict[str, Any], key: str) -> str:
    return json.dumps(values[key], ensure_ascii=False) if key in values else "the default"


def _spread(values: dict[int, str]) -> str:
    holders: dict[str, list[int]] = {}
    for process, value in values.items():
        holders.setdefault(value, []).append(process)
    parts = [f"{value} on {_named(processes)}" for value, processes in holders.items()]
    return "; ".join(_some(parts))


def _named(processes: list[int]) -> str:
    return f"rank{'s' * (len(processes) > 1)} {', '.join(_some(list(map(str, processes))))}"


def _some(parts: list[str]) -> list[str]:
    more = len(parts) - _MOST_SHOWN
    return [*parts[:_MOST_SHOWN], f"and {more} more"] if more > 0 else parts
