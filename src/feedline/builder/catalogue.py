"""Sources that a spec describes, but that its mixture does not use."""

from __future__ import annotations

from collections.abc import Mapping

from feedline.contract.mixer import Mixer
from feedline.contract.stage import Stage
from feedline.errors import KeyPath
from feedline.spec.document import Document

Wires = Mapping[str, list[tuple[KeyPath, str]]]


def spare(
    unread: list[str], types: Mapping[str, type[Stage]], wires: Wires, document: Document
) -> set[str]:
    """Return those of the unread stages that are entries of a catalogue, and so not outputs."""

    def is_entry(name: str, depth: int = 0) -> bool:
        """Whether a stage is a source, or only prepares the samples of one."""
        kind = types[name].kind if name in types and depth < len(types) else "mixer"
        if kind not in ("source", "transform", "permuter"):
            return False
        return all(is_entry(other, depth + 1) for _, other in wires[name])

    def file_of(*path: str | int) -> str | None:
        at = document.locate(("stages", *path), True)
        return at.file if at else None

    if not any(stage.kind == "bucketizer" for stage in types.values()):
        return set()
    mixed = [(n, *wire) for n in types if issubclass(types[n], Mixer) for wire in wires[n]]
    like = {types[other] for _, _, other in mixed if other in types}
    found = [
        name
        for name in unread
        if name in types and (types[name].kind == "source" or types[name] in like)
        if is_entry(name)
    ]
    if len(found) == 1 and found[0] not in document.templates:
        # One source that is left over beside its mixer was more likely forgotten.
        mixers = {file_of(name, *key) for name, key, _ in mixed}
        return set(found) if mixed and mixers != {file_of(found[0])} else set()
    return set(found) if mixed else set(found) & document.templates.keys()
