"""Labels for the inputs of a mix that have none, where `collate` makes labels."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

from feedline.contract.masks import DropsPadding, made_labels
from feedline.contract.neighbours import makes_labels
from feedline.contract.order import feeding
from feedline.contract.stage import Stage
from feedline.contract.upstream import Node, read
from feedline.data.chunk import Chunk
from feedline.data.columns import Table
from feedline.data.fields import ANY, Fields, find, prefix_of
from feedline.data.per_token import labels_field
from feedline.util.turns import in_turns


def with_labels(mixer: Stage) -> dict[str, Fields]:
    """Return each input's fields, with the labels that the mixer will from now on make for it."""
    found: dict[str, Fields] = {stage.name: stage.stream.fields for stage in mixer.inputs}
    prefixes = {
        name: prefix
        for fields in found.values()
        for name, field in fields.items()
        if (prefix := prefix_of(name, "labels")) is not None and not field.is_number
    }
    prefixes = {n: p for n, p in prefixes.items() if not all(n in each for each in found.values())}
    unsure = any(ANY in fields for fields in found.values())
    mixer.upstream.completion = None
    if (prefixes or unsure) and mixer.upstream.level != "batches" and makes_labels(mixer):
        mixer.upstream.completion = _Labels(mixer, prefixes)
        for own, fields in found.items():
            ids = {name: fields.get(f"{prefix}input_ids") for name, prefix in prefixes.items()}
            made = {
                n: labels_field(each) for n, each in ids.items() if each and not find(fields, n)
            }
            found[own] = {**fields, **made}
    return found


class _Labels:
    def __init__(self, mixer: Stage, prefixes: dict[str, str]) -> None:
        self._prefixes = prefixes
        """By the name of the labels that only some inputs are known to have."""
        self._droppers = [each for each in feeding(mixer) if isinstance(each, DropsPadding)]

    def read(
        self, parts: Sequence[tuple[Stage, Chunk]], names: Collection[str] | None
    ) -> list[Table]:
        labels = [name for name in self._prefixes if names is None or name in names]
        reads = []
        for stage, part in parts:
            fields, wanted = stage.stream.fields, names
            if names is not None and (made := [name for name in labels if name not in fields]):
                roles = ("input_ids", "attention_mask")
                more = {self._prefixes[name] + role for name in made for role in roles}
                wanted = None if ANY in fields else [n for n in fields if n in names or n in more]
            reads.append(partial(read, stage, part, wanted))
        tables = in_turns(reads)
        for name in dict.fromkeys([*labels, *(name for table in tables for name in table)]):
            if (prefix := prefix_of(name, "labels")) is not None:
                for (stage, part), table in zip(parts, tables, strict=True):
                    if name not in table and f"{prefix}input_ids" in table:
                        table[name] = made_labels(stage, part, table, prefix, self._droppers)
        return tables if names is None else [{n: t[n] for n in names if n in t} for t in tables]

    def origin(self, stage: Node, name: str) -> str:
        made = name in self._prefixes and name not in stage.stream.fields
        return f"{self._prefixes[name]}input_ids" if made else name
