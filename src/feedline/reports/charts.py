"""The drawings on a plan's page, as SVG. Every text passes through `_label` or `_tip`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np
from rich.cells import cell_len

from feedline.builder import Graph
from feedline.contract.stage import Stage
from feedline.data.offsets import Array
from feedline.reports.outline import BINS_PER_DOUBLING
from feedline.reports.tables import percent
from feedline.util.words import plural, printable

Ticks = Sequence[tuple[float, str]]
"""Places from 0 to 1 along an axis, with their labels."""

_LEFT, _TOP, _RIGHT, _BOTTOM = 64, 12, 24, 44
_BOX_HEIGHT, _GAP, _LETTER, _MOST_LETTERS = 44, 28, 9, 26
_MOST_INPUTS = 8


def stages(graph: Graph, shares: Mapping[str, float], colours: Mapping[str, str]) -> str:
    """Draw the tree from its sources to the output. Of many inputs, only the largest are drawn."""
    boxes: list[tuple[int, float, str, str, str]] = []
    edges: list[tuple[int, float, float]] = []
    leaves = 0

    def share(stage: Stage) -> float:
        return sum(shares[graph.sources[each].name] for each in stage.source_ids)

    def box(depth: int, rows: list[float], name: str, detail: str, colour: str) -> float:
        nonlocal leaves
        row = (rows[0] + rows[-1]) / 2 if rows else leaves
        leaves += not rows
        boxes.append((depth, row, name, detail, colour))
        edges.extend((depth, row, each) for each in rows)
        return row

    def place(stage: Stage, depth: int) -> float:
        ranked = sorted(stage.inputs, key=share, reverse=True)
        hidden = set(ranked[_MOST_INPUTS - 1 :] if len(ranked) > _MOST_INPUTS else ())
        rows = [place(each, depth + 1) for each in stage.inputs if each not in hidden]
        if hidden:
            together = percent(sum(map(share, hidden)))
            rows.append(box(depth + 1, [], f"{len(hidden):,} more inputs", together, ""))
        detail = stage.type_name + ("" if stage.inputs else f", {percent(share(stage))}")
        return box(depth, rows, stage.name, detail, colours.get(stage.name, ""))

    place(graph.output, 0)
    widths = [0] * (max(each[0] for each in boxes) + 1)
    for depth, _, name, detail, _ in boxes:
        letters = max(cell_len(_cut(printable(name))), len(_cut(detail)) * 0.8)
        widths[depth] = max(widths[depth], int(20 + _LETTER * letters))
    lefts = [sum(each + _GAP for each in widths[depth + 1 :]) for depth in range(len(widths))]
    down = _BOX_HEIGHT + 10
    parts = []
    for depth, row, other in edges:
        x = lefts[depth]
        start, end = (each * down + _BOX_HEIGHT / 2 for each in (other, row))
        curve = f"M{x - _GAP} {start} C{x - _GAP / 2} {start} {x - _GAP / 2} {end} {x} {end}"
        parts.append(f'<path class="edge" d="{curve}"/>')
    for depth, row, name, detail, colour in boxes:
        parts.append(
            f'<g transform="translate({lefts[depth]} {row * down})">'
            f"{_tip(f'{name}: {detail}')}"
            f'<rect class="box" width="{widths[depth]}" height="{_BOX_HEIGHT}" rx="4"/>'
            + f'<rect width="4" height="{_BOX_HEIGHT}" fill="{colour}"/>' * bool(colour)
            + _label(10, 18, _cut(printable(name)), "name")
            + _label(10, 35, _cut(detail))
            + "</g>"
        )
    width, height = lefts[0] + widths[0] + 2, leaves * down - 8
    return (
        f'<svg role="img" aria-label="The stages" viewBox="-1 -1 {width} {height}" '
        f'style="max-width:{width}px;min-width:{width * 3 // 4}px">{"".join(parts)}</svg>'
    )


def mix(amounts: Array, series: Sequence[tuple[str, str]], steps: Sequence[int]) -> str:
    """Stack each series' (name, colour) share in each period. `steps` bounds the periods."""
    plot, span = _Plot(1100, 300), steps[-1] - steps[0]
    xs = [plot.x((each - steps[0]) / span) for each in steps]
    tops = np.cumsum(amounts, axis=1) / np.maximum(amounts.sum(axis=1, keepdims=True), 1)
    for at, (name, colour) in enumerate(series):
        for period, top in enumerate(tops[:, at].tolist()):
            if (share := top - (tops[period, at - 1] if at else 0)) > 0:
                first, last = steps[period], steps[period + 1] - 1
                when = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
                tip = f"{name}: {percent(share)} in {when}"
                plot.bar(xs[period], xs[period + 1], top - share, top, colour, tip)
    across = [((each - steps[0]) / span, f"{each:,}") for each in _round(steps[0], steps[-1])]
    return plot.svg("step", across, [(n / 4, f"{25 * n}%") for n in range(5)])


def lengths(bins: Counter[int], colour: str) -> str:
    low = min(bins) // BINS_PER_DOUBLING * BINS_PER_DOUBLING
    span = (max(bins) // BINS_PER_DOUBLING + 1) * BINS_PER_DOUBLING - low
    plot, most, total = _Plot(540, 260), max(bins.values()), bins.total()
    for at, found in sorted(bins.items()):
        least, beyond = (_amount(2 ** (each / BINS_PER_DOUBLING)) for each in (at, at + 1))
        tip = f"{found:,} ({percent(found / total)}) from {least} to under {beyond}"
        left, right = plot.x((at - low) / span), plot.x((at + 1 - low) / span)
        plot.bar(left, right - 1, 0, max(found / most, 0.005), colour, tip)
    marks = range(0, span + 1, BINS_PER_DOUBLING * -(-span // (8 * BINS_PER_DOUBLING)))
    across = [(at / span, _amount(2 ** ((low + at) / BINS_PER_DOUBLING))) for at in marks]
    return plot.svg("length", across, [(each / most, _brief(each)) for each in _round(0, most)])


def shapes(found: Counter[tuple[int, int]], colour: str) -> str:
    """Draw a dot for each shape, whose area grows with its number of batches."""
    plot, most = _Plot(540, 260), max(found.values())
    rows, width = (max(each) * 1.1 or 1 for each in zip(*found, strict=True))
    drawn = set()
    for (high, wide), batches in found.most_common():
        x, y = plot.x(wide / width), plot.y(high / rows)
        if (spot := (x // 2, y // 2)) not in drawn:
            drawn.add(spot)
            plot.parts.append(
                f'<circle cx="{x}" cy="{y}" r="{2 + 6 * math.sqrt(batches / most):.1f}" '
                f'fill="{colour}" opacity=".6">'
                f"{_tip(f'{high:,} x {wide:,}: ' + plural(batches, 'batch'))}</circle>"
            )
    across, up = ([(n / top, _brief(n)) for n in _round(0, int(top))] for top in (width, rows))
    return plot.svg("width (across) and rows (up)", across, up)


class _Plot:
    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self.parts: list[str] = []

    def x(self, share: float) -> float:
        return round(_LEFT + share * (self.width - _LEFT - _RIGHT), 1)

    def y(self, share: float) -> float:
        return round(_TOP + (1 - share) * (self.height - _TOP - _BOTTOM), 1)

    def bar(self, left: float, right: float, low: float, top: float, fill: str, tip: str) -> None:
        outline = f"M{left} {self.y(low)}V{self.y(top)}H{right:.1f}V{self.y(low)}z"
        self.parts.append(f'<path class="bar" d="{outline}" fill="{fill}">{_tip(tip)}</path>')

    def svg(self, title: str, across: Ticks, up: Ticks) -> str:
        axes = [_label(self.x(0.5), self.height - 4, title, "middle")]
        for at, text in up:
            axes.append(f'<path class="grid" d="M{_LEFT - 4} {self.y(at)}H{self.x(1)}"/>')
            axes.append(_label(_LEFT - 8, self.y(at) + 4, text, "end"))
        for at, text in across:
            axes.append(f'<path class="edge" d="M{self.x(at)} {self.y(0)}v4"/>')
            axes.append(_label(self.x(at), self.y(0) + 18, text, "middle"))
        return (
            f'<svg role="img" aria-label="A chart over {title}" viewBox="0 0 {self.width} '
            f'{self.height}" style="min-width:{self.width * 0.6:.0f}px">'
            f"{''.join(axes + self.parts)}</svg>"
        )


def _round(low: int, high: int) -> range:
    """Return a few round numbers between two others."""
    sizes = (digit * 10**power for power in range(19) for digit in (1, 2, 5))
    size = next(each for each in sizes if each * 7 >= high - low)
    return range(-(-low // size) * size, high + 1, size)


def _brief(value: int) -> str:
    for size, letter in (10**9, "B"), (10**6, "M"):
        if value >= size:
            return f"{value / size:g}{letter}"
    return f"{value:,}"


def _amount(value: float) -> str:
    return f"{math.ceil(value):,}" if value >= 16 else f"{value:.3g}"


def _cut(text: str, most: int = _MOST_LETTERS) -> str:
    """Shorten in the middle, since names in a series differ at their ends."""
    return text if len(text) <= most else f"{text[: most - 7]}\N{HORIZONTAL ELLIPSIS}{text[-6:]}"


def _label(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y:.1f}" class="{style}">{escape(printable(text))}</text>'


def _tip(text: str) -> str:
    return f"<title>{escape(printable(text))}</title>"
