"""Compare the spec that a state was saved with against the present one."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.builder import Graph
from feedline.contract.stage import Stage, planned_inputs


@dataclass(frozen=True)
class Described:
    """A stage, as far as it decides the order."""

    type: str
    options: dict[str, Any]
    inputs: tuple[str, ...]

    @classmethod
    def of(cls, stage: Stage) -> Described:
        options = json.loads(json.dumps(stage.signature()))
        return cls(stage.type_name, options, tuple(each.name for each in planned_inputs(stage)))


@dataclass(frozen=True)
class Difference:
    text: str
    allowed: bool = False


def latest(top: dict[str, Any]) -> dict[str, Described]:
    """Return the stages of a saved tree as they were after its last edit, output first."""
    nodes: dict[str, dict[str, Any]] = {}

    def collect(node: dict[str, Any]) -> None:
        for each in node.get("inputs", ()):
            collect(each)
        era = node
        while True:
            for each in era.get("fresh", ()):
                collect(each)
            if "next" not in era:
                break
            era = era["next"]
        nodes[node["name"]] = era

    collect(top)
    found: dict[str, Described] = {}
    pending = [top["name"]]
    while pending:
        era = nodes[pending.pop()]
        inputs = wired(era)
        found[era["name"]] = Described(era["type"], era["options"], inputs)
        pending += inputs
    return found


def wired(era: dict[str, Any]) -> tuple[str, ...]:
    return tuple(era.get("wired") or (each["name"] for each in era.get("inputs", ())))


def differences(graph: Graph, seed: int, before: dict[str, Described]) -> list[Difference]:
    stages = {stage.name: stage for stage in graph.stages if stage.planned}
    now = {name: Described.of(stage) for name, stage in stages.items()}
    found = []
    if seed != graph.context.seed:
        found.append(Difference(f"the seed was {seed}, and is now {graph.context.seed}"))
    if (top := next(iter(before))) != graph.top.name:
        found.append(Difference(f'the plan ended at "{top}", and now ends at "{graph.top.name}"'))
    kept = before.keys() & now.keys()
    old_owners, new_owners = _owners(before, kept), _owners(now, kept)
    for name, old in before.items():
        subject = f'stage "{name}" (type {old.type})'
        if name not in now:
            # What it holds in its windows could only be dropped, though its sources go on.
            holds = len(old.inputs) == 1 and any(each in kept for each in _under(before, name))
            mixes = "weights" in old.options or "inputs" in old.options
            found.append(Difference(f"{subject} was removed", not holds or mixes))
        elif old.type != now[name].type:
            found.append(Difference(f"{subject} is now of type {now[name].type}"))
        else:
            found += _changes(subject, old, now[name], stages[name])
            if old_owners.get(name) != new_owners.get(name):
                found.append(Difference(f'{subject} moved from under "{old_owners.get(name)}"'))
    for name in now.keys() - kept:
        stage = stages[name]
        regroups = any(each in kept for each in _under(now, name)) and any(
            each.stream.level != stage.stream.level for each in stage.inputs
        )
        found.append(Difference(f"{stage} is new", not regroups))
    return found


def _changes(subject: str, old: Described, new: Described, stage: Stage) -> Iterator[Difference]:
    changed = [
        key
        for key in {**old.options, **new.options}
        if old.options.get(key) != new.options.get(key)
    ]
    for key in changed:
        was, now = old.options.get(key), new.options.get(key)
        if key == "data" and not stage.inputs:
            rows = [(each or {}).get("rows") for each in (was, now)]
            how = f"had {rows[0]} rows, and now has {rows[1]}"
            how = how if rows[0] != rows[1] else "has as many rows, but its files differ"
            yield Difference(f"{subject} reads other data: it {how}")
        else:
            text = f"{subject}: {key} was {_show(was)}, and is now {_show(now)}"
            yield Difference(text, key in stage.editable)
    if old.inputs != new.inputs and not {"inputs", "weights"} & set(changed):
        yield Difference(
            f"{subject} read {_show(old.inputs)}, and now reads {_show(new.inputs)}", True
        )


def _show(value: Any) -> str:
    text = "the default" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) < 200 else f"{text[:200]}..."


def _under(stages: dict[str, Described], name: str) -> Iterator[str]:
    for each in stages[name].inputs:
        yield each
        yield from _under(stages, each)


def _owners(stages: dict[str, Described], kept: set[str]) -> dict[str, str | None]:
    """Return, for each stage, the nearest of the `kept` stages that it feeds."""
    parents = {each: name for name, stage in stages.items() for each in stage.inputs}
    owners: dict[str, str | None] = {}
    for name in stages:
        owner = parents.get(name)
        while owner is not None and owner not in kept:
            owner = parents.get(owner)
        owners[name] = owner
    return owners
