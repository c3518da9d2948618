"""`feedline import`: write the spec, and the state, that take over another tool's run."""

from __future__ import annotations

import json
import shlex
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from feedline.cli._megatron_arguments import read_run
from feedline.cli._megatron_spec import spec_text
from feedline.cli._shared import opened
from feedline.cli.init import write_all
from feedline.errors import FeedlineError


class Tool(StrEnum):
    megatron = "megatron"


def command(
    tool: Annotated[Tool, typer.Argument(metavar="megatron", help="The tool that made the run.")],
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="-- ARGUMENTS...",
            help="The run's own arguments. Those that do not affect its data are ignored.",
        ),
    ],
    to: Annotated[Path, typer.Option(metavar="SPEC", help="The YAML file to write.")],
    consumed_samples: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="The training samples that the run has consumed."),
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The JSON file to write the state after them to."),
    ] = None,
    older_count: Annotated[
        bool,
        typer.Option(
            "--older-count",
            help="Count each prefix's rows as Megatron did before February 2025.",
        ),
    ] = False,
) -> None:
    """Write a spec that gives the same rows as a Megatron run, in the same order."""
    if (consumed_samples is None) != (state is None):
        raise typer.BadParameter("give both --consumed-samples and --state, or neither")
    if state and state.resolve() == to.resolve():
        raise typer.BadParameter("--to and --state must be different files")
    text, outputs = spec_text(read_run(arguments), older_count)
    files = {to: text.encode()}
    _check_free(to, files[to])
    if state and consumed_samples is not None:
        files[state] = _state(files[to], outputs, consumed_samples)
        _check_free(state, files[state])
    write_all({path: content for path, content in files.items() if not path.exists()})
    print(f"Wrote {to}, with the outputs {', '.join(outputs)}")
    if state:
        print(f"Wrote {state}, the state of train after {consumed_samples:,} samples")
    print(f"Next: feedline plan {shlex.quote(str(to))}")


def _check_free(path: Path, content: bytes) -> None:
    if path.exists() and not (path.is_file() and path.read_bytes() == content):
        raise FeedlineError(
            f"{path} exists with other content, and import never overwrites. Delete it, or name "
            "another file."
        )


def _state(spec: bytes, outputs: list[str], rows: int) -> bytes:
    from feedline.runner.jump import state_after

    if "train" not in outputs:
        raise FeedlineError("--consumed-samples counts training rows, but this run has none")
    # Not at --to, since a fault here must leave nothing written.
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "spec.yaml")).write_bytes(spec)
        with opened(str(path), (), "train", None) as graph:
            return json.dumps(state_after(graph, rows)).encode() + b"\n"
