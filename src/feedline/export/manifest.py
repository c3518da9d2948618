"""The manifest of an export. `docs/guides/preparing.md` describes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from feedline.builder import Graph
from feedline.contract.stage import Stage
from feedline.contract.writer import Receipt, Settings
from feedline.plan.order import Drops
from feedline.spec.source import mask
from feedline.util.keys import digest, without_args

NAME = "manifest.json"
HEAD = {"kind": "feedline-export", "version": 1}

# The options that say where files lie. A stage's signature holds a digest of their content.
_PLACES = ("path", "base", "tokenizer")


def fingerprint(graph: Graph) -> str:
    """Return a digest of an output's options and data. Where the files lie is no part of it."""
    stages = [
        [stage.name, stage.type_name, stage.signature(), _options(stage, *_PLACES)]
        for stage in graph.stages
    ]
    return digest([graph.context.seed, stages])


def compose(
    graphs: Sequence[Graph],
    settings: Settings,
    key: str,
    receipts: Sequence[Receipt],
    dropped: Mapping[str, Drops],
    files: Sequence[dict[str, Any]],
) -> dict[str, Any]:
    options = {name: value for name, value in asdict(settings).items() if value is not None}
    outputs = {
        name: _counts([each for each in receipts if each.output == name], dropped[name])
        for name in options.pop("outputs")
    }
    stages = {
        stage.name: {"type": stage.type_name, **without_args(_options(stage))}
        for graph in graphs
        for stage in graph.stages
    }
    spec = graphs[0].blueprint.spec
    return {
        **HEAD,
        "fingerprint": key,
        **options,
        "spec": {"seed": spec.seed, "plugins": spec.plugins, "stages": _masked(stages)},
        "outputs": outputs,
        "parts": [
            {name: value for name, value in vars(each).items() if name != "carried"}
            for each in receipts
        ],
        "files": list(files),
    }


def files_of(manifest: Mapping[str, Any]) -> list[dict[str, Any]]:
    in_parts = (file for part in manifest["parts"] for file in part["files"])
    return [*in_parts, *manifest.get("files", ())]


def _counts(receipts: Sequence[Receipt], dropped: Drops) -> dict[str, Any]:
    counts: dict[str, Any] = {"rows": sum(each.rows for each in receipts)}
    if any("tokens" in each.facts for each in receipts):
        counts["tokens"] = sum(each.facts.get("tokens", 0) for each in receipts)
    return {
        **counts,
        "files": sum(len(each.files) for each in receipts),
        "bytes": sum(file["bytes"] for each in receipts for file in each.files),
        "skipped": sum(len(each.skipped) for each in receipts),
        "dropped": [
            {"stage": stage, "reason": reason, "samples": samples, "tokens": tokens}
            for (stage, reason), (samples, tokens) in sorted(dropped.items())
        ],
    }


def _options(stage: Stage, *left_out: str) -> dict[str, Any]:
    exclude = {"storage_options", *left_out}
    return dict(stage.config.model_dump(mode="json", exclude=exclude, exclude_defaults=True))


def _masked(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _masked(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_masked(each, key) for each in value]
    if not isinstance(value, str):
        return value
    return "***" if mask(f"{key}=x") != f"{key}=x" else mask(value)
