"""A plan as one HTML page, with no script and nothing to load."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from feedline.builder import Graph
from feedline.reports import charts, comparison, tables
from feedline.reports.figures import Figures
from feedline.reports.outline import Outline
from feedline.spec.source import Source
from feedline.util.words import plural, printable

_COLOURS = (
    *("#3b78c3", "#e8892b", "#2f9e77", "#d1495b", "#8e6bbf"),
    *("#54b8d3", "#9c6b45", "#e58fb8", "#c9b723"),
)
_OTHERS = "#9aa3ad"
_MOST_SHAPES = 5

_STYLE = """
:root { color-scheme: light dark; --ink: #1c232b; --soft: #5b6673; --line: #d9dee4;
  --paper: #fff; --panel: #f5f7f9; }
@media (prefers-color-scheme: dark) { :root { --ink: #e5e9ed; --soft: #9aa5b1; --line: #39424c;
  --paper: #15191e; --panel: #1f252c; } }
body { margin: 0 auto; padding: 24px; max-width: 1100px; font: 15px/1.45 system-ui, sans-serif;
  color: var(--ink); background: var(--paper); overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 24px; } h2 { margin: 32px 0 4px; font-size: 17px; }
p { margin: 0 0 10px; color: var(--soft); }
dl { display: flex; flex-wrap: wrap; gap: 10px; margin: 16px 0; }
dl div { padding: 8px 14px; border-radius: 6px; background: var(--panel); }
dt { color: var(--soft); font-size: 13px; } dd { margin: 0; font-size: 18px; font-weight: 600; }
.broken { padding: 8px 14px; border-left: 4px solid #d1495b; color: var(--ink);
  background: var(--panel); }
.pair { display: flex; flex-wrap: wrap; gap: 0 20px; } .pair > * { flex: 1 1 420px; min-width: 0; }
.scroll { overflow-x: auto; }
code { padding: 1px 4px; border-radius: 3px; background: var(--panel); }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; }
i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 2px; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 10px; border-bottom: 1px solid var(--line); text-align: right;
  white-space: nowrap; }
th { position: sticky; top: 0; background: var(--paper); color: var(--soft); font-weight: 500; }
.left { text-align: left; white-space: normal; }
svg { display: block; width: 100%; } text { fill: var(--soft); font-size: 11.5px; }
.name { fill: var(--ink); font-size: 13px; font-weight: 600; }
.middle { text-anchor: middle; } .end { text-anchor: end; } .bar { shape-rendering: crispEdges; }
.box { fill: var(--panel); stroke: var(--line); } .edge { fill: none; stroke: var(--soft); }
.grid { stroke: var(--line); }
"""


def page(
    graph: Graph, figures: Figures, outline: Outline, spec: str, overrides: Sequence[str]
) -> str:
    shares = {name: each["share"] for name, each in figures["sources"].items()}
    largest = set(sorted(shares, key=lambda name: -shares[name])[: len(_COLOURS)])
    own = dict(zip((name for name in shares if name in largest), _COLOURS, strict=False))
    colours = {name: own.get(name, _OTHERS) for name in shares}
    title = _text(f"Plan of {figures['output']} in {spec}")
    # Secrets stay hidden, as they are where an error quotes an override.
    shown = [graph.blueprint.hidden(Source(None, each).shown(0)) for each in overrides]
    edits = " ".join(f"<code>{_text(each)}</code>" for each in shown) or "none"
    run = f"World size: {figures['world_size']:,}. Overrides: {edits}"
    cards = (f"<div><dt>{k}</dt><dd>{_text(v)}</dd></div>" for k, v in tables.totals(figures))
    broken = (figures["expect"] or {}).get("broken", ())
    parts = [
        f"<h1>{title}</h1><p>{run}</p>",
        f"<p>{tables.headline(figures)}</p><dl>{''.join(cards)}</dl>",
        *(f'<p class="broken">{_text(each)}</p>' for each in broken),
        *(f"<p>Edited since the state: {_text(each)}</p>" for each in figures.get("edits", ())),
        f"<p>{tables.caveat(figures)}</p>",
        f'<h2>Stages</h2><div class="scroll">{charts.stages(graph, shares, colours)}</div>',
        _mix(figures, outline, own) if figures["steps"] else "",
        f'<div class="pair">{_lengths(graph, outline)}{_shapes(outline)}</div>',
        f"<h2>Sources</h2>{_table(tables.sources(figures), colours=colours)}",
    ]
    if "phases" in figures:
        parts.append(f"<h2>Phases</h2>{_table(tables.phases(figures), left=(0, 4, 5))}")
    if figures["drops"]:
        parts.append(f"<h2>Drops</h2>{_table(tables.drops(figures), left=(0, 3))}")
    if found := figures.get("changes"):
        parts.append(f"<h2>Against the earlier plan</h2>{_table(comparison.rows(found))}")
    body = "\n".join(parts)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{_STYLE}</style>
</head>
<body>
{body}
</body>
</html>
"""


def _mix(figures: Figures, outline: Outline, colours: Mapping[str, str]) -> str:
    amounts, series = outline.mix(figures["share_of"]), list(colours.items())
    named = np.array([name in colours for name in figures["sources"]])
    if not named.all():
        amounts = np.column_stack([amounts[:, named], amounts[:, ~named].sum(axis=1)])
        series.append((plural(int((~named).sum()), "smaller source"), _OTHERS))
    first, end = figures["first_step"], figures["first_step"] + figures["steps"]
    chart = charts.mix(amounts, series, [*range(first, end, outline.period), end])
    legend = "".join(f"<span>{_swatch(colour)}{_text(name)}</span>" for name, colour in series)
    return (
        f"<h2>Mix over time</h2><p>Each source's share of the {figures['share_of']}, "
        f"{plural(outline.period, 'step')} at a time.</p>"
        f'<div class="legend">{legend}</div><div class="scroll">{chart}</div>'
    )


def _lengths(graph: Graph, outline: Outline) -> str:
    if not outline.lengths:
        return "<section><h2>Lengths</h2><p>The plan knows no lengths.</p></section>"
    packed = any(branch.layout.width is not None for branch in graph.branches)
    what = "the pieces of documents in packed rows" if packed else "the samples, as delivered"
    return (
        f"<section><h2>Lengths</h2><p>Of {what}.</p>"
        f'<div class="scroll">{charts.lengths(outline.lengths, _COLOURS[0])}</div></section>'
    )


def _shapes(outline: Outline) -> str:
    shapes = outline.shapes
    if not shapes:
        return "<section><h2>Batch shapes</h2><p>There are no batches.</p></section>"
    wide = any(width for _, width in shapes)
    rows = [["rows x width" if wide else "rows", "batches", "share"]] + [
        [f"{high:,}" + f" x {width:,}" * wide, f"{n:,}", tables.percent(n / shapes.total())]
        for (high, width), n in shapes.most_common(_MOST_SHAPES)
    ]
    many = len(shapes) > _MOST_SHAPES
    chart = charts.shapes(shapes, _COLOURS[0]) if many and wide else ""
    return (
        f"<section><h2>Batch shapes</h2><p>{plural(len(shapes), 'shape')}"
        f"{'; the most common are listed' * many}.</p>"
        f'<div class="scroll">{chart}</div>{_table(rows)}</section>'
    )


def _table(
    rows: tables.Rows, left: Sequence[int] = (0,), colours: Mapping[str, str] | None = None
) -> str:
    def line(tag: str, row: list[str]) -> str:
        cells = list(map(_text, row))
        if colours and tag == "td":
            cells[0] = _swatch(colours[row[0]]) + cells[0]
        styles = [' class="left"' * (at in left) for at in range(len(row))]
        joined = "".join(f"<{tag}{a}>{b}</{tag}>" for a, b in zip(styles, cells, strict=True))
        return f"<tr>{joined}</tr>\n"

    body = "".join(line("td", row) for row in rows[1:])
    return f"<table>{line('th', rows[0])}{body}</table>"


def _swatch(colour: str) -> str:
    return f'<i style="background:{colour}"></i>'


def _text(value: str) -> str:
    return escape(printable(value))
