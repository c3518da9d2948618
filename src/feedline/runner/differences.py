"""Compare the spec that a state was saved with against the present one."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.builder import Graph
from feedline.contract.hooks import Draws
from feedline.contract.order import planned
from feedline.contract.stage import Stage
from feedline.errors import StateError
from feedline.plan.codec import revisions_in, wired
from feedline.util.keys import digest


@dataclass(frozen=True)
class Described:
    """A stage, as far as it decides the order."""

    type: str
    options: dict[str, Any]
    inputs: tuple[str, ...]

    @classmethod
    def of(cls, stage: Stage) -> Described:
        options = json.loads(json.dumps(stage.signature()))
        return cls(stage.type_name, options, tuple(planned(each).name for each in stage.inputs))


@dataclass(frozen=True)
class Difference:
    text: str
    allowed: bool = False


def latest(top: dict[str, Any]) -> dict[str, Described]:
    """Return the stages of a saved tree as they were after its last edit, output first."""
    nodes = {node["name"]: node for node in revisions_in(top)}
    found: dict[str, Described] = {}
    pending = [top["name"]]
    while pending:
        node = nodes[pending.pop()]
        inputs = wired(node)
        found[node["name"]] = Described(node["type"], node["options"], inputs)
        pending += inputs
    return found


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
            holds = len(old.inputs) == 1 and any(each in kept for each in under(before, name))
            mixes = "weights" in old.options or "inputs" in old.options
            # The input of a blend_by does not know how far it has been read.
            mixes = mixes and "rows_by_value" not in old.options
            what = "matches no file, and is left out" if name in graph.left_out else "was removed"
            found.append(Difference(f"{subject} {what}", not holds or mixes))
        elif old.type != now[name].type:
            found.append(Difference(f"{subject} is now of type {now[name].type}"))
        else:
            found += _changes(subject, old, now[name], stages[name])
            if old_owners.get(name) != new_owners.get(name):
                found.append(Difference(f'{subject} moved from under "{old_owners.get(name)}"'))
    for name in now.keys() - kept:
        stage = stages[name]
        regroups = any(each in kept for each in under(now, name)) and any(
            each.stream.level != stage.stream.level or isinstance(stage, Draws)
            for each in stage.inputs
        )
        lanes = stage.stream.lanes != (stage.inputs or [stage])[0].stream.lanes
        found.append(Difference(f"{stage} is new", not (regroups or lanes)))
    return found


def check_edits(found: Sequence[Difference], allow_changes: bool) -> None:
    if refused := [each for each in found if not (allow_changes and each.allowed)]:
        lines = "".join(f"\n  - {each.text}" for each in refused)
        help = "Pass allow_changes=True to go on with these edits."
        if not all(each.allowed for each in refused):
            help = (
                "With allow_changes=True, weights, schedules, inputs, batch sizes and row lengths "
                "may differ; the rest must be as it was."
            )
        raise StateError(f"the state was saved with another spec or other data:{lines}\n{help}")


def removals(graph: Graph, before: dict[str, Described], earlier: Sequence[str]) -> tuple[str, ...]:
    """Return the rows of all sources removed in this epoch, and warn of any that are back."""
    names = {source.name for source in graph.sources}
    now = [_rows(old) for name, old in before.items() if not old.inputs and name not in names]
    for source in graph.sources:
        if source.name not in before and _rows(Described.of(source)) in {*earlier, *now}:
            message = "starts from the beginning of data that this epoch has already read from"
            help = "keep a source's name for the whole run. To pause one, set its weight to 0"
            source.warn("source-restarts", message, help)
    return tuple(dict.fromkeys([*earlier, *now]))


def _rows(source: Described) -> str:
    """Stand for the rows of a source, whatever its name and order."""
    options = {key: each for key, each in source.options.items() if key != "shuffle"}
    return digest([source.type, options])[:16]


def _changes(subject: str, old: Described, new: Described, stage: Stage) -> Iterator[Difference]:
    changed = [
        key
        for key in {**old.options, **new.options}
        if old.options.get(key) != new.options.get(key)
    ]
    for key in changed:
        was, now = old.options.get(key), new.options.get(key)
        if key == "steered" and stage.inputs:
            yield Difference(f"{subject}: set_weights had replaced the spec's weights", True)
            continue
        if key == "commits" and stage.stream.streamed and not stage.inputs:
            continue  # What counts is the files, wherever they are.
        if key == "rows_by_value" and isinstance(stage, Draws):
            yield Difference(f"{subject} now gets other rows, or other values in them")
        elif key == "data" and not stage.inputs:
            rows = [(each or {}).get("rows") for each in (was, now)]
            how = f"had {rows[0]} rows, and now has {rows[1]}"
            how = how if rows[0] != rows[1] else "has as many rows, but its files differ"
            how = "has files of other sizes, or in another order" if stage.stream.streamed else how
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


def under(stages: dict[str, Described], name: str) -> Iterator[str]:
    for each in stages[name].inputs:
        yield each
        yield from under(stages, each)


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
