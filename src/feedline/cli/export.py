"""`feedline export`: write one epoch of a spec to files."""

from __future__ import annotations

from typing import Annotated

import typer

from feedline.builder import build
from feedline.builder.blueprint import failure
from feedline.cli._preparing import EngineOption, open_all
from feedline.cli._shared import Key, Overrides, SpecPath
from feedline.contract.registry import writers
from feedline.contract.writer import Settings
from feedline.errors import FeedlineError, suggest
from feedline.export.settings import IMAGE_SIZE, EngineName
from feedline.spec.source import mask
from feedline.util.words import plural

_FORMATS = ", ".join(writers.built_in)


def command(
    spec: SpecPath,
    to: Annotated[str, typer.Option(metavar="DIR", help="Write to this new folder or S3 URL.")],
    format: Annotated[str, typer.Option(metavar="NAME", help=f"Use {_FORMATS}, or a plugin's.")],
    overrides: Overrides = None,
    output: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Write this stage. It may be repeated.")
    ] = None,
    rows_per_file: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Put this many rows in each file.")
    ] = None,
    image_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=4096,
            metavar="N",
            help=f"For paddle, resize the shorter side to this. The default is {IMAGE_SIZE}.",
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
    from feedline.export.streams import check_by_file

    if not to:
        raise typer.BadParameter("it is empty", param_hint="--to")
    if format == "paddle":
        image_size = image_size or IMAGE_SIZE
    elif image_size:
        raise typer.BadParameter("only --format paddle resizes images", param_hint="--image-size")
    chosen: list[str | None] = [*dict.fromkeys(output or ())] or [None]
    graphs = [build(spec, overrides or (), output=name, key=key) for name in chosen]
    try:
        writer = writers.lookup(format, graphs[0].blueprint.plugin_folders)
    except Exception as error:
        raise FeedlineError(f'the plugin for "{format}" is broken: {failure(error)}') from None
    if writer is None:
        raise typer.BadParameter(suggest(format, writers.names(), "Formats"), param_hint="--format")
    graphs[0].blueprint.report(writers.shadowing(writer, ("plugins",)))
    for graph in graphs:
        refuse_endless(graph)
    names = tuple(graph.output.name for graph in graphs)
    streamed = [graph for graph in graphs if graph.output.stream.streamed]
    if streamed and rows_per_file and engine == EngineName.ray:
        message = "on Ray, each file of a stream makes one file. Leave it out, or run without Ray"
        raise typer.BadParameter(message, param_hint="--rows-per-file")
    for graph in () if rows_per_file else streamed:
        check_by_file(graph, writer)
    size = rows_per_file or (None if streamed else writer.rows_per_file)
    settings = Settings(format, names, size, image_size)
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
