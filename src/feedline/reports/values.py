"""The figures of each value that a `blend_by` mixes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.builder import Graph
from feedline.contract.hooks import Draws
from feedline.data.chunk import Chunk
from feedline.data.offsets import Ints, Mask

ByValue = Mapping[str, Ints]
"""By the name of each such stage, a line of samples and a line of tokens."""


def _stages(graph: Graph) -> list[Draws]:
    return [each for each in graph.stages if isinstance(each, Draws)]


def no_values(graph: Graph) -> ByValue:
    return {stage.name: np.zeros((2, len(stage.parts())), np.int64) for stage in _stages(graph)}


def values_in(graph: Graph, chunk: Chunk) -> ByValue:
    """Count the samples of some items of the output."""
    found = no_values(graph)
    tokens = graph.lookups.tokens(chunk) if found else chunk.row
    for stage in _stages(graph) if found else ():
        own = np.isin(chunk.source, stage.source_ids)
        parts = stage.parts_of(chunk.lowered("samples").select(own))
        for line, amounts in zip(found[stage.name], (chunk.opens, tokens), strict=True):
            line += np.bincount(parts, amounts[own], len(line)).astype(np.int64)
    return found


def value_figures(graph: Graph, counted: ByValue, blind: Mask, by_tokens: bool) -> dict[str, Any]:
    """`blind` marks the sources whose tokens are unknown. Shares are of the stage's own samples."""
    found: dict[str, Any] = {name: {} for name in counted}
    for stage in _stages(graph):
        counts = counted[stage.name]
        unknown, total = blind[stage.source_ids].any(), int(counts[int(by_tokens)].sum()) or 1
        for (name, rows), line in zip(stage.parts().items(), counts.T.tolist(), strict=True):
            found[stage.name][name] = {
                "samples": line[0],
                "tokens": None if unknown else line[1],
                "share": line[by_tokens] / total,
                "passes": line[0] / rows,
            }
    return found
