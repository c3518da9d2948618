from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from feedline.builder import Graph
from feedline.cli._planning import Format, FormatOption, Steps, WorldSize, endless, horizon
from feedline.cli._shared import Key, Output, Overrides, SpecPath, note, opened
from feedline.cli._state import StateFile, resume
from feedline.errors import Diagnostic, FeedlineError, SpecError
from feedline.reports import comparison, tables
from feedline.reports import expect as expects
from feedline.reports.figures import Figures, figures_of
from feedline.reports.outline import Outline


def command(
    spec: SpecPath,
    overrides: Overrides = None,
    steps: Steps = None,
    world_size: WorldSize = 1,
    form: FormatOption = Format.text,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write one page with charts.")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="OLD.json", help="Show what differs from an earlier --format json."),
    ] = None,
    state: StateFile = None,
    output: Output = None,
    key: Key = None,
) -> None:
    """Show what a run will see, from indexes alone, and check the spec's `expect`."""
    old = comparison.read_plan(against) if against else None
    with opened(spec, overrides, output, key, world_size) as graph:
        steps = horizon(graph, steps)
        if steps is None and graph.output.stream.endless:
            if faults := expects.check(graph):
                raise SpecError(*faults)
            raise endless(graph)
        start, edits = resume(state, graph) if state else (None, [])
        outline = Outline(graph, graph.context.world_size) if html else None
        watch = outline.add if outline else None
        figures = figures_of(graph, steps=steps, start=start, watch=watch)
        faults = _check(graph, figures, steps, resumed=state is not None)
    if state:
        figures["edits"] = edits
    if old is not None:
        figures["changes"] = comparison.changes(old, figures)
    print(json.dumps(figures, indent=2) if form is Format.json else _text(figures, against))
    if html and outline:
        from feedline.reports.page import page

        try:
            html.parent.mkdir(parents=True, exist_ok=True)
            html.write_text(page(graph, figures, outline, spec, overrides or ()), "utf-8")
        except OSError as error:
            raise FeedlineError(f"cannot write {html}: {error.strerror}") from None
        note(f"Wrote {html}")
    if faults:
        raise graph.located(SpecError(*faults))


def _check(graph: Graph, figures: Figures, steps: int | None, resumed: bool) -> list[Diagnostic]:
    """Bounds keep their meaning under any flags: from step 0, as far as `expect.steps` says."""
    if (expect := expects.expectation(graph)) is None:
        figures["expect"] = None
        return []
    judged = figures
    if resumed or expect.steps not in (None, steps):
        judged = figures_of(graph, steps=expect.steps or steps)
    faults = expects.broken(expect, judged, graph.left_out)
    figures["expect"] = {"steps": judged["steps"], "broken": [each.message for each in faults]}
    return faults


def _text(figures: Figures, against: Path | None) -> str:
    text = tables.text(figures)
    if found := figures.get("changes"):
        text += f"\n\nAgainst {against}:\n{tables.table(comparison.rows(found))}"
    elif against:
        text += f"\n\nAgainst {against}: no figure differs."
    return text
