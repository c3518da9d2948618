"""Small inputs to put before a stage that is being checked."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from feedline.contract.hooks import Joins
from feedline.contract.registry import register
from feedline.contract.source import Source
from feedline.contract.stage import Stage
from feedline.data.chunk import Level
from feedline.data.columns import Spans, Table
from feedline.data.fields import TOKENS, Field, Fields
from feedline.data.offsets import Ints
from feedline.data.stream import Stream

LANES = 3
_SIZES = (23, 9, 14)
_GROUPINGS = {"rows": {"type": "pack", "length": 7}, "batches": {"type": "batch", "size": 2}}


@register("_numbered")
class Numbered(Source):
    """Samples of 1 to 12 tokens, in which no token comes twice."""

    class Config(Source.Config):
        rows: int
        images: bool = False

    fields: Fields = {"input_ids": TOKENS, "label": Field("array", "int64"), "text": Field("text")}

    def open(self) -> None:
        self.rows = self.config.rows

    def describe(self) -> Stream:
        if self.config.images:
            self.fields = {**self.fields, "image": Field("bytes")}
        return super().describe()

    def read_rows(self, rows: Ints, names: Collection[str] | None) -> Table:
        lengths = (rows * 7 + self.id * 3) % 12 + 1
        firsts = (self.id * 100 + rows) * 16 + 1
        ids = [first + at for first, n in zip(firsts, lengths, strict=True) for at in range(n)]
        table: Table = {
            "input_ids": Spans.of(np.array(ids, np.int64), lengths),
            "label": Spans.of(rows * rows % 5 % 3 + rows % 2),
            "text": [f"sample {row} of {self.name.removesuffix(' once')}" for row in rows.tolist()],
        }
        if self.config.images:
            table["image"] = [b"P5 %d 4 255 " % n + bytes(range(4 * n)) for n in lengths.tolist()]
        return {name: table[name] for name in (table if names is None else names)}


@register("_notes")
class Notes(Numbered):
    """A note on each text of the first input, to join."""

    fields: Fields = {"text": Field("text"), "note": Field("array", "int64")}

    def read_rows(self, rows: Ints, names: Collection[str] | None) -> Table:
        table: Table = {"text": [f"sample {row} of in0" for row in rows.tolist()]}
        return {name: table.get(name, Spans.of(-rows)) for name in names or self.fields}


def spec_around(stage: type[Stage], options: Mapping[str, Any], level: Level) -> dict[str, Any]:
    """Return a spec in which the stage reads items of one level, and is named "checked"."""
    takes = stage.Config.model_fields
    stages: dict[str, Any] = {}
    tops = []
    for at, rows in enumerate(_SIZES[: 3 if "inputs" in takes else int("input" in takes)]):
        source = {"type": "_numbered", "rows": rows, "shuffle": True}
        source["images"] = options.get("field") == "image"
        if level != "samples":
            stages[f"source{at}"] = source
            source = {**_GROUPINGS[level], "input": f"source{at}"}
        stages[f"in{at}"] = source
        tops.append(f"in{at}")
    wiring: dict[str, Any] = (
        {"inputs": tops} if "inputs" in takes else {"input": tops[0]} if tops else {}
    )
    if issubclass(stage, Joins):
        rows = _SIZES[0] - 6 * (options.get("missing") == "drop")
        stages["other"], wiring["other"] = {"type": "_notes", "rows": rows}, "other"
    return {
        "seed": 5,
        "stages": {**stages, "checked": {"type": stage.type_name, **wiring, **options}},
    }


def in_lanes(spec: Mapping[str, Any], level: Level, early: bool) -> dict[str, Any]:
    """Return such a spec in lanes. It repeats its sources if `early`, else the checked stage."""
    stages = dict(spec["stages"])
    for name, stage in spec["stages"].items():
        if stage["type"] == "_numbered" if early else name == "checked":
            stages[f"{name} once"], stages[name] = (
                stage,
                {"type": "repeat", "input": f"{name} once"},
            )
    last = "checked"
    if level != "batches":
        stages[last := "batched"] = {"type": "batch", "input": "checked", "size": 1}
    stages["laned"] = {"type": "lanes", "input": last, "count": LANES}
    stages["taken"] = {"type": "take", "input": "laned", "count": 8 * LANES}
    return {**spec, "stages": stages}
