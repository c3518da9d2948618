"""Write the spec that gives a Megatron run's rows."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path, PurePath
from typing import cast

import numpy as np

from feedline.builder import build
from feedline.cli._megatron_arguments import Run, Split
from feedline.cli._shared import note
from feedline.cli._showing import escaped
from feedline.contract import IndexedSource
from feedline.errors import FeedlineError
from feedline.formats.tokens.megatron import split_range
from feedline.stages.sources.megatron import sequence_lengths

_HEAD = """\
# The rows of a Megatron run, in its order. Written by `feedline import megatron`.
# A source's `slice` and `gpt` fix its rows, so leave them as they are. The weights, the counts and
# the batch sizes may be edited. Do not round a weight: its last digit can change the order.

version: 1
seed: {seed}

stages:"""


def spec_text(run: Run, older_count: bool) -> tuple[str, list[str]]:
    """Return the spec and its outputs. Say on stderr why a split is left out, or in doubt."""
    if not run.splits:
        raise FeedlineError("these arguments give no split any rows. Check --split and the counts.")
    names = _names(list(dict.fromkeys(p for split in run.splits for p in split.prefixes)))
    tokens = _tokens(run, names)
    lines, outputs = [_HEAD.format(seed=run.seed)], []
    for split in run.splits:
        if why := _why_no_rows(split, tokens[split.name], run.length):
            if split.name == "train":
                raise FeedlineError(f"there are no training rows: {why}")
            note(f"The spec has no output {split.name}: {why}.")
        else:
            lines += _stages(run, split, names, tokens[split.name], older_count)
            outputs.append(split.name)
    for doubt in run.doubts if "valid" in outputs else ():
        note(doubt)
    if not outputs:
        raise FeedlineError("no split has any rows, so there is no spec to write")
    return "\n".join([*lines, f"output: {outputs[0]}\n"]), outputs


def _why_no_rows(split: Split, tokens: list[int], length: int) -> str | None:
    if split.rows is None:
        return "its order depends on --global-batch-size, which was not given"
    if split.weights is None and len(tokens) > 1:
        return None if max(tokens) > length else "no prefix has enough tokens in it for one row"
    for prefix, weight, count in zip(split.prefixes, split.weights or [1], tokens, strict=True):
        if weight and not count:
            return f"{prefix} has no tokens in that split"
    return None


def _stages(
    run: Run, split: Split, names: Mapping[str, str], tokens: list[int], older_count: bool
) -> list[str]:
    assert split.rows is not None
    rows, name, more = split.rows, split.name, 1 + run.surplus
    weights: Sequence[float]
    if weights := split.weights or []:
        wanted = [rows * each if older_count else math.ceil(rows * each) for each in weights]
        asked = [math.ceil(each * more) for each in wanted]
    elif len(tokens) == 1:
        weights, asked = [1], [rows]
    else:
        weights = asked = [max(each - 1, 0) // run.length for each in tokens]
        rows = min(rows, sum(asked))
    cut = "" if split.shares == (0, 1) else f"slice: [{', '.join(map(_number, split.shares))}], "
    lines = [f"  # {name}: {rows:,} rows of {run.length:,} + 1 tokens."]
    mix, seen = [], Counter[str]()
    for prefix, weight, count in zip(split.prefixes, weights, asked, strict=True):
        seen[prefix] += 1
        source = f"{names[prefix]}_{name}" + f"_{seen[prefix]}" * (seen[prefix] > 1)
        gpt = f"length: {run.length}, {f'rows: {count}, ' * bool(count)}seed: {run.seed}"
        path = json.dumps(_path(prefix), ensure_ascii=False)
        lines.append(f"  {source}: {{type: megatron, path: {path}, {cut}gpt: {{{gpt}}}}}")
        mix.append(f"{source}: {_number(weight)}")
    written = f" {{{', '.join(mix)}}}" if len(mix) < 4 else "".join(f"\n      {e}" for e in mix)
    # Megatron's sampler gives only whole micro-batches.
    last = ", drop_last: true" * bool(rows % split.batch_size)
    return [
        *lines,
        f"  {name}_mix:\n    type: blend\n    weights:{written}\n    on_exhausted: repeat",
        f"  {name}_rows: {{type: take, input: {name}_mix, count: {rows}}}",
        f"  {name}: {{type: batch, input: {name}_rows, size: {split.batch_size}{last}}}\n",
    ]


def _tokens(run: Run, names: Mapping[str, str]) -> dict[str, list[int]]:
    """Index the prefixes, and count the tokens that each has in each split."""
    stages = {name: {"type": "megatron", "path": _path(prefix)} for prefix, name in names.items()}
    graph = build({"stages": {**stages, "_all": {"type": "concat", "inputs": [*stages]}}})
    graph.open()
    with closing(graph):
        sources = dict(zip(names, cast(list[IndexedSource], graph.sources), strict=True))

        def count(split: Split, prefix: str) -> int:
            kept = split_range(split.shares, sources[prefix].rows or 0)
            return int(sequence_lengths(sources[prefix], kept).sum())

        return {split.name: [count(split, p) for p in split.prefixes] for split in run.splits}


def _path(prefix: str) -> str:
    """Name the `.idx`, since Megatron keeps its own cache in a folder of the prefix's name."""
    whole = prefix if "://" in prefix else str(Path(prefix).absolute())
    return f"{escaped(whole)}.idx"


def _names(prefixes: list[str]) -> dict[str, str]:
    """Name each prefix after its file, with its folder or a number where that is not enough."""

    def short(prefix: str, parts: int) -> str:
        text = "_".join(PurePath(prefix).parts[-parts:])
        text = re.sub(r"_(text|content)_(document|sentence)$", "", text)
        text = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
        return text if text[:1].isalpha() else f"data_{text}".rstrip("_")

    for parts in 1, 2:
        names = [short(each, parts) for each in prefixes]
        if len(set(names)) == len(names):
            return dict(zip(prefixes, names, strict=True))
    return {each: f"{short(each, 1)}_{at}" for at, each in enumerate(prefixes)}


def _number(value: float) -> str:
    return np.format_float_positional(value, trim="-")
