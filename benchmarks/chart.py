"""Draw a file of results as an SVG chart: chart.py RESULTS.json OUT.svg."""

import argparse
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from results import amount, figure, read

WORKLOADS = {
    "tokens": "blend and pack 8 corpora",
    "ragged": "mix, bucket and pad sequences",
    "rows": "shuffle a table, 256 rows a batch",
    "tar": "shuffle JPEGs in tar shards",
    "images": "decode and resize JPEGs",
    "GPU arrays": "shuffle and copy uint8 images",
    "GPU rows": "shuffle a table held on the GPU",
}
WIDTH, MARGIN, LABELS, BAR, LINE, GAP = 760, 20, 170, 330, 22, 18
# The chart brings its own background, so it reads on a page of either colour in either scheme.
STYLE = """
svg { --page: #fff; --ink: #1f2328; --soft: #59636e; --ours: #0969da; --other: #afb8c1 }
@media (prefers-color-scheme: dark) {
  svg { --page: #0d1117; --ink: #f0f6fc; --soft: #9198a1; --ours: #4493f8; --other: #57606a }
}
text { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: var(--ink, #1f2328) }
.strong { font-weight: 600 }
.soft { fill: var(--soft, #59636e); font-weight: 400 }
.page { fill: var(--page, #fff) }
.ours { fill: var(--ours, #0969da) }
.other { fill: var(--other, #afb8c1) }
"""


def panels(sections):
    """Give each measured workload's name, Feedline's row, and the others' names and ratios."""
    rows = {key: sections.get(key, {}).get("rows", {}) for key in ("cpu", "gpu", "peers")}
    for name in WORKLOADS:
        if own := rows["cpu"].get(name) or rows["gpu"].get(name):
            peers = [each for each in rows["peers"].values() if each.get("workload") == name]
            others = [(each.get("peer", each["against"]), each["ratio"]) for each in [own, *peers]]
            yield name, own, sorted(others, key=lambda other: other[1])


def text(x, y, content, **attributes):
    more = "".join(f' {key.strip("_").replace("_", "-")}="{v}"' for key, v in attributes.items())
    return f'<text x="{x:.0f}" y="{y}"{more}>{content}</text>'


def soft(words):
    return f'<tspan class="soft" dx="8">{escape(words)}</tspan>'


def verdict(ratio):
    if ratio >= 1:
        return f"Feedline is {figure(round(ratio, 1 if ratio >= 2 else 2))}x as fast"
    return f"{figure(round(1 / ratio, 2))}x as fast as Feedline"


def panel(top, name, own, others):
    """Bars are to scale within a workload. Each ratio was measured in turns with Feedline."""
    yield text(MARGIN, top, escape(name) + soft(WORKLOADS[name]), class_="strong")
    bars = [("Feedline", 1, amount(own["feedline"], own["unit"]), "ours")]
    bars += [(title, 1 / ratio, verdict(ratio), "other") for title, ratio in others]
    longest, left = max(share for _, share, _, _ in bars), MARGIN + LABELS
    for at, (title, share, said, kind) in enumerate(bars, 1):
        y, length = top + at * LINE, max(BAR * share / longest, 1.5)
        weight = "strong" if kind == "ours" else "soft"
        yield text(left - 10, y, escape(title), text_anchor="end", class_=weight)
        yield f'<rect class="{kind}" x="{left}" y="{y - 12}" width="{length:.1f}" height="15"/>'
        yield text(left + length + 8, y, escape(said), class_=weight)


def hardware(sections):
    """One line for each machine that the figures come from."""
    lines = []
    for section in filter(None, map(sections.get, ("cpu", "peers", "gpu"))):
        line = "{processor}, {cores} cores".format(**section["machine"])
        line += f", {section['machine']['gpu']}" if "gpu" in section["machine"] else ""
        lines.append(line + (f" (a trial at scale {section['scale']:g})" * (section["scale"] != 1)))
    return list(dict.fromkeys(lines))


def chart(sections):
    parts, y = [], MARGIN + 12
    for name, own, others in panels(sections):
        parts += panel(y, name, own, others)
        y += (len(others) + 2) * LINE + GAP
    if not parts:
        sys.exit(f"the results hold none of these workloads: {', '.join(WORKLOADS)}")
    method = "Longer is faster. Each bar was timed in turns with Feedline, on the same data."
    for line in method, *hardware(sections):
        parts.append(text(MARGIN, y, escape(line), class_="soft"))
        y += 18
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
            f'viewBox="0 0 {WIDTH} {y}" role="img">',
            "<title>The speed of Feedline, of plain baselines and of other loaders</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="page" width="{WIDTH}" height="{y}" rx="6"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    args.svg.write_text(chart(read(args.results)["sections"]), "utf-8")
