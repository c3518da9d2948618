"""`feedline export`: write one epoch of a spec to files."""

from __future__ import annotations

from typing import Annotated

import typer

from feedline.builder import build
from feedline.cli._preparing import EngineOption, open_all
from feedline.cli._shared import Key, Overrides, SpecPath
from feedline.export.settings import IMAGE_SIZE, ROWS_PER_FILE, EngineName, FormatName, Settings
from feedline.spec.source import mask
from feedline.util.words import plural

_DEFAULT_ROWS = ", ".join(f"{rows:,} for {name}" for name, rows in ROWS_PER_FILE.items())


def command(
    spec: SpecPath,
    to: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder, or an S3 URL.")],
    format: Annotated[FormatName, typer.Option(help="The format of the files.")],
    overrides: Overrides = None,
    output: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A stage to write; repeatable.")
    ] = None,
    rows_per_file: Annotated[
        int | None, typer.Option(min=1, metavar="N", help=f"Default: {_DEFAULT_ROWS}.")
    ] = None,
    image_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=4096,
            metavar="N",
            help=f"For paddle: the shorter side. Default: {IMAGE_SIZE}.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what an earlier export wrote there.")
    ] = False,
    engine: EngineOption = EngineName.local,
    key: Key = None,
) -> None:
    """Write one epoch of each output to files, in its order."""
    from feedline.export.run import export, refuse_endless

    if not to:
        raise typer.BadParameter("it is empty", param_hint="--to")
    if format == FormatName.paddle:
        image_size = image_size or IMAGE_SIZE
    elif image_size:
        raise typer.BadParameter("only --format paddle resizes images", param_hint="--image-size")
    chosen: list[str | None] = [*dict.fromkeys(output or ())] or [None]
    graphs = [build(spec, overrides or (), output=name, key=key) for name in chosen]
    for graph in graphs:
        refuse_endless(graph)
    names = tuple(graph.output.name for graph in graphs)
    settings = Settings(format.value, names, rows_per_file or ROWS_PER_FILE[format], image_size)
    outcome = export(graphs, settings, to, open_all(graphs, engine), overwrite)
    for name, counts in outcome.manifest["outputs"].items():
        nouns = [noun for noun in ("row", "token", "file", "byte") if counts.get(f"{noun}s")]
        told = [plural(counts[f"{noun}s"], noun) for noun in nouns]
        told += [f"{counts['skipped']:,} skipped"] * bool(counts["skipped"])
        print(f"{name}: {', '.join(told)}")
        for each in counts["dropped"]:
            lost = f"{each['samples']:,} samples and {each['tokens']:,} tokens"
            print(f'  "{each["stage"]}" dropped {lost} ({each["reason"]})')
    if outcome.kept is None:
        print(f"{mask(to)} is up to date: nothing was written. --overwrite writes it again.")
    else:
        kept = f", keeping {outcome.kept:,} parts of an earlier run" * bool(outcome.kept)
        print(f"Wrote {mask(to)}{kept}.")
