"""Leave out the inputs of a mix that have no weight and no files."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from feedline.builder.blueprint import Blueprint, Node
from feedline.contract.indexed import IndexedSource
from feedline.contract.stage import Stage
from feedline.errors import DataError
from feedline.stages.mixers._weighted import WeightedMixer
from feedline.storage.paths import Finder, NoMatch


def without_absent(blueprint: Blueprint, stages: Sequence[Stage]) -> Blueprint | None:
    """Return the blueprint without such inputs, or None if there are none."""
    pruned = copy.copy(blueprint)
    pruned.nodes, pruned.wires = dict(blueprint.nodes), dict(blueprint.wires)
    for stage in stages:
        if not isinstance(stage, WeightedMixer):
            continue
        idle = [each for at, each in enumerate(stage.inputs) if not stage.needs_items(at)]
        if gone := {each.name for each in idle if any(map(_matches_nothing, _sources(each)))}:
            config = stage.Config.model_validate(_without(stage, gone))
            pruned.nodes[stage.name] = Node(type(stage), config)
            pruned.wires[stage.name] = config.wires()
    return None if pruned.wires == blueprint.wires else pruned


def _sources(stage: Stage) -> Iterator[Stage]:
    return (stage.context.sources[at] for at in stage.source_ids)


def _matches_nothing(source: Stage) -> bool:
    paths: Any = getattr(source.config, "path", None)
    key = ("stages", source.name, "path")
    listed = isinstance(paths, list)
    patterns = [(each, (*key, at)) for at, each in enumerate(paths)] if listed else [(paths, key)]
    files = source if isinstance(source, IndexedSource) else None
    finder = files.finder if files else Finder(getattr(source.config, "storage_options", {}), None)
    for pattern, at in patterns if paths else ():
        with suppress(DataError):  # Any other fault is for the source to report, in its words.
            try:
                folder = source.context.folder(at)
                finder.find(str(pattern), folder, bool, files.implied_suffix if files else "")
            except NoMatch:
                return True
    return False


def _without(mixer: Stage, gone: set[str]) -> dict[str, Any]:
    options: dict[str, Any] = mixer.config.model_dump(exclude_unset=True)
    by_name = [options.get("weights"), options.get("max_passes")]
    for each in [*by_name, *(entry["weights"] for entry in options.get("schedule", ()))]:
        if isinstance(each, dict):
            for name in gone:
                each.pop(name, None)
    if "inputs" in options:
        options["inputs"] = [name for name in options["inputs"] if name not in gone]
    return options
