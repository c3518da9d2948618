"""The figures of each value that a `blend_by` mixes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.builder import Graph
from feedline.contract.hooks import Draws
from feedline.data.chunk import Chunk
from feedline.data.offsets import Ints, Mask

ByValue = Mapping[Draws, Ints]
"""For each such stage, a line of samples and a line of tokens."""


def no_values(graph: Graph) -> ByValue:
    stages = (each for each in graph.stages if isinstance(each, Draws))
    return {stage: np.zeros((2, len(stage.parts())), np.int64) for stage in stages}


def with_values(counted: ByValue, graph: Graph, chunk: Chunk) -> ByValue:
    """Add the samples of some items of the output."""
    found = {stage: counts.copy() for stage, counts in counted.items()}
    tokens = graph.lookups.tokens(chunk) if found else chunk.row
    for stage, counts in found.items():
        own = np.isin(chunk.source, stage.source_ids)
        parts = stage.parts_of(chunk.lowered("samples").select(own))
        for line, amounts in zip(counts, (chunk.opens, tokens), strict=True):
            line += np.bincount(parts, amounts[own], len(line)).astype(np.int64)
    return found


def value_figures(counted: ByValue, blind: Mask, by_tokens: bool) -> dict[str, Any]:
    """`blind` marks the sources whose tokens are unknown. Shares are of the stage's own samples."""
    found: dict[str, Any] = {stage.name: {} for stage in counted}
    for stage, counts in counted.items():
        unknown, total = blind[stage.source_ids].any(), int(counts[int(by_tokens)].sum()) or 1
        for (name, rows), line in zip(stage.parts().items(), counts.T.tolist(), strict=True):
            found[stage.name][name] = {
                "samples": line[0],
                "tokens": None if unknown else line[1],
                "share": line[by_tokens] / total,
                "passes": line[0] / rows,
            }
    return found
