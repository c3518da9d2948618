"""Weights that the training loop has set, in place of the spec's."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

from feedline.builder import Graph
from feedline.contract.stage import Stage
from feedline.errors import SpecError, suggest
from feedline.plan.cursor import Cursor, Steered
from feedline.stages.mixers._weighted import WeightedMixer
from feedline.util.keys import digest


def steered_graph(graph: Graph, steered: Steered) -> Graph:
    """Return a graph to plan with. It shares all but the mixers, and what reads them."""
    if not steered:
        return graph
    made: dict[str, Stage] = {}
    for stage in graph.stages:
        inputs = [made[each.name] for each in stage.inputs]
        if stage.name in steered or inputs != stage.inputs:
            (stage := copy.copy(stage)).inputs = inputs
            if isinstance(stage, WeightedMixer) and stage.name in steered:
                stage.steer(steered[stage.name]["weights"], steered[stage.name]["when"])
            stage.stream = stage.describe()
        made[stage.name] = stage
    (other := copy.copy(graph)).stages = list(made.values())
    return other


def with_weights(graph: Graph, cursor: Cursor, name: str, weights: Mapping[str, Any]) -> Steered:
    """Return the cursor's weights with one more mixer's, or raise `ValueError`."""
    if (stage := _mixers(graph).get(name)) is None:
        help = suggest(name, _mixers(graph), "Those that have")
        raise ValueError(f'"{name}" is not a stage of this output that has weights; {help}')
    if not isinstance(weights, Mapping):
        raise ValueError(f"the weights of {stage} must be a dict, with a number for each input")
    names = stage.weighted()
    absent = {each for _, each in graph.blueprint.wires[name] if graph.left_out} - set(names)
    for other in (each for each in absent if weights.get(each, 0) != 0):
        raise ValueError(f'the input "{other}" of {stage} matches no file, so its weight must be 0')
    weights = {each: weight for each, weight in weights.items() if each not in absent}
    for other in weights.keys() - set(names):
        raise ValueError(f'{stage} has no input "{other}"; {suggest(other, names, "Inputs")}')
    numbers = {each: _number(stage, each, weights.get(each)) for each in names}
    if not 0 < sum(numbers.values()) < math.inf:
        raise ValueError(f"the weights of {stage} must have a finite sum, and some weight above 0")
    entry = {"weights": numbers, "when": [cursor.epoch, cursor.batches], "spec": _written(stage)}
    steered = dict(sorted({**cursor.steered, name: entry}.items()))
    try:
        endless = steered_graph(graph, steered).output.stream.endless
    except SpecError as error:
        raise ValueError(f"those weights do not fit the spec: {error}") from None
    if endless != graph.output.stream.endless:
        raise ValueError(f"those weights of {stage} would change whether the output ever ends")
    return steered


def still_steered(graph: Graph, saved: Steered) -> Steered:
    """Return a state's weights, apart from those that an edit of the spec's has replaced."""
    written = {name: _written(stage) for name, stage in _mixers(graph).items() if name in saved}
    return {name: each for name, each in saved.items() if written.get(name) == each["spec"]}


def warn_of_renamed(graph: Graph, saved: Steered) -> None:
    mixers = _mixers(graph)
    gone = {each["spec"]: name for name, each in saved.items() if name not in mixers}
    for name, stage in mixers.items() if gone else ():
        if name not in saved and (old := gone.get(_written(stage))):
            message = f'has the spec\'s weights, not those that set_weights gave to "{old}"'
            stage.warn("weights-reset", message, "call set_weights again, or keep the old name")


def schedule_entry(graph: Graph, cursor: Cursor, name: str) -> dict[str, Any] | None:
    """Return the entry of a schedule that does what the cursor's last weights do, if any can."""
    if graph.output.stream.lanes or _mixers(graph)[name].config.linear:
        return None
    snapshots = (snapshot for snapshot, _ in cursor.positions[0].all_drawn())
    state = next(each.state for each in snapshots if each.revision.order.name == name)
    at = state["earlier"] + state["given"]
    return {
        "at": int(at) if at == int(at) else at,
        "weights": dict(cursor.steered[name]["weights"]),
    }


def _mixers(graph: Graph) -> dict[str, WeightedMixer]:
    return {each.name: each for each in graph.stages if isinstance(each, WeightedMixer)}


def _written(stage: WeightedMixer) -> str:
    return digest(stage.config.model_dump(include={"inputs", "weights", "schedule"}))[:16]


def _number(stage: Stage, name: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        found = "is missing" if value is None else f"is {value!r:.60}"
        raise ValueError(f'{stage} needs a number of 0 or more for "{name}", but that {found}')
    return number
