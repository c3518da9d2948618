"""Check that each stage takes what its inputs give: samples, packed rows or batches."""

from __future__ import annotations

from feedline.contract.stage import Stage

_NOUNS = {"samples": "single samples", "rows": "packed rows", "batches": "batches"}


def check_levels(stage: Stage) -> None:
    # A join's last wire is no input.
    for (key, _), each in zip(stage.config.wires(), stage.inputs, strict=False):
        if each.kind == "loader":
            message = f'reads "{each.name}", which delivers batches and so must come last'
            raise stage.fault("wrong-level", message, f'put "{each.name}" at the end', *key)
        if each.stream.lanes and not (
            stage.kind in ("transform", "loader") or stage.type_name == "take"
        ):
            message = f'reads "{each.name}", whose batches are in lanes'
            help = "only take, transforms and to_device may follow lanes: put this stage before it"
            raise stage.fault("wrong-level", message, help, *key)
        if each.stream.level not in stage.accepts:
            wanted = " or ".join(_NOUNS[level] for level in stage.accepts)
            message = f'takes {wanted}, but "{each.name}" gives {_NOUNS[each.stream.level]}'
            help = "stages go in this order: samples, then at most one pack, then one batching"
            raise stage.fault("wrong-level", message, help, *key)
