"""The figures of a plan or a run, in words and tables, for the terminal and the page."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline.reports.figures import Figures
from feedline.util.words import plural, printable

Rows = list[list[str]]

_MOST_SHARES = 5
_REASONS = {
    "bad": "samples that cannot be read",
    "empty": "samples with no tokens",
    "last": "too little for a last row or batch",
    "too_long": "samples over the length limit",
    "truncated": "the ends of samples over the length limit",
    "unmatched": "samples whose key the other source lacks",
    "unweighted": "samples whose value has no weight",
    "uneven": "a last step with too few batches for all ranks",
}


def count(value: int | None) -> str:
    return "unknown" if value is None else f"{value:,}"


def percent(value: float | None) -> str:
    if value is None:
        return "unknown"
    return "<0.01%" if 0 < value < 0.00005 else f"{value:.2%}"


def times(value: float | None) -> str:
    if value is None:
        return "unknown"
    return "<0.01" if 0 < value < 0.005 else f"{value:,.2f}"


def step(value: int | None) -> str:
    return "-" if value is None else f"step {value:,}"


def headline(figures: Figures) -> str:
    where = f"epoch {figures['epoch']}"
    if figures["first_step"]:
        where += f" from step {figures['first_step']:,}"
    return (
        f"{plural(figures['steps'], 'step')} on {plural(figures['world_size'], 'rank')}, "
        f"in {where}{', to its end' * figures['epoch_ends']}"
    )


def totals(figures: Figures) -> Rows:
    filler, dropped = figures["filler_batches"], figures["dropped"]
    lost = plural(dropped["samples"], "sample")
    lost += f", {plural(dropped['tokens'], 'token')}" if dropped["tokens"] else ""
    rows = [
        ["batches", count(figures["batches"]) + f" ({filler:,} of them filler)" * bool(filler)],
        ["samples", count(figures["samples"])],
        ["tokens", count(figures["tokens"])],
        *([["hours", f"{figures['hours']:,.3f}"]] if "hours" in figures else []),
        ["padding", percent(figures["padding"])],
        ["dropped", lost if figures["drops"] else "nothing"],
    ]
    if expect := figures.get("expect"):
        verdict = f"{plural(n, 'check')} failed" if (n := len(expect["broken"])) else "holds"
        rows.append(["expect", f"{verdict}, over {plural(expect['steps'], 'step')}"])
    return [row for row in rows if row != ["tokens", "0"]]


def sources(figures: Figures) -> Rows:
    columns = _columns(figures)
    head = [f"share of {figures['share_of']}" if key == "share" else key for key in columns]
    return [["source", *head, "runs out"], *_rows(figures["sources"], columns | {"runs_out": step})]


def values(figures: Figures) -> list[Rows]:
    """Return a table for each `blend_by`."""
    columns = _columns(figures)
    return [
        [[f"value in {stage}", *columns], *_rows(own, columns)]
        for stage, own in figures.get("values", {}).items()
    ]


def _columns(figures: Figures) -> dict[str, Callable[[Any], str]]:
    tokens = {} if figures["tokens"] == 0 else {"tokens": count}
    return {"samples": count, **tokens, "share": percent, "passes": times}


def _rows(named: Figures, columns: Mapping[str, Callable[[Any], str]]) -> Rows:
    return [[name, *(columns[key](each[key]) for key in columns)] for name, each in named.items()]


def drops(figures: Figures) -> Rows:
    return [["dropped by", "samples", "tokens", "reason"]] + [
        [
            *(each["stage"], count(each["samples"]), count(each["tokens"])),
            each["reason"] + (f": {why}" if (why := _REASONS.get(each["reason"])) else ""),
        ]
        for each in figures["drops"]
    ]


def samples(entries: Sequence[Mapping[str, Any]], before: Sequence[str] = ()) -> str:
    """Return the table of `peek`. `before` names more columns of numbers, to put first."""
    rows = [[*before, "batch row", "source", "file", "row", "span"]] + [
        [
            *(str(each[key]) for key in (*before, "at")),
            *(each["source"], each["file"] or "-", str(each["row"])),
            "{}:{}".format(*each["span"]) if each["span"] else "whole",
        ]
        for each in entries
    ]
    return table(rows, left=[len(before) + at for at in (1, 2, 4)])


def phases(figures: Figures) -> Rows:
    """A row for each phase, with the entries that begin it, and its largest sources."""
    rows = [["phase from", "batches", "samples/batch", "tokens/batch", "set", "mix"]]
    before: Figures = {}
    for each in figures["phases"]:
        batches, shares = max(each["batches"], 1), each["shares"]
        new = [_setting(*pair) for pair in each["settings"].items() if pair not in before.items()]
        largest = sorted(filter(shares.get, shares), key=shares.get, reverse=True)
        mix = [f"{name} {percent(shares[name])}" for name in largest[:_MOST_SHARES]]
        rows.append(
            [
                *(step(each["first_step"]), count(each["batches"])),
                f"{each['samples'] / batches:,.1f}",
                "unknown" if each["tokens"] is None else f"{each['tokens'] / batches:,.1f}",
                ", ".join(new),
                ", ".join(mix + ["..."] * (len(largest) > len(mix))),
            ]
        )
        before = each["settings"]
    return rows


def _setting(stage: str, entry: Figures) -> str:
    option, value = next(pair for pair in entry.items() if pair[0] != "at")
    return f"{stage}.{option}" + ("" if option == "weights" else f"={value:.12g}")


def caveat(figures: Figures) -> str:
    if figures["tokens"] is not None and figures["padding"] is not None:
        return ""
    return (
        "The plan does not know lengths that need a sample to be read. "
        "A cache stage after the stage that computes them makes them known."
    )


def text(figures: Figures, more: Sequence[list[str]] = ()) -> str:
    """`more` adds rows to the totals."""
    parts = [
        f"{printable(figures['output'])}: {headline(figures)}",
        table([*totals(figures), *more], left=(0, 1)),
        table(sources(figures)),
        *map(table, values(figures)),
        table(phases(figures), left=(0, 4, 5)) if "phases" in figures else "",
        table(drops(figures), left=(0, 3)) if figures["drops"] else "",
        caveat(figures),
    ]
    return "\n\n".join(filter(None, parts))


def table(rows: Rows, left: Sequence[int] = (0,)) -> str:
    """Align columns, to the right unless in `left`. Nothing is cut to fit a terminal."""
    rows = [list(map(printable, row)) for row in rows]
    from rich.cells import cell_len  # Here, so that --help works on the light install.

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def cell(at: int, value: str) -> str:
        gap = " " * (widths[at] - cell_len(value))
        return value + gap if at in left else gap + value

    return "\n".join("  ".join(map(cell, range(len(row)), row)).rstrip() for row in rows)
